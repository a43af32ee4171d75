"""One attempt at one task: from taking it until it ends, waits or is taken away."""

import asyncio
import contextvars
import time
import weakref
from typing import Any, Protocol

import msgspec

from moot._utils.clock import micros_now
from moot.client.reply import Reply
from moot.protocol.codec import dumps
from moot.protocol.extensions import BUDGET
from moot.protocol.lifecycle import WAITING, Move, fold
from moot.protocol.types import Event, Message, Part, Role, TaskState
from moot.runtime import keys
from moot.runtime.budget import Account
from moot.runtime.failures import CallFailed, Exhausted, Failed, Rejected
from moot.runtime.journal import Journal, halt
from moot.runtime.output import frozen_parts
from moot.runtime.replay import Replay
from moot.runtime.skills import Handler
from moot.runtime.state import Runtime, TaskSpec
from moot.store.database import retry_unavailable
from moot.store.tasks import TaskRow, Tasks
from moot.telemetry import current_task, encodable, log_failure


class RunOwner(Protocol):
    """What a run needs of the worker that started it."""

    id: str
    runtime: Runtime

    async def confirm_lease(self) -> None: ...

    def release(self, run: "Run") -> None: ...


class Run:
    replay: Replay

    def __init__(self, worker: RunOwner, row: TaskRow, spec: TaskSpec) -> None:
        self.runtime, self.row, self.spec = worker.runtime, row, spec
        self.account = Account(spec.budget)
        self.recovered = False  # An earlier attempt at this turn was cut off.
        self.has_deliveries = False  # It has put something in the outbox.
        self._worker = worker
        self._steps = 0
        self._started = time.monotonic()
        self._deadline = 0.0
        self._handler: Handler | None = self.runtime.agent.handlers.get(spec.skill)
        self._begun = False
        self._timer: asyncio.TimerHandle | None = None
        self.feed = self.runtime.feeds.hold(row.id)
        self.feed.runs += 1
        self.feed.reach(row.seq)
        self.journal = Journal(
            self.runtime.tasks, self.feed, row, worker.id, self.runtime.settings, self._ended
        )

    def start(self, log: list[Event] | None) -> None:
        """`log` is the task's whole log, or None for a task that was claimed from the queue."""
        self._task = asyncio.create_task(self._main(log), context=contextvars.Context())

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.time()

    async def _main(self, log: list[Event] | None) -> None:
        current_task.set(self.row.id)
        name, telemetry = f"task {self.spec.skill}", self.runtime.telemetry
        with telemetry.resume(name, self.spec.trace, task=self.row.id) as span:
            try:
                result = await self._attempt(log)
                if self.journal.closed:
                    return
                self._complete(result)
            except BaseException as error:  # Even SystemExit ends only this task.
                self._fail(error)
            finally:
                span.note(state=self.journal.state.label)
                if self.journal.state in (TaskState.FAILED, TaskState.REJECTED):
                    span.outcome = self.journal.state.label

    async def _attempt(self, log: list[Event] | None) -> Any:
        tasks = self.runtime.tasks
        if log is None:
            self.recovered = self.row.state is TaskState.WORKING
            log = await retry_unavailable(lambda: tasks.log(self.row.id))
        handler = self._admit()
        if self.recovered:
            self.runtime.metrics.recoveries.add()
            self.journal.record(keys.mark("", keys.Mark.RERUN, self.row.fence), micros_now())
            await self.journal.sync()
        answers = [_copy(event.message) for event in log if event.message is not None]
        records = {}
        if answers or self.recovered:
            records = await retry_unavailable(lambda: tasks.records(self.row.id))
        history = list(self.spec.transcript)
        if self.spec.earlier:
            history = await retry_unavailable(lambda: conversation(tasks, self.spec.earlier))
        if self.journal.state is TaskState.SUBMITTED:
            if self.spec.version != self.runtime.agent.version:  # It was queued before an upgrade.
                self.spec.version = self.runtime.agent.version
                self.journal.also(Tasks.origin(self.row.id, dumps(self.spec)))
            self.journal.move(Move.START)
            await self.journal.sync()
        self._set_deadline(log)
        # Weakly, so that a finished run is freed at once, without the cycle collector.
        self.replay = Replay(weakref.proxy(self), self.journal, self.account, records, answers)
        self._begun = True
        assert log[0].task is not None
        message = _copy(log[0].task.history[0])
        context = self.runtime.agent.context(
            message, self.spec.caller, self.spec.skill, history, self
        )
        return await handler(context, message)

    def _admit(self) -> Handler:
        """The handler, if this attempt may run it."""
        began, version = self.row.state is not TaskState.SUBMITTED, self.runtime.agent.version
        if self.row.crashes >= self.runtime.settings.max_attempts:
            raise Failed(
                f"The agent crashed during each of {self.row.crashes} attempts at this task"
            )
        if began and self.spec.version != version:
            raise Failed(
                f"The task began under version {self.spec.version} of the agent, "
                f"and cannot go on under version {version}"
            )
        if self._handler is None:
            raise Failed(f"The agent no longer has the skill {self.spec.skill}")
        if self.recovered and not self._handler.resume:
            raise Failed("The agent stopped in mid-task, and this skill is not safe to run again")
        return self._handler

    def _set_deadline(self, log: list[Event]) -> None:
        """The clock starts with the task, and stands still while its caller is asked."""
        deadline, asked = 0.0, 0.0
        for event in log:
            if (status := event.status) is not None and status.timestamp is not None:
                moment = status.timestamp.timestamp()
                deadline = deadline or moment + self.spec.budget.seconds
                deadline += moment - asked if asked else 0
                asked = moment if status.state in WAITING else 0
        self._deadline = deadline
        if self.seconds_left <= 0:
            raise self._overdue()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self.seconds_left, lambda: self._abort(self._overdue()))

    def _overdue(self) -> Exhausted:
        return Exhausted(f"The deadline ({self.spec.budget.seconds:.10g} s) was reached")

    def enqueue(self, kind: str, key: str, body: Any) -> None:
        self.journal.also(self.runtime.outbox.enqueue(self.row.id, kind, key, body))
        self.has_deliveries = True

    async def count_step(self) -> None:
        self._steps += 1
        if self._steps > self.runtime.settings.max_steps:
            self._abort(Exhausted.of("steps", self.runtime.settings.max_steps))
        if self.journal.closed:
            await halt()

    async def before_new_work(self) -> None:
        """A process that was frozen must learn whether the task is still its own."""
        await self._worker.confirm_lease()
        if self.journal.closed:
            await halt()

    def _complete(self, result: Any) -> None:
        output = self.replay.output
        if isinstance(result, Reply):
            result = result.parts or None
        if result is not None:
            output.result(frozen_parts(result))
        if self.replay.exhausted is not None:
            raise self.replay.exhausted
        output.end_stream()
        self._settle(Move.COMPLETE, output.closing)

    def _fail(self, error: BaseException) -> None:
        if self.journal.closed:
            return
        cause = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, Failed | Rejected):
            reason = encodable(str(cause.reason))
        else:
            log_id = log_failure(f"the skill {self.spec.skill} raised an error", error)
            reason = f"The agent met an internal error (log id {log_id})"
        move = Move.REJECT if isinstance(cause, Rejected) else Move.FAIL
        ran_out = isinstance(cause, Exhausted) or (
            isinstance(cause, CallFailed) and cause.exhausted
        )
        if ran_out and self._begun:
            self.replay.output.keep_drafts()
        self._settle(move, [Part(text=reason)], ran_out)

    def _abort(self, error: Exhausted) -> None:
        self._fail(error)
        self._task.cancel()

    def park(self, parts: list[Part], auth: bool) -> None:
        self._settle(Move.ASK_AUTH if auth else Move.ASK, parts)

    @property
    def usage(self) -> dict[str, Any]:
        return {BUDGET: {"calls": self.account.calls, "tokens": self.account.tokens}}

    def _settle(self, move: Move, parts: list[Part] | None, ran_out: bool = False) -> None:
        if not self.journal.closed:
            report = self.usage
            if ran_out:
                report[BUDGET]["exhausted"] = True
            self.journal.move(move, parts, report)
            seconds = time.monotonic() - self._started
            self.runtime.metrics.settled(self.spec.skill, self.journal.state, seconds)

    def wind_down(self) -> None:
        """Leave at the next point where nothing is half done, if the task can be resumed."""
        if self._begun and self._handler is not None and self._handler.resume:
            self.replay.leaving = True

    def leave(self) -> None:
        """Stop, keeping what was written, so that another worker can take the task."""
        self.journal.close()

    def _ended(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._task.cancel()
        if self._begun:
            self.replay.cancel_operations()
        self.feed.runs -= 1
        self.runtime.feeds.release(self.row.id)
        self._worker.release(self)


def _copy(message: Message) -> Message:
    """For a handler, since a stored message is shared with those who follow the task."""
    return msgspec.json.decode(msgspec.json.encode(message), type=Message)


async def conversation(tasks: Tasks, task_ids: list[str]) -> list[Message]:
    """What was said in these tasks, with each one's result as a message from the agent."""
    messages: list[Message] = []
    for task_id in task_ids:
        if log := await tasks.log(task_id):
            task = fold(log)
            messages += task.history
            if task.artifacts and task.status.state is TaskState.COMPLETED:
                parts = Reply.of(task, "").parts
                messages.append(Message(task.id, Role.AGENT, parts, task.context_id, task.id))
    return messages
