"""Copies one or more stores into an empty one.

The target is filled, read back and compared in one transaction. So it holds either everything or
nothing, and no service can start on half a copy.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError
from moot.protocol.types import new_id
from moot.settings import GATEWAY
from moot.store.connect import require_postgres
from moot.store.copying import sqlite
from moot.store.copying.files import OBJECTS, FileCopier
from moot.store.copying.tables import Tables, quoted
from moot.store.database import Rows, migrations_after
from moot.store.files.ownership import OWNER
from moot.store.identity import SERIAL, SPACE, Serial
from moot.store.urls import NoStore, redact, sqlite_path

# It is told the stage, the table, the rows so far, and whether those are all.
Progress: TypeAlias = Callable[[str, str, int, bool], None]

_DOCUMENTS, _LOGS = "moot_documents", "moot_logs"
_ACTIVITY = f"""
SELECT (SELECT coalesce(max(expires_at), 0) FROM moot_workers),
       (SELECT max(updated_at) FROM moot_tasks), (SELECT max(updated_at) FROM moot_forwarded),
       (SELECT max(updated_at) FROM {_DOCUMENTS}), (SELECT max(seq) FROM {_LOGS})
"""
_LONGEST_LEASE_WAIT = 30


class Source(NamedTuple):
    """A store to copy, and the services that are known to use it."""

    url: str
    names: Sequence[str]


class Copied(NamedTuple):
    """The target's serial, and the number of rows in each of its tables."""

    serial: str
    rows: dict[str, int]


@dataclass
class _Checksum:
    """It does not depend on the order of the rows, in which databases differ."""

    rows: int = 0
    total: int = 0

    def add(self, rows: Rows) -> None:
        self.rows += len(rows)
        for row in rows:
            values = [int(each) if isinstance(each, bool) else each for each in row]
            self.total += int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(values)).digest())


async def copy_stores(
    sources: Sequence[Source],
    url: str,
    progress: Progress,
    *,
    are_backups: bool = False,
    is_trial: bool = False,
    final_url: str = "",
) -> Copied:
    """Copy the sources into the store at `url`. One that holds just their data is left as it is.

    Args:
        sources: The stores to read. None of them is changed.
        url: The target.
        progress: Is told how far the copy has got.
        are_backups: No service uses the sources, though they may hold leases that are still good.
        is_trial: The target gets its own copy of each file, and leaves named places alone.
        final_url: Where the target will be, if it is a draft. Its files go there at once.

    Raises:
        UsageError: A source is in use, the target holds other data, or a database failed.
    """
    if redact(url) in [redact(each.url) for each in sources]:
        raise UsageError(f"{redact(url)} cannot be copied to itself")
    # The first source keeps the numbers of its audit entries.
    sources = sorted(sources, key=lambda each: GATEWAY not in each.names)
    before = [await _inspect(each.url) for each in sources]
    if not are_backups:
        await _check_stopped(sources, before, wait=True)
    async with AsyncExitStack() as stack:
        target = await stack.enter_async_context(open_tables(url, is_target=True))
        is_empty = await _is_empty(target)
        through = max(target.format, *(version for version, _ in before))
        opened = [
            await stack.enter_async_context(open_tables(each.url, at_least=through))
            for each in sources
        ]
        other = UsageError(f"{target.where} holds other data; give a new or empty store")
        if is_empty:
            await target.prepare(through)
        for source in opened:
            if (source.format, source.columns) != (target.format, target.columns):
                raise _mismatch(source, target) if is_empty else other
        sent = await _pass_over(opened, target, progress, writes=is_empty)
        arrived = await _pass_over([target], target, progress, writes=False)
        if wrong := [table for table in sent if sent[table] != arrived[table]]:
            failed = f"{wrong[0]} did not arrive in {target.where} whole, so nothing was kept"
            raise UsageError(failed) if is_empty else other
        if is_empty:
            copier = FileCopier(
                target, final_url or url, from_backups=are_backups, is_trial=is_trial
            )
            for each, tables in zip(sources, opened, strict=True):
                await copier.copy(tables, each.url)
            progress("copied", "files", copier.count, True)
        if not are_backups:
            await _check_stopped(sources, before, wait=False)
        if is_empty:
            await _write_identity(sources, opened, target, are_backups=are_backups)
        if SERIAL not in (facts := await _read_identity(target)):
            raise other
        if is_empty:
            await target.commit()
    serial = msgspec.json.decode(facts[SERIAL], type=Serial)
    return Copied(serial.id, {table: checksum.rows for table, checksum in sent.items()})


