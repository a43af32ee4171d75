"""Serves /admin/tasks, which is the same at an agent and at a gateway.

An act takes the filters of the list, and is done to one page of it. The reply has the next cursor.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot.protocol.codec import invalid
from moot.protocol.errors import A2AError, TaskNotFound, Unavailable
from moot.protocol.types import Task
from moot.runtime.replay.records import Decision
from moot.server.audit import OK, AuditEntry, clip
from moot.server.endpoints import call_of, endpoint, operator_of, read_json, read_query
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.tasks.models import (
    PATH,
    Outcome,
    OutcomePage,
    Resumption,
    SummaryPage,
    TaskDetail,
    TaskSummary,
    Versions,
)
from moot.store.listing import TaskQuery
from moot.trust.callers import Proof

_LARGEST_QUERY = 64 * 1024
_WAITING = "waiting."  # begins the cursor of a cancel that is still at the tasks that wait


class TaskSource(Protocol):
    """The tasks of one agent, or of a whole mesh."""

    async def page(self, query: TaskQuery) -> SummaryPage: ...

    async def read(self, task: TaskSummary, reader: Proof | None = None) -> Task: ...

    async def cancel(self, task: TaskSummary) -> Outcome: ...

    async def resume(self, task: TaskSummary, decision: Decision | None) -> Outcome: ...

    async def versions(self) -> Versions: ...


class OperatorApi:
    def __init__(self, source: TaskSource, pipeline: RequestPipeline) -> None:
        self._source, self._pipeline = source, pipeline

    def routes(self) -> list[BaseRoute]:
        return [
            Route(PATH, endpoint(self._list)),
            Route(f"{PATH}/versions", endpoint(self._versions)),
            Route(f"{PATH}/cancel", endpoint(self._cancel), methods=["POST"]),
            Route(f"{PATH}/resume", endpoint(self._resume), methods=["POST"]),
            Route(f"{PATH}/{{task}}/detail", endpoint(self._read)),
        ]

    async def _list(self, request: Request) -> SummaryPage:
        await operator_of(self._pipeline, request, named=True)
        page = await self._source.page(read_query(request, TaskQuery))
        self._audit(request, "list tasks")
        return page

    async def _versions(self, request: Request) -> Versions:
        await operator_of(self._pipeline, request)
        return await self._source.versions()

    async def _read(self, request: Request) -> TaskDetail:
        await operator_of(self._pipeline, request, named=True)
        task_id = task_id_of(request, self._pipeline.settings.max_id_length)
        query = TaskQuery(id=task_id, agent=read_query(request, TaskQuery).agent)
        (summary,) = (await select(self._source, query)).tasks
        call = call_of(request)
        task = self._pipeline.shown(call, await self._source.read(summary, call.proof))
        self._audit(request, "read task", summary)
        return TaskDetail(summary, task)

    async def _cancel(self, request: Request) -> OutcomePage:
        await operator_of(self._pipeline, request, named=True)
        query = await read_json(request, TaskQuery, _LARGEST_QUERY)
        if replace(query, cursor="", limit=1, count=False) == TaskQuery(limit=1):
            raise invalid("status", "give a filter; to cancel everything, give `unfinished`")
        if not (query.id or query.status):
            query.status = "unfinished"
        cancel = partial(self.act, request, "cancel task", action=self._source.cancel)
        is_past_waiting = query.cursor and not query.cursor.startswith(_WAITING)
        if query.id or query.status != "unfinished" or is_past_waiting:
            return await cancel(query)
        # Those that wait go first, or they would start as the others free their keys and places.
        cursor = query.cursor.removeprefix(_WAITING)
        waiting = await cancel(replace(query, status="submitted", cursor=cursor))
        if waiting.next:
            return replace(waiting, next=_WAITING + waiting.next)
        begun = await cancel(replace(query, cursor=""))
        return replace(begun, outcomes=waiting.outcomes + begun.outcomes)

    async def _resume(self, request: Request) -> OutcomePage:
        await operator_of(self._pipeline, request, named=True)
        asked = await read_json(request, Resumption, _LARGEST_QUERY)
        query = TaskQuery(**{name: getattr(asked, name) for name in TaskQuery.__struct_fields__})
        if not (query.id or query.status):
            query.status = "stranded"

        async def resume(task: TaskSummary) -> Outcome:
            return await self._source.resume(task, asked.decision)

        return await self.act(request, "resume task", query, resume, asked.decision or "")

    async def act(
        self,
        request: Request,
        event: str,
        query: TaskQuery,
        action: Callable[[TaskSummary], Awaitable[Outcome]],
        detail: str = "",
    ) -> OutcomePage:
        """Do `action` to each task on one page of a query, and audit each as `event`.

        The request must have been admitted as an operator's.
        """

        async def attempt(task: TaskSummary) -> Outcome:
            try:
                outcome = await action(task)
            except A2AError as error:
                outcome = Outcome(task, str(error))
            self._audit(request, event, task, detail, outcome.refusal)
            return outcome

        page = await select(self._source, query)
        # An operator who hangs up must not leave an act done but out of the trail.
        outcomes = await asyncio.shield(asyncio.gather(*map(attempt, page.tasks)))
        if self._pipeline.audit and not call_of(request).proof.forwarded:
            await self._pipeline.audit.flush()
        return OutcomePage(
            outcomes=outcomes, next=page.next, unreachable=page.unreachable, indexing=page.indexing
        )

    def _audit(
        self,
        request: Request,
        event: str,
        task: TaskSummary | None = None,
        detail: str = "",
        refusal: str = "",
    ) -> None:
        audit, call = self._pipeline.audit, call_of(request)
        if audit is None or call.proof.forwarded:  # The gateway records those.
            return
        entry = AuditEntry(time.time(), audit.service, event, "NOT_DONE" if refusal else OK)
        entry.caller, entry.credential = clip(call.caller.name), clip(call.proof.credential)
        entry.detail = clip(refusal or detail)
        if task:
            entry.agent, entry.task = clip(task.agent), clip(task.id)
        audit.add(entry, is_read=request.method == "GET")


async def select(source: TaskSource, query: TaskQuery) -> SummaryPage:
    """Return one page of a query. An id must name exactly one task."""
    page = await source.page(query)
    if not query.id or query.context:
        return page
    if page.tasks[1:]:
        raise invalid("agent", "several agents have a task with this id; name one")
    if page.tasks:
        return replace(page, unreachable=[])
    if page.unreachable:
        names = ", ".join(page.unreachable[:10])
        raise Unavailable(f"No agent that answered has this task; these did not: {names}")
    raise TaskNotFound
