"""Stores memories, in sets that each belong to one user or are shared under a name."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from moot.protocol.codec import digest, dumps
from moot.protocol.types import new_id
from moot.store.database import Database, Rows, Statement
from moot.store.user_data import delete_all

PAGE = 128
_RECORDS = "%/memory:%"


class Memory(msgspec.Struct, frozen=True):
    """Something that an agent remembers.

    Attributes:
        id: What `forget` takes.
        text: What is remembered.
        when: When it happened or was said, in UTC.
        source: What it belongs with. By default this is the id of the conversation.
        importance: From 0 to 10, where 1 is an ordinary remark.
        task_id: The task that added it.
        cites: The ids of the memories that it was derived from.
        supersedes: The ids of the memories that it takes the place of.
    """

    id: str
    text: str
    when: datetime
    source: str
    importance: float
    task_id: str
    cites: tuple[str, ...] = ()
    supersedes: tuple[str, ...] = ()


class Head(NamedTuple):
    """How far a set has come. The migration explains each field."""

    generation: str = ""
    version: int = 0
    reflected: int = 0


class StoredMemory(NamedTuple):
    id: str
    version: int
    memory: Memory | None  # None if it is forgotten
    vector: bytes | None  # None unless the embedder that was asked for made it


_decode = msgspec.json.Decoder(Memory).decode


class MemorySet:
    """The memories of one user, or else those that are shared under one name."""

    def __init__(self, database: Database, agent: str, *, user: str = "", name: str = "") -> None:
        self.id = digest([agent, user, name])
        self._database = database
        self._values: dict[str, Any] = {"set_id": self.id, "agent": agent}
        self._values |= {"user": user, "name": name}

    def add(self, memory: Memory, embedder: str, vector: bytes | None) -> list[Statement]:
        values = {
            "set_id": self.id,
            "id": memory.id,
            "body": dumps(memory),
            "embedder": None if vector is None else embedder,
            "vector": vector,
            "ids": dumps(memory.cites).decode(),
            "cited": len(memory.cites),
        }
        names = ["add_derived_memory", "add_memory_citations"] if memory.cites else ["add_memory"]
        return [self._advance(), *((name, values) for name in names)]

    def forget(self, *memory_ids: str) -> list[Statement]:
        forgets = [("forget_memory", {"set_id": self.id, "id": each}) for each in memory_ids]
        return [self._advance(), *forgets]

    def _advance(self) -> Statement:
        return "advance_memory_set", {**self._values, "generation": new_id()}

    def add_reader(self, task_id: str) -> Statement:
        return "add_memory_reader", {"set_id": self.id, "task_id": task_id}

    def set_reflected(self, memory_ids: Sequence[str]) -> Statement:
        """Say that reflection has come as far as the last of these memories."""
        return "set_memories_reflected", {"set_id": self.id, "ids": dumps(memory_ids).decode()}

    async def forget_all(self) -> None:
        """Forget a page at a time. What is added meanwhile comes later, and goes too."""
        position = (0, "")
        while rows := await self.changes(position):
            if ids := [row.id for row in rows if row.memory]:
                values = {"set_id": self.id, "ids": dumps(ids).decode()}
                await self._database.write(self._advance(), ("forget_some_memories", values))
            position = rows[-1].version, rows[-1].id
            await asyncio.sleep(0)

    async def count(self) -> int:
        ((count,),) = await self._database.read("count_memories", set_id=self.id)
        return int(count)

    async def set_vectors(self, embedder: str, vectors: dict[str, bytes]) -> None:
        """This is no change to follow, so replicas with two embedders do not undo each other."""
        values = {"set_id": self.id, "embedder": embedder}
        writes = [
            self._database.write(("set_memory_vector", {**values, "id": key, "vector": vector}))
            for key, vector in vectors.items()
        ]
        await asyncio.gather(*writes)

    async def head(self) -> Head:
        rows = await self._database.read("get_memory_set", set_id=self.id)
        return Head(*rows[0]) if rows else Head()

    async def changes(self, after: tuple[int, str], embedder: str = "") -> list[StoredMemory]:
        """Return a page of the rows that come after a version and an id, in that order."""
        values = {"set_id": self.id, "version": after[0], "id": after[1], "embedder": embedder}
        return _read(await self._database.read("list_memory_changes", **values, limit=PAGE))

    async def get(self, memory_ids: Sequence[str], embedder: str = "") -> list[StoredMemory]:
        """Return those whose text is still stored, forgotten or not, in the order given."""
        found: dict[str, StoredMemory] = {}
        for start in range(0, len(memory_ids), PAGE):
            if start:
                await asyncio.sleep(0)  # A read of SQLite does not let other work run.
            ids = dumps(memory_ids[start : start + PAGE]).decode()
            values = {"set_id": self.id, "ids": ids, "embedder": embedder}
            rows = _read(await self._database.read("get_memories", **values))
            found.update((row.id, row) for row in rows)
        return [found[each] for each in memory_ids if each in found]

    async def delete(self) -> None:
        """Remove the set with all that is in it, whatever tasks may still need it."""
        await delete_all(self._database, "delete_memories", self._values)
        await self._database.write(("delete_memory_set", self._values))


def delete_records(task_id: str) -> Statement:
    return "delete_reflection_records", {"task_id": task_id}


def _read(rows: Rows) -> list[StoredMemory]:
    return [
        StoredMemory(key, version, body and _decode(body), vector)
        for key, version, body, vector in rows
    ]


class _Record(msgspec.Struct):
    value: Any = None


async def wipe_forgotten(database: Database, agent: str, age: float) -> None:
    """Remove the text of the memories that have been forgotten for `age` seconds.

    Those that an unfinished task has been given keep it, since a rerun must see the same.
    """
    for (set_id,) in await database.read("list_memory_sets_to_wipe", agent=agent):
        rows = await database.read("list_memories_to_wipe", set_id=set_id, age=int(age * 1000))
        await database.write(("delete_ended_memory_readers", {"set_id": set_id}))
        unused = {key for (key,) in rows}
        values = {"set_id": set_id, "pattern": _RECORDS}
        for (body,) in await database.read("list_memory_readers_records", **values):
            if isinstance(given := msgspec.json.decode(body, type=_Record).value, list):
                unused.difference_update(given)
        ids = list(unused)
        for start in range(0, len(ids), PAGE):
            page = dumps(ids[start : start + PAGE]).decode()
            await database.write(("wipe_memories", {"set_id": set_id, "ids": page}))
        await asyncio.sleep(0)
