"""What happens to every request between its binding and its service."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from moot.protocol.errors import Busy
from moot.protocol.operations import Operation
from moot.protocol.types import Stream
from moot.server.binding import presentable
from moot.server.checks import check_capabilities, check_request
from moot.server.service import Call, Service
from moot.settings import Settings
from moot.telemetry import span
from moot.trust.guard import Guard

Resolver = Callable[[Call], Awaitable[Service]]

_MOST_CALLERS = 100_000


class Rates:
    """A token bucket for each caller, holding one second's worth."""

    def __init__(self, per_second: float) -> None:
        self._rate = per_second
        self._size = max(per_second, 1)
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}

    def take(self, who: tuple[str, str]) -> None:
        if not self._rate:
            return
        now = time.monotonic()
        level, then = self._buckets.get(who, (self._size, now))
        level = min(level + (now - then) * self._rate, self._size)
        if level < 1:
            raise Busy(
                f"More than {self._rate:g} requests a second (rate); slow down",
                retry_after=(1 - level) / self._rate,
            )
        if len(self._buckets) >= _MOST_CALLERS:
            self._buckets.clear()
        self._buckets[who] = level - 1, now


class Reception:
    """The bindings' Front: authenticates, limits, checks, and hides unexpected errors."""

    def __init__(self, settings: Settings, guard: Guard, resolve: Resolver) -> None:
        self.settings, self.guard = settings, guard
        self.streams = 0
        self._resolve = resolve
        self._rates = Rates(settings.rate)

    async def admit(self, call: Call) -> None:
        call.caller = caller = await self.guard.authenticate(call.headers)
        self._rates.take((caller.issuer, caller.subject))

    async def invoke(self, call: Call, operation: Operation, request: Any) -> Any:
        with span(operation.name, call.headers.get("traceparent", ""), binding=call.binding):
            try:
                check_request(call, request, self.settings.max_id_length)
                service = await self._resolve(call)
                check_capabilities(call, operation, request, service.card)
                if not operation.streams:
                    return await getattr(service, operation.method)(call, request)
                return await self._open(getattr(service, operation.method), call, request)
            except Exception as error:
                raise presentable(error) from None

    async def _open(
        self, method: Callable[[Call, Any], Awaitable[Stream]], call: Call, request: Any
    ) -> Stream:
        if self.streams >= self.settings.max_streams:
            raise Busy("Too many streams are open (max_streams); try again later")
        stream = self._counted(method, call, request)
        await anext(stream)
        return stream

    async def _counted(
        self, method: Callable[[Call, Any], Awaitable[Stream]], call: Call, request: Any
    ) -> Stream:
        self.streams += 1
        try:
            async with aclosing(await method(call, request)) as stream:
                # Taken by `_open`: only a generator that has begun cleans up when it is closed.
                yield []
                async for frames in stream:
                    yield frames
        except Exception as error:
            raise presentable(error) from None
        finally:
            self.streams -= 1
