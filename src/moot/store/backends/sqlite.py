"""The SQLite store: WAL, synchronous=FULL.

Statements run on the event loop, where they take microseconds; only what can block (the sync at
commit, and waiting for another process's lock) goes to a thread. With the statements there too,
each would have to win back the interpreter lock from a busy loop. On a fast disk, a write that
comes alone is synced on the loop too: little else is going on, and the thread costs more than it.

Whoever holds the write lock never waits for the loop, which a handler may block for long. So a
transaction that has to wait for the lock runs in the thread from start to end.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from moot.protocol.errors import Unavailable, UsageError
from moot.store.database import CHANGED, Database, Rows, Write, migrations_after, read_statements
from moot.store.urls import NoStore


def _rows(width: int) -> str:
    columns = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(width))
    return f"SELECT {columns} FROM json_each(:rows)"


_MACROS = {
    "now": "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)",
    "for_update": "",
    # A fault rolls the whole transaction back, so SQLite need not prepare to undo one statement.
    "or_fail": "OR FAIL",
    "shard": "",
    "own_shard": "",
    "skip_locked": "",
    "ids": "SELECT value FROM json_each(:ids)",
    "rows": _rows(3),
    "wide_rows": _rows(5),
}
_STATEMENTS = read_statements(_MACROS)
_OUTAGES = ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR")
_LOCK_WAIT = 5.0
_QUICK_SYNC = 0.002


class _Thread:
    """Runs one blocking job at a time, without an executor's locks and chained futures."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], asyncio.Future[None]] | None] = (
            SimpleQueue()
        )
        threading.Thread(target=self._work, name="moot-store", daemon=True).start()

    def run(self, job: Callable[[], object]) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, done))
        return done

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, done in iter(self._jobs.get, None):
            failure = None
            try:
                job()
            except Exception as error:
                failure = error
            with suppress(RuntimeError):  # The loop has closed.
                done.get_loop().call_soon_threadsafe(_finish, done, failure)


def _finish(done: asyncio.Future[None], failure: Exception | None) -> None:
    if not done.cancelled():
        done.set_result(None) if failure is None else done.set_exception(failure)


