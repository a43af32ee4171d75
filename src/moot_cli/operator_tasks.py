"""Calls the operator's routes for tasks: the gateway's or, with no gateway, each lone agent's."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, TypeVar, get_args

import msgspec
from msgspec.structs import replace
from typer import Option

from moot.protocol.errors import TaskNotFound, UsageError
from moot.server.tasks.models import (
    PATH,
    Outcome,
    OutcomePage,
    Paged,
    SummaryPage,
    TaskDetail,
    TaskSummary,
    Versions,
    task_path,
    with_query,
)
from moot.settings import GATEWAY, unknown_name
from moot.store.listing import StatusFilter, TaskQuery
from moot_cli.access import Access, is_url
from moot_cli.exits import Exit
from moot_cli.options import moment
from moot_cli.output import note
from moot_cli.state import listening

T = TypeVar("T")
P = TypeVar("P", bound=Paged)
STATUSES = [status for status in get_args(StatusFilter) if status]


Status = Annotated[str | None, Option(metavar="STATE", help=f"One of: {', '.join(STATUSES)}.")]
User = Annotated[str | None, Option(metavar="NAME", help="With --all: only this user's tasks.")]
Words = Annotated[
    str | None, Option(metavar="TEXT", help="With --all: only requests that have these words.")
]
Since = Annotated[
    datetime | None,
    Option(parser=moment, metavar="TIME", help="With --all: changed since then, such as 2h."),
]
Until = Annotated[
    datetime | None,
    Option(parser=moment, metavar="TIME", help="With --all: last changed before then."),
]


def query_of(**filters: object) -> TaskQuery:
    """Return the query for the options that were given. Raises UsageError at a bad one."""
    given = {name: value for name, value in filters.items() if value is not None}
    if (status := given.get("status")) is not None and status not in STATUSES:
        raise UsageError(unknown_name("state", str(status), STATUSES))
    try:
        return msgspec.convert(given, TaskQuery)
    except msgspec.ValidationError as error:
        raise UsageError(f"a filter cannot be used: {error}") from None


def selection(task_id: str | None, everyone: bool, **filters: object) -> TaskQuery:
    """Return the query of a command that takes either a task's id, or --all and filters."""
    if everyone == (task_id is not None):
        raise UsageError("give either a task's ID or --all")
    if not everyone:
        require_all(**filters)
    return query_of(id=task_id, **filters)


def require_all(**filters: object) -> None:
    if given := [name for name, value in filters.items() if value is not None]:
        raise UsageError(f"--{given[0]} needs --all")


class OperatorTasks:
    """Pages through a query, and remembers the agents for which the result may be incomplete."""

    def __init__(self, access: Access, agent: str | None = None) -> None:
        self._access = access
        self._name = "" if is_url(agent) else agent or ""
        is_alone = not access.gateway and GATEWAY not in (local := listening(access.state))
        is_direct = is_url(agent) or (is_alone and agent in local)
        self._urls = [access.url_of(agent)] if is_direct else access.admin_urls()
        self._unreachable: set[str] = set()
        self._indexing: set[str] = set()

    async def tasks(self, query: TaskQuery, most: int) -> list[TaskSummary]:
        """Return the first `most` tasks that pass."""
        found: list[TaskSummary] = []
        for url in self._urls:
            enough = len(found) + most
            async for page in self._pages(
                url, "", replace(query, limit=min(most, 100)), SummaryPage
            ):
                found += page.tasks
                if len(found) >= enough:
                    break
        return sorted(found, key=lambda task: task.position, reverse=True)[:most]

    async def act(self, verb: str, query: TaskQuery) -> AsyncIterator[Outcome]:
        """Post `query` to /admin/tasks/VERB, a page at a time, and yield each task's outcome."""
        missing = 0
        for url in self._urls:
            try:
                async for page in self._pages(url, verb, query, OutcomePage):
                    for outcome in page.outcomes:
                        yield outcome
            except TaskNotFound:
                if (missing := missing + 1) == len(self._urls):
                    raise

    async def read(self, task_id: str) -> TaskDetail:
        path = with_query(task_path(task_id, "detail"), TaskQuery(agent=self._name))
        return await self._access.request("GET", path, TaskDetail, url=self._urls[0])

    async def post(self, task_id: str, verb: str, body: object, kind: type[T]) -> T:
        """Post to /admin/tasks/ID/VERB, at whichever service has the task."""
        path = with_query(task_path(task_id, verb), TaskQuery(agent=self._name))
        for url in self._urls:
            with suppress(TaskNotFound):
                return await self._access.request("POST", path, kind, body, url=url)
        raise TaskNotFound

    async def versions(self) -> Versions:
        found = Versions([], [])
        for url in self._urls:
            each = await self._access.request("GET", f"{PATH}/versions", Versions, url=url)
            found = Versions(found.counts + each.counts, found.unreachable + each.unreachable)
        return found

    def finish(self) -> Exit:
        """Say what may be missing, and return the exit code for that."""
        if self._indexing:
            names = ", ".join(sorted(self._indexing))
            note(f"Older tasks of {names} are still being indexed by word.", style="yellow")
        if self._unreachable:
            names = ", ".join(sorted(self._unreachable))
            note(f"No answer from {names}: tasks there may be missing or stale.", style="yellow")
        return Exit.IO if self._unreachable else Exit.DONE

    async def _pages(
        self, url: str, verb: str, query: TaskQuery, kind: type[P]
    ) -> AsyncIterator[P]:
        query = replace(query, agent=self._name)
        while True:
            if verb:
                page = await self._access.request("POST", f"{PATH}/{verb}", kind, query, url=url)
            else:
                page = await self._access.request("GET", with_query(PATH, query), kind, url=url)
            self._unreachable.update(page.unreachable)
            self._indexing.update(page.indexing)
            yield page
            if not page.next:
                return
            query = replace(query, cursor=page.next)
