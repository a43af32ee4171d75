"""Counts who calls whom, for the console's map.

Tasks are counted from the agents' stores, as the list of tasks is. A call can also fail, or be
answered, without a task. So each agent reports its own calls too, and those are kept for an hour.
"""

import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request

from moot.mesh.traffic import MOST_CALLEES, MOST_CALLS, Tally
from moot.protocol.errors import Busy, Forbidden
from moot.server.endpoints import read_json
from moot.server.tasks.models import TallyQuery
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.listing import MOST_TALLIED
from moot.trust.callers import Caller, owner_as_caller
from moot.trust.guard import Guard
from moot_gateway.console.agents import Health, health
from moot_gateway.console.endpoints import read_query
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.directory import AgentTally, TaskDirectory

_MINUTES = 60
_MOST_COUNTS = 3000  # for one agent; beyond it, the oldest minutes go
_MOST_EDGES = 200
_TRIES = 5

Minutes = dict[int, dict[str, Tally]]
Totals = dict[tuple[str, str], Tally]  # by caller and callee


class TrafficQuery(Struct):
    """The period and the part of the mesh that the map is asked for."""

    minutes: Annotated[int, Meta(ge=1, le=_MINUTES)] = _MINUTES
    around: str = ""  # Only the calls from and to this agent.


class Edge(Struct):
    """The calls from one caller to one agent."""

    caller: str
    outside: bool  # The caller is no agent of the mesh.
    callee: str
    calls: int
    failed: int


class Map(Struct):
    """The edges that the map draws, and the health of their agents."""

    edges: list[Edge]  # the busiest
    total: int
    health: dict[str, Health]
    cut: bool  # Only the latest tasks were counted.


class TrafficMap:
    """Stores the agents' reports, and serves the map."""

    def __init__(
        self, guard: Guard, registry: Registry, directory: TaskDirectory, database: Database
    ) -> None:
        self._guard, self._registry, self._directory = guard, registry, directory
        self._reported: Documents[Minutes] = Documents(database, "traffic", Minutes)

    async def report(self, caller: Caller, request: Request) -> None:
        """Store an agent's counts. It can report only its own calls."""
        if not caller.is_agent:
            raise Forbidden("Only an agent of the mesh reports its calls")
        told = await read_json(request, dict[str, Tally], MOST_CALLEES * 128)
        tallies = {name: t for name, t in told.items() if name in self._registry.agents}
        for _ in range(_TRIES):  # Its replicas share one document.
            stored = await self._reported.get(caller.subject)
            minutes, version = (stored.value, stored.version) if stored else ({}, 0)
            merged = _merged(minutes, tallies)
            if await self._reported.put(caller.subject, merged, version=version, ttl=_MINUTES * 60):
                return
        raise Busy("Too many reports came at once")

    async def edges(self, caller: Caller, request: Request) -> Map:
        query = read_query(request, TrafficQuery)
        since = time.time() - query.minutes * 60
        owner = "" if self._guard.is_named_operator(caller) else caller.owner
        asked = TallyQuery(datetime.fromtimestamp(since, UTC), owner)
        tallies = await self._directory.tally(asked, partial(self._guard.allows, caller))
        outside, inside = _by_edge(tallies)
        edges = _edges(outside, outside=True)
        if self._guard.is_operator(caller):  # These counts mix the work of all callers.
            edges += await self._between_agents(since, inside)
        per_agent = Counter[str]()
        for each in tallies:
            per_agent[each.agent] += each.tally.tasks
        cut = any(count >= MOST_TALLIED for count in per_agent.values())
        edges = [
            edge
            for edge in edges
            if self._guard.allows(caller, edge.callee) and query.around in ("", *_agents(edge))
        ]
        busiest = sorted(edges, key=lambda e: (-e.calls, e.caller, e.callee))[:_MOST_EDGES]
        agents = self._registry.agents
        states: dict[str, Health] = {
            name: health(agents[name]) if name in agents else "down"
            for edge in busiest
            for name in _agents(edge)
        }
        return Map(busiest, len(edges), states, cut)

    async def _between_agents(self, since: float, in_stores: Totals) -> list[Edge]:
        totals: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        for stored in await self._reported.changed(int(since * 1000)):
            for minute, tallies in stored.value.items():
                if minute >= since // 60:
                    for callee, tally in tallies.items():
                        _add(totals[stored.key, callee], tally)
        for edge, tally in in_stores.items():  # Most calls are in both counts.
            totals[edge] = Tally(
                max(totals[edge].calls, tally.calls), max(totals[edge].failed, tally.failed)
            )
        return _edges(totals, outside=False)


def _by_edge(tallies: list[AgentTally]) -> tuple[Totals, Totals]:
    """Return the tasks from outside the mesh, and those that its agents gave each other."""
    outside: Totals = defaultdict(Tally)
    inside: Totals = defaultdict(Tally)
    for agent, (owner, tasks, failed) in tallies:
        who = owner_as_caller(owner)
        _add((inside if who.is_agent else outside)[who.subject, agent], Tally(tasks, failed))
    return outside, inside


def _merged(minutes: Minutes, tallies: dict[str, Tally]) -> Minutes:
    now = int(time.time() // 60)
    for callee, tally in tallies.items():
        _add(minutes.setdefault(now, {}).setdefault(callee, Tally()), tally)
    kept, room = {}, _MOST_COUNTS
    for minute in sorted(minutes, reverse=True):
        room -= len(minutes[minute])
        if minute >= now - _MINUTES and room >= 0:
            kept[minute] = minutes[minute]
    return kept


def _add(total: Tally, tally: Tally) -> None:
    total.calls = min(total.calls + tally.calls, MOST_CALLS)
    total.failed = min(total.failed + tally.failed, MOST_CALLS)


def _edges(totals: dict[tuple[str, str], Tally], *, outside: bool) -> list[Edge]:
    # A call that began before the period can fail within it.
    return [
        Edge(caller, outside, callee, max(tally.calls, tally.failed), tally.failed)
        for (caller, callee), tally in totals.items()
        if tally.calls or tally.failed
    ]


def _agents(edge: Edge) -> tuple[str, ...]:
    return (edge.callee,) if edge.outside else (edge.caller, edge.callee)