class Sqlite(Database):
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        super().__init__()
        self.path = path
        self._read_only = read_only
        self.statements = _STATEMENTS
        self._thread = _Thread()
        self._sync_time = 2 * _QUICK_SYNC  # a moving average

    async def open(self) -> None:
        try:
            await self._thread.run(self._open_to_read if self._read_only else self._open)
        except UsageError:
            self._thread.stop()
            raise
        except (OSError, sqlite3.Error) as error:
            self._thread.stop()
            name = getattr(error, "sqlite_errorname", "")
            problem = f"cannot open the store {self.path}: {error}; check --store"
            raise UsageError(problem, is_transient=name.startswith(_OUTAGES)) from None

    def _open(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Closing any descriptor of a file drops this process's locks on it: only make a new one.
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self._writer = self._connect(timeout=0)
        _when_unlocked(self._writer, "PRAGMA journal_mode = WAL")
        for pragma in ("synchronous = FULL", "fullfsync = ON", "foreign_keys = ON"):
            _when_unlocked(self._writer, f"PRAGMA {pragma}")
        self._migrate()
        self._reader = self._connect(timeout=_LOCK_WAIT)
        self._fingerprint = read_fingerprint(self.path)

    def _open_to_read(self) -> None:
        if not self.path.exists():
            raise NoStore(f"there is no store at {self.path}; check --store")
        with closing(self._connect(timeout=_LOCK_WAIT)) as store:
            (version,) = store.execute("PRAGMA user_version").fetchone()
        if not version:
            raise NoStore(f"the store {self.path} is empty; check --store")
        migrations_after(version, "sqlite", str(self.path))  # A newer format is refused.
        self.format = version
        self._reader = self._writer = self._connect(timeout=_LOCK_WAIT)
        self._fingerprint = read_fingerprint(self.path)

    def _connect(self, timeout: float) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?mode={'ro' if self._read_only else 'rw'}"
        return sqlite3.connect(
            uri, uri=True, timeout=timeout, isolation_level=None, check_same_thread=False
        )

    def _migrate(self) -> None:
        writer = self._writer
        # The version is read under the write lock, so processes may start together.
        _when_unlocked(writer, "BEGIN IMMEDIATE")
        with writer:
            migrate(writer, str(self.path))

    async def read(self, name: str, **arguments: Any) -> Rows:
        try:
            return self._reader.execute(self.statements[name], arguments).fetchall()
        except sqlite3.OperationalError as error:
            raise self._failed(error) from error

    async def fingerprint(self) -> str:
        return self._fingerprint

    async def _commit(self, group: list[Write]) -> list[Rows]:
        if self._read_only:
            raise UsageError(f"the store {self.path} was opened for reading only")
        results: list[Rows] = []

        def wait_and_transact() -> None:
            _when_unlocked(self._writer, "BEGIN IMMEDIATE")
            results.extend(self._run_group(group))
            self._sync()

        try:
            try:
                self._writer.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                await self._thread.run(wait_and_transact)
            else:
                results.extend(self._run_group(group))
                if any(results) and len(group) == 1 and self._sync_time < _QUICK_SYNC:
                    self._sync()
                elif any(results):
                    await self._thread.run(self._sync)
        except sqlite3.OperationalError as error:
            raise self._failed(error) from error
        if any(results):
            self._worked()
        return results

    def _run_group(self, group: list[Write]) -> list[Rows]:
        """The transaction stays open only if there is something to commit."""
        results: list[Rows] = []
        try:
            results = [self._run(write) for write in group]
            return results
        finally:
            if not any(results):
                self._roll_back()

    def _sync(self) -> None:
        began = time.monotonic()
        try:
            self._writer.commit()
        except BaseException:
            self._roll_back()
            raise
        self._sync_time += (time.monotonic() - began - self._sync_time) / 16

    def _roll_back(self) -> None:
        with suppress(sqlite3.OperationalError):
            self._writer.rollback()

    def _run(self, write: Write) -> Rows:
        execute, statements = self._writer.execute, self.statements
        (name, arguments), *others = write.statements
        cursor = execute(statements[name], arguments)
        rows = cursor.fetchall() or (CHANGED if cursor.rowcount > 0 else ())
        if rows:
            for name, arguments in others:
                execute(statements[name], arguments)
        return rows

    async def purge(self) -> None:
        """Deleted rows stay in free pages and in the WAL, so the file is written anew."""

        def rewrite() -> bool:
            with closing(self._connect(timeout=_LOCK_WAIT)) as store:
                store.execute("VACUUM")
                return not store.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

        # It is not the store's own thread, which a commit that holds the lock may be waiting for.
        try:
            if not await asyncio.to_thread(rewrite):
                raise Unavailable("another program is reading the store, so its WAL is still full")
        except sqlite3.OperationalError as error:
            raise Unavailable(f"the store could not be written anew: {error}") from error

    async def _disconnect(self) -> None:
        self._reader.close()
        await self._thread.run(self._writer.close)
        self._thread.stop()


def _when_unlocked(connection: sqlite3.Connection, statement: str) -> None:
    """SQLite's own wait backs off so fast that a busy neighbour would starve this process."""
    deadline = time.monotonic() + _LOCK_WAIT
    while True:
        try:
            connection.execute(statement)
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.0005)


def read_fingerprint(path: Path) -> str:
    """A path or a device's number would change with a rename, a container or a reboot."""
    return f"inode {path.stat().st_ino}"


def migrate(connection: sqlite3.Connection, where: str, through: int | None = None) -> None:
    """Bring the store to the format `through`, or else to the latest, in an open transaction."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    for number, script in migrations_after(version, "sqlite", where):
        if through is None or number <= through:
            for statement in _split(script):
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {number}")


def _split(script: str) -> Iterator[str]:
    """`executescript` would commit first, and so give up the lock."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def back_up(source: Path, target: Path) -> None:
    """Copy a store as of one moment, while it is in use."""
    if not source.is_file():
        raise UsageError(f"there is no store at {source}; check --store")
    if target.exists():
        raise UsageError(f"{target} already exists; choose another name")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(mode=0o600)
        with closing(sqlite3.connect(source, timeout=_LOCK_WAIT)) as store:
            store.execute("VACUUM INTO ?", (str(target),))
    except (OSError, sqlite3.Error) as error:
        with suppress(OSError):
            target.unlink()
        raise UsageError(f"cannot back up {source} to {target}: {error}") from None
