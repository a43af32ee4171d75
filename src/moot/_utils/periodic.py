"""Background work that repeats."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any

from moot.protocol.errors import Unavailable
from moot.telemetry import log_failure


class PeriodicTask:
    """Does something every so often, and at once when woken. No error stops it."""

    def __init__(self, work: Callable[[], Awaitable[object]], period: float) -> None:
        self._work, self._period = work, period
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    async def __call__(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._woken.clear()
            try:
                await self._work()
            except Unavailable:
                pass  # The store has logged it.
            except Exception as error:
                log_failure("a background job failed", error)
            timer = loop.call_later(self._period, self.wake)
            await self._woken.wait()
            timer.cancel()


@asynccontextmanager
async def background(*jobs: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run the jobs for as long as the block lasts."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        await cancel_all(tasks)


async def until_first(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run the jobs until one ends, and then cancel the rest. Raise what that one raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    for task in done:
        task.result()


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks and wait until they have ended, whatever they raise."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
