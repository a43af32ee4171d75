"""Decides which tasks this process runs, and keeps its lease on them.

The store is the only truth about who runs what. Each tick compares it with the runs in memory, so
a cancel on another replica, a lost lease and a commit of unknown outcome all heal in the same way.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from moot._utils.periodic import PeriodicTask
from moot.protocol.errors import Busy, TimedOut, Unavailable
from moot.protocol.types import Event
from moot.runtime.outbox.dispatcher import Dispatcher
from moot.runtime.run import Run
from moot.runtime.state import Runtime, TaskSpec, read_spec
from moot.store.documents import expire_documents
from moot.store.leases import Leases
from moot.store.tasks import TaskRow
from moot.telemetry import log

_CLAIM = 100


class Worker:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.runs: dict[str, Run] = {}
        self.queued = 0
        self.draining = False
        self._settings = settings = runtime.settings
        self._leases = Leases(runtime.database, runtime.name)
        self.id = self._leases.worker
        self.dispatcher = Dispatcher(runtime, self.id)
        self._arriving: list[str] = []  # being stored as ours, and not yet in `runs`
        self._replies: set[asyncio.Timeout] = set()
        self._renewed = self._valid_until = self._lenient_until = 0.0
        self._confirmed = asyncio.Event()
        self._taking = asyncio.Lock()
        self._ticker = PeriodicTask(self._tick, settings.lease / 8)
        self._claimer = PeriodicTask(self._claim, settings.lease / 8)
        self._cleaner = PeriodicTask(self._expire, min(60, max(settings.retention / 4 or 60, 0.25)))
        runtime.database.on_append = self._appended_elsewhere

    async def start(self) -> list[Coroutine[Any, Any, None]]:
        """Take the lease, and give the jobs that must run from now on."""
        await self._tick()
        feeds = self.runtime.feeds
        return [
            self._ticker(),
            self._claimer(),
            self._cleaner(),
            self.dispatcher.run(),
            feeds.poll(),
        ]

    def has_room(self) -> bool:
        """Whether a new task can start at once. If not, it goes to the queue or is refused."""
        self._check_accepting()
        if not self.queued and self._free > 0:
            return True
        if self.queued >= self._settings.max_queued:
            raise Busy("The agent has too many tasks (max_running and max_queued); try again later")
        return False

    def check_room_for_answer(self) -> None:
        """An answer goes ahead of the queue: someone has been part of this task for a while."""
        self._check_accepting()
        if self._free + self._settings.max_queued <= 0:
            raise Busy("The agent has too many tasks (max_running and max_queued); try again later")

    def _check_accepting(self) -> None:
        if self.draining:
            raise Unavailable("The agent is shutting down; try again")

    @property
    def _free(self) -> int:
        return self._settings.max_running - len(self.runs) - len(self._arriving)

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

    def run(self, row: TaskRow, spec: TaskSpec, log: list[Event] | None) -> Run:
        if earlier := self.runs.get(row.id):
            earlier.journal.abandon()
        self.runs[row.id] = run = Run(self, row, spec)
        run.start(log)
        return run

    def release(self, run: Run) -> None:
        del self.runs[run.row.id]
        if run.has_deliveries:
            self.dispatcher.wake()
        if self.queued:
            self._claimer.wake()

    def enqueued(self) -> None:
        if self._free > 0:
            self._claimer.wake()

    async def confirm_lease(self) -> None:
        """Wait, if the lease may have run out, until it is renewed and the runs are checked."""
        while time.monotonic() > self._valid_until:
            self._confirmed.clear()
            self._ticker.wake()
            await self._confirmed.wait()

    def _appended_elsewhere(self, task_ids: list[str]) -> None:
        self.runtime.feeds.notice(task_ids)
        if any(task_id in self.runs for task_id in task_ids):
            self._ticker.wake()

    async def _tick(self) -> None:
        now, lease = time.monotonic(), self._settings.lease
        if now - self._renewed > lease / 4 or not self._valid_until:
            await self._leases.renew(lease)
            if self._valid_until and time.monotonic() - self._renewed > lease / 2:
                # If the store was down, the others could not renew either: give them time to.
                self._lenient_until = time.monotonic() + lease / 2
            self._renewed = now
        await self._reconcile()
        self._valid_until = self._renewed + lease
        self._confirmed.set()
        if time.monotonic() > self._lenient_until and not self.draining:
            await self._recover()

    async def _recover(self) -> None:
        if count := await self._leases.requeue_orphans():
            log.warning("taking up %d task(s) from a process that stopped", count)
            self._claimer.wake()

    async def _reconcile(self) -> None:
        async with self._taking:
            checked = list(self.runs.values())
            owned = await self._leases.owned()
            for run in checked:
                if owned.get(run.row.id) != run.row.fence and not run.journal.closed:
                    run.journal.abandon()
            known = {*self.runs, *self._arriving}
            strays = [(task_id, fence) for task_id, fence in owned.items() if task_id not in known]
            await asyncio.gather(*(self._leases.hand_over(*stray) for stray in strays))

    async def _claim(self) -> None:
        self.queued = await self._leases.queued()
        while self.queued and self._free > 0 and not self.draining:
            async with self._taking:
                rows = await self._leases.claim(min(self._free, _CLAIM))
                for row in rows:
                    self.run(row, read_spec(row.origin), None)
            self.queued = max(self.queued - len(rows), 0) if rows else 0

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
        with suppress(Unavailable):
            await self._leases.end()
