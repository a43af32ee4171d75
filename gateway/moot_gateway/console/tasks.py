"""Pages of the tasks that went through the gateway: an operator's has everyone's."""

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
from moot.store.forwarded import Forwarded
from moot.trust.callers import Caller
from moot_gateway.console.routes import caller_from, read_query
from moot_gateway.proxy.forwarder import forwarder
from moot_gateway.state import Gateway

_LOOK = 1.0  # seconds that a page waits for any one agent


class Wanted(Struct):
    id: str = ""  # a task's or a context's
    agent: str = ""
    state: TaskState = TaskState.UNSPECIFIED
    mine: bool = False
    page: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 25


class Row(Struct, rename="camel"):
    id: str
    agent: str
    title: str
    caller: str
    mine: bool
    context_id: str
    state: TaskState
    updated: datetime
    stale: bool  # Its agent did not answer, so the state is the one last seen.


class Page(Struct):
    tasks: list[Row]
    next: str
    total: int


class Tasks:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._guard = gateway, gateway.keys.guard

    async def page(self, caller: Caller, request: Request) -> Page:
        wanted = read_query(request, Wanted)
        everyone = self._guard.is_named_operator(caller) and not wanted.mine
        known, token, total = await self._gateway.ledger.search(
            "" if everyone else caller.owner,
            wanted.agent,
            wanted.id,
            ListTasksRequest("", wanted.state, wanted.limit, wanted.page),
        )
        rows = await asyncio.gather(*(self._row(caller, each) for each in known))
        kept = [row for row in rows if row and wanted.state in (TaskState.UNSPECIFIED, row.state)]
        return Page(kept, token, total - len(rows) + len(kept))

    async def _row(self, caller: Caller, known: Forwarded) -> Row | None:
        if not self._guard.allows(caller, known.agent):
            return None
        mine = known.owner == caller.owner
        owner = caller if mine else replace(caller_from(known.owner), scopes=caller.scopes)
        row = Row(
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
        if (entry := self._gateway.registry.live(known.agent)) is None:
            raise Unavailable
        call = CallContext("", {}, agent=known.agent, caller=owner)
        async with asyncio.timeout(_LOOK):
            task = await forwarder(self._gateway, entry).get_task(call, GetTaskRequest(known.id, 0))
        return task.status.state
