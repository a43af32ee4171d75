"""Decides when a failed request is made again, and for how long."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

from moot._utils.backoff import delay
from moot.protocol.errors import Busy, Retryable, TimedOut, Unavailable, Unreachable
from moot.settings import Limits

# An address that has never answered is more likely wrong than restarting.
_DEAD_ADDRESS = 2.0

# Told before each wait: why, and for how many more seconds the request may be tried.
on_wait: ContextVar[Callable[[Retryable, float], None] | None] = ContextVar("on_wait", default=None)


class ConnectionLost(Unavailable):
    """The connection was lost, and the request may have run."""

    default_message = "The connection was lost, and the request may have run"


class RetryState:
    """Paces the attempts at one request, or at one task's stream."""

    def __init__(self, settings: Limits, *, accepted: bool = False) -> None:
        self._limit = settings.reconnect_timeout
        self._may_have_run = self._answered = accepted
        self._failures = 0
        self._since = 0.0

    def progress(self) -> None:
        """The agent has the task and is answering: start afresh at the next failure."""
        self._may_have_run = self._answered = True
        self._failures = 0

    async def wait(self, error: Retryable) -> None:
        """Wait until the next attempt is due, or raise if time is up."""
        if not self._failures:
            self._since = monotonic()
        self._may_have_run |= not never_ran(error)
        self._answered |= not isinstance(error, Unreachable)
        limit = self._limit if self._answered else min(self._limit, _DEAD_ADDRESS)
        left = self._since + limit - monotonic()
        asked = (
            0 if isinstance(error, ConnectionLost | Unreachable | TimedOut) else error.retry_after
        )
        if asked >= left:
            if self._may_have_run and never_ran(error):
                # True of this attempt only. Whoever believed it might run the task a second time.
                raise Unavailable(str(error), retry_after=error.retry_after) from error
            raise error
        # A lone cut is mended at once, and is no news.
        if (tell := on_wait.get()) and (self._failures or not isinstance(error, ConnectionLost)):
            tell(error, left)
        self._failures += 1
        await asyncio.sleep(min(asked + delay(self._failures - 1, 0.05, 1), left))


def never_ran(error: Retryable) -> bool:
    """A 502 or 503 does not count: a proxy gives those for requests that it did pass on."""
    return isinstance(error, Unreachable | Busy)
