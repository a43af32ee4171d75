"""Records the tasks that a gateway passed on: whose they are, and where they are served."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from moot._utils.clock import micros
from moot.protocol.codec import dumps
from moot.protocol.types import ListTasksRequest, TaskState
from moot.store.database import Database
from moot.store.listing import MOST_COUNTED, OwnerTally, TaskQuery
from moot.store.paging import page_arguments
from moot.store.request_index import words_of
from moot.trust.callers import owner_as_caller


class Route(msgspec.Struct, omit_defaults=True):
    """Where a forwarded task is served, with what a list shows of it."""

    store: str = ""
    trace_id: str = ""
    title: str = ""  # how its first message begins, so that a list need ask no agent
    problem: str = ""  # why it failed or was rejected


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


class ForwardedTasks:
    """Reads and writes the record."""

    BATCH = 500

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

    async def agents(self) -> list[str]:
        """Return the name of each agent that has a task on record."""
        return [name for (name,) in await self._database.read("list_forwarded_agents")]

    async def unfinished(self, agent: str, after: str) -> list[Forwarded]:
        """Return an agent's next BATCH unfinished tasks, in the order of their ids."""
        return await self._read("list_open_forwarded", agent=agent, after=after, limit=self.BATCH)

    async def select(
        self, agent: str, query: TaskQuery, skipped_stores: Collection[str]
    ) -> tuple[list[Forwarded], int]:
        """Return one more than a page of an agent's tasks and, if it is asked for, their total."""
        page = await self._select(agent, query, skipped_stores, query.limit + 1)
        if not query.count:
            return page, 0
        whole = replace(query, cursor="")
        others = query.id, query.context, query.user, query.words, query.since, query.until
        if any(others) or query.needs_store or skipped_stores:
            return page, len(await self._select(agent, whole, skipped_stores, MOST_COUNTED))
        rows = await self._database.read("count_forwarded", agent=agent, owner=query.owner)
        return page, sum(count for state, count in rows if TaskState[state] in query.states)

    async def _select(
        self, agent: str, query: TaskQuery, skipped_stores: Collection[str], limit: int
    ) -> list[Forwarded]:
        """The record has only a task's title, so that is where words are looked for."""
        words, (before, before_id) = set(query.searched_words()), query.start()
        name = "select_forwarded_by_id" if query.id or query.context else "select_forwarded"
        values = {
            "agent": agent,
            "id": query.id,
            "context": query.context,
            "owner": query.owner,
            "states": " ".join(state.name for state in query.states),
            "since": micros(query.since) if query.since else 0,
            "limit": self.BATCH if words or query.user or skipped_stores else limit,
        }
        found: list[Forwarded] = []
        while len(found) < limit and not query.needs_store:
            batch = await self._read(name, before=before, before_id=before_id, **values)
            found += [
                known
                for known in batch
                if known.route.store.partition("@")[0] not in skipped_stores
                and (not query.user or query.user == owner_as_caller(known.owner).user)
                and words <= set(words_of(known.route.title))
            ]
            if len(batch) != values["limit"]:
                break
            before, before_id = batch[-1].updated_at, batch[-1].id
            await asyncio.sleep(0)  # SQLite's reads do not yield.
        return found[:limit]

    async def tally(self, agent: str, owner: str, since: int, limit: int) -> list[OwnerTally]:
        """Count an agent's latest `limit` tasks that changed since a time, in microseconds."""
        values = {"agent": agent, "owner": owner, "since": since, "limit": limit}
        return [OwnerTally(*row) for row in await self._database.read("tally_forwarded", **values)]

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

    async def _read(self, name: str, **values: Any) -> list[Forwarded]:
        return [Forwarded.read(row) for row in await self._database.read(name, **values)]
