"""Remembers texts' vectors on disk, so that a restart does not embed every card again."""

import hashlib
import logging
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moot.match.arrays import Floats

MAX_VECTORS = 500_000

_log = logging.getLogger(__name__)
_SET_UP = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE NOT NULL, vector BLOB NOT NULL);
"""
_READ = "SELECT vector FROM vectors WHERE key = ?"
_WRITE = "INSERT OR REPLACE INTO vectors VALUES (?, ?)"
_TRIM = "DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?"


def user_folder() -> Path:
    """Return the folder for vectors that belong to no one mesh."""
    home = os.path.expanduser("~/.cache")  # noqa: PTH111  (Path raises if there is no home.)
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "moot", "vectors")


class VectorCache:
    """Only a cache: when its file cannot be used, vectors are computed afresh."""

    def __init__(self, path: Path | None, size: int, *, warns: bool = True) -> None:
        self._path, self._size = path, size
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._warned = not warns
        if path:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                database = sqlite3.connect(
                    path, timeout=1, isolation_level=None, check_same_thread=False
                )
                weakref.finalize(self, database.close)
                database.executescript(_SET_UP)
                self._database = database
            except (OSError, sqlite3.Error) as error:
                self._warn(error)

    def get(
        self, texts: Sequence[str], embed: Callable[[list[str]], Floats], kind: str = ""
    ) -> Floats:
        """Return a row for each text. Those that are not kept go to `embed` together."""
        keys = {text: _key(text, kind) for text in texts}
        rows = {text: self._run(_READ, key) for text, key in keys.items()}
        found = {
            text: row[0] for text, row in rows.items() if row and len(row[0]) == 2 * self._size
        }
        if missing := [text for text in keys if text not in found]:
            # Rounded before their first use, so that scores are the same after a restart.
            for text, vector in zip(missing, embed(missing).astype("<f2"), strict=True):
                found[text] = vector.tobytes()
                self._run(_WRITE, keys[text], found[text])
            self._run(_TRIM, MAX_VECTORS)
        joined = np.frombuffer(b"".join(found[text] for text in texts), "<f2")
        return joined.reshape(-1, self._size).astype(np.float32)

    def _run(self, statement: str, *values: object) -> Any:
        with self._lock:
            try:
                return self._database and self._database.execute(statement, values).fetchone()
            except sqlite3.Error as error:
                self._warn(error)
                return None

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning("cannot use the vector cache %s: %s", self._path, error)
        self._warned = True


def _key(text: str, kind: str) -> bytes:
    encoded = text.encode(errors="replace")
    return hashlib.blake2b(encoded, digest_size=16, person=kind.encode()).digest()
