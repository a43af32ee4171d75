"""One agent's tasks: each an append-only log of events, numbered from 1."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any, NamedTuple

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.errors import TaskNotFound
from moot.protocol.types import (
    Event,
    ListTasksRequest,
    Message,
    StatusUpdate,
    Task,
    TaskState,
    WireModel,
)
from moot.settings import Settings
from moot.store.database import Database, Rows, Statement
from moot.store.files.inline import emptied, involves_files, is_packed, pack, unpack
from moot.store.files.objects import ContentMissing
from moot.store.files.store import FileStore
from moot.store.paging import page_arguments, page_size, page_token
from moot.store.records import PutRecord
from moot.store.usage import UsageStore


class _Outline(WireModel):
    task: Task | None = None
    message: Message | None = None
    status_update: StatusUpdate | None = None


_decode_outline = msgspec.json.Decoder(list[_Outline]).decode
_decode_events = msgspec.json.Decoder(list[Event]).decode
_PAGE_BYTES = 64 * 1024

UNDO_OWED, UNDO_DONE = 1, 2


def _without_artifacts(body: bytes) -> list[Event]:
    """They are most of a long log, so they are not even decoded."""
    return [
        Event(each.task, each.message, each.status_update)
        for each in _decode_outline(body)
        if each.task or each.message or each.status_update
    ]


class TaskRow(NamedTuple):
    id: str
    owner: str
    context_id: str
    state: TaskState
    seq: int
    fence: int
    crashes: int
    origin: bytes
    version: str = ""  # The migration of format 2 explains these four.
    parked: str | None = None
    strikes: int = 0
    undo: int = 0

    @classmethod
    def read(cls, row: Sequence[Any]) -> "TaskRow":
        return cls(row[0], row[1], row[2], TaskState[row[3]], *row[4:])


class Status(msgspec.Struct):
    """What a task's row says of its latest status."""

    state: TaskState
    updated_at: int
    worker: str | None  # "" while queued; None when waiting or ended


class Listed(NamedTuple):
    ids: list[str]
    next_page_token: str
    total: int


