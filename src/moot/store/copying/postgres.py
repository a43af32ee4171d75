"""A PostgreSQL store as plain tables.

A table of counts has a `shard` in its key here, and none on SQLite. Its rows are read as their sums
over the shards, and written to the first.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from graphlib import TopologicalSorter
from typing import Any

from moot.protocol.errors import UsageError
from moot.store.backends.connector import FAILURES, Connector
from moot.store.backends.postgres import begin_migration, migrate, read_fingerprint, read_format
from moot.store.copying.tables import BATCH, Tables, quoted
from moot.store.database import Rows

_SHARD = "shard"
_COLUMNS = r"""
SELECT CAST(t.relname AS TEXT) AS table, CAST(c.attname AS TEXT) AS name,
       format_type(c.atttypid, c.atttypmod) AS type,
       coalesce(c.attnum = ANY (k.conkey), false) AS is_key,
       pg_get_serial_sequence(quote_ident(t.relname), c.attname) AS sequence
FROM pg_class AS t
JOIN pg_attribute AS c ON c.attrelid = t.oid AND c.attnum > 0 AND NOT c.attisdropped
LEFT JOIN pg_constraint AS k ON k.conrelid = t.oid AND k.contype = 'p'
WHERE t.relkind = 'r' AND pg_table_is_visible(t.oid) AND c.attgenerated = ''
  AND t.relname LIKE 'moot\_%' AND t.relname <> 'moot_format'
"""
_REFERENCES = """
SELECT CAST(CAST(conrelid AS regclass) AS TEXT), CAST(CAST(confrelid AS regclass) AS TEXT)
FROM pg_constraint WHERE contype = 'f' AND conrelid <> confrelid
"""
# A copy takes as long as the store is large, and leaves each end waiting for the other.
_NO_LIMITS = "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"


@asynccontextmanager
async def open_tables(url: str, *, is_target: bool) -> AsyncIterator[Tables]:
    connector = Connector(url)
    with _naming(connector.where):
        connection = await connector.connect(command_timeout=None)
    try:
        tables = _PostgresTables(connection, connector.where)
        with _naming(connector.where):
            if is_target:
                await begin_migration(connection)
            else:
                await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            await connection.execute(_NO_LIMITS)
            await tables.describe()
        yield tables
    finally:
        connection.terminate()


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except (*FAILURES, TypeError, OverflowError) as error:
        cause = str(error) or "it did not answer in time"
        raise UsageError(f"cannot use the store {where}: {cause}") from None


class _PostgresTables(Tables):
    def __init__(self, connection: Any, where: str) -> None:
        self._connection, self.where = connection, where

    async def describe(self) -> None:
        self.format = await read_format(self._connection)
        self.fingerprint = await read_fingerprint(self._connection)
        self._schema: dict[str, dict[str, Any]] = defaultdict(dict)
        for column in await self._connection.fetch(_COLUMNS):
            self._schema[column["table"]][column["name"]] = column
        order = TopologicalSorter[str](dict.fromkeys(sorted(self._schema), ()))
        for table, referred in await self._connection.fetch(_REFERENCES):
            if table in self._schema and referred in self._schema:
                order.add(table, referred)
        self.columns = {
            table: sorted(self._schema[table].keys() - {_SHARD}) for table in order.static_order()
        }

    async def query(self, statement: str) -> Rows:
        with _naming(self.where):
            rows: Rows = await self._connection.fetch(statement)
            return rows

    async def read(self, table: str) -> AsyncIterator[Rows]:
        with _naming(self.where):
            await self._connection.execute(f"DECLARE copied CURSOR FOR {self._select(table)}")
            # The comment keeps one table's statement from being reused for another's columns.
            while rows := await self._connection.fetch(f"FETCH {BATCH} FROM copied -- {table}"):
                yield rows
            await self._connection.execute("CLOSE copied")

    def _select(self, table: str) -> str:
        schema, columns = self._schema[table], self.columns[table]
        if _SHARD not in schema:
            return f"SELECT {quoted(columns)} FROM {quoted([table])}"
        keys = [name for name in columns if schema[name]["is_key"]]
        values = ", ".join(
            quoted([name])
            if name in keys
            else f"CAST(sum({quoted([name])}) AS {schema[name]['type']})"
            for name in columns
        )
        return f"SELECT {values} FROM {quoted([table])} GROUP BY {quoted(keys)}"

    async def prepare(self, through: int) -> None:
        with _naming(self.where):
            await migrate(self._connection, self.where, through)
            await self.describe()
            for table in self.columns:
                await self._connection.execute(f"ALTER TABLE {table} DISABLE TRIGGER USER")

    async def insert(
        self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
    ) -> None:
        schema = self._schema[table]
        # SQLite keeps truth values as integers.
        if flags := {at for at, name in enumerate(columns) if schema[name]["type"] == "boolean"}:
            rows = [
                [bool(v) if at in flags and v is not None else v for at, v in enumerate(row)]
                for row in rows
            ]
        if _SHARD in schema:
            columns, rows = [*columns, _SHARD], [(*row, 0) for row in rows]
        with _naming(self.where):
            await self._connection.copy_records_to_table(table, columns=columns, records=rows)

    async def commit(self) -> None:
        execute = self._connection.execute
        with _naming(self.where):
            for table, schema in self._schema.items():
                await execute(f"ALTER TABLE {table} ENABLE TRIGGER USER; ANALYZE {table}")
                for name, column in schema.items():
                    if column["sequence"]:
                        statement = f"SELECT setval($1, max({quoted([name])})) FROM {table}"
                        await execute(statement, column["sequence"])
            await execute("COMMIT")
