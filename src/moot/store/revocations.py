"""Keeps a service's revocations in its state folder as well as in its store.

The keys that sign tokens live in the folder, and outlast any store. So a new store, or an old
backup, would bring revoked tokens back to life if only the store remembered them. The same goes
for keys that a rotation has retired.
"""

import asyncio
import sqlite3
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.errors import Unavailable, UsageError
from moot.settings import read_text
from moot.store.connect import connect
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.keys import write_private

# Trust records, by their keys in the store.
_Records: TypeAlias = dict[str, dict[str, Any]]
_KINDS = ("retiring/", "revoked/")


async def save(database: Database, state: Path, name: str) -> None:
    """Add the store's revocations to the folder's, unless the folder cannot be written."""
    stored = await _read_store(database, name)
    with suppress(UsageError):
        await asyncio.to_thread(_add, state, name, stored)


async def restore(database: Database, state: Path, name: str) -> None:
    """Add the folder's revocations to the store's."""
    missing = _newer(_read_folder(state, name), await _read_store(database, name))
    documents = _documents(database, name)
    await asyncio.gather(*(documents.put(key, record) for key, record in missing.items()))


async def rescue(url: str, state: Path, name: str) -> None:
    """Save the revocations of a store that is being left, if it can still be read."""
    stored: _Records = {}
    with suppress(UsageError, Unavailable, sqlite3.Error):
        async with aclosing(await connect(url, read_only=True)) as database:
            stored = await _read_store(database, name)
    _add(state, name, stored)


def _add(state: Path, name: str, records: _Records) -> None:
    saved = _read_folder(state, name)
    if new := _newer(records, saved):
        write_private(_path(state, name), dumps(saved | new))


def _newer(these: _Records, those: _Records) -> _Records:
    """A name may be revoked again, and the later revocation covers more tokens."""
    return {
        key: record
        for key, record in these.items()
        if key not in those or record.get("made", 0) > those[key].get("made", 0)
    }


def _documents(database: Database, name: str) -> Documents[dict[str, Any]]:
    return Documents(database, f"trust/{name}", dict[str, Any])


async def _read_store(database: Database, name: str) -> _Records:
    documents = _documents(database, name).scan(after=min(_KINDS))
    return {each.key: each.value async for each in documents if each.key.startswith(_KINDS)}


def _read_folder(state: Path, name: str) -> _Records:
    path = _path(state, name)
    try:
        return msgspec.json.decode(read_text(path), type=_Records) if path.exists() else {}
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged ({error}); restore it from a backup") from None


def _path(state: Path, name: str) -> Path:
    return state / "stores" / f"{name}.revoked"
