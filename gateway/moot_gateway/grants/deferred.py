"""Stores the tasks that the gateway keeps for external agents while their users consent."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from msgspec import Struct

from moot._utils.periodic import background, cancel_all
from moot.files.service import Files
from moot.protocol import types as t
from moot.protocol.errors import Retryable
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.telemetry import log_failure

_WAIT = 30 * 86_400  # Retention counts from a task's end, and a task may wait long for an answer.


class Deferred(Struct, omit_defaults=True):
    """A task as the gateway shows it until its agent can be asked, and its ids at that agent."""

    task: t.Task
    parent: str = ""  # the task of the agent that made the call
    consent: str = ""  # what it waits for
    request: t.SendRequest | None = None  # It is sent once the user has consented.
    extensions: str = ""  # those that the request asked for
    is_sent: bool = False  # The request has left, and its reply has not been stored.
    agent_task: str = ""
    agent_context: str = ""


class DeferredTasks:
    """A task is changed only under its lock, so that one replica sends its request."""

    def __init__(self, database: Database, settings: Settings, files: Files) -> None:
        self.files = files
        self._tasks = Documents(database, "deferred-tasks", Deferred)
        self._locks = Documents(database, "deferred-locks", bool)
        self._settings = settings
        self._jobs: set[asyncio.Task[None]] = set()

    async def get(self, key: str) -> Deferred | None:
        found = await self._tasks.get(key)
        return found.value if found else None

    async def put(self, key: str, task: Deferred, user: str, *, is_new: bool = False) -> None:
        """With `is_new`, a task that is stored already stays as it is."""
        retention = self._settings.retention
        ttl = retention + _WAIT if retention else None
        await self._tasks.put(key, task, version=0 if is_new else None, ttl=ttl, user=user)

    @asynccontextmanager
    async def locked(self, key: str) -> AsyncIterator[bool]:
        """Give whether the lock was free. A crash holds it for no longer than `lease`."""
        lease = self._settings.lease

        async def renew() -> None:
            while True:
                await asyncio.sleep(lease / 3)
                with suppress(Retryable):
                    await self._locks.put(key, True, ttl=lease)

        if not await self._locks.put(key, True, version=0, ttl=lease):
            yield False
            return
        try:
            async with background(renew()):
                yield True
        finally:
            await self._locks.delete(key)

    async def start(self, work: Callable[[], Awaitable[None]], timeout: float) -> None:
        """Begin work that must outlast the request that prompted it, and wait for it a while."""

        async def run() -> None:
            try:
                await work()
            except Retryable:
                pass  # The next look at the task tries again.
            except Exception as error:
                log_failure("a task could not go on after its user's consent", error)

        self._jobs.add(job := asyncio.create_task(run()))
        job.add_done_callback(self._jobs.discard)
        await asyncio.wait([job], timeout=timeout)

    async def aclose(self) -> None:
        if self._jobs:
            _, unfinished = await asyncio.wait(self._jobs, timeout=self._settings.grace)
            await cancel_all(unfinished)
