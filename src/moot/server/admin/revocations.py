"""Lets a process know that it has missed no revocation that was confirmed.

A gateway cannot reach every agent and replica to tell it of a revocation. So a process may act on
what it has read only for a short time, and a revocation is confirmed once that time has passed.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from moot.protocol.errors import Unavailable

PATH = "/registry/revocations"
GATEWAY_AGE = 0.1  # A gateway answers its agents from a reading that is at most this old.
_AGE = 0.75
CONFIRM_AFTER = 1.0  # This is longer than the two ages together.


class RevocationSync:
    """Shares the readings of the revocations among all who need a recent one.

    Args:
        read: Brings the keyring's revocations up to date, or raises Unavailable.
    """

    def __init__(self, read: Callable[[], Awaitable[None]]) -> None:
        self._read = read
        self._began = float("-inf")  # This is when the last reading that succeeded began.
        self._reading: asyncio.Task[None] | None = None

    async def ensure_current(self) -> None:
        """Return at a moment at which the keyring holds every confirmed revocation.

        Raises:
            Unavailable: The revocations could not be read in time.
        """
        for _ in range(2):  # The first reading may have had to connect, or to fetch the keyring.
            await self.ensure_within(_AGE)
            if time.monotonic() - self._began <= _AGE:
                return
        raise Unavailable("the revocations could not be read in time")

    async def ensure_within(self, age: float) -> None:
        """Wait for a reading that began no more than `age` seconds before this call."""
        earliest = time.monotonic() - age
        while self._began < earliest:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read_once())
            await asyncio.shield(self._reading)

    async def _read_once(self) -> None:
        began = time.monotonic()
        await self._read()
        self._began = began
