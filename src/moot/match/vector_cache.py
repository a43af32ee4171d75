"""Remembers texts' vectors on disk, so that a restart does not embed every card again."""

import hashlib
import logging
import sqlite3
import threading
import weakref
from collections.abc import Callable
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


class VectorCache:
    """Only a cache: when its file cannot be used, vectors are computed afresh."""

    def __init__(self, path: Path | None, size: int) -> None:
        self._path, self._size = path, size
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._warned = False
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

    def get(self, text: str, embed: Callable[[str], Floats]) -> Floats:
        key = hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()
        found = self._run(_READ, key)
        if found and len(found[0]) == 2 * self._size:
            return np.frombuffer(found[0], "<f2").astype(np.float32)
        # Rounded before its first use, so that scores are the same after a restart.
        vector = embed(text).astype("<f2")
        self._run(_WRITE, key, vector.tobytes())
        self._run(_TRIM, MAX_VECTORS)
        return vector.astype(np.float32)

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
