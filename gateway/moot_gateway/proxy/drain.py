"""Lets requests under way finish when the gateway stops, and tells the rest to try again."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from moot.protocol.errors import Unavailable
from moot.protocol.operations import SUBSCRIBE, Operation
from moot.protocol.types import SendRequest, Stream
from moot.server.service import CallContext

T = TypeVar("T")

_AGAIN = "The gateway is shutting down; try again, with the same messageId"
_RESUME = "The gateway is shutting down; subscribe to the task again"


class Drain:
    """Counts the requests under way, so that a stop can wait up to `grace` seconds for them."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.draining = self._is_over = False
        self._waits: set[asyncio.Timeout] = set()
        self._working = 0  # Subscriptions do not count: they may be idle for good.

    async def finish(self) -> None:
        """Refuse new messages, wait out the grace, and then cut what is left."""
        self.draining, end = True, time.monotonic() + self._grace
        while self._working and time.monotonic() < end:
            await asyncio.sleep(0.02)
        self._is_over = True
        for wait in self._waits:
            wait.reschedule(0)

    def refuse_sends(self, call: CallContext, request: Any) -> None:
        """Raise Unavailable for a new message, once the drain has begun."""
        if self.draining and isinstance(request, SendRequest):
            raise Unavailable(_AGAIN)

    async def track(self, operation: Operation, work: Awaitable[Any]) -> Any:
        """Await a request's response, and cut it or its stream short when the grace ends."""
        self._working += 1
        try:
            response = await self._until_over(work, _AGAIN)
        finally:
            self._working -= 1
        if operation.streams:
            response = self._follow(response, works=operation is not SUBSCRIBE)
            await anext(response)  # Only a generator that has begun cleans up when it is closed.
        return response

    async def _follow(self, stream: Stream, *, works: bool) -> Stream:
        self._working += works
        try:
            async with aclosing(stream):
                yield []
                while (frames := await self._until_over(anext(stream, None), _RESUME)) is not None:
                    yield frames
                    del frames  # An idle stream should not hold its last batch.
        finally:
            self._working -= works

    async def _until_over(self, work: Awaitable[T], advice: str) -> T:
        wait = asyncio.timeout(0 if self._is_over else None)
        try:
            async with wait:
                self._waits.add(wait)
                return await work
        except TimeoutError:
            if wait.expired():
                raise Unavailable(advice) from None
            raise
        finally:
            self._waits.discard(wait)
