"""Merges the agents' pages of tasks into one list.

The gateway's own record stands in only for other vendors' agents, and for those that do not answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moot._utils.clock import micros, moment_of
from moot.protocol.lifecycle import ENDED
from moot.server.tasks.models import (
    PATH,
    SummaryPage,
    TallyQuery,
    TaskSummary,
    Versions,
    with_query,
)
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.store.listing import MOST_TALLIED, OwnerTally, TaskQuery
from moot.store.paging import page_token
from moot.trust.callers import Caller, owner_as_caller
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import AgentStores

Visible = Callable[[str], bool]


class AgentTally(NamedTuple):
    agent: str
    tally: OwnerTally


def callers_own(caller: Caller, query: TaskQuery) -> TaskQuery:
    """Narrow a query to a caller's tasks, and to the questions of those sent on its behalf."""
    is_user = not (caller.is_agent or caller.on_behalf_of)
    return replace(query, owner=caller.owner, sent_for=caller.name if is_user else "")


class TaskDirectory:
    """Answers for the tasks of every agent.

    Attributes:
        failing: The other vendors' agents whose tasks could not be polled the last time.
    """

    def __init__(self, registry: Registry, stores: AgentStores, forwarded: ForwardedTasks) -> None:
        self._registry, self._forwarded = registry, forwarded
        self.stores = stores
        self.failing: set[str] = set()

    async def page(self, query: TaskQuery, visible: Visible = bool) -> SummaryPage:
        """Return a page of the tasks at the agents that `visible` accepts."""
        query.start(), query.searched_words()  # A bad query must not look like an outage.
        agents = self._agents(query.agent, visible)
        own = [agent for agent in agents if not agent.is_external]
        answers, unreachable = await self.stores.ask_all(own, with_query(PATH, query), SummaryPage)
        # An agent answers for itself alone, whatever its reply says.
        tasks = [replace(t, agent=a.agent, store=a.store) for a in answers for t in a.value.tasks]
        total = sum(each.value.total for each in answers)
        answered = {(each.agent, each.store) for each in answers}
        answering = {each.agent for each in answers}
        unreachable |= {
            agent.name
            for agent in agents
            if agent.is_external and (not agent.is_live or agent.name in self.failing)
        }
        for name in await self._recorded(query.agent, visible):
            if name in unreachable or name not in answering:
                skipped = {store for agent, store in answered if agent == name}
                known, count = await self._forwarded.select(name, query, skipped)
                is_down = name in unreachable or name not in self._registry.agents
                tasks += [_summary(each, is_down) for each in known]
                total += count
        # Copies of one store can both be running.
        tasks = list({(task.agent, task.id): task for task in reversed(tasks)}.values())
        tasks.sort(key=lambda task: task.position, reverse=True)
        page = tasks[: query.limit]
        has_more = len(tasks) > len(page) or any(each.value.next for each in answers)
        return SummaryPage(
            tasks=page,
            next=page_token(*page[-1].position) if page and has_more else "",
            total=total,
            unreachable=sorted(unreachable),
            indexing=sorted({each.agent for each in answers if each.value.indexing}),
        )

    async def versions(self) -> Versions:
        own = [agent for agent in self._agents("", bool) if not agent.is_external]
        answers, unreachable = await self.stores.ask_all(own, f"{PATH}/versions", Versions)
        counts = [replace(row, agent=each.agent) for each in answers for row in each.value.counts]
        return Versions(sorted(counts, key=msgspec.structs.astuple), sorted(unreachable))

    async def tally(self, query: TallyQuery, visible: Visible) -> list[AgentTally]:
        """Count the tasks that changed lately, by agent and owner."""
        own = [agent for agent in self._agents("", visible) if not agent.is_external]
        path = with_query(f"{PATH}/tally", query)
        answers, _ = await self.stores.ask_all(own, path, list[OwnerTally])
        tallies = [AgentTally(each.agent, row) for each in answers for row in each.value]
        for name in set(await self._recorded("", visible)) - {each.agent for each in answers}:
            rows = await self._forwarded.tally(name, query.owner, micros(query.since), MOST_TALLIED)
            tallies += [AgentTally(name, row) for row in rows]
        return tallies

    def _agents(self, name: str, visible: Visible) -> list[RegisteredAgent]:
        agents = self._registry.agents
        return [agents[e] for e in ([name] if name else agents) if e in agents and visible(e)]

    async def _recorded(self, name: str, visible: Visible) -> list[str]:
        return list(filter(visible, [name] if name else await self._forwarded.agents()))


def _summary(known: Forwarded, is_down: bool) -> TaskSummary:
    return TaskSummary(
        id=known.id,
        agent=known.agent,
        context_id=known.context_id,
        owner=known.owner,
        user=owner_as_caller(known.owner).user,
        title=known.route.title,
        state=known.state,
        updated=moment_of(known.updated_at),
        order=known.updated_at,
        problem=known.route.problem,
        store=known.route.store.partition("@")[0],
        stale=is_down and known.state not in ENDED,
    )
