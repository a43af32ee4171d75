"""Keeps a handler's asyncio timers in step with its records.

A rerun passes in a moment what once took minutes or days. So each timer is given the time at which
it fell due in the task's own history, and is fired early when the rerun gets to that time.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from moot.runtime.replay import awaits
from moot.runtime.replay.records import Record
from moot.runtime.replay.scopes import Task

SLACK = 250_000  # microseconds by which a timer's time in history may be off
_MOST_SKIPS = 100  # in a row, since a loop that polls always has another sleep


@dataclass(eq=False)
class Tracked:
    timer: awaits.Timer
    task: Task
    when: float = math.inf  # the timer's own, when it was last looked at
    duration: int = 0
    deadline: int = 0
    is_durable: bool = False  # It encloses a wait, so it runs on while the task is suspended.

    def follow(self, now: int) -> bool:
        """Take up the timer's time if it is new or has been moved. Return False once it is over."""
        if (when := self.timer.when()) is not None and when != self.when:
            self.duration = int(min(when - asyncio.get_running_loop().time(), 1e11) * 1e6)
            self.when, self.deadline = when, now + self.duration
        return when is not None

    @property
    def is_set(self) -> bool:
        return self.when < math.inf and self.timer.when() is not None

    def due_for(self, record: Record) -> int:
        """Return when it fell due in the run that made a record. A rerun sets a timer anew."""
        # After downtime, an operation is recorded as ending later than a time-out that it beat.
        was_beaten = 0 < record.reached < self.deadline - SLACK
        if self.is_durable and not was_beaten:
            return self.deadline
        return max(self.deadline, record.rerun_at + self.duration)

    def due_before(self, record: Record) -> int:
        """Return when it fell due in the run that began a record, which another may have ended."""
        return self.deadline if record.rerun_at > record.began else self.due_for(record)


class Timers:
    def __init__(self) -> None:
        self._tracked: dict[object, Tracked] = {}
        self._seen: dict[tuple[Task, bool], object] = {}  # what each task waited for then
        self._skips = 0

    def watch(self, task: Task, now: int, *, durable: bool = False) -> None:
        """Note a task's timers. `now` is how far its history has got."""
        waiter = awaits.waiter_of(task)
        if waiter is not None and self._seen.get((task, durable)) is waiter:
            return
        self._seen[task, durable] = waiter
        for timer in awaits.timers(task):
            if (tracked := self._tracked.get(timer.handle)) is None:
                tracked = self._tracked[timer.handle] = Tracked(timer, task)
                tracked.follow(now)
            tracked.is_durable |= durable and timer.kind != "sleep"

    def follow(self, now: int) -> None:
        """Forget the timers that are over, and count those that were rescheduled from `now`."""
        self._tracked = {key: each for key, each in self._tracked.items() if each.follow(now)}

    def passed_record(self) -> None:
        self._skips = 0

    def first_due(
        self, due: Callable[[Tracked], int], moment: int, cancellable: Collection[Task]
    ) -> Tracked | None:
        """Return the first timer that was due by `moment`.

        A time-out is left alone if it would reach a task that is not `cancellable`. That one is in
        an operation, whose record says whether it was cancelled.
        """
        passed = [each for each in self._set() if due(each) <= moment]
        for each in sorted(passed, key=due) if self._skips < _MOST_SKIPS else ():
            reached = awaits.cancelled_with(each.task) if each.timer.kind == "timeout" else ()
            if all(task in cancellable for task in reached):
                return each
        return None

    def first_inside(self, limit: Tracked, now: int) -> Tracked | None:
        """Return the first `asyncio.sleep` inside a time-out that would have ended before it."""
        inside = {*awaits.cancelled_with(limit.task)}
        for task in inside:
            self.watch(task, now)
        sleeps = [
            each for each in self._set() if each.timer.kind == "sleep" and each.task in inside
        ]
        first = min(sleeps, key=lambda each: each.deadline, default=limit)
        return first if first.deadline < limit.deadline and self._skips < _MOST_SKIPS else None

    def fire(self, tracked: Tracked) -> None:
        self._skips += not tracked.is_durable or tracked.duration < SLACK
        tracked.timer.fire()

    def has_passing_limit(self) -> bool:
        """Return whether a time-out is set that is not known to be durable."""
        return any(each.timer.kind != "sleep" and not each.is_durable for each in self._set())

    def had_timed_out(self, record: Record) -> bool:
        """Return whether a time-out that is still set was due when a record began."""
        limits = (each for each in self._set() if each.timer.kind != "sleep")
        return any(each.due_before(record) <= record.began + SLACK for each in limits)

    def abandon(self, record: Record, around: Collection[Task]) -> Tracked | None:
        """Fire the timer that most likely ended an abandoned operation, and return it.

        `around` is its branch, and those that started that.
        """

        def distance(each: Tracked) -> int:
            return min(abs(due - record.ended) for due in (each.deadline, each.due_for(record)))

        possible = [each for each in self._set() if each.deadline <= record.ended + SLACK]
        if not possible or self._skips >= 2 * _MOST_SKIPS:
            return None
        self._skips += 1
        # A busy process fires timers late, and yet in their order.
        limits = (each for each in possible if each.timer.kind != "sleep" and each.task in around)
        first = min(limits, key=lambda each: each.due_for(record), default=None)
        if first is None or first.due_for(record) > record.ended:
            first = min(possible, key=distance)
        first.timer.fire()
        return first

    def first_durable(self, tasks: Collection[Task]) -> Tracked | None:
        durable = (each for each in self._set() if each.is_durable and each.task in tasks)
        return min(durable, key=lambda each: each.deadline, default=None)

    def _set(self) -> Iterable[Tracked]:
        return [each for each in self._tracked.values() if each.is_set]
