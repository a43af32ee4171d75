"""A SQLite store as plain tables."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from moot.protocol.errors import UsageError
from moot.store.backends.sqlite import migrate, read_fingerprint
from moot.store.copying.tables import BATCH, Tables, quoted
from moot.store.database import Rows
from moot.store.urls import NoStore

_COLUMNS = """
SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' ORDER BY 1, 2
"""


@contextmanager
def open_tables(path: Path, *, is_target: bool, at_least: int = 0) -> Iterator[Tables]:
    """A source of a format before `at_least` is read from a temporary copy that is migrated."""
    if not (is_target or path.exists()):
        raise NoStore(f"there is no store at {path}")
    with ExitStack() as stack:
        with _naming(path):
            if not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o600)
            uri = f"{path.absolute().as_uri()}?mode={'rw' if is_target else 'ro'}"
            connection = sqlite3.connect(uri, uri=True, isolation_level=None)
            stack.enter_context(closing(connection))
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
            connection.execute("BEGIN IMMEDIATE" if is_target else "BEGIN")
            tables = _SqliteTables(connection, path)
            if 0 < tables.format < at_least:
                spare = stack.enter_context(closing(sqlite3.connect("", isolation_level=None)))
                connection.backup(spare)
                migrate(spare, str(path), at_least)
                tables = _SqliteTables(spare, path)
        yield tables


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise UsageError(f"cannot use the store {path}: {error}") from None


class _SqliteTables(Tables):
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path, self.where = connection, path, str(path)
        self.fingerprint = read_fingerprint(path)
        self._triggers: list[tuple[str, str]] = []
        self._describe()

    def _describe(self) -> None:
        (self.format,) = self._connection.execute("PRAGMA user_version").fetchone()
        self.columns = {}  # Any order will do, since this connection enforces no foreign keys.
        for table, column in self._connection.execute(_COLUMNS):
            self.columns.setdefault(table, []).append(column)

    async def query(self, statement: str) -> Rows:
        with _naming(self._path):
            return self._connection.execute(statement).fetchall()

    async def read(self, table: str) -> AsyncIterator[Rows]:
        with _naming(self._path):
            query = f"SELECT {quoted(self.columns[table])} FROM {quoted([table])}"
            cursor = self._connection.execute(query)
            while rows := cursor.fetchmany(BATCH):
                yield rows
                await asyncio.sleep(0)  # Ctrl-C takes effect here.

    async def prepare(self, through: int) -> None:
        with _naming(self._path):
            migrate(self._connection, self.where, through)
            self._describe()
            query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' ORDER BY rowid"
            self._triggers = self._connection.execute(query).fetchall()
            for name, _ in self._triggers:
                self._connection.execute(f"DROP TRIGGER {quoted([name])}")

    async def insert(
        self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
    ) -> None:
        marks = ", ".join("?" * len(columns))
        with _naming(self._path):
            statement = f"INSERT INTO {quoted([table])} ({quoted(columns)}) VALUES ({marks})"
            self._connection.executemany(statement, rows)

    async def commit(self) -> None:
        with _naming(self._path):
            for _, definition in self._triggers:
                self._connection.execute(definition)
            self._connection.execute("COMMIT")
