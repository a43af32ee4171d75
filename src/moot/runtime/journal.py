"""The one way in which a running task writes.

Events and records are buffered and committed in order, one commit at a time, under the run's
fencing number. Followers hear of an event only after its commit. A commit that fails is repeated
unchanged, which is safe even if the first try did reach the disk.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from msgspec import Struct

from moot._utils.clock import micros
from moot.protocol.codec import dumps, loads
from moot.protocol.errors import ParseError, Unavailable
from moot.protocol.lifecycle import ENDED, WAITING, Move, after, pause_of
from moot.protocol.types import (
    Event,
    Message,
    Part,
    Role,
    StatusUpdate,
    TaskState,
    TaskStatus,
    new_id,
)
from moot.runtime.failures import Exhausted
from moot.runtime.feeds import Feed
from moot.settings import Limits
from moot.store.database import Rows, Statement, retry_delay
from moot.store.parking import Parked, Parking
from moot.store.tasks import Status, TaskRow, Tasks
from moot.telemetry import current_task, log_failure

_BREATH = 0.002
_AROUND_DATA = 5  # levels of an event around a part's data


def status_event(
    row: TaskRow,
    state: TaskState,
    parts: list[Part] | None = None,
    metadata: dict[str, Any] | None = None,
    message_metadata: dict[str, Any] | None = None,
) -> tuple[Event, int]:
    """A status update stamped now, and that time in microseconds."""
    now = datetime.now(UTC)
    message = (
        Message(new_id(), Role.AGENT, parts, row.context_id, row.id, message_metadata or {})
        if parts
        else None
    )
    update = StatusUpdate(row.id, row.context_id, TaskStatus(state, message, now), metadata or {})
    return Event(status_update=update), micros(now)


async def halt() -> NoReturn:
    """Stop a handler whose run is over. The pause keeps one that catches this from spinning."""
    await asyncio.sleep(0.05)
    raise asyncio.CancelledError


class _Commit(Struct):
    """What a journal has taken from its buffers, and is storing."""

    events: list[Event]
    body: bytes | None
    statements: list[Statement]
    status: Status | None
    waiters: int
    size: int
    failures: int = 0


class Journal:
    is_dry = False  # Nothing that this run does may reach the store.

    def __init__(
        self,
        tasks: Tasks,
        feed: Feed,
        row: TaskRow,
        worker: str,
        limits: Limits,
        on_end: Callable[[], None],
    ) -> None:
        self.row = row
        self.state = row.state
        self.closed = False  # nothing more may be added
        self.is_released = False
        self._tasks, self._feed, self._worker, self._limits = tasks, feed, worker, limits
        self._on_end: Callable[[], None] | None = on_end
        self._seq = row.seq
        self._events: list[Event] = []
        self._encoded: list[bytes] = []
        self._statements: list[Statement] = []
        self._status: Status | None = None
        self.size = 0  # of the whole task, as counted against max_task_size
        self.pause: dict[str, Any] = {}  # what its status says of a suspension or a hold
        self._unsynced = 0
        self._breathed = 0.0
        self._is_flushing = self._was_refused = False
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []

    def add(self, event: Event) -> None:
        """Add output. A task that has ended, and only runs its undos, shows no more."""
        if not self.closed and self.state not in ENDED:
            self.unpause()
            self._add(event, counted=True)

    def _add(self, event: Event, *, counted: bool) -> None:
        encoded = dumps(event)
        if counted:
            self._check_depth(encoded)
            self.count(len(encoded))
        self._events.append(event)
        self._encoded.append(encoded)
        self._flush_soon()

    def move(
        self,
        move: Move,
        parts: list[Part] | None = None,
        metadata: dict[str, Any] | None = None,
        message_metadata: dict[str, Any] | None = None,
    ) -> None:
        """Add a status update. It ends any pause, and withdraws any open question."""
        if self.closed or self.state in ENDED:
            return
        if self.state in WAITING and move is not Move.ANSWER:
            self.move(Move.ANSWER)
        state = after(self.state, move)
        assert state is not None, f"{move} is not allowed in {self.state}"
        is_progress = move is Move.PROGRESS and bool(parts) and not metadata
        if self.pause:
            metadata = {**dict.fromkeys(self.pause), **(metadata or {})}
        event, stamp = status_event(self.row, state, parts, metadata, message_metadata)
        self._add(event, counted=is_progress)
        self.state, self.pause = (
            state,
            pause_of(metadata) if metadata and move is Move.PROGRESS else {},
        )
        self._status = Status(state, stamp, self._worker)

    def unpause(self) -> None:
        """Say that a task that was suspended or held is at work again."""
        if self.pause:
            self.move(Move.PROGRESS)

    def resume(self) -> None:
        """Say that the open question no longer needs an answer."""
        if self.state in WAITING:
            self.move(Move.ANSWER)

    def release(self) -> None:
        """Let go of a task that has ended, and close."""
        self.is_released = True
        if self._status is not None:
            self._status.worker = None
        else:
            self.also(Parking.release(self.row.id))
        self.close()

    def park(self, reason: Parked, wake_at: int | None) -> None:
        """Let go of a task that has work left, and close."""
        self.also(Parking.park(self.row.id, reason, wake_at))
        self.close()

    def mark_last_chunk(self, artifact_id: str) -> None:
        """Flag an artifact's latest chunk as its last, if that is still to be committed."""
        update = self._events[-1].artifact_update if self._events else None
        if update is not None and update.artifact.artifact_id == artifact_id:
            update.last_chunk = True
            self._encoded[-1] = dumps(self._events[-1])

    def record(self, key: str, value: Any, *, counted: bool = True) -> None:
        body = dumps(value)
        if counted:
            self.count(len(body))
        self.also(Tasks.record(self.row.id, key, body))

    def also(self, statement: Statement) -> None:
        """Commit a statement along with the next events."""
        if not self.closed:
            self._statements.append(statement)
            self._flush_soon()

    async def keep_pace(self) -> None:
        """Hold a handler back only when it is far ahead of the disk, or starves the event loop."""
        if self.closed or self._unsynced > self._limits.max_unsynced:
            await self.sync()
        elif (now := time.monotonic()) - self._breathed > _BREATH:
            if self._breathed:
                await asyncio.sleep(0)
            self._breathed = now

    async def sync(self) -> None:
        """Wait until all that was just added is on disk. Never returns once the run is over."""
        if not self.closed:
            waiter = self._loop.create_future()
            self._waiters.append(waiter)
            self._flush_soon()
            await waiter
        if self.closed:
            await halt()

    def close(self) -> None:
        """Take no more, and end once what was added is on disk."""
        self.closed = True
        self._flush_soon()

    def abandon(self) -> None:
        """Take no more, and drop what is not yet on disk."""
        self.closed = True
        self._end()

    def _check_depth(self, encoded: bytes) -> None:
        """What is nested too deeply could be stored, but no gateway or client would read it."""
        deepest = self._limits.max_nesting + _AROUND_DATA
        if encoded.count(b"{") + encoded.count(b"[") > deepest:
            try:
                loads(encoded, deepest)
            except ParseError:
                raise Exhausted.of("max_nesting", self._limits.max_nesting) from None

    def count(self, size: int) -> None:
        """Count bytes against max_task_size, or raise Exhausted if they do not fit."""
        if self.size + size > self._limits.max_task_size:
            raise Exhausted.of("max_task_size", self._limits.max_task_size)
        self.size += size
        self._unsynced += size

    # These are callbacks, since an asyncio task for each commit would add a tenth to a step's cost.

    def _flush_soon(self) -> None:
        if not self._is_flushing:
            self._is_flushing = True
            self._loop.call_soon(self._flush, context=contextvars.Context())

    def _flush(self) -> None:
        if self._events or self._statements or self._waiters:
            body = b"[%b]" % b",".join(self._encoded) if self._encoded else None
            waiters, size = len(self._waiters), self._unsynced
            commit = _Commit(self._events, body, self._statements, self._status, waiters, size)
            self._events, self._encoded, self._statements, self._status = [], [], [], None
            self._store(commit)
        elif self.closed:
            self._end()
        else:
            self._is_flushing = False

    def _store(self, commit: _Commit) -> None:
        if self._on_end is not None:
            row, seq = self.row, self._seq + len(commit.events)
            write = self._tasks.append(
                row.id, row.fence, seq, commit.status, commit.body, commit.statements
            )
            write.add_done_callback(partial(self._stored, commit))

    def _stored(self, commit: _Commit, write: asyncio.Future[Rows]) -> None:
        error = None if write.cancelled() else write.exception()
        if self._on_end is None:
            return
        if isinstance(error, Unavailable):
            self._loop.call_later(retry_delay(commit.failures), self._store, commit)
            commit.failures += 1
        elif error is not None:
            self._fail(error)
        elif write.cancelled() or not write.result():  # The task is no longer this run's.
            self.abandon()
        else:
            self._seq += len(commit.events)
            self._unsynced -= commit.size
            if commit.events:
                self._feed.publish(self._seq, commit.events)
            self._release(commit.waiters)
            self._flush()

    def _fail(self, error: BaseException) -> None:
        """The store works, but refuses this. A rerun would repeat the work only to fail again."""
        if self._was_refused:  # The task goes back to the queue.
            self.abandon()
            return
        current_task.set(self.row.id)
        log_id = log_failure("a task's events could not be stored", error)
        self.state, self.closed, self._was_refused = TaskState.FAILED, True, True
        reason = Part(text=f"The task's work could not be stored (log id {log_id})")
        event, stamp = status_event(self.row, self.state, [reason])
        self._events, self._encoded, self._statements = [event], [dumps(event)], []
        self._status = Status(self.state, stamp, None)
        if self.row.state in ENDED:  # Only its undos were running.
            self._events, self._encoded, self._status = [], [], None
            self._statements = [Parking.park(self.row.id, "held", None)]
        self._flush()

    def _release(self, count: int) -> None:
        for waiter in self._waiters[:count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._waiters[:count]

    def _end(self) -> None:
        self._release(len(self._waiters))
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end()
