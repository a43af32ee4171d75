"""Renews a worker's lease from a thread, so that a handler that blocks does not lose it."""

import asyncio
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from moot.protocol.errors import Unavailable
from moot.settings import Limits
from moot.store.database import Database
from moot.store.leases import Leases
from moot.store.thread import StoreThread
from moot.telemetry import log, log_failure

_NOTICEABLE = 1.0  # seconds for which the event loop may be blocked before that is logged


class _Stopwatch:
    """The monotonic clock stands still while its host is asleep, and the store's does not."""

    def __init__(self) -> None:
        self._monotonic, self._wall = time.monotonic(), time.time()

    def seconds(self) -> float:
        return max(time.monotonic() - self._monotonic, time.time() - self._wall)


class Lease:
    """Its attributes are written by the thread and read by the event loop."""

    def __init__(
        self, thread: StoreThread, leases: Callable[[Database], Leases], limits: Limits
    ) -> None:
        self._thread, self._leases, self._limits = thread, leases, limits
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._renewed: _Stopwatch | None = None
        self._lenient_until = 0.0
        self._pinged: float | None = None  # when the event loop was sent a call that is yet to run
        self._has_logged = False
        self._renewer: Future[None] | None = None
        self.lapses = 0  # how often it ran out before it was renewed

    @property
    def _age(self) -> float:
        return self._renewed.seconds() if self._renewed else math.inf

    @property
    def is_valid(self) -> bool:
        return self._age < self._limits.lease

    @property
    def may_judge_others(self) -> bool:
        """If the store was down, the other workers could not renew either, and need time to."""
        return self._lenient_until < time.monotonic() and self._age < self._limits.lease / 2

    async def take(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._renew))
        self._renewer = self._thread.submit(self._keep)

    async def end(self) -> None:
        if self._renewer is not None:
            self._renewer.cancel()
        with suppress(Unavailable):  # On the same connection, it comes after any last renewal.
            await asyncio.wrap_future(self._thread.submit(lambda db: self._leases(db).end()))

    async def _keep(self, database: Database) -> None:
        lease = self._limits.lease
        while True:
            await asyncio.sleep(min(lease / 8, _NOTICEABLE))
            is_alive = self._blocked_for() < self._limits.max_blocked
            if is_alive and self._age > lease / 5:
                try:
                    await self._renew(database)
                except Unavailable:
                    pass  # The store has logged it.
                except Exception as error:
                    log_failure("the lease could not be renewed", error)

    async def _renew(self, database: Database) -> None:
        began, lease = _Stopwatch(), self._limits.lease
        await self._leases(database).renew(lease)
        if self._renewed and self._age > lease / 2:
            self._lenient_until = time.monotonic() + lease / 2
            self.lapses += not self.is_valid
        self._renewed = began

    def _blocked_for(self) -> float:
        if (pinged := self._pinged) is None:
            self._pinged, self._has_logged = time.monotonic(), False
            self._loop.call_soon_threadsafe(setattr, self, "_pinged", None)
            return 0
        blocked = time.monotonic() - pinged
        if blocked >= _NOTICEABLE and not self._has_logged:
            self._has_logged = True
            self._log_blocking_line()
        return blocked

    def _log_blocking_line(self) -> None:
        stack = traceback.extract_stack(sys._current_frames().get(self._loop_thread))
        libraries = (sys.base_prefix, sys.prefix, __file__.rpartition("runtime")[0])
        own = [frame for frame in stack if not frame.filename.startswith(libraries)]
        frame = (own or stack)[-1]
        log.warning(
            "the event loop is blocked at %s, line %s (%s), and no other task can run; "
            "put blocking code in a step that is a plain function",
            frame.filename,
            frame.lineno,
            frame.line,
        )