class Tasks:
    def __init__(self, database: Database, agent: str, files: FileStore | None = None) -> None:
        self.database = database
        self.files = files or FileStore(database, agent, Settings())
        self.agent = agent
        self.usage = UsageStore(database, agent)

    async def create(
        self,
        row: TaskRow,
        message_key: str | None,
        status: Status,
        body: bytes,
        also: Sequence[Statement] = (),
        user: str = "",
        *,
        is_delegated: bool = False,
    ) -> bool:
        """Store a task with its first events. False if `message_key` has a task already."""
        if involves_files(body, also):
            body, also = await pack(self.files, row.id, body, also)
        values = {
            "id": row.id,
            "agent": self.agent,
            "owner": row.owner,
            "context_id": row.context_id,
            "message_key": message_key,
            "state": status.state.name,
            "updated_at": status.updated_at,
            "seq": row.seq,
            "worker": status.worker,
            "origin": row.origin,
            "version": row.version,
            "user_name": user,
            "body": body,
        }
        also = [self.usage.count_task(user, status.updated_at, is_delegated=is_delegated), *also]
        return bool(
            await self.database.write(("create_task", values), ("add_events", values), *also)
        )

    def append(
        self,
        task_id: str,
        fence: int,
        seq: int,
        status: Status | None,
        body: bytes | None,
        also: Sequence[Statement] = (),
    ) -> asyncio.Future[Rows]:
        """The owner's write, which ends at position `seq`. No rows mean that the fence moved on."""
        if not involves_files(body, also):
            return self._append(task_id, fence, seq, status, body, also)

        async def pack_and_append() -> Rows:
            packed, statements = await pack(self.files, task_id, body or b"", also)
            return await self._append(task_id, fence, seq, status, packed or None, statements)

        return asyncio.ensure_future(pack_and_append())

    def _append(
        self,
        task_id: str,
        fence: int,
        seq: int,
        status: Status | None,
        body: bytes | None,
        also: Sequence[Statement],
    ) -> asyncio.Future[Rows]:
        if status is None and body is None and len(also) == 1 and isinstance(also[0], PutRecord):
            return self.database.write(also[0].fenced(fence), task_id=task_id)
        values: dict[str, Any] = {"id": task_id, "fence": fence, "seq": seq, "body": body}
        if status is not None:
            values.update(
                state=status.state.name, updated_at=status.updated_at, worker=status.worker
            )
        statements = [("extend_task" if status is None else "advance_task", values)]
        if body is not None:
            statements.append(("add_events", values))
        return self.database.write(*statements, *also, task_id=task_id)

    async def answer(
        self,
        task_id: str,
        after: int,
        events: list[Event],
        status: Status,
        also: Sequence[Statement] = (),
    ) -> int | None:
        """Take a task that waits at position `after`. Gives the new fence, or None if too late."""
        if involves_files(body := dumps(events), also):
            body, also = await pack(self.files, task_id, body, also)
        values = {
            "id": task_id,
            "after": after,
            "seq": after + len(events),
            "updated_at": status.updated_at,
            "worker": status.worker,
            "body": body,
        }
        statements = (
            ("answer_task", values),
            ("add_events", values),
            ("resume_deliveries", values),
            *also,
        )
        rows = await self.database.write(*statements, task_id=task_id)
        return rows[0][0] if rows else None

    async def cancel(
        self, task_id: str, event: Event, updated_at: int, also: Sequence[Statement] = ()
    ) -> int | None:
        """End a task, whoever runs it. Gives the event's position, or None if it had ended."""
        values = {"id": task_id, "updated_at": updated_at, "body": dumps([event])}
        statements = (
            ("cancel_task", values),
            ("add_last_event", values),
            ("resume_deliveries", values),
        )
        rows = await self.database.write(*statements, *also, task_id=task_id)
        return rows[0][0] if rows else None

    @staticmethod
    def record(task_id: str, key: str, body: bytes) -> Statement:
        return PutRecord.of(task_id, key, body)

    @staticmethod
    def set_origin(task_id: str, origin: bytes) -> Statement:
        return "set_origin", {"id": task_id, "origin": origin}

    @staticmethod
    def set_version(task_id: str, version: str) -> Statement:
        return "set_version", {"id": task_id, "version": version}

    @staticmethod
    def set_undo(task_id: str, undo: int) -> Statement:
        return "set_undo", {"id": task_id, "undo": undo}

    @staticmethod
    def forget_crashes(task_id: str) -> Statement:
        return "forget_crashes", {"id": task_id}

    def clear_suspects(self) -> Statement:
        """The cause of the crashes is found, so the tasks that were beside it may run together."""
        return "clear_suspects", {"agent": self.agent}

    async def request_undo(self, task_id: str) -> None:
        """Queue a cancelled task for its undos, unless it is known to have some already."""
        await self.database.write(("request_undo", {"id": task_id}))

    async def size(self, task_id: str) -> int:
        """Return the bytes in a task's log and records."""
        ((size,),) = await self.database.read("get_task_size", id=task_id)
        return int(size)

    async def log_size(self, task_ids: list[str]) -> int:
        ((size,),) = await self.database.read("get_log_size", ids=dumps(task_ids).decode())
        return int(size)

    async def begun(self, *, ended: bool) -> AsyncIterator[TaskRow]:
        """Yield the tasks that have ended, or those that have begun and have not."""
        after = ""
        while rows := await self.database.read(
            "list_begun", agent=self.agent, after=after, ended=ended
        ):
            for row in rows:
                yield TaskRow.read(row)
            after = rows[-1][0]

    async def get(self, task_id: str) -> TaskRow | None:
        rows = await self.database.read("get_task", id=task_id, agent=self.agent)
        return TaskRow.read(rows[0]) if rows else None

    async def get_by_message(self, message_key: str) -> TaskRow | None:
        rows = await self.database.read("get_task_by_message", message_key=message_key)
        return TaskRow.read(rows[0]) if rows else None

    async def log(self, task_id: str, *, content: bool = True) -> list[Event]:
        """All of a task's events; none if it is gone.

        Without `content`, large inline bytes are empty, so a file that is lost does no harm.
        """
        rows = await self.database.read("get_log", id=task_id)
        bodies = [await self._whole(task_id, body, content) for (body,) in rows]
        return [event for body in bodies for event in _decode_events(body)]

    async def _whole(self, task_id: str, body: bytes, content: bool = True) -> bytes:
        if not content:
            return emptied(body)
        try:
            return await unpack(self.files, body) if is_packed(body) else body
        except ContentMissing:
            if await self.get(task_id) is None:  # It was removed while it was read.
                raise TaskNotFound from None
            raise

    async def logs(
        self, task_ids: list[str], *, artifacts: bool, content: bool = True
    ) -> AsyncIterator[list[Event]]:
        """The logs of those tasks that exist. Short ones share a read; long ones come singly."""
        decode = _decode_events if artifacts else _without_artifacts
        ids, short = dumps(task_ids).decode(), dict[str, list[bytes]]()
        for task_id, body in await self.database.read("get_short_logs", ids=ids, size=_PAGE_BYTES):
            short.setdefault(task_id, []).append(body)
        for task_id in task_ids:
            bodies = short.get(task_id) or [
                body for (body,) in await self.database.read("get_log", id=task_id)
            ]
            if bodies:
                try:
                    bodies = [await self._whole(task_id, body, content) for body in bodies]
                except TaskNotFound:
                    continue
                yield [event for body in bodies for event in decode(body)]

    async def events(self, task_id: str, after: int) -> list[Event]:
        """The next events after a position: a page of bounded size."""
        rows = await self.database.read("get_events", id=task_id, after=after, size=_PAGE_BYTES)
        # A row that is short only because its bytes are in a file ends the page.
        rows = rows[: next((n for n, row in enumerate(rows, 1) if is_packed(row[1])), None)]
        events = [
            event for _, body in rows for event in _decode_events(await self._whole(task_id, body))
        ]
        return events[after - rows[-1][0] :] if rows else []

    async def records(self, task_id: str) -> dict[str, bytes]:
        rows = await self.database.read("get_records", id=task_id)
        return {key: await self._whole(task_id, body) for key, body in rows}

    async def record_keys(self, task_id: str) -> list[str]:
        return [key for (key,) in await self.database.read("get_record_keys", id=task_id)]

    async def get_record(self, task_id: str, key: str) -> bytes | None:
        rows = await self.database.read("get_record", id=task_id, key=key)
        return await self._whole(task_id, rows[0][0]) if rows else None

    async def heads(self, task_ids: Collection[str]) -> dict[str, int]:
        """The last position of each of these tasks that exists."""
        rows = await self.database.read("get_heads", ids=dumps(list(task_ids)).decode())
        return {row[0]: row[1] for row in rows}

    async def page(self, owner: str, request: ListTasksRequest) -> Listed:
        values = {"agent": self.agent, "owner": owner, **page_arguments(request)}
        if request.context_id:
            listing, counting = "list_tasks_in_context", "count_tasks_in_context"
        else:
            listing = "list_tasks_in_state" if values["state"] else "list_tasks"
            counting = "count_tasks_since" if values["since"] else "count_tasks"
        rows = await self.database.read(listing, **values)
        counts = await self.database.read(counting, **values)
        page = rows[: page_size(request)]
        return Listed(
            [task_id for task_id, _ in page],
            page_token(page[-1][1], page[-1][0]) if len(rows) > len(page) else "",
            sum(count for state, count in counts if values["state"] in ("", state)),
        )

    async def ended_in_context(self, owner: str, context_id: str, limit: int) -> list[str]:
        """The latest tasks to have ended in a context, oldest first."""
        rows = await self.database.read(
            "list_ended_in_context",
            agent=self.agent,
            owner=owner,
            context_id=context_id,
            limit=limit,
        )
        return [task_id for (task_id,) in reversed(rows)]

    async def expire(self, before: int) -> None:
        """Remove the tasks that ended before a time, a few to a commit."""
        values = {"agent": self.agent, "before": before, "limit": 200}
        while await self.database.write(("expire_tasks", values)):
            pass
