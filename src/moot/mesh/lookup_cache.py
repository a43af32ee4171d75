"""Keeps the gateway's last answers, so that known peers can be called while it is down."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from moot.mesh.registry_client import Listing
from moot.protocol.codec import digest
from moot.protocol.errors import Unavailable
from moot.store.database import Database
from moot.store.documents import Documents

_FRESH = 2.0
_MOST_REMEMBERED = 1000
_STORED_FOR = 86_400.0
_STORED_AGAIN = 3600.0


class Lookup(NamedTuple):
    text: str = ""
    name: str = ""
    skill: str = ""
    tag: str = ""
    limit: int = 1


class _Answer(NamedTuple):
    listings: list[Listing]
    stale_at: float = 0.0
    stored_at: float = -_STORED_AGAIN


class LookupCache:
    """Answers are also stored, to outlast a restart; but not those to a text, as few recur."""

    def __init__(self, database: Database, agent: str) -> None:
        self._answers: dict[Lookup, _Answer] = {}
        self._stored = Documents(database, f"lookups/{agent}", list[Listing])

    def remembered(self, lookup: Lookup) -> tuple[list[Listing], bool]:
        """The last answer in this process, and whether it is too fresh to ask again."""
        answer = self._answers.get(lookup) or _Answer([])
        return answer.listings, time.monotonic() < answer.stale_at

    async def fall_back(self, lookup: Lookup) -> list[Listing]:
        """The last answer, here or in the store. It then counts as fresh for a moment."""
        answer = self._answers.get(lookup)
        if answer is None:
            with suppress(Unavailable, DecodeError):
                if document := await self._stored.get(digest(lookup)):
                    answer = _Answer(document.value)
        if answer is None:
            return []
        self._remember(lookup, answer.listings, answer.stored_at)
        return answer.listings

    async def keep(self, lookup: Lookup, listings: list[Listing]) -> None:
        """Take the gateway's answer, which also tells where its first agents are by name."""
        unranked = (replace(each, skill="", score=0.0, confident=False) for each in listings[:10])
        answers = {Lookup(name=each.name): [each] for each in unranked} | {lookup: listings}
        now, writes = time.monotonic(), []
        for asked, found in answers.items():
            last = self._answers.get(asked) or _Answer([])
            is_due = found != last.listings or now - last.stored_at >= _STORED_AGAIN
            self._remember(asked, found, now if is_due else last.stored_at)
            if is_due and not asked.text:
                writes.append(self._store(asked, found))
        await asyncio.gather(*writes)

    def _remember(self, lookup: Lookup, listings: list[Listing], stored_at: float) -> None:
        self._answers.pop(lookup, None)
        self._answers[lookup] = _Answer(listings, time.monotonic() + _FRESH, stored_at)
        if len(self._answers) > _MOST_REMEMBERED:
            del self._answers[next(iter(self._answers))]

    async def _store(self, lookup: Lookup, listings: list[Listing]) -> None:
        with suppress(Unavailable):
            if listings:
                await self._stored.put(digest(lookup), listings, ttl=_STORED_FOR)
            else:
                await self._stored.delete(digest(lookup))
