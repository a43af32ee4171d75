"""The PostgreSQL store, which any number of replicas and agents can share."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import asyncpg

from moot.protocol.errors import UsageError
from moot.store.backends.connector import BEGIN, FAILURES, OUTAGES, TIMEOUT, Connector
from moot.store.database import CHANGED, Database, Rows, Write, migrations_after, read_statements
from moot.store.urls import NoStore


def _rows(width: int) -> str:
    columns = ", ".join(f"value ->> {index}" for index in range(width))
    return f"SELECT {columns} FROM json_array_elements(CAST(:rows AS JSON))"


_MACROS = {
    "now": "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)",
    "for_update": "FOR NO KEY UPDATE",
    "or_fail": "",
    "shard": ", shard",
    "own_shard": ", pg_backend_pid() % 61",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "ids": "SELECT json_array_elements_text(CAST(:ids AS JSON))",
    "rows": _rows(3),
    "wide_rows": _rows(5),
}
# A frozen replica must let go of its rows before its lease runs out.
_BEGIN = f"{BEGIN} SET LOCAL idle_in_transaction_session_timeout = 4000"
_LOCK_TASKS = "SELECT FROM moot_tasks WHERE id = ANY($1) ORDER BY id FOR NO KEY UPDATE"
_MIGRATION_LOCK = 0x6D6F6F74
_CHANNEL = "moot_appended"
_IDS_PER_NOTICE = 200  # A notification holds 8,000 bytes.


class Postgres(Database):
    def __init__(self, url: str, *, read_only: bool = False) -> None:
        super().__init__()
        self._read_only = read_only
        self._connector = Connector(url)
        self._where = self._connector.where
        self.statements = {name: _number(text) for name, text in read_statements(_MACROS).items()}
        self._writer: Any = None
        self._may_listen = False

    async def open(self) -> None:
        try:
            # A migration takes as long as the store is large.
            connection = await self._connector.connect(command_timeout=None)
            try:
                await (self._check_format if self._read_only else self._migrate)(connection)
            finally:
                await connection.close(timeout=TIMEOUT)
            self._readers = await asyncpg.create_pool(
                min_size=0,
                max_size=4,
                connect=lambda *_, **__: self._connector.connect(),
                reset=_keep_session,
            )
        except FAILURES as error:
            raise self._connector.refusal(error) from None

    async def _check_format(self, connection: Any) -> None:
        if not (version := await read_format(connection)):
            raise NoStore(f"the store {self._where} is empty; check --store")
        migrations_after(version, "postgres", self._where)  # A newer format is refused.
        self.format = version

    async def _migrate(self, connection: Any) -> None:
        await begin_migration(connection)
        await migrate(connection, self._where)
        await connection.execute("COMMIT")

    async def read(self, name: str, **arguments: Any) -> Rows:
        text, names = self.statements[name]
        try:
            async with self._readers.acquire(timeout=TIMEOUT) as connection:
                rows: Rows = await connection.fetch(text, *[arguments[each] for each in names])
                return rows
        except OUTAGES as error:
            raise self._failed(error) from error

    async def fingerprint(self) -> str:
        try:
            async with self._readers.acquire(timeout=TIMEOUT) as connection:
                return await read_fingerprint(connection)
        except OUTAGES as error:
            raise self._failed(error) from error

    async def _commit(self, group: list[Write]) -> list[Rows]:
        if self._read_only:
            raise UsageError(f"the store {self._where} was opened for reading only")
        try:
            try:
                return await self._transact(group)
            except asyncpg.DeadlockDetectedError:
                return await self._transact(group)
        except OUTAGES as error:
            raise self._failed(error) from error

    async def _transact(self, group: list[Write]) -> list[Rows]:
        async with self._transaction() as writer:
            # Replicas take the tasks' rows in one order, or their groups would often deadlock.
            if len(task_ids := {write.task_id for write in group} - {""}) > 1:
                await writer.execute(_LOCK_TASKS, list(task_ids))
            results = [await self._run(writer, write) for write in group]
            grown = [
                w.task_id for w, rows in zip(group, results, strict=True) if rows and w.task_id
            ]
            for start in range(0, len(grown), _IDS_PER_NOTICE):
                ids = " ".join(grown[start : start + _IDS_PER_NOTICE])
                await writer.execute("SELECT pg_notify($1, $2)", _CHANNEL, ids)
        self._worked()
        return results

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Any]:
        if self._writer is None or self._writer.is_closed():
            self._writer = await self._connector.connect()
            # LISTEN needs a session. Behind a pooler, polling alone finds others' writes.
            self._may_listen = not self._connector.is_pooled
        writer = self._writer
        try:
            if self._may_listen and self.on_append is not None:
                self._may_listen = False
                # Whatever ends this connection is noticed at the next write, so it listens too.
                await writer.add_listener(_CHANNEL, self._notified)
            await writer.execute(_BEGIN)
            yield writer
            await writer.execute("COMMIT")
        except BaseException:
            writer.terminate()  # The surest rollback, whatever state the connection is in.
            raise

    async def _run(self, writer: Any, write: Write) -> Rows:
        first: Rows = ()
        for name, arguments in write.statements:
            text, names = self.statements[name]
            values = [arguments[each] for each in names]
            if "RETURNING" in text:
                rows = await writer.fetch(text, *values)
            else:
                rows = () if (await writer.execute(text, *values)).endswith(" 0") else CHANGED
            first = first or rows
            if not first:
                break
        return first

    def _notified(self, connection: Any, sender: int, channel: str, ids: str) -> None:
        if self.on_append is not None and sender != connection.get_server_pid():
            self.on_append(ids.split())

    async def _disconnect(self) -> None:
        self._readers.terminate()
        if self._writer is not None:
            with suppress(*OUTAGES):
                async with asyncio.timeout(1):
                    await self._writer.close()


async def read_format(connection: Any) -> int:
    """Return the store's format, or 0 if the database holds no store."""
    if await connection.fetchval("SELECT to_regclass('moot_format') IS NULL"):
        return 0
    return await connection.fetchval("SELECT max(version) FROM moot_format") or 0


async def read_fingerprint(connection: Any) -> str:
    """Name the cluster, the database and the schema. A standby that takes over has the same."""
    cluster = "SELECT system_identifier FROM pg_control_system()"
    if not await connection.fetchval(
        "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')"
    ):
        cluster = "SELECT oid FROM pg_database WHERE datname = current_database()"
    names = f"SELECT concat_ws('/', ({cluster}), current_database(), current_schema())"
    return str(await connection.fetchval(names))


async def begin_migration(connection: Any) -> None:
    """Begin a transaction that may change the tables. Replicas that start together take turns."""
    await connection.execute(f"{BEGIN} SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")


async def migrate(connection: Any, where: str, through: int | None = None) -> None:
    """Bring the store to the format `through`, or else to the latest."""
    await connection.execute("CREATE TABLE IF NOT EXISTS moot_format (version INTEGER)")
    for number, script in migrations_after(await read_format(connection), "postgres", where):
        if through is None or number <= through:
            await connection.execute(script)
            await connection.execute("INSERT INTO moot_format VALUES ($1)", number)


async def _keep_session(connection: Any) -> None:
    """Readers change no session state, so the pool's reset would be a wasted round trip."""


def _number(text: str) -> tuple[str, list[str]]:
    """Turn `:name` parameters into `$n`, and give their names in order."""
    names = list(dict.fromkeys(re.findall(r":(\w+)", text)))
    return re.sub(r":(\w+)", lambda found: f"${names.index(found[1]) + 1}", text), names
