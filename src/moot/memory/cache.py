"""Keeps the indexes of the sets that were used lately, and has each follow the store.

The store is the truth. Every use of an index first reads what has changed there, so an add or a
forget on one replica is seen by the next operation on any other.
"""

import asyncio
import contextvars
import time
from collections import OrderedDict
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from moot._utils.periodic import PeriodicTask
from moot.memory.embedding import Embedding
from moot.protocol.errors import Unavailable
from moot.settings import Settings
from moot.store.database import Database
from moot.store.memories import PAGE, Head, MemorySet, StoredMemory, wipe_forgotten

if TYPE_CHECKING:
    from moot.memory.index import MemoryIndex

_UPKEEP_PERIOD = 10
_WIPE_AGE = 3  # seconds, in which a search that was under way stores its record
_IDLE = 3600
# A request takes dozens of turns of the event loop. With a pause of 0 between the pages of a large
# set, each of those turns would wait for a page.
_PAUSE = 0.001
_EMBEDDING_WAIT = 5  # seconds for which searches wait while stored memories are embedded
_EMBEDDING_BATCH = 32
_BYTES_PER_SET = 8192


class IndexedSet:
    """A set of memories, and this process's index of it."""

    index: "MemoryIndex"

    def __init__(self, stored: MemorySet, embedding: Embedding) -> None:
        self.stored, self.embedding = stored, embedding
        self.adding = asyncio.Lock()  # It keeps adds in the order in which they were asked for.
        self.uncommitted: set[str] = set()  # the ids of this process's adds that are under way
        self.embedder_task: asyncio.Task[None] | None = None
        self._following = asyncio.Lock()
        self._wait_until = 0.0
        self._reset(Head())

    def _reset(self, head: Head) -> None:
        from moot.memory.index import MemoryIndex

        self.index, self.head = MemoryIndex(), head._replace(version=0)
        self._position, self._identity = (0, ""), self.embedding.identity
        self._unembedded: dict[str, None] = {}

    async def follow(self) -> None:
        """Bring the index up to date with the store."""
        async with self._following:
            head = await self.stored.head()
            is_same = head.generation == self.head.generation and head.version >= self.head.version
            is_mostly_forgotten = len(self.index.ids) > 2 * len(self.index.rows) + PAGE
            if not is_same or is_mostly_forgotten or self._identity != self.embedding.identity:
                self._reset(head)
            while head.version > self.head.version:
                changes = await self.stored.changes(self._position, self._identity)
                for change in changes:
                    self._apply(change)
                if len(changes) < PAGE:
                    break
                await asyncio.sleep(_PAUSE)
            self.head = head

    def _apply(self, change: StoredMemory) -> None:
        self._position = change.version, change.id
        if change.memory is None:
            self.index.remove(change.id)
            self._unembedded.pop(change.id, None)
            return
        row = self.index.add(change.memory)
        if change.vector is not None:
            self.index.vectors.put(row, change.vector)
        elif self._identity:
            self._unembedded[change.id] = None

    async def search(self, text: str, limit: int, now: float) -> list[str]:
        """Return the ids of the memories that suit a text best. `now` is in seconds."""
        vector = await self.embedding.embed(text, is_query=True) if text.strip() else None
        await self.follow()
        if vector is not None and self._unembedded:
            await self._wait_for_vectors()
            await self.follow()
        packed = vector.packed if vector and vector.identity == self._identity else None
        return self.index.search(text, packed, limit, now)

    async def _wait_for_vectors(self) -> None:
        """A memory that has no vector of this embedder yet is found by its words alone."""
        if self.embedder_task is None or self.embedder_task.done():
            self.embedder_task = asyncio.Task(self._embed_stored(), context=contextvars.Context())
            self._wait_until = time.monotonic() + _EMBEDDING_WAIT
        if (left := self._wait_until - time.monotonic()) > 0:
            await asyncio.wait([self.embedder_task], timeout=left)

    async def _embed_stored(self) -> None:
        with suppress(Unavailable):  # The next search starts this again.
            while batch := list(islice(reversed(self._unembedded), _EMBEDDING_BATCH)):
                identity, made = self._identity, {}
                rows = await self.stored.get(batch, identity)
                for row in rows:
                    if row.memory and not row.vector:  # Another replica may have got there first.
                        vector = await self.embedding.embed(row.memory.text)
                        if vector is None or vector.identity != identity:
                            return
                        made[row.id] = vector.packed
                await self.stored.set_vectors(identity, made)
                if identity != self._identity:
                    return
                vectors = {row.id: row.vector or made[row.id] for row in rows}
                for key in filter(self._unembedded.__contains__, batch):
                    del self._unembedded[key]
                    if key in vectors:
                        self.index.vectors.put(self.index.rows[key], vectors[key])
                await asyncio.sleep(0)


class MemoryCache:
    """Holds one agent's indexed sets, up to `max_memory_cache` bytes of them."""

    def __init__(self, database: Database, agent: str, settings: Settings) -> None:
        self._database, self._agent, self._settings = database, agent, settings
        self._embedding = Embedding(settings.memory_model)
        # A set that is in use is found here even after it has lost its place in `_kept`.
        self._alive: WeakValueDictionary[str, IndexedSet] = WeakValueDictionary()
        self._kept: OrderedDict[str, tuple[IndexedSet, int, float]] = OrderedDict()
        self.size = 0

    def stored(self, *, user: str = "", name: str = "") -> MemorySet:
        return MemorySet(self._database, self._agent, user=user, name=name)

    def get(self, stored: MemorySet) -> IndexedSet:
        """Return a set's index, which may be behind the store. Call `keep` after using it."""
        found = self._alive.get(stored.id)
        return found or self._alive.setdefault(stored.id, IndexedSet(stored, self._embedding))

    def keep(self, indexed: IndexedSet) -> None:
        """Keep a set that was just used, in place of those that have been unused for longest."""
        self.drop(indexed.stored.id)
        size = indexed.index.size + _BYTES_PER_SET
        self._kept[indexed.stored.id] = indexed, size, time.monotonic()
        self.size += size
        while self.size > self._settings.max_memory_cache and len(self._kept) > 1:
            self.drop(next(iter(self._kept)))

    def drop(self, set_id: str) -> None:
        if kept := self._kept.pop(set_id, None):
            self.size -= kept[1]

    async def wipe(self, age: float = _WIPE_AGE) -> None:
        await wipe_forgotten(self._database, self._agent, age)

    async def run(self) -> None:
        """Wipe forgotten text and drop idle indexes, until this is cancelled."""
        try:
            await PeriodicTask(self._tidy, _UPKEEP_PERIOD)()
        finally:
            for indexed in list(self._alive.values()):
                if indexed.embedder_task is not None:
                    indexed.embedder_task.cancel()

    async def _tidy(self) -> None:
        while self._kept and next(iter(self._kept.values()))[2] < time.monotonic() - _IDLE:
            self.drop(next(iter(self._kept)))
        await self.wipe()
