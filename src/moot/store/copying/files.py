"""Copies the content of a store's files along with the store."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from functools import cache
from pathlib import Path
from typing import Protocol

from moot.protocol.errors import UsageError
from moot.store.connect import connect
from moot.store.copying.sqlite import open_tables
from moot.store.copying.tables import Tables
from moot.store.files import blobs
from moot.store.files.blobs import CHUNK, Pin
from moot.store.files.locations import beside, open_location
from moot.store.files.objects import ContentMissing, Objects, TableObjects
from moot.store.files.store import File, new_digest
from moot.store.urls import sqlite_path
from moot.telemetry import log

# Its rows are large, and belong in a folder on SQLite, so they are not copied as a table.
OBJECTS = "moot_file_objects"


class _Target(Protocol):
    async def put(self, key: str, content: bytes) -> None: ...

    async def names(self, folder: str) -> list[str]: ...


async def _pins(tables: Tables) -> list[tuple[Pin, File]]:
    if OBJECTS not in tables.columns:
        return []
    rows = await tables.query(
        "SELECT pin.id, pin.blob, pin.location, pin.file, stored.proof, stored.size "
        "FROM moot_file_pins AS pin JOIN moot_files AS stored ON stored.pin = pin.id"
    )
    return [(Pin(*row[:4]), File(*row[4:])) for row in rows]


@asynccontextmanager
async def _default_objects(url: str) -> AsyncIterator[Objects]:
    if path := sqlite_path(url):
        yield beside(path)
    else:
        async with aclosing(await connect(url, read_only=True)) as database:
            yield TableObjects(database)


async def _copy(
    pin: Pin, file: File, source: Objects, target: _Target, *, overwrite: bool = False
) -> None:
    """Copy the chunks that the target lacks. Services that shared a blob go on sharing it."""
    present = [] if overwrite else await target.names(f"content/{pin.blob}")
    for number, start in enumerate(range(0, file.size, CHUNK)):
        key = blobs.chunk_key(pin.blob, number)
        if key.rpartition("/")[2] not in present:
            end = min(start + CHUNK, file.size)
            async for chunk in blobs.read(source, pin.blob, start, end, CHUNK):
                await target.put(key, chunk)
    await target.put(pin.key, b"")


async def back_up_files(store: Path, backup: Path) -> tuple[int, int]:
    """Put the files of a store's backup beside it. Return how many there are, and how many not."""
    with open_tables(backup, is_target=False) as tables:
        pins = await _pins(tables)
    opened, lost = cache(open_location), []
    for pin, file in pins:
        try:
            source = opened(pin.location) if pin.location else beside(store)
            await _copy(pin, file, source, beside(backup))
        except ContentMissing:  # Retention or an erasure has taken it since.
            lost.append((pin.id,))
    if lost:
        with closing(sqlite3.connect(backup)) as connection, connection:
            connection.executemany("UPDATE moot_files SET pin = NULL WHERE pin = ?", lost)
            connection.executemany("UPDATE moot_file_pins SET expires_at = 0 WHERE id = ?", lost)
    return len(pins) - len(lost), len(lost)


async def named_places(store: Path) -> set[str]:
    """Return the folders and buckets, other than the default one, that a store has files in."""
    with open_tables(store, is_target=False) as tables:
        if OBJECTS not in tables.columns:
            return set()
        rows = await tables.query("SELECT DISTINCT location FROM moot_file_pins")
    return {location for (location,) in rows if location}


async def move_files_aside(replaced: Path, store: Path, *, is_trial: bool) -> None:
    """Move the files that only a replaced store has from their places to beside that store.

    Nothing else would ever remove them, since `store`, which took over, does not know of them.
    A trial leaves named places alone, since `replaced` may be a copy of a store that is in use.
    """
    with open_tables(store, is_target=False) as tables:
        kept = {pin for pin, _ in await _pins(tables)}
    with open_tables(replaced, is_target=False) as tables:
        left = [each for each in await _pins(tables) if each[0] not in kept]
    opened = cache(open_location)
    for pin, file in left:
        if is_trial and pin.location:
            continue
        place = opened(pin.location) if pin.location else beside(store)
        with suppress(ContentMissing):
            await _copy(pin, file, place, beside(replaced))
        await blobs.unpin(place, pin)


class FileCopier:
    """Brings files to a target store, before that is committed.

    A file in a folder or a bucket of its own stays there, unless it comes from a backup. For a
    trial it goes to the target's default place, so that the target never removes the original.
    """

    def __init__(self, target: Tables, url: str, *, from_backups: bool, is_trial: bool) -> None:
        path = sqlite_path(url)
        self._default: _Target = beside(path) if path else _TargetObjects(target)
        self._target, self._from_backups, self._is_trial = target, from_backups, is_trial
        self._opened = cache(open_location)
        self._seen: set[tuple[str, str]] = set()
        self.count = 0

    async def copy(self, tables: Tables, url: str) -> None:
        pins = [each for each in await _pins(tables) if self._from_backups or not each[0].location]
        if self._is_trial and OBJECTS in tables.columns:
            # This includes the pins of unfinished writes, which its first sweep takes back.
            await self._target.query("UPDATE moot_file_pins SET location = ''")
            pins = [(pin._replace(location=""), file) for pin, file in pins]
        if not pins:
            return
        async with _default_objects(url) as source:
            for pin, file in pins:
                target = self._opened(pin.location) if pin.location else self._default
                is_sound = self._from_backups and await _is_whole(source, pin, file)
                # A store that was set aside has only the files that are no longer in their places.
                if self._from_backups and not (is_sound or await _is_in_place(target, pin, file)):
                    raise UsageError(
                        f"a file of the backup {tables.where} is missing or damaged; "
                        f"look at content/{pin.blob} in the folder moot-files beside it"
                    )
                # What is there may be damaged, unless this copy has written it.
                overwrite = is_sound and (pin.location, pin.blob) not in self._seen
                self._seen.add((pin.location, pin.blob))
                try:
                    await _copy(pin, file, source, target, overwrite=overwrite)
                    self.count += 1
                except ContentMissing:
                    log.warning("the content of a file is missing from %s", tables.where)


async def _is_in_place(target: _Target, pin: Pin, file: File) -> bool:
    return isinstance(target, Objects) and await _is_whole(target, pin, file)


async def _is_whole(objects: Objects, pin: Pin, file: File) -> bool:
    digest = new_digest()
    try:
        async for chunk in blobs.read(objects, pin.blob, 0, file.size, CHUNK):
            digest.update(chunk)
    except ContentMissing:
        return False
    return digest.hexdigest() == file.proof


class _TargetObjects:
    """Writes objects in the transaction that fills an empty PostgreSQL store."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._written: dict[str, list[str]] = {}

    async def put(self, key: str, content: bytes) -> None:
        folder, _, name = key.rpartition("/")
        await self._tables.insert(OBJECTS, ["folder", "name", "content"], [(folder, name, content)])
        self._written.setdefault(folder, []).append(name)

    async def names(self, folder: str) -> list[str]:
        return list(self._written.get(folder, ()))
