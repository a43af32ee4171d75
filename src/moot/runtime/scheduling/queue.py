"""Decides which queued tasks a worker claims next. It does no I/O.

Callers take turns, and those with the fewest tasks running go first. A caller with none running may
use a few spare places, so that it need not wait for another's slow tasks to end.

A task that has been in several crashes in a row is a *suspect*. Suspects are started one after
another, and fewer at a time with each crash, until the one that causes the crashes runs alone.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count

from moot.settings import Limits
from moot.store.leases import SUSPECT, Queued

_SPARE = 10  # A tenth of each limit is kept for callers that use little.
_MOST_CLAIMED = 100
_SUSPECTS_AT_ONCE = (64, 4, 1)  # after two crashes, three, and more


class Queue:
    """Counts what waits in the store, as last read there and as changed here since."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.running: Counter[str] = Counter()
        self.awaiting_turn: Counter[str] = Counter()  # They count as queued, but are parked.
        self._waiting: Counter[str] = Counter()
        self._suspects: Counter[int] = Counter()
        self._turns: dict[str, int] = {}
        self._numbers = count(1)

    def __len__(self) -> int:
        return self._waiting.total() + self._suspects.total()

    def replace(self, counts: Iterable[Queued]) -> None:
        self._waiting, self._suspects = Counter(), Counter()
        for owner, crashes, tasks in counts:
            if crashes < SUSPECT:
                self._waiting[owner] += tasks
            else:
                self._suspects[crashes] += tasks
        self._turns = {owner: self._turns.get(owner, 0) for owner in self._waiting}

    def add(self, owner: str) -> None:
        self._waiting[owner] += 1

    def may_start(self, owner: str, free: int) -> bool:
        """Return whether a new task may start without being queued."""
        if free > 0 and not self._waiting:
            return True
        return owner not in self._waiting and self.has_spare_place(owner, free)

    def has_spare_place(self, owner: str, free: int) -> bool:
        spare = self._limits.max_running // _SPARE
        return spare > 0 and free + spare > 0 and not self.running[owner]

    def is_full_for(self, owner: str, also_waiting: int) -> bool:
        """`also_waiting` counts tasks that are not queued, but that hold no place either."""
        most = self._limits.max_queued
        spare = most // _SPARE
        own = self._waiting[owner] + self.awaiting_turn[owner] + self.running[owner]
        waiting = len(self) + self.awaiting_turn.total() + also_waiting
        return waiting >= (most - spare if own >= max(spare // _SPARE, 1) else most)

    def next_turn(self, free: int) -> tuple[str, int] | None:
        """Return whose tasks to claim next, and how many."""
        if not self._waiting:
            return None
        owner = min(self._waiting, key=lambda each: (self.running[each], self._turns.get(each, 0)))
        if free <= 0:
            return (owner, 1) if self.has_spare_place(owner, free) else None
        return owner, min(max(free // len(self._waiting), 1), _MOST_CLAIMED)

    def claimed(self, owner: str, wanted: int, got: int) -> None:
        self._turns[owner] = next(self._numbers)
        self._waiting[owner] -= got
        if got < wanted or self._waiting[owner] <= 0:
            del self._waiting[owner]

    def next_suspect(self, running: Sequence[tuple[int, float]]) -> int:
        """Return how many crashes the next suspect to start must have, or 0 if none may start.

        `running` holds the crashes and the start time of each suspect that is running. One that
        has lasted a while stops holding the others back.
        """
        if not self._suspects:
            return 0
        now, lease, crashes = time.monotonic(), self._limits.lease, max(self._suspects)
        watched = [each for each, start in running if now - start < lease * 2.0 ** min(each - 4, 9)]
        most = _SUSPECTS_AT_ONCE[min(crashes - SUSPECT, len(_SUSPECTS_AT_ONCE) - 1)]
        return crashes if len(watched) < most and set(watched) <= {crashes} else 0

    def claimed_suspect(self, crashes: int, got: int) -> None:
        self._suspects[crashes] -= 1
        if not got or self._suspects[crashes] <= 0:
            del self._suspects[crashes]

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)
