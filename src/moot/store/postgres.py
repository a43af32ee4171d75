"""The PostgreSQL store, which any number of replicas and agents can share."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import asyncpg

from moot.protocol.errors import UsageError
from moot.store.database import CHANGED, Database, Rows, Write, migrations_after, read_statements

_MACROS = {
    "now": "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "ids": "SELECT json_array_elements_text(CAST(:ids AS JSON))",
}
_SESSION = {
    "application_name": "moot",
    # A frozen replica must let go of its rows before its lease runs out.
    "idle_in_transaction_session_timeout": "4000",
}
_OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidTransactionStateError,
    asyncpg.PostgresSystemError,
    # A database that is closed, locked, being restored or having its password changed.
    asyncpg.ObjectNotInPrerequisiteStateError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InsufficientPrivilegeError,
    asyncpg.TransactionRollbackError,
)
_MIGRATION_LOCK = 0x6D6F6F74
_CHANNEL = "moot_appended"
_IDS_PER_NOTICE = 200  # A notification holds 8,000 bytes.
_TIMEOUT = 10


class Postgres(Database):
    def __init__(self, url: str, *, read_only: bool = False) -> None:
        super().__init__()
        self._read_only = read_only
        self._url = url
        parts = urlsplit(url)
        self._where = f"postgresql://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.statements = {name: _number(text) for name, text in read_statements(_MACROS).items()}
        self._writer: Any = None

    async def open(self) -> None:
        try:
            await (self._check_format() if self._read_only else self._migrate())
            self._readers = await asyncpg.create_pool(
                self._url,
                min_size=0,
                max_size=4,
                timeout=_TIMEOUT,
                command_timeout=_TIMEOUT,
                server_settings=_SESSION,
                reset=_keep_session,
            )
        except (*_OUTAGES, asyncpg.PostgresError, ValueError) as error:
            raise UsageError(
                f"cannot open the store {self._where}: {error}; check --store"
            ) from None

    async def _check_format(self) -> None:
        connection = await asyncpg.connect(self._url, timeout=_TIMEOUT)
        try:
            version = await connection.fetchval("SELECT max(version) FROM moot_format")
        except asyncpg.UndefinedTableError:
            raise UsageError(f"the store {self._where} is empty; check --store") from None
        finally:
            await connection.close()
        migrations_after(version, "postgres", self._where)  # A newer format is refused.

    async def _migrate(self) -> None:
        connection = await asyncpg.connect(self._url, timeout=_TIMEOUT)
        try:
            async with connection.transaction():
                # Replicas that start together take turns here.
                await connection.execute("SELECT pg_advisory_xact_lock($1)", _MIGRATION_LOCK)
                await connection.execute("CREATE TABLE IF NOT EXISTS moot_format (version INTEGER)")
                version = await connection.fetchval("SELECT max(version) FROM moot_format")
                for number, script in migrations_after(version or 0, "postgres", self._where):
                    await connection.execute(script)
                    await connection.execute("INSERT INTO moot_format VALUES ($1)", number)
        finally:
            await connection.close()

    async def read(self, name: str, **arguments: Any) -> Rows:
        text, names = self.statements[name]
        try:
            async with self._readers.acquire(timeout=_TIMEOUT) as connection:
                rows: Rows = await connection.fetch(text, *[arguments[each] for each in names])
                return rows
        except _OUTAGES as error:
            raise self._failed(error) from error

    async def _commit(self, group: list[Write]) -> list[Rows]:
        if self._read_only:
            raise UsageError(f"the store {self._where} was opened for reading only")
        try:
            try:
                return await self._transact(group)
            except asyncpg.DeadlockDetectedError:
                return await self._transact(group)
        except _OUTAGES as error:
            raise self._failed(error) from error

    async def _transact(self, group: list[Write]) -> list[Rows]:
        async with self._transaction() as writer:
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
            self._writer = await asyncpg.connect(
                self._url, timeout=_TIMEOUT, command_timeout=_TIMEOUT, server_settings=_SESSION
            )
            # Lease renewals keep this connection alive, so it does the listening too.
            await self._writer.add_listener(_CHANNEL, self._notified)
        writer = self._writer
        try:
            await writer.execute("BEGIN")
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
            with suppress(*_OUTAGES):
                async with asyncio.timeout(1):
                    await self._writer.close()


async def _keep_session(connection: Any) -> None:
    """Readers change no session state, so the pool's reset would be a wasted round trip."""


def _number(text: str) -> tuple[str, list[str]]:
    """Turn `:name` parameters into `$n`, and give their names in order."""
    names = list(dict.fromkeys(re.findall(r":(\w+)", text)))
    return re.sub(r":(\w+)", lambda found: f"${names.index(found[1]) + 1}", text), names
