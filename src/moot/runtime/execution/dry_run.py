"""Replays a task against some code, with every operation's effect switched off.

It serves `moot task check`, and the replay that `moot.testing` makes of each task. Nothing is
written to the store, and no step's function is called.
"""

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

from moot.protocol.lifecycle import FAILURES
from moot.protocol.types import TaskState
from moot.runtime import keys
from moot.runtime.budget import Account
from moot.runtime.execution import compensation
from moot.runtime.execution.arguments import call_handler
from moot.runtime.execution.conversation import task_history
from moot.runtime.execution.task_log import TaskLog
from moot.runtime.feeds import Feed
from moot.runtime.journal import Journal, halt
from moot.runtime.output import Output
from moot.runtime.replay import awaits
from moot.runtime.replay.engine import Replay
from moot.runtime.replay.records import Claim, Conflict, Records
from moot.runtime.replay.scopes import Scope
from moot.runtime.replay.tickets import Question, Wait
from moot.runtime.state import Runtime, Undo, read_spec
from moot.store.tasks import TaskRow

_LONGEST_REPLAY = 30.0
_LONGEST_TAIL = 1.0  # seconds that the handler may go on for after its last record
_MOST_NEW = 100  # operations that are passed over, in search of the records after them


class Verdict(NamedTuple):
    """How some code fits a task. A task "diverges" if it would leave its recorded path."""

    task_id: str
    skill: str
    outcome: Literal["fits", "held", "diverges"]
    detail: str = ""


class _DryJournal(Journal):
    is_dry = True

    def _flush_soon(self) -> None:
        self._events, self._encoded, self._statements, self._unsynced = [], [], [], 0

    async def sync(self) -> None:
        if self.closed:
            await halt()


async def dry_run(runtime: Runtime, row: TaskRow) -> Verdict:
    """Replay one task. One that completed must take exactly the path that it took."""
    return await _DryRun(runtime, row).verdict()


class _DryRun:
    replay: Replay
    recovered = compensating = False

    def __init__(self, runtime: Runtime, row: TaskRow) -> None:
        self.runtime, self.row, self.spec = runtime, row, read_spec(row.origin)
        self.now = runtime.now
        self.account = Account(self.spec.budget)
        self.journal: Journal = _DryJournal(
            runtime.tasks, Feed(), row, "", runtime.settings, lambda: None
        )
        self.meter = runtime.meter(self.journal, self.spec)
        self._new: list[str] = []
        self._conflict: Conflict | None = None
        self._error: BaseException | None = None

    async def verdict(self) -> Verdict:
        row, tasks, spec = self.row, self.runtime.tasks, self.spec
        if spec.skill not in self.runtime.agent.handlers:
            return Verdict(row.id, spec.skill, "diverges", "the agent no longer has its skill")
        # In this order, a task that moves on meanwhile has no record without its answer.
        stored = await tasks.records(row.id)
        past = TaskLog(await tasks.log(row.id))
        stored = compensation.of_handler(stored)
        records = Records(stored, past.answers)
        history = await task_history(self.runtime, row.id, spec)
        context = self.runtime.agent.context(past.message, spec.caller, spec.skill, history, self)
        handler = asyncio.create_task(
            self._handle(context, past, records), context=contextvars.Context()
        )
        try:
            await asyncio.sleep(0)
            await self._follow(handler, records)
        finally:
            self.journal.closed = True
            self.replay.stop()
            handler.cancel()
        return Verdict(row.id, spec.skill, *self._judge(list(records.pending)))

    async def _handle(self, context: Any, past: TaskLog, records: Records) -> None:
        output = Output(self.journal, len(past.answers))
        self.replay = Replay(self, self.journal, self.account, records, output, past.began(records))
        try:
            handler = self.runtime.agent.handlers[self.spec.skill]
            await call_handler(self, handler, context, past.message)
        except BaseException as error:
            self._error = None if self.journal.closed else error

    async def _follow(self, handler: asyncio.Task[None], records: Records) -> None:
        end = time.monotonic() + _LONGEST_REPLAY
        while not (handler.done() or self.journal.closed) and time.monotonic() < end:
            if not records.pending:  # What is left is the handler's own code, so hurry it along.
                end = min(end, time.monotonic() + _LONGEST_TAIL)
                timers = [each for task in self.replay.tree.free for each in awaits.timers(task)]
                first = min(timers, key=lambda each: each.when() or math.inf, default=None)
                if first is not None and first.kind == "sleep":
                    first.fire()
            await asyncio.wait([handler], timeout=0.005)
        if not handler.done():  # A branch that outlives it may not have been given its record yet.
            self._conflict = self._conflict or self.replay.scheduler.first_conflict

    def _judge(self, unused: list[str]) -> tuple[Literal["fits", "held", "diverges"], str]:
        if conflict := self._conflict:
            return "held", f"at the {keys.describe(conflict.key)}: {conflict.difference}"
        is_completed = self.row.state is TaskState.COMPLETED
        found = [f"run the new {keys.describe(key)}" for key in self._new[:1]]
        found += [f"leave the record of the {keys.describe(key)} unused" for key in unused[:1]]
        has_failed = self.row.state in FAILURES
        # After a new operation, the error may be due to the None that stood in for its result.
        if self._error and not (self._new or has_failed) and (unused or is_completed):
            return "diverges", f"it would raise {type(self._error).__name__}: {self._error}"[:300]
        if len(found) == 2 or (found and is_completed):
            return "diverges", f"it would {' and '.join(found)}"
        return "fits", ""

    async def perform(self, claim: Claim, work: Callable[[], Awaitable[Any]]) -> Any:
        if claim.record is None:
            self._new.append(claim.key)
            if keys.kind_of(claim.key) in ("now", "uuid"):
                return await work()
            # Going on shows whether it was added before the records that are left, or replaces one.
            if self.replay.records.pending and len(self._new) < _MOST_NEW:
                return None
        # An operation that is still open is not entered, since its own code would run.
        self.replay.records.retire(claim.key)
        while True:
            await self.replay.scheduler.wait(Wait(kind="check", text=""))

    def hold(self, conflict: Conflict) -> None:
        self._conflict = conflict
        self.leave()

    def suspend(self, waits: list[Wait], wake_at: int | None) -> None:
        self.leave()

    def leave(self) -> None:
        self.journal.closed = True

    @property
    def seconds_left(self) -> float:
        return self.spec.budget.seconds

    def calling(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def count_step(self) -> None:
        await self.journal.sync()

    before_new_work = count_step

    def put_question(self, scope: Scope, question: Question) -> None:
        pass

    def progressed(self) -> None:
        pass

    def enqueue(self, kind: str, key: str, body: Any) -> None:
        pass

    def note_unknown_outcome(self) -> None:
        pass

    def register_undo(self, undo: Undo) -> None:
        pass
