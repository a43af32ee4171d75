"""Bounds the bytes of large requests and responses that a process holds at once.

A body of up to SMALL bytes is never counted, and so never waits. Requests and responses have
separate budgets, because a request that waits for its response must not wait for other requests.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from moot.protocol.errors import Busy
from moot.settings import Limits

SMALL = 64 * 1024


@dataclass(slots=True, eq=False)
class Reservation:
    holder: str
    size: int


class Capacity:
    """Shares an amount among holders, who take turns.

    Only a holder that has nothing may reach into the second half, so one cannot lock out the rest.
    """

    def __init__(self, limit: int) -> None:
        self._half = max(limit // 2, 1)
        self._total = 0
        self._held: Counter[str] = Counter()
        self._granted: set[Reservation] = set()
        self._waiting: dict[str, dict[Reservation, asyncio.Event]] = {}
        self._evictable: dict[Reservation, Callable[[], None]] = {}

    async def reserve(self, holder: str, size: int, timeout: float | None) -> Reservation | None:
        """Return a reservation, or None if there was no room for it within `timeout` seconds."""
        wanted = Reservation(holder, min(size, self._half))
        if self._make_room(wanted):
            self._grant(wanted)
            return wanted
        granted = self._waiting.setdefault(holder, {})[wanted] = asyncio.Event()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await granted.wait()
        except asyncio.CancelledError:
            self._stop_waiting(wanted)
            self.release(wanted)
            raise
        self._stop_waiting(wanted)
        return wanted if granted.is_set() else None

    def occupy(self, holder: str, size: int) -> Reservation:
        """Count what is in memory already, as far as it fits in the first half."""
        taken = Reservation(holder, max(min(size, self._half - self._total), 0))
        self._grant(taken)
        return taken

    def allow_eviction(self, reservation: Reservation, drop: Callable[[], None]) -> None:
        """Let the reservation be taken back when its room is needed. `drop` is called then."""
        if reservation in self._granted:
            self._evictable[reservation] = drop
            self._wake()

    def release(self, reservation: Reservation) -> None:
        self._take_back(reservation)
        if self._waiting:
            self._wake()

    def _make_room(self, wanted: Reservation) -> bool:
        while self._total + wanted.size > self._half * (1 if self._held[wanted.holder] else 2):
            if not self._evictable:
                return False
            oldest, drop = next(iter(self._evictable.items()))
            self._take_back(oldest)
            drop()
        return True

    def _wake(self) -> None:
        for holder in list(self._waiting):
            for wanted, granted in list(self._waiting[holder].items()):
                if not self._make_room(wanted):
                    break
                self._grant(wanted)
                self._waiting[holder] = self._waiting.pop(holder)  # Its next turn comes last.
                self._stop_waiting(wanted)
                granted.set()

    def _stop_waiting(self, wanted: Reservation) -> None:
        queue = self._waiting.get(wanted.holder, {})
        if queue.pop(wanted, None) and not queue:
            del self._waiting[wanted.holder]

    def _grant(self, reservation: Reservation) -> None:
        self._granted.add(reservation)
        self._total += reservation.size
        self._held[reservation.holder] += reservation.size

    def _take_back(self, reservation: Reservation) -> None:
        if reservation in self._granted:
            self._granted.remove(reservation)
            self._evictable.pop(reservation, None)
            self._total -= reservation.size
            self._held[reservation.holder] -= reservation.size
            if not self._held[reservation.holder]:
                del self._held[reservation.holder]


class InFlight:
    """Holds one process's capacities. Only a gateway reads responses for its callers."""

    def __init__(self, settings: Limits, *, is_gateway: bool = False) -> None:
        self.requests = Capacity(settings.max_in_flight)
        self.responses = Capacity(settings.max_in_flight) if is_gateway else None


class Transfer:
    """Holds the reservations of one inbound request, until `close`.

    Attributes:
        holder: Names the caller, once it is known.
        drop_message: Empties the request's message. It is set where the message is only passed on.
        is_dropped: The message was emptied, so it cannot be sent again.
        window: The most bytes of the body that are held at once, if it is read as a stream.
        is_batch: The body holds several requests, so passing one on frees none of it.
    """

    holder = ""
    drop_message: Callable[[], None] | None = None
    is_dropped = is_batch = False
    window: int | None = None
    _request: Reservation | None = None
    _response: Reservation | None = None
    _unsent: Reservation | None = None
    _has_asked = _is_closed = False

    def __init__(self, in_flight: InFlight) -> None:
        self._requests, self._responses = in_flight.requests, in_flight.responses

    @property
    def is_large(self) -> bool:
        return self._request is not None

    async def reserve_request(self, size: int, timeout: float) -> None:
        """Wait for room for the request's body, or raise Busy."""
        self._request = await self._requests.reserve(self.holder, self.window or size, timeout)
        if self._request is None:
            raise Busy("Too many large requests are under way (max_in_flight); try again later")

    def passed_on(self) -> None:
        """Note that the message is with whoever runs it, so that its room can be taken back."""
        if self._request is not None:
            self._requests.allow_eviction(self._request, self._drop)

    async def reserve_response(self, size: int) -> None:
        """Wait for room to read an agent's response. The work is done, so it is never refused."""
        # A second wait, as in a batch, could be for this request's own reservation.
        if self._responses is None or self._has_asked or self._is_closed:
            return
        self._has_asked = True
        self._response = await self._responses.reserve(self.holder, size, None)
        if self._is_closed:
            self.close()

    def responding(self, size: int) -> None:
        """Count a response that has no reservation, so that its caller's next requests wait."""
        if self._response is None and self._unsent is None:
            self._unsent = self._requests.occupy(self.holder, size)

    def close(self) -> None:
        self._is_closed, self.drop_message = True, None
        if self._request is not None:
            self._requests.release(self._request)
        if self._unsent is not None:
            self._requests.release(self._unsent)
        if self._response is not None and self._responses is not None:
            self._responses.release(self._response)

    def _drop(self) -> None:
        if self.drop_message is not None:
            self.drop_message()
            self.is_dropped = True


current_transfer: ContextVar[Transfer | None] = ContextVar("current_transfer", default=None)
