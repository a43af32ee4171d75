"""Decides which tasks this process runs.

The store is the only truth about who runs what. Each tick compares it with the runs in memory, so
a cancel on another replica, a lost lease and a commit of unknown outcome all heal in the same way.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

from moot._utils.periodic import PeriodicTask
from moot.protocol.errors import Busy, TimedOut, Unavailable
from moot.protocol.types import Event, new_id
from moot.runtime.execution.run import Run
from moot.runtime.outbox.dispatcher import Dispatcher
from moot.runtime.scheduling.lease import Lease
from moot.runtime.scheduling.queue import Queue
from moot.runtime.scheduling.turns import Admission
from moot.runtime.state import Runtime, TaskSpec, read_spec
from moot.store.documents import expire_documents
from moot.store.leases import SUSPECT, Leases
from moot.store.tasks import TaskRow
from moot.telemetry import log

_BATCH = 200
_RECOUNT = 0.25  # seconds for which the count of a long queue is trusted
_SUSPECT_GAP = 0.02
_TOO_MANY = "The agent has too many tasks (max_running and max_queued); try again later"


class Worker:
    def __init__(self, runtime: Runtime) -> None:
        assert runtime.store_thread is not None
        self.id, self.runtime = new_id(), runtime
        self.runs: dict[str, Run] = {}
        self.queue = Queue(runtime.settings)
        self.draining = False
        self.dispatcher = Dispatcher(runtime, self.id)
        self._settings = settings = runtime.settings
        leases = partial(Leases, agent=runtime.name, version=runtime.agent.version, worker=self.id)
        self._leases = leases(runtime.database)
        self._lease = Lease(runtime.store_thread, leases, settings)
        self._checked_lapses = 0
        self._arriving: list[str] = []  # being stored as ours, and not yet in `runs`
        self._cut_off: list[str] = []  # tasks that may have been cancelled with undos unstored
        self._stopping: list[Run] = []  # runs that are over, but whose code may not be
        self._kept: set[str] = set()  # the ended tasks that stay ours until those have stopped
        self._calling = 0  # runs that wait for another agent, and so hold no place
        self._replies: set[asyncio.Timeout] = set()
        self._counted = self._suspect_started = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._held_tried = (0, "")  # how far through the held tasks this code has been tried
        self._held_here: set[str] = set()
        self._taking = asyncio.Lock()
        period = min(settings.lease / 8, 1)
        self._ticker = PeriodicTask(self._tick, period)
        self._claimer = PeriodicTask(self._claim, period)
        self._waker = PeriodicTask(self._queue_due, period)
        self._cleaner = PeriodicTask(self._expire, min(60, max(settings.retention / 4 or 60, 0.25)))
        self.admission = Admission(self, self._claimer.wake)
        self._turns_first = False
        self.runs_begun = 0
        runtime.database.on_append = self._appended_elsewhere

    async def start(self) -> list[Coroutine[Any, Any, None]]:
        """Take the lease, and return the jobs that must run from now on."""
        await self._lease.take()
        await self.admission.start()
        await self._tick()
        retrier = PeriodicTask(self._retry_held, min(self._settings.lease / 4, 2))
        jobs = self._ticker, self._claimer, self._waker, retrier, self._cleaner
        return [*(job() for job in jobs), self.dispatcher.run(), self.runtime.feeds.poll()]

    def has_room(self, owner: str, *, is_delegated: bool = False) -> bool:
        """Return whether a new task can start at once. If not, it is queued, or this raises Busy.

        Tasks that wait for a call count as queued, except against the calls that they wait for.
        """
        self._check_accepting()
        calling = 0 if is_delegated else max(self._calling - self._settings.max_running, 0)
        if not calling and self.queue.may_start(owner, self.free):
            return True
        if self.queue.is_full_for(owner, calling):
            raise Busy(_TOO_MANY)
        return False

    async def check_room_for_turn(self, owner: str, skill: str, key: str) -> None:
        """Raise Busy if a new task would have to wait, and the queue is full for its caller."""
        self._check_accepting()
        queue = self.queue
        if queue.is_full_for(owner, 0) and (
            not queue.may_start(owner, self.free - queue.awaiting_turn[owner])
            or await self.admission.would_wait(skill, key)
        ):
            raise Busy(_TOO_MANY)

    def check_room_for_answer(self) -> None:
        """An answer goes ahead of the queue: someone has been part of this task for a while."""
        self._check_accepting()
        if self.free + self._settings.max_queued <= 0:
            raise Busy(_TOO_MANY)

    def _check_accepting(self) -> None:
        if self.draining:
            raise Unavailable("The agent is shutting down; try again")

    @property
    def free(self) -> int:
        return self._settings.max_running - len(self.runs) + self._calling - len(self._arriving)

    @contextmanager
    def arriving(self, task_id: str) -> Iterator[None]:
        """Hold a place for a task while it is being stored as this worker's."""
        self._arriving.append(task_id)
        try:
            yield
        finally:
            self._arriving.remove(task_id)

    @asynccontextmanager
    async def replying(self) -> AsyncIterator[None]:
        """A bare reply has no task, but gets a task's deadline, and its grace on a stop."""
        self._check_accepting()
        limit = asyncio.timeout(deadline := self._settings.deadline)
        try:
            async with limit:
                self._replies.add(limit)
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            self._check_accepting()
            raise TimedOut(f"The deadline ({deadline:.10g} s) was reached") from None
        finally:
            self._replies.discard(limit)

    def run(
        self, row: TaskRow, spec: TaskSpec, log: list[Event] | None, size: int | None = None
    ) -> Run:
        if earlier := self.runs.get(row.id):
            earlier.journal.abandon()
        self.runs[row.id] = run = Run(self, row, spec)
        self.queue.running[row.owner] += 1
        self.runs_begun += 1
        run.start(log, size)
        return run

    def count_calling(self, change: int) -> None:
        self._calling += change
        if change > 0 and (self.queue or self.queue.awaiting_turn):
            self._claimer.wake()

    def release(self, run: Run) -> None:
        del self.runs[run.row.id]
        running, owner = self.queue.running, run.row.owner
        running[owner] -= 1
        if not running[owner]:
            del running[owner]
        if run.reporter.has_deliveries:
            self.dispatcher.wake()
        takes_turns = run.spec.skill in self.admission.rules
        if self.queue or self.queue.awaiting_turn or takes_turns:
            self._claimer.wake()
        if run.reporter.parked == "held":
            self._held_here.add(run.row.id)
        if run.reporter.parked:
            self._waker.wake()
        elif not run.journal.is_released:  # The store may still have it down to this worker.
            self._stopping.append(run)
            if run.may_have_undos:
                self._cut_off.append(run.row.id)
            self._ticker.wake()

    def enqueued(self) -> None:
        """A task may have been queued that this worker has not counted."""
        self._counted = 0
        self._claimer.wake()

    def queued(self) -> None:
        """A task that `queue` has counted is now in the store."""
        if self.free > 0 or self.queue.next_turn(self.free):
            self.enqueued()

    async def wake(self, task_id: str) -> bool:
        """Have a task look again at what it waits for. Return False if it is not in this store."""
        found = await self.runtime.parking.wake(task_id)
        self.woken(task_id)
        return found

    def woken(self, task_id: str) -> None:
        """The store now says that a task is to look again at what it waits for."""
        self._waker.wake()
        if task_id in self.runs:
            self._ticker.wake()

    def cut_off(self, task_id: str) -> None:
        """Stop a run as a crash would, for a test. The task is then taken up again."""
        if run := self.runs.get(task_id):
            run.journal.abandon()
        self._ticker.wake()

    async def is_idle(self) -> bool:
        """Start whatever is due, for a test, and return whether nothing is under way even so."""
        if self.runs or self._arriving:
            return False
        await self._tick()
        await self._queue_due()
        self._counted = 0
        await self._claim()
        is_delivering = await self.dispatcher.is_delivering()
        async with self._taking:
            return not (is_delivering or self.runs or self._arriving or self._cut_off or self._kept)

    async def confirm_lease(self) -> None:
        """Wait, if the lease may have run out, until it is renewed and the runs are checked."""
        while not self._lease.is_valid or self._checked_lapses != self._lease.lapses:
            self._ticker.wake()
            await asyncio.sleep(0.05)

    async def may_be_elsewhere(self, skill: str, *, with_turns: bool = False) -> bool:
        """Return whether another replica may have a skill that this one lacks, as in a deploy."""
        could_judge, declared = self._lease.may_judge_others, await self.admission.turns.declared()
        is_declared = any(each.get(skill) if with_turns else skill in each for each in declared)
        return is_declared or not (could_judge and self._lease.may_judge_others)

    def _appended_elsewhere(self, task_ids: list[str]) -> None:
        self.runtime.feeds.notice(task_ids)
        if any(task_id in self.runs for task_id in task_ids):
            self._ticker.wake()

    async def _tick(self) -> None:
        lapses = self._lease.lapses
        while self._cut_off:
            await self.runtime.tasks.request_undo(task_id := self._cut_off[0])
            with suppress(ValueError):  # `is_idle` may have been here meanwhile.
                self._cut_off.remove(task_id)
            self.enqueued()
        await self._reconcile()
        self._checked_lapses = lapses
        may_recover = self._lease.may_judge_others and not self.draining
        if may_recover and (count := await self._leases.requeue_orphans()):
            log.warning("taking up %d task(s) from a process that stopped", count)
            self.enqueued()

    async def _reconcile(self) -> None:
        async with self._taking:
            checked = list(self.runs.values())
            owned = await self._leases.owned()
            for run in checked:
                found = owned.get(run.row.id)
                if (found is None or found.fence != run.row.fence) and not run.journal.closed:
                    run.journal.abandon()
                elif found is not None and found.is_woken:
                    run.wake()
            # An ended task's undos, and the next task with its key, wait for its code to stop.
            self._stopping = [run for run in self._stopping if run.is_stopping]
            stopping = {run.row.id for run in self._stopping} & owned.keys()
            self._kept = {key for key in stopping if owned[key].has_ended}
            known = {*self.runs, *self._arriving, *self._cut_off, *self._kept}
            strays = [(key, found.fence) for key, found in owned.items() if key not in known]
            await asyncio.gather(*(self._leases.hand_over(*stray) for stray in strays))
        if strays:
            self.enqueued()

    async def _claim(self) -> None:
        """Queued tasks and those that wait their turn get the first free place alternately."""
        first, second = self._claim_queued, self.admission.admit
        if self._turns_first:
            first, second = second, first
        begun = self.runs_begun
        await first()
        self._turns_first ^= self.runs_begun != begun
        await second()

    async def _claim_queued(self) -> None:
        queue = self.queue
        if len(queue) < _BATCH or time.monotonic() - self._counted > _RECOUNT:
            self._counted = time.monotonic()
            queue.replace(await self._leases.queued())
        while not self.draining and (turn := queue.next_turn(self.free)):
            queue.claimed(*turn, await self.start_claimed(partial(self._leases.claim, *turn)))
        if queue.has_suspects:
            await self._claim_suspect()
            asyncio.get_running_loop().call_later(_SUSPECT_GAP, self._claimer.wake)

    async def _claim_suspect(self) -> None:
        if self.draining or time.monotonic() < self._suspect_started + _SUSPECT_GAP:
            return
        running = [(run.crashes, run.reporter.started) for run in self.runs.values()]
        crashes = self.queue.next_suspect([each for each in running if each[0] >= SUSPECT])
        if crashes and self.free > 0:
            got = await self.start_claimed(partial(self._leases.claim_suspect, crashes))
            self.queue.claimed_suspect(crashes, got)
            self._suspect_started = time.monotonic()

    async def start_claimed(self, claim: Callable[[], Awaitable[list[TaskRow]]]) -> int:
        async with self._taking:
            rows = await claim()
            for row in rows:
                self.run(row, read_spec(row.origin), None)
        return len(rows)

    async def _queue_due(self) -> None:
        """Queue the parked tasks whose time has come, and set an alarm for the next."""
        parking, now = self.runtime.parking, self.runtime.now
        while not self.draining and (moment := await parking.next_wake()) is not None:
            if moment > now():
                if self._alarm is not None:
                    self._alarm.cancel()
                delay = min((moment - now()) / 1e6 + 0.001, 60)
                self._alarm = asyncio.get_running_loop().call_later(delay, self._waker.wake)
                return
            # Tasks that wake together must not fill the queue, and so turn new ones away.
            if len(self.queue) > max(self._settings.max_queued // 2, _BATCH):
                return
            if not await parking.queue_due(now(), _BATCH):
                return
            self.enqueued()
            await asyncio.sleep(0)

    async def _retry_held(self) -> None:
        """Try each held task once with this process's code, which may be what it needs."""
        parking, version = self.runtime.parking, self.runtime.agent.version
        while held := await parking.held(version, self._held_tried, _BATCH):
            for entry in held:
                if self.draining or self.free <= 0:
                    return
                if entry[1] not in self._held_here:
                    await self.start_claimed(partial(self._leases.claim_held, entry[1]))
                self._held_here.discard(entry[1])
                self._held_tried = entry

    async def _expire(self) -> None:
        await expire_documents(self.runtime.database)
        if self._settings.retention:
            await self.runtime.tasks.expire(int((time.time() - self._settings.retention) * 1e6))

    async def drain(self) -> None:
        """Let tasks finish for the grace period, then hand the rest over.

        In its second half no new step begins, so that few are cut off midway.
        """
        self.draining = True
        await self._until_idle(self._settings.grace / 2)
        for run in self.runs.values():
            run.wind_down()
        await self._until_idle(self._settings.grace / 2)
        for run in self.runs.values():
            run.leave()
        for limit in self._replies:
            if not limit.expired():
                limit.reschedule(0)
        await self._until_idle(2)
        for run in list(self.runs.values()):
            run.journal.abandon()
        await self.dispatcher.drain()
        with suppress(Unavailable):
            await self._reconcile()
        self.runtime.feeds.close()

    async def _until_idle(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (self.runs or self._arriving or self._replies) and time.monotonic() < end:
            await asyncio.sleep(0.02)

    async def end_lease(self) -> None:
        await self._lease.end()
