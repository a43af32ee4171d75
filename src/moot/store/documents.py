"""Stores small versioned values and append-only trails, each in a named space."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.types import new_id
from moot.store.database import Database, Statement

T = TypeVar("T")
_PAGE = 500


class Document(msgspec.Struct, Generic[T]):
    """A stored value, with its key and its version."""

    key: str
    value: T
    version: int
    updated_at: int  # milliseconds, by the database's clock


class Documents(Generic[T]):
    """Stores values of one type by key, in one space."""

    def __init__(self, database: Database, space: str, kind: type[T]) -> None:
        self._database = database
        self._space = space
        self._decode = msgspec.json.Decoder(kind).decode

    async def get(self, key: str) -> Document[T] | None:
        rows = await self._database.read("get_document", space=self._space, key=key)
        return self._read(rows[0]) if rows else None

    async def put(
        self,
        key: str,
        value: T,
        *,
        version: int | None = None,
        ttl: float | None = None,
        user: str = "",
        name: str | None = None,
    ) -> int | None:
        """Write a value and give its new version.

        With `version`, write only if the stored one is still that (0: absent), else give None.
        With `user`, the document is erased and exported with that user. Where the key is a hash,
        `name` is what `names` lists it as.
        """
        values = {
            "space": self._space,
            "key": key,
            "body": dumps(value),
            "version": version,
            "replace": version is None,
            "ttl": None if ttl is None else int(ttl * 1000),
            "user": user or None,
            "name": None if name is None else name.encode(),
        }
        rows = await self._database.write(
            ("swap_document" if version else "put_document", values),
            *([("label_document", values)] if user or name is not None else []),
        )
        return rows[0][0] if rows else None

    async def setdefault(self, key: str, value: T) -> T:
        """Store a value unless the key has one, and return the one that is stored."""
        await self.put(key, value, version=0)
        found = await self.get(key)
        assert found is not None
        return found.value

    def statement(self, key: str, value: T) -> Statement:
        """Return what writes a value in another write's commit."""
        values = {"space": self._space, "key": key, "body": dumps(value)}
        return "put_document", {**values, "version": None, "replace": True, "ttl": None}

    async def delete(self, key: str, *, version: int | None = None) -> bool:
        values = {"space": self._space, "key": key, "version": version}
        return bool(await self._database.write(("delete_document", values)))

    async def scan(self, after: str = "") -> AsyncIterator[Document[T]]:
        """Yield the documents whose keys sort after `after`, in order."""
        while rows := await self._database.read(
            "list_documents", space=self._space, after=after, limit=_PAGE
        ):
            for row in rows:
                yield self._read(row)
            after = rows[-1][0]

    async def names(self, prefix: str) -> list[str]:
        """Return the documents' names that begin with a prefix, in order."""
        names: list[str] = []
        first = prefix.encode()
        bounds = {"space": self._space, "end": first + b"\xff", "limit": _PAGE}
        while rows := await self._database.read("list_document_names", first=first, **bounds):
            names += [name.decode() for (name,) in rows]
            first = rows[-1][0] + b"\0"
        return names

    async def changed(self, since: int) -> list[Document[T]]:
        rows = await self._database.read("list_changed_documents", space=self._space, since=since)
        return [self._read(row) for row in rows]

    async def stamp(self) -> tuple[int, object]:
        """Return the number of documents, and a value that any write or deletion changes."""
        ((count, *sums),) = await self._database.read("stamp_documents", space=self._space)
        return count, sums

    def _read(self, row: Sequence[Any]) -> Document[T]:
        return Document(row[0], self._decode(row[1]), row[2], row[3])


class Trail(Generic[T]):
    """Entries can be added and read. Only an erasure changes one, and only the oldest can go."""

    def __init__(self, database: Database, space: str, kind: type[T]) -> None:
        self._database = database
        self._space = space
        self._decode = msgspec.json.Decoder(kind).decode

    def statement(self, entry: T) -> Statement:
        """Return what adds an entry in another write's commit."""
        return "append_log", {"space": self._space, "body": dumps(entry)}

    async def append(self, entry: T, *, linger: float = 0) -> None:
        await self._database.write(self.statement(entry), linger=linger)

    async def append_once(
        self, entry: T, *, receipts: str, key: str, ttl: float, linger: float = 0
    ) -> None:
        """Add an entry, unless one was added under the same key before.

        Args:
            entry: The entry to add.
            receipts: The document space that remembers the keys, in the entry's own commit.
            key: Tells this entry from all others.
            ttl: The number of seconds for which the key is remembered.
            linger: How long the write may wait to share another's commit, in seconds.
        """
        receipt = {"space": receipts, "key": key, "body": b"null", "ttl": int(ttl * 1000)}
        await self._database.write(
            ("put_document", {**receipt, "version": 0, "replace": False}),
            ("append_log", {"space": self._space, "body": dumps(entry)}),
            linger=linger,
        )

    async def prune(self, first: int, through: int, record: T) -> None:
        """Remove the entries up to `through` and add `record`, unless `first` has gone already."""
        await self._database.write(
            ("hold_log_entry", {"space": self._space, "seq": first}),
            # Added first: SQLite would give out the numbers of an emptied table again.
            ("append_log", {"space": self._space, "body": dumps(record)}),
            ("prune_log", {"space": self._space, "through": through}),
        )

    async def rewrite(self, seq: int, entry: T) -> None:
        values = {"space": self._space, "seq": seq, "body": dumps(entry)}
        await self._database.write(("rewrite_log_entry", values))

    async def after(self, seq: int = 0, limit: int = _PAGE) -> list[tuple[int, T]]:
        """Return numbered entries, oldest first."""
        rows = await self._database.read("read_log", space=self._space, after=seq, limit=limit)
        return [(number, self._decode(body)) for number, body in rows]

    async def before(self, seq: int = 2**63 - 1, limit: int = _PAGE) -> list[tuple[int, T]]:
        """Return numbered entries, newest first."""
        rows = await self._database.read(
            "read_log_backwards", space=self._space, before=seq, limit=limit
        )
        return [(number, self._decode(body)) for number, body in rows]


async def store_id(database: Database) -> str:
    """Return the store's id. Processes that give the same id can serve the same tasks."""
    return await Documents(database, "store", str).setdefault("id", new_id())


async def clock(database: Database) -> int:
    """Return the database's time, in milliseconds."""
    ((now,),) = await database.read("get_time")
    return int(now)


async def expire_documents(database: Database) -> None:
    await database.write(("expire_documents", {}))


async def commit_queued(database: Database) -> None:
    """Commit the writes that are lingering. Any write does that, even one that changes nothing."""
    await database.write(("get_time", {}))
