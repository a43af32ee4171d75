"""Tracks how far a run has got in its task's past, and ends the timers that fall due on the way.

A time-out has no record of its own. A rerun works out from the times in the records around it
whether it had fired, so each run must leave records from which the next concludes the same.

A method that may end a timer returns None if none is due, and otherwise the number of seconds
after which the scheduler should look again.
"""

import time
from collections.abc import Callable, Collection, Iterable

from moot.runtime import keys
from moot.runtime.journal import Journal
from moot.runtime.replay.awaits import Awaiting, awaiting
from moot.runtime.replay.records import Record, Records
from moot.runtime.replay.scopes import ScopeTree, Task
from moot.runtime.replay.tickets import Ticket
from moot.runtime.replay.timers import SLACK, Timers, Tracked

POLL = 0.01

_SUSPENDED = keys.mark("", keys.Mark.SUSPENDED)
# How many seconds an overdue time-out waits for:
_STEP_DELAY = 1.0  # the steps that follow an earlier wait
_WORK_DELAY = 30.0  # work outside operations, counted from the start of the run


class Timeline:
    """Times are in microseconds. `began` is when the task first started."""

    def __init__(
        self,
        clock: Callable[[], int],
        journal: Journal,
        records: Records,
        tree: ScopeTree,
        began: int,
    ) -> None:
        self._clock, self._journal, self._records, self._tree = clock, journal, records, tree
        self._timers = Timers()
        self._began = self.position = began
        self._suspended = records.noted(_SUSPENDED, int) or 0
        self._fired = max(began, self._suspended)  # the time up to which timers have fired
        self._started = self._moved = self._woke = time.monotonic()

    def reach(self, moment: int) -> None:
        """Note when the latest thing happened. An overdue time-out takes the position back."""
        self.position, self._moved = max(moment, self._began), time.monotonic()

    def passed_record(self) -> None:
        self._timers.passed_record()

    def ended_wait(self) -> None:
        self._woke = time.monotonic()

    def suspending(self) -> None:
        """Store that the time-outs which were due by now have fired."""
        if not self._tree.is_sequential:  # With one branch, each has cancelled an operation.
            self._journal.record(_SUSPENDED, self._clock(), counted=False)

    def reached(self) -> int:
        """Return a time before that of each overdue time-out, or 0 if there is none."""
        first = self._timers.first_durable(self._tree.parents)
        if first is None or (late := self._clock() - first.deadline) < 0:
            return 0
        # A run that stalls finds a timer's time a little off, so leave what room there is.
        room = max(min(late, (first.deadline - self._fired) // 2), 2 * SLACK)
        return max(first.deadline - room, self._suspended)

    def watch(self, arrived: Iterable[Ticket], held_back: Iterable[Ticket]) -> None:
        """Note the timers that the handler has set or moved since the last look."""
        timers, tree, is_retracing = self._timers, self._tree, bool(self._records.pending)
        now, latest = self.position if is_retracing else self._clock(), self._present()
        for ticket in arrived:
            record = ticket.record if ticket.is_replayed else None
            if ticket.future.done() or not (record or ticket.wait):
                continue
            began = max(self._began, record.began) if record and record.began else now
            latest = max(latest, began)
            for task in tree.lineage(ticket.task):
                timers.watch(task, began, durable=ticket.is_wait)
        timers.follow(latest)
        upcoming = self._records.upcoming()
        if is_retracing or (upcoming is not None and timers.had_timed_out(upcoming)):
            for task in tree.free:
                timers.watch(task, self.position)
        if is_retracing and timers.has_passing_limit():
            # As in `first_limit`, a time-out may have been set around a wait that began earlier.
            waits = [each for each in held_back if each.is_wait and not each.future.done()]
            for task in self._around(waits) & tree.free:
                timers.watch(task, self.position, durable=True)

    def first_limit(self, waits: list[Ticket]) -> Tracked | None:
        """Return the first to fall due of the time-outs that run on during these waits."""
        around = self._around(waits)
        for task in around & self._tree.free:  # It may have been set after the wait began.
            self._timers.watch(task, self._present(), durable=True)
        return self._timers.first_durable(around)

    def end_overdue(self, limit: Tracked) -> float:
        """End a time-out that fell due while the task was suspended."""
        # A record that is being stored says that its operation came first.
        is_storing = any(scope.record.ended for scope in self._tree.active)
        is_tied = limit.deadline <= self._fired + 2 * SLACK  # No record could tell the two apart.
        may_wait = not is_tied and time.monotonic() - self._woke < _STEP_DELAY
        if is_storing or (may_wait and self._tree.is_working):
            return POLL
        return self._fire(limit, limit.deadline)

    def before_start(self, record: Record, *, is_reached: bool) -> float | None:
        """End a sleep that a branch was in before it came to this record."""
        moment = record.began if is_reached else record.began + SLACK
        return self._skip_to(lambda each: each.due_for(record), moment, ())

    def before_upcoming(self, cancellable: Collection[Task]) -> float | None:
        """End a time-out that came between two operations."""
        record = self._records.upcoming()
        if record and self._timers.had_timed_out(record) and self._tree.is_idle(Awaiting.SLEEP):
            return self._skip_to(lambda t: t.due_before(record), record.began + SLACK, cancellable)
        return None

    def before_ending(self, ticket: Ticket, record: Record) -> float | None:
        """End a timer that an earlier run saw fire before this operation ended."""
        if ticket.is_replayed:
            if self._records.has_unreached_loser(record) and self._is_redoing_work():
                return POLL  # Its branch would be cancelled before it got as far as it once did.
            return self._skip_to(lambda each: each.due_for(record), record.ended, self._tree.free)
        if record.waited and self.position < self._suspended:
            limit = self.first_limit([ticket])
            if limit is not None and limit.deadline <= self._suspended + SLACK:
                return self.end_overdue(limit)
        return None

    def abandon(self, ticket: Ticket, record: Record) -> bool:
        """End the timer that most likely cancelled an operation, if there is one."""
        if fired := self._timers.abandon(record, {*self._tree.lineage(ticket.task)}):
            self._note_firing(fired, fired.deadline)
        return fired is not None

    def _skip_to(
        self, due: Callable[[Tracked], int], moment: int, cancellable: Collection[Task]
    ) -> float | None:
        tracked = self._timers.first_due(due, moment, cancellable)
        return None if tracked is None else self._fire(tracked, due(tracked))

    def _fire(self, tracked: Tracked, moment: int) -> float:
        if tracked.timer.kind != "sleep" and self._is_redoing_work():
            return POLL
        if tracked.is_durable and (sleep := self._timers.first_inside(tracked, self._present())):
            tracked, moment = sleep, sleep.deadline
        self._timers.fire(tracked)
        self._note_firing(tracked, moment)
        return 0

    def _note_firing(self, tracked: Tracked, moment: int) -> None:
        self._fired = max(self._fired, tracked.deadline)
        self.reach(moment)

    def _is_redoing_work(self) -> bool:
        """Work outside operations is done again in real time, and may once have beaten a limit."""
        is_busy = any(awaiting(each) is Awaiting.UNKNOWN for each in self._tree.free)
        return is_busy and time.monotonic() - self._started < _WORK_DELAY

    def _present(self) -> int:
        """No record says when a timer was set, so each run counts from the last thing to happen."""
        return self.position + int((time.monotonic() - self._moved) * 1e6)

    def _around(self, waits: list[Ticket]) -> set[Task]:
        """Return the branches whose time-outs run on during these waits.

        Those are the ones that started them, and any that wait for a branch of another's.
        """
        tree = self._tree
        around = tree.lineages([each.task for each in waits])
        if waits and (others := tree.free - around):
            others -= tree.lineages(tree.parents.keys() - tree.free)
            around |= {each for each in others if awaiting(each) is Awaiting.BRANCHES}
        return around
