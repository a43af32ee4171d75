"""Bounds the posts under way, so that receivers that hang delay no other.

A receiver is one URL, and a server is one host and port. A post that cannot begin waits in memory
only while its receiver is answering promptly. Otherwise it goes back to the store.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from moot._utils import backoff
from moot.settings import Limits

PROMPT = 0.1  # An answer within this many seconds is prompt.
_POSTS_PER_PLACE = 32
_BYTES_PER_POST = 128 * 1024  # A larger body counts as several posts.


class Postponed(Exception):
    """A post was not tried, and is due again after `wait` seconds."""

    def __init__(self, wait: float) -> None:
        self.wait = wait


class Receiver:
    """Holds what is known of one URL, for as long as something is being delivered to it."""

    def __init__(self, url: str, width: int) -> None:
        self.server = urlsplit(url).netloc.lower()
        self.width, self.posts = width, 0
        self.silent_since = time.monotonic()  # This is when its last answered post began.
        self.has_answered = False
        self.vacancy = asyncio.Event()

    @property
    def is_prompt(self) -> bool:
        return self.has_answered and time.monotonic() - self.silent_since < 2 * PROMPT


class ReceiverLimits:
    """Counts the posts under way to each receiver, to each server and in all."""

    def __init__(self, settings: Limits) -> None:
        self._wide = max(settings.max_deliveries // 4, 1)
        self._narrow = max(self._wide // 4, 1)
        self._most = settings.max_deliveries * _POSTS_PER_PLACE
        self._timeout = settings.delivery_timeout
        self._receivers: WeakValueDictionary[str, Receiver] = WeakValueDictionary()
        self._servers: Counter[str] = Counter()
        self._total = 0

    def receiver(self, url: str) -> Receiver:
        return self._receivers.setdefault(url, Receiver(url, self._narrow))

    def check(self, receiver: Receiver) -> None:
        """Raise Postponed if a post to this receiver could not begin soon."""
        # The second half of the posts is kept for servers that have few.
        has_few = self._servers[receiver.server] < self._narrow
        is_full = self._total >= (self._most if has_few else self._most // 2)
        if is_full or (receiver.posts >= receiver.width and not receiver.is_prompt):
            silence = self._timeout if is_full else time.monotonic() - receiver.silent_since
            raise Postponed(backoff.delay(0, max(8 * silence, PROMPT), self._timeout))

    @asynccontextmanager
    async def posting(self, receiver: Receiver, size: int) -> AsyncIterator[None]:
        """Count a post of `size` bytes for as long as the block lasts, or raise Postponed."""
        self.check(receiver)
        while receiver.posts >= receiver.width:
            receiver.vacancy.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(PROMPT):
                    await receiver.vacancy.wait()
            self.check(receiver)
        weight, began = 1 + size // _BYTES_PER_POST, time.monotonic()
        self._count(receiver, 1, weight)
        try:
            yield
        except TimeoutError:
            # The timer keeps the receiver in mind until its other deliveries have come round.
            asyncio.get_running_loop().call_later(2 * self._timeout, lambda: receiver)
            receiver.width = self._narrow
            raise
        else:
            receiver.width, receiver.has_answered = self._wide, True
            receiver.silent_since = max(receiver.silent_since, began)
        finally:
            self._count(receiver, -1, -weight)
            receiver.vacancy.set()

    def _count(self, receiver: Receiver, posts: int, weight: int) -> None:
        receiver.posts += posts
        self._total += weight
        self._servers[receiver.server] += weight
        if not self._servers[receiver.server]:
            del self._servers[receiver.server]
