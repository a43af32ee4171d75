"""A second connection to the store, on a thread and an event loop of its own.

It goes on working while a handler blocks the main event loop.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import Context
from typing import Any, TypeVar

from moot.store.connect import connect
from moot.store.database import Database

T = TypeVar("T")


class StoreThread:
    def __init__(self, loop: asyncio.AbstractEventLoop, database: Database) -> None:
        self._loop, self._database = loop, database

    def submit(self, work: Callable[[Database], Coroutine[Any, Any, T]]) -> Future[T]:
        return _submit(work(self._database), self._loop)


def _submit(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> Future[T]:
    return Context().run(asyncio.run_coroutine_threadsafe, work, loop)


@asynccontextmanager
async def store_thread(url: str) -> AsyncIterator[StoreThread]:
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()

    threading.Thread(target=run, name="moot-lease", daemon=True).start()
    try:
        database = await asyncio.wrap_future(_submit(connect(url), loop))
        try:
            yield StoreThread(loop, database)
        finally:
            await asyncio.wrap_future(_submit(database.aclose(), loop))
    finally:
        loop.call_soon_threadsafe(loop.stop)
