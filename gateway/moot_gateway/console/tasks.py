"""Lists the tasks that went through the gateway. An operator sees those of every caller."""

import asyncio
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from moot._utils.clock import moment_of
from moot.protocol.errors import A2AError, TaskNotFound, Unavailable
from moot.protocol.lifecycle import ENDED
from moot.protocol.types import GetTaskRequest, ListTasksRequest, TaskState
from moot.server.service import CallContext
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot_gateway.console.endpoints import caller_from, read_query
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.registry import Registry

_AGENT_TIMEOUT = 1.0  # seconds that a page waits for any one agent


class TaskQuery(Struct):
    """The filters and the page that the list of tasks is asked for."""

    id: str = ""  # a task's or a context's
    agent: str = ""
    state: TaskState = TaskState.UNSPECIFIED
    mine: bool = False
    page: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 25


class TaskSummary(Struct, rename="camel"):
    """One row of the list of tasks."""

    id: str
    agent: str
    title: str
    caller: str
    mine: bool
    context_id: str
    state: TaskState
    updated: datetime
    stale: bool  # Its agent did not answer, so the state is the one last seen.


class TaskSummaryPage(Struct):
    """One page of the list of tasks."""

    tasks: list[TaskSummary]
    next: str
    total: int


class TasksApi:
    """Serves the list of tasks, and asks the agents of unfinished ones for their states."""

    def __init__(
        self,
        guard: Guard,
        registry: Registry,
        forwarded: ForwardedTasks,
        forwarders: ForwarderFactory,
    ) -> None:
        self._guard, self._registry, self._forwarded = guard, registry, forwarded
        self._forwarders = forwarders

    async def page(self, caller: Caller, request: Request) -> TaskSummaryPage:
        query = read_query(request, TaskQuery)
        everyone = self._guard.is_named_operator(caller) and not query.mine
        known, token, total = await self._forwarded.search(
            "" if everyone else caller.owner,
            query.agent,
            query.id,
            ListTasksRequest("", query.state, query.limit, query.page),
        )
        rows = await asyncio.gather(*(self._row(caller, each) for each in known))
        kept = [row for row in rows if row and query.state in (TaskState.UNSPECIFIED, row.state)]
        return TaskSummaryPage(kept, token, total - len(rows) + len(kept))

    async def _row(self, caller: Caller, known: Forwarded) -> TaskSummary | None:
        if not self._guard.allows(caller, known.agent):
            return None
        mine = known.owner == caller.owner
        owner = caller if mine else replace(caller_from(known.owner), scopes=caller.scopes)
        row = TaskSummary(
            known.id,
            known.agent,
            known.route.title,
            str(owner),
            mine,
            known.context_id,
            known.state,
            moment_of(known.updated_at),
            stale=known.state not in ENDED,
        )
        if row.stale:
            try:
                row.state, row.stale = await self._state(known, owner), False
            except TaskNotFound:
                return None
            except (A2AError, TimeoutError):
                pass
        return row

    async def _state(self, known: Forwarded, owner: Caller) -> TaskState:
        """A task goes on when its caller stops watching. Looking at it also mends the record."""
        if (agent := self._registry.live(known.agent)) is None:
            raise Unavailable
        call = CallContext("", {}, agent=known.agent, caller=owner)
        async with asyncio.timeout(_AGENT_TIMEOUT):
            task = await self._forwarders.for_agent(agent).get_task(
                call, GetTaskRequest(known.id, 0)
            )
        return task.status.state
