"""Tells a client's automatic retry from a request that only has the same words.

OpenAI's packages send no idempotency key. They number their tries in `x-stainless-retry-count`.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from moot.protocol.codec import digest, invalid
from moot.protocol.types import new_id
from moot.store.database import Database
from moot.store.documents import Documents, clock
from moot_gateway.ingress.chat.conversations import Position

BEAT = 1.0  # seconds

_MISSED_BEATS = 3
_KEPT = 86400
_LONGEST_BACKOFF = 15  # The `openai` package waits for up to 8 seconds between tries.
_LONGEST_RETRY_AFTER = 120
_USUAL_TIMEOUT = 600.0
_RETRY_COUNT = "x-stainless-retry-count"


class Attempt(Struct, omit_defaults=True):
    """What was done for one request, so that a retry does the same."""

    content: str  # The request's hash.
    message_id: str
    start: Position
    task_id: str = ""  # It is set once the agent has taken the message.
    began: float = 0
    ended: float = 0
    is_cut: bool = False  # The client went away, or was told to try again.
    gateway: str = ""  # The id of the pulse of the gateway that runs it.


class Pulse:
    """Lets one replica tell that another has crashed. It beats only once a request has needed it.

    Attributes:
        id: The name of this gateway process in the store.
        started: When this gateway started.
    """

    def __init__(self, database: Database) -> None:
        self.id, self.started = new_id(), time.time()
        self._database, self._beats = database, Documents(database, "chat-pulses", bool)
        self._is_needed = False

    async def start(self) -> None:
        if not self._is_needed:
            self._is_needed = True
            await self.beat()

    async def beat(self) -> None:
        if self._is_needed:
            await self._beats.put(self.id, True, ttl=_LONGEST_RETRY_AFTER)

    async def has_just_stopped(self, gateway: str) -> bool:
        """Wait until a gateway's next beat has come or is overdue, and return whether overdue."""
        if (last := await self._beats.get(gateway)) is None:
            return False
        while await clock(self._database) < last.updated_at + _MISSED_BEATS * BEAT * 1000:
            await asyncio.sleep(BEAT / 10)
            if await self._beats.get(gateway) != last:
                return False
        return True


class Attempts:
    """The latest attempt at one request."""

    def __init__(
        self,
        database: Database,
        user: str,
        owner: str,
        content: str,
        headers: Mapping[str, str],
        pulse: Pulse,
    ) -> None:
        self._documents = Documents(database, "chat-attempts", Attempt)
        self._user, self._content, self._headers = user, content, headers
        self._pulse = pulse
        self._named = headers.get("idempotency-key", "")
        self._key = digest([owner, self._named]) if self._named else content
        self._is_plain = not (self._named or _RETRY_COUNT in headers)

    async def repeated(self) -> Attempt | None:
        """Return the attempt that this request is a retry of, if it is one.

        Raises:
            InvalidParams: The request's idempotency key was used for another request.
        """
        if (found := await self._documents.get(self._key)) is None:
            return None
        if found.value.content != self._content:
            raise invalid("Idempotency-Key", "it was used before, for another request")
        last = found.value
        if self._named or self._is_retry(last):
            return last
        if last.ended or not self._is_plain:
            return None
        if await self._pulse.has_just_stopped(last.gateway):
            return last
        # Its gateway has now had time to store that the client went away.
        found = await self._documents.get(self._key)
        return found.value if found and self._is_retry(found.value) else None

    async def begin(self, attempt: Attempt) -> Attempt:
        """Store an attempt. Of requests that race with one idempotency key, the first stands."""
        if not self._named:
            await self.save(attempt)
        elif not await self._documents.put(
            self._key, attempt, version=0, ttl=_KEPT, user=self._user
        ):
            return await self.repeated() or attempt
        return attempt

    async def save(self, attempt: Attempt) -> None:
        if self._is_plain:
            attempt.gateway = self._pulse.id
            await self._pulse.start()
        await self._documents.put(self._key, attempt, ttl=_KEPT, user=self._user)

    def _is_retry(self, last: Attempt) -> bool:
        now, tries = time.time(), self._headers.get(_RETRY_COUNT)
        if tries is None:
            if not last.ended and last.began < self._pulse.started:  # A crash cut it off.
                return now - self._pulse.started < _LONGEST_RETRY_AFTER
            return last.is_cut and now - last.ended < _LONGEST_RETRY_AFTER
        if tries == "0":
            return False
        if not last.ended:
            return True
        # A first try may never have arrived, and `last` is then an older request's. A reply that
        # was lost is asked for again either at once, or when the client's time-out is up.
        timeout = _USUAL_TIMEOUT
        with suppress(ValueError):
            timeout = float(self._headers.get("x-stainless-read-timeout", ""))
        pause = _LONGEST_RETRY_AFTER if last.is_cut else _LONGEST_BACKOFF
        return now - last.ended < pause or 0 <= now - last.began - timeout < _LONGEST_BACKOFF
