"""Counts who calls whom, for the console's map.

Calls from outside the mesh are counted from the gateway's record of tasks. Agents call each other
directly, so each reports its own calls, and those are kept by the minute for an hour.
"""

import time
from collections import defaultdict
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request

from moot.mesh.traffic import MOST_CALLEES, MOST_CALLS, Tally
from moot.protocol.errors import Busy, Forbidden
from moot.server.endpoints import read_json
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.forwarded import ForwardedTasks
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot_gateway.console.agents import Health, health
from moot_gateway.console.endpoints import caller_from, read_query
from moot_gateway.registry.registry import Registry

_MINUTES = 60
_MOST_COUNTS = 3000  # for one agent; beyond it, the oldest minutes go
_MOST_TASKS = 20_000
_MOST_EDGES = 200
_TRIES = 5

Minutes = dict[int, dict[str, Tally]]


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
    cut: bool  # Only the latest tasks from outside were counted.


class TrafficMap:
    """Stores the agents' reports, and serves the map."""

    def __init__(
        self, guard: Guard, registry: Registry, forwarded: ForwardedTasks, database: Database
    ) -> None:
        self._guard, self._registry, self._forwarded = guard, registry, forwarded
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
        edges, cut = await self._from_outside(owner, since)
        if self._guard.is_operator(caller):  # These counts mix the work of all callers.
            edges += await self._between_agents(since)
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

    async def _from_outside(self, owner: str, since: float) -> tuple[list[Edge], bool]:
        rows = await self._forwarded.counts(owner, int(since * 1e6), _MOST_TASKS)
        totals: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        for key, agent, calls, failed in rows:
            if not (who := caller_from(key)).is_agent:  # An agent's are in its own reports.
                _add(totals[who.subject, agent], Tally(calls, failed))
        return _edges(totals, outside=True), sum(row.tasks for row in rows) >= _MOST_TASKS

    async def _between_agents(self, since: float) -> list[Edge]:
        totals: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        for stored in await self._reported.changed(int(since * 1000)):
            for minute, tallies in stored.value.items():
                if minute >= since // 60:
                    for callee, tally in tallies.items():
                        _add(totals[stored.key, callee], tally)
        return _edges(totals, outside=False)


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
