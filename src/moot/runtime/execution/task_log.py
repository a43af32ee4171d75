"""Reads from a task's log what a rerun needs to know of its past."""

from typing import Any

import msgspec

from moot._utils.clock import micros
from moot.protocol.lifecycle import WAITING, fold, pause_of
from moot.protocol.types import Artifact, Event, Message
from moot.runtime import keys
from moot.runtime.replay.records import ReceivedAnswer, Records

BEGAN_KEY = keys.mark("", keys.Mark.BEGAN)


def _copy(message: Message) -> Message:
    """A stored message is shared with those who follow the task, so a handler gets a copy."""
    return msgspec.json.decode(msgspec.json.encode(message), type=Message)


class TaskLog:
    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._turn_start = 1
        self.answers: list[ReceivedAnswer] = []
        self.pause: dict[str, Any] = {}  # what its latest status says of a suspension or a hold
        self.was_paused = False
        self.created = self.started = 0  # in microseconds
        self._stood_still = self._still_since = 0
        for index, event in enumerate(events):
            holder = event.status_update or event.task
            if holder is None or holder.status.timestamp is None:
                continue
            moment = micros(holder.status.timestamp)
            if index and (answer := events[index - 1].message) is not None:
                self.answers.append(ReceivedAnswer(answer, moment))
                self._turn_start = index
            self.created = self.created or moment
            self.started = self.started or (moment if index else 0)
            self._stood_still += moment - self._still_since if self._still_since else 0
            self.pause = pause_of(holder.metadata) if holder.metadata else {}
            self.was_paused |= bool(self.pause)
            self._still_since = moment if self.pause or holder.status.state in WAITING else 0

    @property
    def message(self) -> Message:
        """The message that opened the task."""
        task = self._events[0].task
        assert task is not None
        return _copy(task.history[0])

    def began(self, records: Records) -> int:
        """Return when the task's first run began, or 0 if it has only been queued."""
        return records.noted(BEGAN_KEY, int) or self.started

    def seconds_used(self, now: int) -> float:
        """Return how much of its deadline is gone. The clock stands still while the task waits."""
        return ((self._still_since or now) - self.created - self._stood_still) / 1e6

    def artifacts_of_turn(self) -> list[Artifact]:
        updates = [each for each in self._events[self._turn_start :] if each.artifact_update]
        return fold([self._events[0], *updates]).artifacts if updates else []
