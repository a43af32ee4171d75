"""Wakes the tasks whose consent is settled, even if their agent is down just then."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from moot._utils.periodic import PeriodicTask
from moot.protocol.codec import digest
from moot.protocol.errors import A2AError, Retryable, TaskNotFound
from moot.store.database import Database
from moot.store.documents import Document, Documents
from moot.trust.callers import owner_as_caller
from moot_gateway.grants.models import Waiter

Wake = Callable[[Waiter], Awaitable[object]]

_PERIOD = 2
_EARLY = 30
_SEARCH = 3600
_GIVE_UP = 86_400  # A task also wakes by itself, when its link would have expired.


class Wakes:
    """Keeps each wake in the store until some replica has delivered it."""

    def __init__(self, database: Database) -> None:
        self._owed = Documents(database, "grant-wakes", Waiter)
        self._job: PeriodicTask | None = None

    async def add(self, waiters: Iterable[Waiter], *, is_early: bool = False) -> None:
        """Owe each task a wake.

        An early one is added before the change that it tells of, and again after it. It is
        delivered only if a crash comes between the two.
        """
        for waiter in waiters:
            user = owner_as_caller(waiter.owner).user if waiter.owner else ""
            await self._owed.put(
                digest(waiter), replace(waiter, is_early=is_early), ttl=_GIVE_UP, user=user
            )
        if self._job is not None:
            self._job.wake()

    async def deliver(self, wake: Wake) -> None:
        """Run until cancelled."""

        async def one(owed: Document[Waiter]) -> None:
            if owed.value.is_early and time.time() < owed.updated_at / 1000 + _EARLY:
                return
            try:
                await wake(owed.value)
            except Retryable:
                return
            except TaskNotFound:  # The instance that has its store may be down.
                if time.time() < owed.updated_at / 1000 + _SEARCH:
                    return
            except A2AError:
                pass
            await self._owed.delete(owed.key, version=owed.version)

        async def each() -> None:
            await asyncio.gather(*[one(owed) async for owed in self._owed.scan()])

        self._job = PeriodicTask(each, _PERIOD)
        await self._job()
