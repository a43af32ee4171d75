"""Records the tasks that a gateway passed on: whose they are, and where they are served."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.types import ListTasksRequest, TaskState
from moot.store.database import Database
from moot.store.paging import page_arguments, page_size, page_token


class Route(msgspec.Struct, omit_defaults=True):
    """Where a forwarded task is served, with what a list shows of it."""

    store: str = ""
    trace_id: str = ""
    title: str = ""  # how its first message begins, so that a list need ask no agent


class Forwarded(NamedTuple):
    """The gateway's record of one task."""

    id: str
    agent: str
    owner: str
    context_id: str
    state: TaskState  # as last seen
    updated_at: int
    route: Route

    @classmethod
    def read(cls, row: Sequence[Any]) -> "Forwarded":
        route = msgspec.json.decode(row[6], type=Route)
        return cls(row[0], row[1], row[2], row[3], TaskState[row[4]], row[5], route)


class TaskCount(NamedTuple):
    """How many tasks one caller has at one agent, and how many of them failed."""

    owner: str
    agent: str
    tasks: int
    failed: int


class ForwardedTasks:
    """Reads and writes the record. In every query, an empty `agent` stands for any agent."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, task: Forwarded) -> bool:
        """Record a task or its new state. Return False if the task is another caller's."""
        values = {**task._asdict(), "state": task.state.name, "route": dumps(task.route)}
        return bool(await self._database.write(("put_forwarded", values)))

    async def get(self, task_id: str) -> list[Forwarded]:
        """Return the tasks with this id. External agents may use the same ids as each other."""
        return await self._read("get_forwarded", id=task_id)

    async def owned(self, owner: str, agent: str, task_id: str) -> Forwarded | None:
        found = await self.get(task_id)
        return next((t for t in found if t.owner == owner and agent in ("", t.agent)), None)

    async def latest(self, owner: str, agent: str, context_id: str, limit: int) -> list[Forwarded]:
        """Return a context's tasks, newest first."""
        values = {**page_arguments(ListTasksRequest(context_id)), "limit": limit}
        return await self._read("list_forwarded_in_context", owner=owner, agent=agent, **values)

    async def unfinished(self, owner: str, agent: str, limit: int) -> list[Forwarded]:
        return await self._read("list_open_forwarded", owner=owner, agent=agent, limit=limit)

    async def page(
        self, owner: str, agent: str, request: ListTasksRequest
    ) -> tuple[list[Forwarded], str, int]:
        """Return a page, the next page's token, and the total."""
        values = {"owner": owner, "agent": agent, **page_arguments(request)}
        where = "_in_context" if request.context_id else ""
        counted = where or ("_since" if values["since"] else "")
        return await self._page(
            f"list_forwarded{where}", f"count_forwarded{counted}", request, values
        )

    async def search(
        self, owner: str, agent: str, id: str, request: ListTasksRequest
    ) -> tuple[list[Forwarded], str, int]:
        """Return a page as `page` does, where an empty `owner` stands for every caller.

        An `id` that is not empty keeps only the task, or the context's tasks, with that id.
        """
        if owner and not id:
            return await self.page(owner, agent, request)
        values = {"owner": owner, "agent": agent, "id": id, **page_arguments(request)}
        which = "forwarded_by_id" if id else "all_forwarded"
        return await self._page(f"list_{which}", f"count_{which}", request, values)

    async def counts(self, owner: str, since: int, limit: int) -> list[TaskCount]:
        """Count the latest `limit` tasks that changed since a time, by owner and agent.

        `since` is in microseconds, and an empty `owner` stands for every caller.
        """
        name = "tally_forwarded" if owner else "tally_all_forwarded"
        rows = await self._database.read(name, owner=owner, since=since, limit=limit)
        return [TaskCount(*row) for row in rows]

    async def last_activity(self, agent: str, since: int, *, except_owner: str) -> int:
        """Return when one of an agent's tasks last changed, or 0 if none did after `since`.

        Both times are in microseconds. The tasks of `except_owner` are left out.
        """
        ((latest,),) = await self._database.read(
            "get_last_activity", agent=agent, since=since, owner=except_owner
        )
        return int(latest or 0)

    async def forget(self, task: Forwarded) -> None:
        await self._database.write(("delete_forwarded", task._asdict()))

    async def expire(self, before: int) -> None:
        while await self._database.write(("expire_forwarded", {"before": before})):
            pass

    async def _page(
        self, listing: str, counting: str, request: ListTasksRequest, values: dict[str, Any]
    ) -> tuple[list[Forwarded], str, int]:
        rows = await self._read(listing, **values)
        ((total,),) = await self._database.read(counting, **values)
        page = rows[: page_size(request)]
        more = len(rows) > len(page)
        return page, page_token(page[-1].updated_at, page[-1].id) if more else "", total

    async def _read(self, name: str, **values: Any) -> list[Forwarded]:
        return [Forwarded.read(row) for row in await self._database.read(name, **values)]