@asynccontextmanager
async def open_tables(
    url: str, *, is_target: bool = False, at_least: int = 0
) -> AsyncIterator[Tables]:
    async with AsyncExitStack() as stack:
        if path := sqlite_path(url):
            opening = sqlite.open_tables(path, is_target=is_target, at_least=at_least)
            tables = stack.enter_context(opening)
        else:
            require_postgres()
            from moot.store.copying import postgres

            tables = await stack.enter_async_context(postgres.open_tables(url, is_target=is_target))
        if not (is_target or tables.format):
            raise NoStore(f"the store {tables.where} is empty")
        migrations_after(tables.format, "sqlite", tables.where)  # A newer format is refused.
        yield tables


def _mismatch(source: Tables, target: Tables) -> UsageError:
    if source.format != target.format:
        return UsageError(f"{source.where} has an older format; start the mesh on it once")
    names = source.columns.keys() | target.columns.keys()
    odd = sorted(name for name in names if source.columns.get(name) != target.columns.get(name))
    return UsageError(f"{source.where} and {target.where} differ in the tables {', '.join(odd)}")


async def _is_empty(tables: Tables) -> bool:
    for table in tables.columns:
        if await tables.query(f"SELECT 1 FROM {quoted([table])} LIMIT 1"):
            return False
    return True


async def _inspect(url: str) -> tuple[int, tuple[Any, ...]]:
    """Return the format, and values that work changes. The first is when the last lease ends."""
    async with open_tables(url) as tables:
        return tables.format, tuple((await tables.query(_ACTIVITY))[0])


async def _check_stopped(
    sources: Sequence[Source], before: Sequence[tuple[int, tuple[Any, ...]]], *, wait: bool
) -> None:
    """A killed process leaves its lease behind, so only a lease that is renewed shows life."""
    latest = time.time() + _LONGEST_LEASE_WAIT
    for source, (version, activity) in zip(sources, before, strict=True):
        while True:
            if await _inspect(source.url) != (version, activity):
                raise UsageError(f"{redact(source.url)} is in use; stop every service that uses it")
            if not wait or time.time() > min(activity[0] / 1000, latest):
                break
            await asyncio.sleep(0.5)


async def _pass_over(
    sources: Sequence[Tables], target: Tables, progress: Progress, *, writes: bool
) -> dict[str, _Checksum]:
    stage = "copied" if writes else "checked" if target in sources else "read"
    checksums = {table: _Checksum() for table in target.columns if table != OBJECTS}
    for table, checksum in checksums.items():
        async for rows in _merged(sources, table):
            checksum.add(rows)
            if writes and rows:
                await target.insert(table, target.columns[table], rows)
            progress(stage, table, checksum.rows, False)
        progress(stage, table, checksum.rows, True)
    return checksums


async def _merged(sources: Sequence[Tables], table: str) -> AsyncIterator[Rows]:
    """Yield a table's rows as the target should hold them."""
    columns, last = sources[0].columns[table], 0
    for source in sources:
        offset = last
        async for batch in source.read(table):
            rows = [list(row) for row in batch]
            if table == _LOGS:  # Every store numbers its entries from 1.
                seq = columns.index("seq")
                for row in rows:
                    row[seq] += offset
                    last = max(last, row[seq])
            elif table == _DOCUMENTS:
                space, key = columns.index("space"), columns.index("key")
                rows = [row for row in rows if not _is_identity(row[space], row[key])]
            yield rows


def _is_identity(space: str, key: str) -> bool:
    """These documents are about the store itself, so each store has its own under the same keys."""
    return space == SPACE and key.partition("/")[0] in ("id", "probe", SERIAL, OWNER)


async def _read_identity(tables: Tables) -> dict[str, bytes]:
    rows = await tables.query(f"SELECT key, body FROM {_DOCUMENTS} WHERE space = '{SPACE}'")
    return {key: body for key, body in rows if _is_identity(SPACE, key) and key != "probe"}


async def _write_identity(
    sources: Sequence[Source], opened: Sequence[Tables], target: Tables, *, are_backups: bool
) -> None:
    """Give the target a serial of its own, and each service the store id that it had.

    It takes over the files in named places, unless a source was itself a copy that had not.
    """
    serial, ids, owner = Serial(new_id()), dict[str, bytes](), dumps(target.fingerprint)
    for source, tables in zip(sources, opened, strict=True):
        facts = await _read_identity(tables)
        if facts.pop(OWNER, None) not in (None, dumps(tables.fingerprint)) and not are_backups:
            owner = dumps("")
        if SERIAL in facts:
            old = msgspec.json.decode(facts.pop(SERIAL), type=Serial)
            serial.sources += [old.id, *old.sources]
            serial.adopted |= old.adopted
        else:
            serial.adopted = True
        if "id" in facts:
            facts = {f"id/{name}": facts["id"] for name in source.names} | facts
        ids = facts | ids
    now = int(time.time() * 1000)
    ids |= {SERIAL: dumps(serial), OWNER: owner}
    rows = [(SPACE, key, body, 1, now) for key, body in ids.items()]
    await target.insert(_DOCUMENTS, ["space", "key", "body", "version", "updated_at"], rows)
