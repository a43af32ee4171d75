"""Keeps a handler's asyncio timers in step with its records.

A rerun passes in a moment what once took minutes or days. So each timer is given the time at which
it fell due in the task's own history, and is fired early when the rerun gets to that time.
"""

import asyncio
from collections.abc import Collection, Iterable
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
    duration: int
    deadline: int
    is_durable: bool = False  # It encloses a wait, so it runs on while the task is suspended.

    def due_for(self, record: Record) -> int:
        """Return when it fell due in the run that made a record. A rerun sets a timer anew."""
        if self.is_durable:
            return self.deadline
        return max(self.deadline, record.rerun_at + self.duration)


class Timers:
    def __init__(self) -> None:
        self._tracked: dict[object, Tracked] = {}
        self._skips = 0

    def watch(self, task: Task, now: int, *, durable: bool = False) -> None:
        """Note a task's timers. `now` is how far its history has got."""
        for timer in awaits.timers(task):
            if (tracked := self._tracked.get(timer.handle)) is None:
                duration = int(min(timer.when - asyncio.get_running_loop().time(), 1e11) * 1e6)
                tracked = Tracked(timer, task, duration, now + duration)
                self._tracked[timer.handle] = tracked
            tracked.is_durable |= durable and timer.kind != "sleep"

    def passed_record(self) -> None:
        self._skips = 0

    def skip_to(self, record: Record, moment: int) -> int | None:
        """End the first sleep or `asyncio.wait` that was over by `moment`. Return when it was."""
        pauses = [each for each in self._set() if each.timer.kind != "timeout"]
        first = min(pauses, key=lambda each: each.due_for(record), default=None)
        if first is None or first.due_for(record) > moment or self._skips >= _MOST_SKIPS:
            return None
        self._skips += 1
        first.timer.fire()
        return first.due_for(record)

    def abandon(self, record: Record) -> bool:
        """Fire the timer that most likely ended an abandoned operation, if there is one."""

        def distance(each: Tracked) -> int:
            return min(abs(due - record.ended) for due in (each.deadline, each.due_for(record)))

        possible = [each for each in self._set() if each.deadline <= record.ended + SLACK]
        if not possible or self._skips >= 2 * _MOST_SKIPS:
            return False
        self._skips += 1
        min(possible, key=distance).timer.fire()
        return True

    def first_durable(self, tasks: Collection[Task]) -> Tracked | None:
        durable = (each for each in self._set() if each.is_durable and each.task in tasks)
        return min(durable, key=lambda each: each.deadline, default=None)

    def _set(self) -> Iterable[Tracked]:
        self._tracked = {key: each for key, each in self._tracked.items() if each.timer.is_set()}
        return self._tracked.values()
