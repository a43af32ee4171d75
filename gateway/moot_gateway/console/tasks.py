"""Lists tasks for the console. An operator sees those of every caller."""

from datetime import datetime
from functools import partial
from typing import Annotated, Any, cast

from msgspec import Meta, Struct
from starlette.requests import Request

from moot.protocol.types import TaskState
from moot.server.tasks.models import TaskSummary
from moot.store.listing import Moment, StatusFilter, TaskQuery, Text
from moot.trust.callers import Caller, owner_as_caller
from moot.trust.guard import Guard
from moot_gateway.console.endpoints import read_query
from moot_gateway.tasks.directory import TaskDirectory, callers_own


class ConsoleQuery(Struct):
    """The filters and the page that the list of tasks is asked for."""

    id: Text = ""  # a task's or a context's
    agent: Text = ""
    state: TaskState = TaskState.UNSPECIFIED
    status: StatusFilter = ""  # Unlike `state`, it can also be "held" or "suspended".
    user: Text = ""
    words: Text = ""
    since: Moment | None = None
    until: Moment | None = None
    mine: bool = False
    page: Text = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 25


class TaskRow(Struct, rename="camel"):
    """One row of the list of tasks. `TaskSummary` explains the fields."""

    id: str
    agent: str
    title: str
    caller: str
    user: str
    mine: bool
    context_id: str
    state: TaskState
    updated: datetime
    stale: bool
    pause: str
    waits_for: str
    waiting: dict[str, Any]
    advice: str


class TaskRowPage(Struct):
    """One page of the list of tasks."""

    tasks: list[TaskRow]
    next: str
    total: int
    unreachable: list[str]
    indexing: list[str]


class TasksApi:
    """Serves the list of tasks."""

    def __init__(self, guard: Guard, directory: TaskDirectory) -> None:
        self._guard, self._directory = guard, directory

    async def page(self, caller: Caller, request: Request) -> TaskRowPage:
        asked = read_query(request, ConsoleQuery)
        state = "" if asked.state is TaskState.UNSPECIFIED else asked.state.label
        query = TaskQuery(
            id=asked.id,
            context=asked.id,
            agent=asked.agent,
            status=asked.status or cast(StatusFilter, state),
            user=asked.user,
            words=asked.words,
            since=asked.since,
            until=asked.until,
            cursor=asked.page,
            limit=asked.limit,
            count=True,
        )
        is_operator = self._guard.is_named_operator(caller)
        if asked.mine or not is_operator:
            query = callers_own(caller, query)
        page = await self._directory.page(query, partial(self._guard.allows, caller))
        rows = [_row(task, caller, is_operator) for task in page.tasks]
        return TaskRowPage(rows, page.next, page.total, page.unreachable, page.indexing)


def _row(task: TaskSummary, caller: Caller, is_operator: bool) -> TaskRow:
    return TaskRow(
        task.id,
        task.agent,
        task.title,
        str(owner_as_caller(task.owner)),
        task.user,
        task.owner == caller.owner or not is_operator,
        task.context_id,
        task.state,
        task.updated,
        task.stale,
        task.pause,
        task.waits_for,
        task.waiting,
        task.advice if is_operator else "",  # It can hold a step's values.
    )
