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
from itertools import chain, count
from typing import Any, Protocol

from moot.runtime.journal import Journal
from moot.runtime.replay.awaits import Awaiting, awaiting, is_runnable
from moot.runtime.replay.records import Claim, Conflict, Record, Records
from moot.runtime.replay.scopes import Scope, ScopeTree
from moot.runtime.replay.signatures import Signature
from moot.runtime.replay.tickets import Question, Ticket, Wait
from moot.runtime.replay.timeline import POLL, Timeline

_NEVER = 3600.0
_QUIET_ROUNDS, _MOST_ROUNDS = 3, 100  # of the event loop
_SHORT_WAIT = 0.5  # A wait that is over this soon is not worth a rerun.
# How many seconds a branch that is busy outside any operation may hold up:
_RETRACE_DELAY, _MOST_RETRACE_DELAY = 1.0, 10.0  # the records after its own
_QUESTION_DELAY = 1.0
_SUSPEND_DELAY = 30.0


class SchedulerHost(Protocol):
    def now(self) -> int: ...

    def put_question(self, scope: Scope, question: Question) -> None:
        """Ask the caller, unless this question is already open."""

    def suspend(self, waits: list[Wait], wake_at: int | None) -> None: ...

    def hold(self, conflict: Conflict) -> None: ...

    def leave(self) -> None: ...


