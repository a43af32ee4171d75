"""Decides when each branch of a handler goes on, and when its task is suspended.

Operations complete one at a time, and the handler reacts to each before it gets the next. A rerun
completes them in their recorded order, so a race has the same winner, and starts no new work until
it has caught up. The first run of a handler that never branches takes no slow path here.

When every branch waits for time or for the outside world, the task is suspended.
"""

import asyncio
import contextvars
import heapq
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

from moot.protocol.types import Part
from moot.runtime.replay.awaits import Awaiting, awaiting, is_runnable
from moot.runtime.replay.records import Claim, Conflict, Record, Records
from moot.runtime.replay.scopes import Scope, ScopeTree, Task
from moot.runtime.replay.signatures import Signature
from moot.runtime.replay.timers import SLACK, Timers, Tracked

_POLL = 0.01
_NEVER = 3600.0
_QUIET_ROUNDS, _MOST_ROUNDS = 3, 100  # of the event loop
_SHORT_WAIT = 0.5  # A wait that is over this soon is not worth a rerun.
# How many seconds a branch that is busy outside any operation may hold up:
_RETRACE_DELAY, _MOST_RETRACE_DELAY = 1.0, 10.0  # the records after its own
_QUESTION_DELAY = 1.0
_SUSPEND_DELAY = 30.0


@dataclass(frozen=True, kw_only=True)
class Question:
    """What the task's caller is asked."""

    parts: list[Part]
    auth: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # of the question extension
    may_lapse: bool = False  # It can end with no answer, so a wake has it look again.


@dataclass(frozen=True, kw_only=True)
class Wait:
    """What an operation waits for."""

    kind: str  # It is shown in `metadata.waiting`.
    text: str  # It is the task's status message while it is suspended.
    until: int | None = None  # in microseconds
    question: Question | None = None
    details: dict[str, Any] = field(default_factory=dict)  # They are added to `metadata.waiting`.


class SchedulerHost(Protocol):
    def now(self) -> int: ...

    def put_question(self, scope: Scope, question: Question) -> None:
        """Ask the caller, unless this question is already open."""

    def suspend(self, waits: list[Wait], wake_at: int | None) -> None: ...

    def hold(self, conflict: Conflict) -> None: ...

    def leave(self) -> None: ...


@dataclass(eq=False)
class _Ticket:
    """A branch that waits for the scheduler."""

    scope: Scope
    task: Task | None
    future: asyncio.Future[Any]
    key: str = ""
    record: Record | None = None
    is_replayed: bool = False  # An earlier run made its record.
    signature: Signature | None = None  # It is unset once the operation has its key.
    wait: Wait | None = None
    is_overdue: bool = False
    since: float = field(default_factory=time.monotonic)

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    def release(self, result: Any = None) -> float:
        self.future.set_result(result)
        return 0


