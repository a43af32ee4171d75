"""Recognises the output that an earlier turn has shown, where a rerun's progress cannot tell.

Code that runs beside a question has no order against it, so a rerun may reach that code's output
before the answer or after it. Each turn therefore counts its output by content, and by the branch
that made it. Output that is not counted by content, but is by branch, varies between runs.
"""

import asyncio
from collections import Counter, defaultdict
from contextvars import ContextVar

from moot.protocol.codec import digest
from moot.runtime import keys
from moot.runtime.journal import Journal
from moot.runtime.keys import Mark
from moot.runtime.replay.records import Effect, Record, Records
from moot.runtime.replay.scopes import Scope

# The branch was waiting when this turn began. So all that it shows from now on is new, as is all
# that is shown by the branches that it goes on to start.
_has_caught_up: ContextVar[bool] = ContextVar("has_caught_up", default=False)


class Repeats:
    def __init__(self, journal: Journal, records: Records, turn: int) -> None:
        self._journal, self._turn = journal, turn
        self._unstored: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by operation
        self._counted: Counter[str] = Counter()  # by this run, up to its latest `store`
        self._varying: set[str] = set()  # the operations whose own output has differed
        by_turn: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for of_turn, counts in records.marks(Mark.SHOWN, tuple[int, dict[str, int]]):
            _raise_to(by_turn[of_turn], counts)
        self._is_complete = by_turn.keys() >= set(range(turn))  # Format 1 counted only a part.
        for _, question in records.of_kind("ask") if turn else ():
            _raise_to(by_turn[question.turn - 1], question.shown_aside)
        self._stored = by_turn.pop(turn, Counter())
        self._unmet: Counter[str] = Counter()
        for earlier in by_turn.values():
            self._unmet.update(earlier)

    def meet(self, scope: Scope, effect: Effect) -> bool | None:
        """Count a piece of output. Return whether an earlier turn showed it, or None if unsure."""
        task = asyncio.current_task()
        is_own = task is scope.task
        content = digest([scope.key, is_own, effect] if scope.key or is_own else effect)
        branch = f"{scope.key}#{scope.branches.get(task, '') if task else ''}"
        is_varying = is_own and scope.key in self._varying
        may_repeat = not (is_varying or _has_caught_up.get())
        had_output = self._count(scope, f"{branch}:{effect.kind}", may_repeat)
        if self._count(scope, content, may_repeat):
            return True
        if had_output and is_own and effect.kind != "progress":  # Later matches would be by chance.
            self._varying.add(scope.key)
        is_sure = self._is_complete and not (had_output or is_varying or scope.tree.is_sequential)
        return False if is_sure else None

    def _count(self, scope: Scope, name: str, may_repeat: bool) -> bool:
        if may_repeat and self._unmet.get(name):
            self._unmet[name] -= 1
            return True
        self._unstored[scope.key][name] += 1
        return False

    def passed(self, record: Record) -> None:
        if record.waited and record.turn == self._turn:
            _has_caught_up.set(True)

    def forget(self, key: str) -> None:
        """An operation has ended, so no rerun will enter it."""
        self._unstored.pop(key, None)

    def store(self, *, if_changed: bool = False) -> None:
        """Store what has been counted with the next commit, after which an answer may come."""
        counts: dict[str, int] = {}
        while self._unstored:
            for name, times in self._unstored.popitem()[1].items():
                self._counted[name] += times
                if self._counted[name] > self._stored[name]:
                    counts[name] = self._counted[name]
        if counts or not if_changed:
            value = self._turn, counts
            self._journal.record(keys.mark("", Mark.SHOWN, digest(value)), value, counted=False)


def _raise_to(counter: Counter[str], counts: dict[str, int]) -> None:
    for name, times in counts.items():
        counter[name] = max(counter[name], times)
