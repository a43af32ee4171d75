"""One run of one task: from taking it until it ends, is parked or is taken away.

A task with undos that fails or is cancelled goes through two more phases. First its handler may
start no new work, and is only replayed until it has registered its undos. Then those are run.
"""

import asyncio
import contextvars
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import msgspec

from moot._utils.clock import micros_now
from moot.client.reply import Reply
from moot.protocol.codec import dumps
from moot.protocol.extensions import BUDGET
from moot.protocol.lifecycle import ENDED, WAITING, Move
from moot.protocol.types import Event, TaskState
from moot.runtime import keys
from moot.runtime.budget import Account
from moot.runtime.execution import compensation
from moot.runtime.execution.arguments import call_handler
from moot.runtime.execution.conversation import task_history
from moot.runtime.execution.ending import KEY as ENDING_KEY
from moot.runtime.execution.ending import Ending, overdue, refusal
from moot.runtime.execution.holds import Hold
from moot.runtime.execution.reporting import UNKNOWN_KEY, Reporter
from moot.runtime.execution.task_log import BEGAN_KEY, TaskLog
from moot.runtime.failures import Exhausted, is_outcome_unknown
from moot.runtime.journal import Journal, halt
from moot.runtime.keys import Mark
from moot.runtime.operations.causes import note_causes
from moot.runtime.output import Output, frozen_parts
from moot.runtime.replay.engine import Replay
from moot.runtime.replay.records import Claim, Conflict, Records
from moot.runtime.replay.scopes import Scope, current_scope
from moot.runtime.replay.tickets import Question, Wait
from moot.runtime.skills import Handler, has_threads
from moot.runtime.state import Runtime, TaskSpec, Undo
from moot.store.database import retry_unavailable
from moot.store.files.objects import ContentMissing
from moot.store.parking import Parking
from moot.store.tasks import UNDO_DONE, UNDO_OWED, TaskRow, Tasks
from moot.telemetry import current_task

_UNDO_RETRY = 600_000_000  # microseconds until an undo that keeps failing is tried again
_STOPPING = 30.0  # seconds for which an ended task's code may hold up its undos and its key
_ANSWER_GAP = 1_000_000  # microseconds for which a task stands aside, so that an answer gets in


class RunOwner(Protocol):
    """What a run needs of the worker that started it."""

    id: str
    runtime: Runtime

    async def confirm_lease(self) -> None: ...

    async def may_be_elsewhere(self, skill: str) -> bool: ...

    def count_calling(self, change: int) -> None: ...

    def release(self, run: "Run") -> None: ...