class Scheduler:
    def __init__(self, host: SchedulerHost, records: Records, tree: ScopeTree, began: int) -> None:
        self._host, self._records, self._tree = host, records, tree
        self._timers = Timers()
        self._arrived: list[_Ticket] = []  # Their branches' timers have not been looked at.
        self._entering: list[_Ticket] = []
        self._ended: list[tuple[tuple[int, int], int, _Ticket]] = []  # a heap
        self._starting: list[_Ticket] = []
        self._waiting: list[_Ticket] = []
        self._numbers = count()
        self._history = began  # how far the rerun has got, as a time in the task's past
        self._history_moved = time.monotonic()
        self._expected: tuple[Record | None, float] = None, 0  # a record, and since when
        self._worked = time.monotonic()
        self._asking: _Ticket | None = None
        self._wants_to_ask = False
        self._changed = asyncio.Event()
        self._driver: asyncio.Task[None] | None = None
        self._stopped = False
        self.conflict: Conflict | None = None  # It holds the task, like one found here.
        self.leaving = False  # Start no new operation: the task is about to be let go.

    async def claim(self, signature: Signature) -> Claim:
        """Find an operation's record, or give it a new key once new work may start."""
        if claim := self._records.exact(signature):
            return claim
        if self._may_start(self._tree.current) and not self._records.has_candidate(signature):
            return self._records.new(signature)
        found: Claim = await self._park(self._starting, signature=signature)
        return found

    async def start(self, claim: Claim) -> None:
        """Wait until an operation that has no ending on record may run."""
        if claim.record is not None and self._records.has_work(claim.key):
            await self._park(self._entering, record=claim.record, is_replayed=True)
        elif claim.record is not None and not self._may_start(self._tree.current):
            await self._park(self._starting, record=claim.record)

    async def complete(self, key: str, record: Record, *, is_replayed: bool) -> None:
        """Wait until it is this operation's turn to return.

        For an abandoned one, this returns only if the handler does not cancel it again.
        """
        if is_replayed or not self._tree.is_sequential:  # Only a parked branch shows its timers.
            await self._park(None, key=key, record=record, is_replayed=is_replayed)
        self._reach(record.ended)

    async def wait(self, wait: Wait) -> bool:
        """Return False when the wait's time has come, or True if `wake` is called before."""
        is_overdue = wait.until is not None and wait.until <= self._host.now()
        return bool(await self._park(self._waiting, wait=wait, is_overdue=is_overdue))

    def wake(self) -> None:
        """Have each wait look again at what it waits for."""
        for ticket in self._waiting:
            question = ticket.wait and ticket.wait.question
            if not ticket.future.done() and ticket.wait and (not question or question.may_lapse):
                ticket.release(True)
        self.notice()

    def notice(self) -> None:
        """An operation has ended, or something else has changed."""
        self._worked = time.monotonic()
        self._changed.set()

    @property
    def history(self) -> int:
        return self._history

    @property
    def is_moving(self) -> bool:
        """Whether a branch is about to run, or only waits for its turn to."""
        tickets = (*self._entering, *self._starting, *(each for *_, each in self._ended))
        is_due = any(not each.future.done() for each in tickets)
        return is_due or any(is_runnable(each) for each in self._tree.parents if not each.done())

    def stop(self) -> None:
        self._stopped = True
        if self._driver is not None:
            self._driver.cancel()

    def _may_start(self, scope: Scope) -> bool:
        return not (self._records.pending or self._starting or self._is_held_back(scope))

    def _is_held_back(self, scope: Scope) -> bool:
        """Operations under way may finish, and so may need to start others inside them."""
        return scope.parent is None and (self.leaving or self._wants_to_ask or bool(self.conflict))

    async def _park(self, queue: list[_Ticket] | None, **fields: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        ticket = _Ticket(self._tree.current, asyncio.current_task(), future, **fields)
        if queue is not None:
            queue.append(ticket)
        elif ticket.record is not None:
            heapq.heappush(self._ended, (ticket.record.order, next(self._numbers), ticket))
        self._arrived.append(ticket)
        if self._driver is None and not self._stopped:
            self._driver = asyncio.create_task(self._drive(), context=contextvars.Context())
        self._changed.set()
        with self._tree.idle():
            return await future

    async def _drive(self) -> None:
        loop = asyncio.get_running_loop()
        while not self._stopped:
            await self._settle()
            self._changed.clear()
            if delay := self._advance():
                timer = loop.call_later(delay, self._changed.set)
                try:
                    await self._changed.wait()
                finally:
                    timer.cancel()

    async def _settle(self) -> None:
        """Let the handler react to all that has happened. Callbacks take rounds of their own."""
        quiet = 0
        for _ in range(_MOST_ROUNDS):
            arrived = len(self._arrived)
            await asyncio.sleep(0)
            moved = len(self._arrived) > arrived or any(map(is_runnable, self._tree.free))
            quiet = 0 if moved else quiet + 1
            if quiet == _QUIET_ROUNDS:
                return

    def _advance(self) -> float:
        """Let one thing happen. Return how long to wait before looking again."""
        self._tidy()
        self._watch_timers()
        if self._entering:
            return self._release_all(self._entering)
        head = next(iter(self._records.pending.values()), None)
        first = self._ended[0] if self._ended else None
        if first is not None and (head is None or first[0] <= head.order):
            return self._complete(first[2])
        if self._time_out(self._tree.free):
            return 0
        if head is not None and (first or self._starting or self._waiting):
            if self._skip_to(lambda each: each.due_for(head), head.began + SLACK, ()):
                return 0
            if not (self._is_idle() or self._has_expected(head, self._delay_for(head))):
                return _POLL
        return self._go_on_without(head)

    def _go_on_without(self, head: Record | None) -> float:
        """No branch is on its way to the next record, so code was added, changed or removed."""
        unsettled = {each.signature: each for each in self._starting if each.signature}
        if claims := self._records.closest(list(unsettled)):
            for signature, claim in claims.items():
                unsettled[signature].release(claim)
            return 0
        if unsettled and self._time_out({*self._tree.free, *(t.task for t in unsettled.values())}):
            return 0
        conflicts = {each: self._records.conflict(key) for key, each in unsettled.items()}
        startable = [
            each
            for each in self._starting
            if not conflicts.get(each) and not self._is_held_back(each.scope)
        ]
        ended = [each for _, _, each in sorted(self._ended) if not each.future.done()]
        finished = [each for each in ended if each.record and not each.record.abandoned]
        if head is not None:  # A step that was added before it keeps its branch's place in a race.
            for ticket in (*finished, *startable):
                if _leads_to(ticket, head):
                    return ticket.release() if ticket.key else self._release_all([ticket])
        if finished or (ended and not startable):
            return self._complete((finished or ended)[0])
        if startable:
            return self._release_all(startable)
        if conflict := next(filter(None, conflicts.values()), self.conflict):
            if not self._tree.is_working:
                self._host.hold(conflict)
            return _NEVER
        return self._attend_to_waits()

    def _complete(self, ticket: _Ticket) -> float:
        record = ticket.record
        assert record is not None
        free = self._tree.free
        if ticket.is_replayed and self._skip_to(lambda t: t.due_for(record), record.ended, free):
            return 0
        if ticket.is_replayed and record.abandoned:
            is_stuck = self._is_idle(Awaiting.SLEEP) or self._has_expected(record, _RETRACE_DELAY)
            if is_stuck and self._timers.abandon(record, {*self._tree.lineage(ticket.task)}):
                return 0
            # A timer that was not recognised gets as long as the earlier run had lasted.
            if not self._has_expected(record, record.abandoned + _RETRACE_DELAY):
                return _POLL
        self._timers.passed_record()
        return ticket.release()

    def _attend_to_waits(self) -> float:
        tree, now = self._tree, self._host.now()
        is_idle = self._is_idle()
        wake_at, wake = self._first_due()
        if wake_at is not None and wake_at <= now:
            return wake(is_idle)
        due_in = _NEVER if wake_at is None else (wake_at - now) / 1e6
        if self._ask(is_idle):
            return 0
        if tree.is_working or not (self._waiting or self._starting):
            is_about_to_ask = self._asking is None and not self._wants_to_ask and self._question()
            return min(due_in, _POLL if is_about_to_ask else _NEVER)
        if self.leaving and (self._starting or not is_idle):
            self._host.leave()
        elif not is_idle and time.monotonic() - self._worked < _SUSPEND_DELAY:
            return min(due_in, 2 * _POLL)
        elif due_in < _SHORT_WAIT and not self.leaving:
            return due_in
        else:
            self._host.suspend([each.wait for each in self._waiting if each.wait], wake_at)
        return _NEVER

    def _first_due(self) -> tuple[int | None, Callable[[bool], float]]:
        """Return the time of the wait or time-out that ends first, and a function that ends it."""
        timed = [(each.wait.until, each) for each in self._waiting if each.wait and each.wait.until]
        until, ticket = min(timed, key=lambda each: each[0], default=(None, None))
        around = self._around(self._waiting)
        # A branch may have set a new time-out around a wait that began earlier. No record says
        # when, so every run counts it from the last thing that happened.
        since = self._history + int((time.monotonic() - self._history_moved) * 1e6)
        for task in around & self._tree.free:
            self._timers.watch(task, since, durable=True)
        tracked = self._timers.first_durable(around)

        def end_wait(is_idle: bool) -> float:
            assert ticket is not None
            # Another branch may be about to learn of something that happened even earlier.
            if ticket.is_overdue and not is_idle and ticket.age < _RETRACE_DELAY:
                return _POLL
            return ticket.release(False)

        def fire_timer(is_idle: bool) -> float:
            assert tracked is not None
            tracked.timer.fire()
            self._reach(tracked.deadline)
            return 0

        if tracked is not None and (until is None or tracked.deadline < until):
            return tracked.deadline, fire_timer
        return until, end_wait

    def _around(self, waits: list[_Ticket]) -> set[Task]:
        """Return the branches whose time-outs run on during these waits.

        Those are the ones that started them, and any that wait for a branch of another's.
        """
        tree = self._tree
        around = tree.lineages([each.task for each in waits])
        if waits and (others := tree.free - around):
            others -= tree.lineages(tree.parents.keys() - tree.free)
            around |= {each for each in others if awaiting(each) is Awaiting.BRANCHES}
        return around

    def _question(self) -> _Ticket | None:
        """Questions are put one at a time. One that is already open stays so."""
        asking = [each for each in self._waiting if each.wait and each.wait.question]
        is_open = (each for each in asking if each.scope.key == self._records.open_question)
        return next(is_open, asking[0] if asking else None)

    def _ask(self, is_idle: bool) -> bool:
        """Put a question if one is ready. Output in flight goes first, as a stream ends there."""
        if self._asking is not None and not self._asking.future.done():
            return False
        self._asking, ticket, wanted = None, self._question(), self._wants_to_ask
        if ticket is None or ticket.wait is None or ticket.wait.question is None:
            self._wants_to_ask = False
            return wanted
        is_open = ticket.scope.key == self._records.open_question
        self._wants_to_ask = is_idle or is_open or self.leaving or ticket.age > _QUESTION_DELAY
        if not self._wants_to_ask or (self._tree.is_working and not is_open):
            return False
        self._asking, self._wants_to_ask = ticket, False
        self._host.put_question(ticket.scope, ticket.wait.question)
        if is_idle and not self._starting:  # The suspension can share the question's commit.
            self._attend_to_waits()
        return True

    def _release_all(self, tickets: list[_Ticket]) -> float:
        for ticket in tickets:
            ticket.release(self._records.new(ticket.signature) if ticket.signature else None)
        return 0

    def _tidy(self) -> None:
        for queue in (self._entering, self._starting, self._waiting):
            queue[:] = [each for each in queue if not each.future.done()]
        while self._ended and self._ended[0][2].future.done():
            heapq.heappop(self._ended)

    def _watch_timers(self) -> None:
        is_retracing = bool(self._records.pending)
        now = self._history if is_retracing else self._host.now()
        arrived, self._arrived = self._arrived, []
        for ticket in arrived:
            record = ticket.record if ticket.is_replayed else None
            if ticket.future.done() or not (record or ticket.wait):
                continue
            began = max(self._history, record.began) if record and record.began else now
            durable = record.waited if record else True
            for task in self._tree.lineage(ticket.task):
                self._timers.watch(task, began, durable=durable)
        upcoming = self._records.upcoming()
        if is_retracing or (upcoming is not None and self._timers.had_timed_out(upcoming)):
            for task in self._tree.free:
                self._timers.watch(task, self._history)
        if is_retracing and self._timers.has_passing_limit():
            # As in `_first_due`, a time-out may have been set around a wait that began earlier.
            waited = [each for *_, each in self._ended if each.record and each.record.waited]
            waits = [each for each in (*waited, *self._waiting) if not each.future.done()]
            for task in self._around(waits) & self._tree.free:
                self._timers.watch(task, self._history, durable=True)

    def _time_out(self, cancellable: Collection[Any]) -> bool:
        """Go on to a time-out that ended between two operations, and so left no record."""
        record = self._records.upcoming()
        return (
            record is not None
            and self._timers.had_timed_out(record)
            and self._is_idle(Awaiting.SLEEP)
            and self._skip_to(lambda t: t.due_before(record), record.began + SLACK, cancellable)
        )

    def _skip_to(
        self, due: Callable[[Tracked], int], moment: int, cancellable: Collection[Task]
    ) -> bool:
        fired = self._timers.skip_to(due, moment, cancellable)
        self._reach(fired or 0)
        return fired is not None

    def _reach(self, moment: int) -> None:
        if moment > self._history:
            self._history, self._history_moved = moment, time.monotonic()

    def _is_idle(self, *also: Awaiting) -> bool:
        """Return whether nothing can happen until the scheduler lets a branch go on."""
        idle = (Awaiting.BRANCHES, *also)
        return not self._tree.is_working and all(awaiting(each) in idle for each in self._tree.free)

    def _delay_for(self, record: Record) -> float:
        """Give a branch twice the time that it once took to get to a record."""
        took = max(record.began - max(self._history, record.rerun_at), 0) / 1e6
        return min(_RETRACE_DELAY + 2 * took, _MOST_RETRACE_DELAY)

    def _has_expected(self, record: Record, seconds: float) -> bool:
        if self._expected[0] is not record:
            self._expected = record, time.monotonic()
        return time.monotonic() - self._expected[1] > seconds


def _leads_to(ticket: _Ticket, record: Record) -> bool:
    reached = ticket.signature or ticket.record
    return reached is not None and f"{record.branch}.".startswith(f"{reached.branch}.")
