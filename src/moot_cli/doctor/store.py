"""Checks the store. It only reads, whereas a service would create or migrate the store."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import aclosing, closing, suppress
from pathlib import Path

from moot.protocol.errors import MootError, UsageError
from moot.settings import MIB, Settings
from moot.store.connect import connect, require_postgres
from moot.store.database import migrations_after
from moot.store.files import ownership
from moot.store.identity import OtherStore, bound_stores, check_binding, default_url
from moot.store.urls import is_postgres, sqlite_path
from moot_cli.doctor.findings import Report
from moot_cli.state import address

_LOW_SPACE = 256 * MIB
_FEW_CONNECTIONS = 10
_LONGEST_SCAN = 10  # seconds
_FACTS = """
SELECT extract(epoch FROM clock_timestamp())::float AS now,
       current_setting('fsync') = 'on' AS syncs,
       current_setting('transaction_read_only') = 'off' AS writes,
       current_setting('max_connections')::int
           - (SELECT sum(numbackends) FROM pg_stat_database) AS spare,
       has_schema_privilege(current_schema(), 'CREATE') AS may_create
"""


async def check_store(report: Report, settings: Settings) -> None:
    url = settings.store
    if is_postgres(url):
        await _check_postgres(report, url)
    elif url and not sqlite_path(url):
        advice = "give sqlite:///FILE or postgresql://USER@HOST/DATABASE"
        report.problem("store", "--store", "it is not a store's URL", advice)
    else:
        given = sqlite_path(url)
        known = {
            path for url in bound_stores(settings.folder).values() if (path := sqlite_path(url))
        }
        for path in [given] if given else sorted(filter(Path.exists, known)):
            await asyncio.to_thread(_check_sqlite, report, path)


async def check_bindings(report: Report, settings: Settings, configured: dict[str, str]) -> None:
    """Report each service whose store is another, or a copy. `configured` has moot.toml's."""
    state = settings.folder
    for name, bound in bound_stores(state).items():
        # Nothing tells how a service outside moot.toml is started, but for a --store given here.
        url = configured.get(name, settings.store or bound)
        if address(state, name) and not url:
            continue  # It has been given its store in some other way.
        with suppress(MootError):  # A store that cannot be read has its own finding.
            try:
                await check_binding(state, name, url or default_url(state, name))
            except OtherStore as refusal:
                report.problem("store", name, refusal.detail, refusal.advice)
            async with aclosing(await connect(url or bound, read_only=True)) as database:
                if await ownership.is_copy(database):
                    report.warning("store", name, ownership.PROBLEM, ownership.ADVICE)


def _check_sqlite(report: Report, path: Path) -> None:
    if not path.exists():
        report.problem("store", path, "there is no such file", "check --store")
        return
    try:
        version, verdict = _read_sqlite(path)
    except sqlite3.Error as error:
        version, verdict = 0, str(error)
    if verdict not in ("ok", "interrupted"):
        advice = "check who may read it; if it is damaged, restore a copy from `moot backup`"
        report.problem("store", path, f"it cannot be read: {verdict[:200]}", advice)
    elif not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        advice = "let the service's user write to it and to its folder"
        report.problem("store", path, "it is read-only", advice)
    elif (free := shutil.disk_usage(path.parent).free) < _LOW_SPACE:
        level = report.problem if free < MIB else report.warning
        level("store", path, f"its disk has {free // MIB} MiB free", "make room; see --retention")
    elif _check_format(report, version, "sqlite", str(path)):
        report.ok("store", path, "intact" if verdict == "ok" else "opens; too large to scan whole")


def _read_sqlite(path: Path) -> tuple[int, str]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        end = time.monotonic() + _LONGEST_SCAN
        database.set_progress_handler(lambda: time.monotonic() > end, 1000)
        return version, database.execute("PRAGMA quick_check(1)").fetchone()[0]


def _check_format(report: Report, version: int, dialect: str, where: str) -> bool:
    try:
        migrations_after(version, dialect, where)
    except UsageError:
        report.problem("store", where, f"a newer Moot ran its migration {version}", "upgrade Moot")
        return False
    return True


async def _check_postgres(report: Report, url: str) -> None:
    try:
        require_postgres()
        from moot.store.backends.connector import BEGIN, FAILURES, Connector
        from moot.store.backends.postgres import read_format

        connector = Connector(url)
    except UsageError as error:
        report.problem("store", "PostgreSQL", str(error), "fix that, and run again")
        return
    where = connector.where
    try:
        connection = await connector.connect()
        try:
            await connection.execute(BEGIN)
            asked, facts = time.time(), await connection.fetchrow(_FACTS)
            report.clock(where, facts["now"], asked)
            version = await read_format(connection)
            await connection.execute("ROLLBACK")
        finally:
            connection.terminate()
    except FAILURES as error:
        advice = "start the server, or fix the host, user, password or database in --store"
        report.problem("store", where, f"cannot use it: {str(error) or 'no answer'}", advice)
        return
    if not facts["writes"]:
        report.problem("store", where, "it is read-only", "point --store at the primary")
    elif not (version or facts["may_create"]):
        report.problem("store", where, "this user cannot make tables", "make it the owner")
    elif not facts["syncs"]:
        advice = "turn fsync on"
        report.warning("store", where, "a crash can lose tasks that were acknowledged", advice)
    if facts["spare"] < _FEW_CONNECTIONS:
        advice = "raise max_connections; each process takes up to seven"
        report.warning("store", where, f"only {facts['spare']} connections are free", advice)
    if _check_format(report, version, "postgres", where) and facts["writes"]:
        report.ok(
            "store", where, "it answers through a pooler" if connector.is_pooled else "it answers"
        )