class Scheduler:
    def __init__(
        self, host: SchedulerHost, journal: Journal, records: Records, tree: ScopeTree, began: int
    ) -> None:
        self._host, self._records, self._tree = host, records, tree
        self.timeline = Timeline(host.now, journal, records, tree, began)
        self._arrived: list[Ticket] = []  # Their branches' timers have not been looked at.
        self._entering: list[Ticket] = []
        self._ended: list[tuple[tuple[int, int], int, Ticket]] = []  # a heap
        self._starting: list[Ticket] = []
        self._waiting: list[Ticket] = []
        self._numbers = count()
        self._expected: tuple[Record | None, float] = None, 0  # a record, and since when
        self._worked = time.monotonic()
        self._asking: Ticket | None = None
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
        self.timeline.reach(record.ended)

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
    def is_moving(self) -> bool:
        """Whether a branch is about to run, or only waits for its turn to."""
        tickets = (*self._entering, *self._starting, *(each for *_, each in self._ended))
        is_due = any(not each.future.done() for each in tickets)
        return is_due or any(is_runnable(each) for each in self._tree.parents if not each.done())

    @property
    def first_conflict(self) -> Conflict | None:
        """The conflict that will hold the task, unless another branch gets to that record."""
        signatures = (each.signature for each in self._starting if not each.future.done())
        return next(filter(None, map(self._records.conflict, filter(None, signatures))), None)

    def stop(self) -> None:
        self._stopped = True
        if self._driver is not None:
            self._driver.cancel()

    def _may_start(self, scope: Scope) -> bool:
        return not (self._records.pending or self._starting or self._is_held_back(scope))

    def _is_held_back(self, scope: Scope) -> bool:
        """Operations under way may finish, and so may need to start others inside them."""
        return scope.parent is None and (self.leaving or self._wants_to_ask or bool(self.conflict))

    async def _park(self, queue: list[Ticket] | None, **fields: Any) -> Any:
        future = asyncio.get_running_loop().create_future()
        ticket = Ticket(self._tree.current, asyncio.current_task(), future, **fields)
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
        arrived, self._arrived = self._arrived, []
        self.timeline.watch(arrived, chain((each for *_, each in self._ended), self._waiting))
        if self._entering:
            return self._release_all(self._entering)
        head = next(iter(self._records.pending.values()), None)
        first = self._ended[0] if self._ended else None
        if first is not None and (head is None or first[0] <= head.order):
            return self._complete(first[2])
        if (delay := self.timeline.before_upcoming(self._tree.free)) is not None:
            return delay
        if head is not None and (first or self._starting or self._waiting):
            rivals = self._claimants(head)
            if (delay := self.timeline.before_start(head, is_reached=bool(rivals))) is not None:
                return delay
            if self._share_out(rivals):  # To wait would let a later sleep win a race against it.
                return 0
            if not (self._tree.is_idle() or self._has_expected(head, self._delay_for(head))):
                return POLL
        return self._go_on_without(head)

    def _claimants(self, head: Record) -> dict[Signature, Ticket]:
        """Return the operations that could only have this record, if its own branch is one."""
        found = {
            each.signature: each
            for each in self._starting
            if each.signature and self._records.is_only_candidate(head, each.signature)
        }
        is_reached = any(each.branch == head.branch for each in found)
        at_rest = (awaiting(t) in (Awaiting.BRANCHES, Awaiting.SLEEP) for t in self._tree.free)
        return found if is_reached and all(at_rest) else {}

    def _share_out(self, unsettled: dict[Signature, Ticket]) -> bool:
        claims = self._records.closest(list(unsettled)) if unsettled else {}
        for signature, claim in claims.items():
            unsettled[signature].release(claim)
        return bool(claims)

    def _go_on_without(self, head: Record | None) -> float:
        """No branch is on its way to the next record, so code was added, changed or removed."""
        unsettled = {each.signature: each for each in self._starting if each.signature}
        if self._share_out(unsettled):
            return 0
        if unsettled:
            cancellable = self._tree.free.union(t.task for t in unsettled.values() if t.task)
            if (delay := self.timeline.before_upcoming(cancellable)) is not None:
                return delay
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
            # A busy branch may be on its way to an open record. It has had its time for the others.
            is_early = any(found and each.age < _SUSPEND_DELAY for each, found in conflicts.items())
            if is_early and conflict.key not in self._records.pending and not self._tree.is_idle():
                return POLL
            if not self._tree.is_working:
                self._host.hold(conflict)
            return _NEVER
        return self._attend_to_waits()

    def _complete(self, ticket: Ticket) -> float:
        record = ticket.record
        assert record is not None
        if (delay := self.timeline.before_ending(ticket, record)) is not None:
            return delay
        if ticket.is_replayed and record.abandoned:
            is_idle = self._tree.is_idle(Awaiting.SLEEP)
            is_stuck = is_idle or self._has_expected(record, _RETRACE_DELAY)
            if is_stuck and self.timeline.abandon(ticket, record):
                return 0
            # A timer that was not recognised gets as long as the earlier run had lasted.
            if not self._has_expected(record, record.abandoned + _RETRACE_DELAY):
                return POLL
        self.timeline.passed_record()
        return ticket.release()

    def _attend_to_waits(self) -> float:
        tree, now = self._tree, self._host.now()
        is_idle, limit = tree.is_idle(), self.timeline.first_limit(self._waiting)
        timed = [(each.wait.until, each) for each in self._waiting if each.wait and each.wait.until]
        wake_at, first = min(timed, key=lambda each: each[0], default=(None, None))
        if limit is not None and (wake_at is None or limit.deadline < wake_at):
            if (wake_at := limit.deadline) <= now:
                return self.timeline.end_overdue(limit)
        elif first is not None and wake_at is not None and wake_at <= now:
            return self._end_wait(first, is_idle)
        due_in = _NEVER if wake_at is None else (wake_at - now) / 1e6
        if self._ask(is_idle):
            return 0
        if tree.is_working or not (self._waiting or self._starting):
            is_about_to_ask = self._asking is None and not self._wants_to_ask and self._question()
            return min(due_in, POLL if is_about_to_ask else _NEVER)
        if self.leaving and (self._starting or not is_idle):
            self._host.leave()
        elif not is_idle and time.monotonic() - self._worked < _SUSPEND_DELAY:
            return min(due_in, 2 * POLL)
        elif due_in < _SHORT_WAIT and not self.leaving:
            return due_in
        else:
            self.timeline.suspending()
            self._host.suspend([each.wait for each in self._waiting if each.wait], wake_at)
        return _NEVER

    def _end_wait(self, ticket: Ticket, is_idle: bool) -> float:
        # Another branch may be about to learn of something that happened even earlier.
        if ticket.is_overdue and not is_idle and ticket.age < _RETRACE_DELAY:
            return POLL
        self.timeline.ended_wait()
        return ticket.release(False)

    def _question(self) -> Ticket | None:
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

    def _release_all(self, tickets: list[Ticket]) -> float:
        for ticket in tickets:
            ticket.release(self._records.new(ticket.signature) if ticket.signature else None)
        return 0

    def _tidy(self) -> None:
        for queue in (self._entering, self._starting, self._waiting):
            queue[:] = [each for each in queue if not each.future.done()]
        while self._ended and self._ended[0][2].future.done():
            heapq.heappop(self._ended)

    def _delay_for(self, record: Record) -> float:
        """Give a branch twice the time that it once took to get to a record."""
        took = max(record.began - max(self.timeline.position, record.rerun_at), 0) / 1e6
        return min(_RETRACE_DELAY + 2 * took, _MOST_RETRACE_DELAY)

    def _has_expected(self, record: Record, seconds: float) -> bool:
        if self._expected[0] is not record:
            self._expected = record, time.monotonic()
        return time.monotonic() - self._expected[1] > seconds


def _leads_to(ticket: Ticket, record: Record) -> bool:
    reached = ticket.signature or ticket.record
    return reached is not None and f"{record.branch}.".startswith(f"{reached.branch}.")
