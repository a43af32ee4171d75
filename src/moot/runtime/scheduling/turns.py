"""Starts the tasks of skills that have a key, a concurrency or a rate, each in its turn.

A task goes from waiting straight to a worker that has a place for it. If it went through the queue,
tasks could overtake each other there, or gather and then start in a burst.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from moot.runtime.scheduling.queue import Queue
from moot.runtime.skills import TurnRules
from moot.runtime.state import Runtime
from moot.store.documents import Document, clock
from moot.store.tasks import TaskRow
from moot.store.turns import Candidate, Turns

_RECOUNT = 0.25  # seconds for which the count of many waiting tasks, or of none, is trusted
_MANY = 200
_RETRY = 0.01  # seconds until a replica that lost a race looks again


class Starter(Protocol):
    """What `Admission` needs of its worker."""

    id: str
    runtime: Runtime
    queue: Queue
    draining: bool

    @property
    def free(self) -> int: ...

    async def start_claimed(self, claim: Callable[[], Awaitable[list[TaskRow]]]) -> int: ...

    def enqueued(self) -> None: ...

    async def may_be_elsewhere(self, skill: str, *, with_turns: bool = False) -> bool: ...


class Admission:
    def __init__(self, worker: Starter, wake: Callable[[], None]) -> None:
        self._worker, self._runtime, self._wake = worker, worker.runtime, wake
        handlers = self._runtime.agent.handlers
        self.rules = {skill: each.turns for skill, each in handlers.items() if each.turns}
        self.turns = Turns(self._runtime.database, self._runtime.name, worker.id)
        self.due: dict[str, int] = {}  # when each skill that its rate holds back may next start
        self._counted = 0.0
        self._alarms: dict[str, asyncio.TimerHandle] = {}

    async def start(self) -> None:
        await self.turns.declare(
            {each: each in self.rules for each in self._runtime.agent.handlers}
        )

    async def would_wait(self, skill: str, key: str) -> bool:
        """Return whether a new task would have to wait its turn."""
        rules = self.rules[skill]
        if rules.gap and await self._rest(rules, await self.turns.last_start(skill)) > 0:
            return True
        most = rules.concurrency
        return most is not None and await self.turns.unfinished(skill, key) >= most

    async def admit(self) -> None:
        """Start what may start, at most one task for each key, and come back if there is more."""
        for skill in list(self.rules):
            if await self._admit(skill, self.rules[skill]):
                self.rules[skill] = self.rules.pop(skill)  # Other skills get the next free place.
                self._wake()
        is_few = self.rules and self._worker.queue.awaiting_turn.total() < _MANY
        if is_few or time.monotonic() - self._counted > _RECOUNT:
            await self._recount()

    async def _admit(self, skill: str, rules: TurnRules) -> bool:
        worker, turns = self._worker, self.turns
        last = await turns.last_start(skill)
        if rules.key is None:
            candidates = await turns.next_of_skill(skill, rules.concurrency)
        else:
            candidates = await turns.next_of_keys(skill, rules.concurrency or 1)
        if candidates and rules.gap and (rest := await self._rest(rules, last)) > 0:
            self.due[skill] = self._runtime.now() + int(rest * 1e6)
            self._come_back(skill, rest)
            return False
        self.due.pop(skill, None)
        chosen = self._choose(candidates, 1 if rules.gap else _MANY)
        if not chosen or worker.draining:
            return False
        claim = partial(turns.claim, last, [each.id for each in chosen], self._runtime.time_skipped)
        if not await worker.start_claimed(claim):
            self._come_back(skill, _RETRY)
            return False
        worker.queue.awaiting_turn -= Counter(each.owner for each in chosen)
        return True

    def _choose(self, candidates: list[Candidate], most: int) -> list[Candidate]:
        """As in the queue, callers with the fewest tasks running go first."""
        queue, free = self._worker.queue, self._worker.free
        if free <= 0:
            return [each for each in candidates if queue.has_spare_place(each.owner, free)][:1]
        running, ranks = queue.running.copy(), {}
        for each in candidates:
            ranks[each] = running[each.owner]
            running[each.owner] += 1
        return sorted(candidates, key=ranks.__getitem__)[: min(free, most)]

    async def _rest(self, rules: TurnRules, last: Document[int]) -> float:
        """Return the seconds until the rate allows a start, by the clock that replicas share."""
        if last.value < 0:
            return 0
        passed = (await clock(self._runtime.database) - last.updated_at) / 1e3
        return rules.gap - passed - max(self._runtime.time_skipped - last.value, 0) / 1e6

    def _come_back(self, skill: str, seconds: float) -> None:
        if alarm := self._alarms.get(skill):
            alarm.cancel()
        self._alarms[skill] = asyncio.get_running_loop().call_later(min(seconds, 60), self._wake)

    async def _recount(self) -> None:
        self._counted = time.monotonic()
        waiting, by_owner = await self.turns.waiting(), Counter[str]()
        for _, owner, tasks in waiting:
            by_owner[owner] += tasks
        self._worker.queue.awaiting_turn = by_owner
        # During a deploy, a skill's turns are kept for as long as any replica's code has them.
        if unknown := {skill for skill, _, _ in waiting} - self.rules.keys():
            for skill in unknown:
                if not await self._worker.may_be_elsewhere(skill, with_turns=True):
                    await self.turns.end(skill)
                    self._worker.enqueued()