class Run:
    replay: Replay

    def __init__(self, owner: RunOwner, row: TaskRow, spec: TaskSpec) -> None:
        self.runtime, self.row, self.spec = owner.runtime, row, spec
        self.now = self.runtime.now
        self.account = Account(spec.budget)
        self.recovered = False  # An earlier attempt at this turn was cut off.
        self.compensating = False
        self.crashes = row.crashes  # since it last made progress
        self._owner = owner
        self._handler: Handler | None = self.runtime.agent.handlers.get(spec.skill)
        self._steps = self._calls = 0
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._cancelled: list[asyncio.Task[Any]] = []  # They may still be cleaning up.
        self._ended_at = 0.0
        self._begun = False
        self._makes_way = False  # It is leaving only so that its question can be answered.
        self._lets_steps_end = False  # It is failing, and yet a step that was cut off runs again.
        self._stops_at_last_undo = False
        self._undos = compensation.Undos()
        self._ending: Ending | None = None
        self.feed = self.runtime.feeds.hold(row.id)
        self.feed.runs += 1
        self.feed.reach(row.seq)
        self.journal = Journal(
            self.runtime.tasks, self.feed, row, owner.id, self.runtime.settings, self._ended
        )
        self.reporter = Reporter(self.runtime, self.journal, spec)
        self.meter = self.runtime.meter(self.journal, spec)

    def start(self, events: list[Event] | None, size: int | None) -> None:
        """`events` is the task's whole log, or None for a task that was claimed from the queue."""
        self._spawn(self._main(events, size))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        context = contextvars.Context()
        context.run(current_task.set, self.row.id)
        self._tasks.append(asyncio.Task(work, context=context))

    async def _main(self, events: list[Event] | None, size: int | None) -> None:
        name, telemetry = f"task {self.spec.skill}", self.runtime.telemetry
        with telemetry.resume(name, self.spec.trace, task=self.row.id) as span:
            try:
                self._complete(await self._attempt(events, size))
            except BaseException as error:  # Even SystemExit ends only this task.
                self._fail(error)
            finally:
                if self._begun:  # Branches that outlive the handler must not wait for it.
                    self.replay.tree.occupy(self._tasks[0])
                span.note(state=self.journal.state.label)
                if self._ending is not None:
                    span.outcome = "rejected" if self._ending.rejected else "failed"

    async def _attempt(self, events: list[Event] | None, size: int | None) -> Any:
        journal = self.journal
        past, stored = await self._load(events, size)
        if self._handler is None and await self._leave_to_another():
            return None
        if (handler := self._admit(past, stored)) is None:
            return None
        self.meter.count_crashes(stored, recovered=self.recovered)
        if self.recovered:
            self.runtime.metrics.recoveries.add()
            journal.record(keys.mark("", Mark.RERUN, self.row.fence), micros_now(), counted=False)
            await journal.sync()
        history = await task_history(self.runtime, self.row.id, self.spec)
        if journal.state is TaskState.SUBMITTED:
            journal.move(Move.START)
            await journal.sync()
            await self.meter.check()  # A quota may have run out while it was queued.
        if self._ending is not None and self._ending.had_branches and handler.resume:
            is_undoing = any(key.startswith(compensation.PREFIX) for key in stored)
            self._lets_steps_end = not is_undoing and journal.state not in ENDED
        is_only_undoing = self._ending is not None and not self._lets_steps_end
        self._stops_at_last_undo = is_only_undoing and self.recovered
        stored = stored and compensation.of_handler(stored)
        written = () if events else past.artifacts_of_turn()
        output = Output(journal, len(past.answers), written, resend=self.recovered)
        records = Records(stored, past.answers)
        began = past.began(records)
        if not began or (events and not past.answers):  # This is its first run.
            began = self.now()
            if self.runtime.time_skipped:  # The log's times leave that out.
                journal.record(BEGAN_KEY, began, counted=False)
        self._begin(records, output, began)
        if stored:
            self._undos.awaited = {key for key, _ in self.replay.records.of_kind("undo")}
        if self._ending is None:
            self._set_deadline(past)
        else:
            self._spawn(self._collect_undos())
        message, spec = past.message, self.spec
        context = self.runtime.agent.context(message, spec.caller, spec.skill, history, self)
        del past, stored, events
        return await call_handler(self, handler, context, message)

    async def _load(
        self, events: list[Event] | None, size: int | None
    ) -> tuple[TaskLog, dict[str, bytes]]:
        tasks, row = self.runtime.tasks, self.row
        if events is None:
            self.journal.also(self.runtime.outbox.resume(row.id))
        try:
            past = self._recall(events or await retry_unavailable(lambda: tasks.log(row.id)))
        except ContentMissing:  # The task fails, and its parent must hear of that all the same.
            self._recall(await retry_unavailable(lambda: tasks.log(row.id, content=False)))
            raise
        self.journal.size = size or await retry_unavailable(lambda: self.runtime.size_of(row.id))
        was_running = row.state is TaskState.WORKING and not past.pause
        self.recovered = events is None and (was_running or row.crashes > 0)
        is_new = row.state is TaskState.SUBMITTED or (events and not past.answers)
        if is_new and self.spec.retry is None:
            return past, {}
        return past, await retry_unavailable(lambda: tasks.records(row.id))

    def _recall(self, events: list[Event]) -> TaskLog:
        past = TaskLog(events)
        self.journal.pause, self.reporter.was_paused = past.pause, past.was_paused
        return past

    async def _leave_to_another(self) -> bool:
        """Put the task back for a moment, if a replica with other code may have its skill."""
        if not await retry_unavailable(lambda: self._owner.may_be_elsewhere(self.spec.skill)):
            return False
        journal = self.journal
        if journal.state is TaskState.WORKING and not (self.recovered or journal.pause):
            journal.move(Move.PROGRESS, None, {"waiting": {"kind": "replica"}})
        wake_at = self.now() + int(self.runtime.settings.lease / 4 * 1e6)
        self.reporter.park("asking" if journal.state in WAITING else "suspended", wake_at)
        return True

    def _admit(self, past: TaskLog, stored: dict[str, bytes]) -> Handler | None:
        """Return the handler if this run may call it. If not, the task is held or has failed."""
        row, agent = self.row, self.runtime.agent
        is_new = row.state is TaskState.SUBMITTED
        version = agent.version if is_new else row.version or self.spec.version
        if version != row.version:
            self.journal.also(Tasks.set_version(row.id, version))
        if UNKNOWN_KEY in stored:
            self.note_unknown_outcome()
        if ENDING_KEY in stored:
            self._ending = msgspec.json.decode(stored[ENDING_KEY], type=Ending)
        elif row.state in ENDED:
            self._ending = Ending("")
        if version != agent.version:
            self.reporter.hold(Hold.for_version(version, row.id))
            return None
        used = None if self._ending else past.seconds_used(micros_now())
        if (ending := refusal(self, self._handler, used)) is None:
            return self._handler
        if self.recovered:  # What the crash cut off is never finished.
            self.note_unknown_outcome()
        if row.undo == UNDO_OWED and self._ending is None and self._handler is not None:
            self._store_ending(ending)
            return self._handler
        self._end_early(ending)
        return None

    def _end_early(self, ending: Ending) -> None:
        """End a task whose handler cannot be called. If it owes undos, it is held for them."""
        self._ending = self._ending or ending
        self.reporter.settle(self._ending)
        if self.row.undo == UNDO_OWED:
            advice = f"{ending.reason}."
            self.reporter.hold(Hold("undo", "The task's undos could not be run.", advice=advice))
        else:
            self.journal.release()

    def _begin(self, records: Records, output: Output, began: int) -> None:
        # Weakly, so that a finished run is freed at once, without the cycle collector.
        host = weakref.proxy(self)
        self.replay = Replay(host, self.journal, self.account, records, output, began or self.now())
        self._begun = True

    # What operations use.

    @property
    def seconds_left(self) -> float:
        return self.spec.budget.seconds if self.compensating else self._deadline - time.time()

    def enqueue(self, kind: str, key: str, body: Any) -> None:
        self.reporter.enqueue(kind, key, body)

    def note_unknown_outcome(self) -> None:
        self.reporter.note_unknown_outcome()

    def register_undo(self, undo: Undo) -> None:
        self._undos.register(self, undo)
        if self._stops_at_last_undo and not self._undos.awaited:
            self._compensate()  # What comes next may be what crashed the process.
            raise asyncio.CancelledError

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._calls += 1
        if self._calls == 1:
            self._owner.count_calling(1)
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._owner.count_calling(-1)

    async def count_step(self) -> None:
        self._steps += 1
        if self._steps > self.runtime.settings.max_steps and not self.compensating:
            if self.replay.tree.active:
                self.note_unknown_outcome()
            self._abort(Exhausted.of("steps", self.runtime.settings.max_steps))
        scope = current_scope.get()
        is_handler = scope is not None and scope.tree is not self.replay.tree
        if self.journal.closed or (self.compensating and is_handler):
            await halt()

    async def before_new_work(self) -> None:
        """A process that was frozen must learn whether the task is still its own."""
        await self._owner.confirm_lease()
        if self.journal.closed:
            await halt()

    # What the replay asks for.

    async def perform(self, claim: Claim, work: Callable[[], Awaitable[Any]]) -> Any:
        kind, around = keys.kind_of(claim.key), self.replay.tree.current.parent
        is_nested = around is not None and around.parent is not None
        is_ending = self._ending is not None and not self.compensating
        record = claim.record
        was_cut_off = kind == "step" and record and not (record.abandoned or record.waited)
        may_go_on = kind == "undo" or is_nested or (was_cut_off and self._lets_steps_end)
        while is_ending and not may_go_on:
            await self.replay.scheduler.wait(Wait(kind="ending", text=""))
        if self.journal.pause and not self.replay.records.has_work(claim.key):
            self.journal.unpause()
            await self.journal.sync()  # From here on, a crash cuts work off.
        may_cost = kind in ("step", "tool") and not self.compensating
        if may_cost and not (is_nested or self.replay.records.has_work(claim.key)):
            await self.meter.check()
        may_be_undone = kind == "step" and self._undos.registered and not is_nested
        if may_be_undone and not self.replay.tree.current.is_stored:
            # An undo may take this step back even if it is cut off, and a retry must know of it.
            self.replay.store_beginnings(self.replay.tree.current)
            await self.journal.sync()
        if intercept := self.runtime.intercept:
            return await intercept(self.row.id, claim.key, work)
        return await work()

    def progressed(self) -> None:
        if self._makes_way and self.journal.state not in WAITING:  # The question was withdrawn.
            self._makes_way = self.replay.scheduler.leaving = False
        self.journal.unpause()
        if self.crashes:
            self.crashes = 0
            self.journal.also(Tasks.forget_crashes(self.row.id))

    def put_question(self, scope: Scope, question: Question) -> None:
        if self._ending is not None:
            return
        if scope.key != self.replay.records.open_question or self.journal.state not in WAITING:
            self._finish_output()
            self.reporter.ask(self.replay, scope, question, self.usage)

    def suspend(self, waits: list[Wait], wake_at: int | None) -> None:
        if self._ending is not None and not self.compensating:
            self._end_replay()
            return
        self._account_for_waits()
        self.reporter.suspend(self.replay, waits, wake_at, self.usage)

    def hold(self, conflict: Conflict) -> None:
        self._account_for_waits()
        self.reporter.hold(Hold.for_conflict(conflict, self.row.id))

    def leave(self) -> None:
        """Stop, keeping what was written, so that another run can take the task."""
        self._account_for_waits()
        if self.journal.state in WAITING:
            self.reporter.park("asking", self.now() + _ANSWER_GAP)
        self.journal.close()

    def _account_for_waits(self) -> None:
        """A step that only waits is not cut off. The next run counts its tokens as it reruns it."""
        for scope in self.replay.tree.active if self._begun else ():
            if scope.idle:
                self.replay.effects.account_for(scope)

    # What the worker asks for.

    def wind_down(self) -> None:
        """Leave at the next point where nothing is half done, if the task can be resumed."""
        is_asking, self._makes_way = self.journal.state in WAITING, False
        if self._begun and self._handler is not None and (self._handler.resume or is_asking):
            self.replay.scheduler.leaving = True
            self.replay.scheduler.notice()

    def wake(self) -> None:
        """Something has happened that the task may be waiting for. An answer needs it parked."""
        if self._begun and not self.journal.closed:
            self.journal.also(Parking.clear_wake(self.row.id))
            self.replay.wake()
            if self.journal.state in WAITING and not self.replay.scheduler.leaving:
                self.wind_down()
                self._makes_way = True

    # How it ends.

    def _set_deadline(self, past: TaskLog) -> None:
        left = self.spec.budget.seconds - past.seconds_used(micros_now())
        self._deadline = time.time() + left
        self._timer = asyncio.get_running_loop().call_later(left, self._run_out_of_time)

    def _run_out_of_time(self) -> None:
        if self.journal.state in WAITING:  # The clock stands still while its caller is asked.
            self.leave()
        else:
            self.note_unknown_outcome()
            self._abort(overdue(self.spec.budget))

    def _abort(self, error: Exhausted) -> None:
        self._fail(error, at_once=True)
        if not (self._undos.awaited and self.replay.records.pending):  # A rerun must get to those.
            self._cancel(self._tasks[0])

    def _cancel(self, task: asyncio.Task[None]) -> None:
        if task not in self._cancelled and task.cancel():  # Twice would cut its clean-up short.
            self._cancelled.append(task)

    def _finish_output(self) -> None:
        effects = self.replay.effects
        if effects.is_muted or effects.output.has_stale:
            with suppress(Exhausted):  # The task must go on even if this does not fit.
                effects.unmute()
                effects.output.withdraw_stale()

    def _complete(self, result: Any) -> None:
        if self.journal.closed or self._ending is not None:
            return
        effects, output = self.replay.effects, self.replay.effects.output
        self._finish_output()
        if isinstance(result, Reply):
            result = result.parts or None
        if result is not None:
            output.result(frozen_parts(result))
        if effects.exhausted is not None:
            raise effects.exhausted
        if output.closing:
            self.journal.count(len(dumps(output.closing)))
        output.end_stream()
        if any(each.is_unrepeatable and not each.record.ended for each in self.replay.tree.active):
            self.note_unknown_outcome()  # The handler has left it behind, and it is cut off now.
        if self._undos.registered or self.row.undo:
            self.journal.also(Tasks.set_undo(self.row.id, UNDO_DONE))
        self.reporter.complete(output.closing, self.usage)
        self._release()

    def _fail(self, error: BaseException, *, at_once: bool = False) -> None:
        if self.journal.closed or (self._begun and self._ending is not None):
            return
        ending = Ending.of(error, self.spec.skill, self.account)
        if is_outcome_unknown(error):
            self.note_unknown_outcome()
        if self._steps:
            note_causes(self.journal, error)
        if not self._begun:
            self._end_early(ending)
            return
        if ending.exhausted:
            self.replay.effects.output.keep_drafts()
        else:
            self._finish_output()
        # Another branch may be in a step whose undo, the task's first, is on its next line.
        has_branches = not (at_once or self.replay.tree.is_sequential)
        if has_branches or self._undos.registered or self._undos.awaited:
            self._store_ending(msgspec.structs.replace(ending, had_branches=has_branches))
            self._spawn(self._collect_undos())
        else:
            self._ending = ending
            self.reporter.settle(ending)
            self._release(is_cut_off=at_once)

    def _release(self, *, is_cut_off: bool = False) -> None:
        """Let go of the ended task. If its code still runs, the worker frees its key later."""
        takes_turns = self._handler is not None and self._handler.turns is not None
        if takes_turns and (is_cut_off or self.replay.tree.active or has_threads(self.row.id)):
            self.journal.close()
        else:
            self.journal.release()

    def _store_ending(self, ending: Ending) -> None:
        self._ending = ending
        self.journal.record(ENDING_KEY, ending, counted=False)
        self.progressed()

    @property
    def usage(self) -> dict[str, Any]:
        return {BUDGET: {"calls": self.account.calls, "tokens": self.account.tokens}}

    async def _collect_undos(self) -> None:
        await compensation.until_registered(self.replay, self._undos)
        self._end_replay()

    def _end_replay(self) -> None:
        """An undo that is still missing may be one that a `finally` registered at a deadline."""
        handler = self._tasks[0]
        if self._undos.awaited and not (handler.done() or handler in self._cancelled):
            self._cancel(handler)
            self._spawn(self._collect_undos())
        else:
            self._compensate()

    def _compensate(self) -> None:
        if not (self.compensating or self.journal.closed):
            self.compensating = True
            self._stop_handler()
            self._spawn(self._run_undos())

    async def _run_undos(self) -> None:
        journal, ending = self.journal, self._ending
        assert ending is not None
        records = await compensation.attempts(self)
        # Undos must run even when a used-up limit is what ended the task.
        self.account, journal.size = Account(self.spec.budget), 0
        self._begin(records, Output(journal, 0, suffix="-undo"), self.now())
        hold = await self._undos.run(self)
        self.reporter.settle(ending)
        if hold is not None:
            self.reporter.hold(hold, self.now() + _UNDO_RETRY)
        else:
            journal.also(Tasks.set_undo(self.row.id, UNDO_DONE))
            journal.release()

    @property
    def may_have_undos(self) -> bool:
        """Whether a cancel may have come just before the task could store that it had undos."""
        is_cut_off = (
            self._ending is None and self.journal.state not in ENDED and not self.reporter.parked
        )
        return is_cut_off and self.spec.skill in self.runtime.skills_with_undos

    @property
    def is_stopping(self) -> bool:
        """Whether the run is over, but its code is not: a `finally` block, say, or a thread."""
        is_running = any(not task.done() for task in self._cancelled) or has_threads(self.row.id)
        return is_running and time.monotonic() < self._ended_at + _STOPPING

    def _stop_handler(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._begun:
            in_operations = (scope.task for scope in self.replay.tree.active)
            self._cancelled += [task for task in in_operations if task and task not in self._tasks]
            self.replay.stop()
        for task in self._tasks:
            self._cancel(task)

    def _ended(self) -> None:
        self._ended_at = time.monotonic()
        self._stop_handler()
        self.feed.runs -= 1
        self.runtime.feeds.release(self.row.id)
        self._owner.release(self)
