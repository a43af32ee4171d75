"""Stores how a run leaves its task: asking, suspended, held or ended."""

import time
from typing import Any

import msgspec

from moot._utils.clock import moment_of
from moot.protocol.extensions import BUDGET, OUTCOME_UNKNOWN, QUESTION
from moot.protocol.lifecycle import ENDED, WAITING, Move
from moot.protocol.types import Part
from moot.runtime import keys
from moot.runtime.execution import holds
from moot.runtime.execution.ending import Ending
from moot.runtime.execution.holds import Hold
from moot.runtime.journal import Journal
from moot.runtime.operations.ask import question_id
from moot.runtime.replay.engine import Replay
from moot.runtime.replay.scopes import Scope
from moot.runtime.replay.tickets import Question, Wait
from moot.runtime.state import Runtime, TaskSpec
from moot.store.outbox import WAKE
from moot.store.parking import Parked
from moot.telemetry import log

UNKNOWN_KEY = keys.mark("", keys.Mark.UNKNOWN)


class Reporter:
    def __init__(self, runtime: Runtime, journal: Journal, spec: TaskSpec) -> None:
        self.runtime, self.journal, self.row, self.spec = runtime, journal, journal.row, spec
        self.started = time.monotonic()
        self.was_paused = False  # An earlier run left the task suspended or held.
        self.has_deliveries = False  # The run has put something in the outbox.
        self.parked: Parked | None = None
        self._outcome: dict[str, bool] = {}

    def note_unknown_outcome(self) -> None:
        if not self._outcome:
            self._outcome = {OUTCOME_UNKNOWN: True}
            self.journal.record(UNKNOWN_KEY, True, counted=False)

    def enqueue(self, kind: str, key: str, body: Any) -> None:
        self.journal.also(self.runtime.outbox.enqueue(self.row.id, kind, key, body))
        self.has_deliveries = True

    def ask(self, replay: Replay, scope: Scope, question: Question, usage: dict[str, Any]) -> None:
        records, effects, journal = replay.records, replay.effects, self.journal
        self._close_question(replay)
        asked = msgspec.structs.replace(scope.record, unfinished=False, turn=effects.output.turn)
        records.open_question = scope.key
        effects.repeats.store()
        journal.record(scope.key, asked, counted=False)
        details = {"id": question_id(self.row.id, scope.key), **question.details}
        move = Move.ASK_AUTH if question.auth else Move.ASK
        journal.move(move, question.parts, usage, {QUESTION: details})
        self._tell_parent()
        self._count_settled()

    def _close_question(self, replay: Replay) -> None:
        """The next answer must not be taken for that of a question that is no longer asked."""
        records = replay.records
        if key := records.open_question:
            records.open_question = ""
            self.journal.record(key, records.reopened(key), counted=False)

    def suspend(
        self, replay: Replay, waits: list[Wait], wake_at: int | None, usage: dict[str, Any]
    ) -> None:
        if any(wait.question for wait in waits):
            self.park("asking", wake_at)
            return
        self._close_question(replay)
        if self.row.state in WAITING:
            self._tell_parent()
        # What it waits for says more than when it will give up waiting.
        wait = min(waits, key=lambda each: (each.kind == "sleep", each.until or 0))
        until = wait.until and moment_of(wait.until).isoformat().replace("+00:00", "Z")
        shown = {"kind": wait.kind, "until": until, **wait.details}
        pause = {"waiting": {name: value for name, value in shown.items() if value}}
        if pause != self.journal.pause:
            self.journal.move(Move.PROGRESS, [Part(text=wait.text)], pause | usage)
        self.park("suspended", wake_at)

    def hold(self, hold: Hold, wake_at: int | None = None) -> None:
        if not self.journal.closed:
            log.warning("%s %s", hold.text, hold.advice)
            self.journal.record(holds.KEY, hold, counted=False)
            if hold.metadata != self.journal.pause:
                self.journal.move(Move.PROGRESS, [Part(text=hold.text)], hold.metadata)
            self.park("held", wake_at)

    def park(self, reason: Parked, wake_at: int | None) -> None:
        if not self.journal.closed:
            self.parked = reason
            self.journal.park(reason, wake_at)

    def complete(self, closing: list[Part] | None, usage: dict[str, Any]) -> None:
        self.journal.move(Move.COMPLETE, closing, usage | self._outcome)
        self._tell_parent()
        self._count_settled()

    def settle(self, ending: Ending) -> None:
        if self.journal.state not in ENDED:
            used: dict[str, Any] = {"calls": ending.calls, "tokens": ending.tokens}
            used.update({"exhausted": True} if ending.exhausted else {})
            move = Move.REJECT if ending.rejected else Move.FAIL
            self.journal.move(move, [Part(text=ending.reason)], {BUDGET: used, **self._outcome})
            self._tell_parent()
            self._count_settled()

    def _tell_parent(self) -> None:
        """A parent that saw this task pause or ask may be parked itself, and not listening."""
        if self.spec.parent and (self.was_paused or self.row.state in WAITING):
            self.enqueue(WAKE, "parent", [self.spec.caller.subject, self.spec.parent])

    def _count_settled(self) -> None:
        seconds = time.monotonic() - self.started
        self.runtime.metrics.settled(self.spec.skill, self.journal.state, seconds)
