"""Checks the store. It only reads, whereas a service would create or migrate the store."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from moot.protocol.errors import UsageError
from moot.settings import MIB, Settings
from moot.store.connect import sqlite_path
from moot.store.database import migrations_after
from moot_cli.doctor.findings import Report

_LOW_SPACE = 256 * MIB
_FEW_CONNECTIONS = 10
_LONGEST_SCAN = 10  # seconds
_FACTS = """
SELECT extract(epoch FROM clock_timestamp())::float AS now,
       current_setting('fsync') = 'on' AND current_setting('synchronous_commit') <> 'off' AS syncs,
       current_setting('transaction_read_only') = 'off' AS writes,
       current_setting('max_connections')::int
           - (SELECT sum(numbackends) FROM pg_stat_database) AS spare,
       to_regclass('moot_format') IS NOT NULL AS is_used,
       has_schema_privilege(current_schema(), 'CREATE') AS may_create
"""


async def check_store(report: Report, settings: Settings) -> None:
    url = settings.store
    if url.startswith(("postgresql://", "postgres://")):
        await _check_postgres(report, url, settings.connect_timeout)
    elif url and not sqlite_path(url):
        advice = "give sqlite:///FILE or postgresql://USER@HOST/DATABASE"
        report.problem("store", "--store", "it is not a store's URL", advice)
    else:
        given = sqlite_path(url)
        for path in [given] if given else sorted((settings.folder / "data").glob("*.db")):
            await asyncio.to_thread(_check_sqlite, report, path)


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
        report.problem("store", where, f"a newer Moot gave it format {version}", "upgrade Moot")
        return False
    return True


async def _check_postgres(report: Report, url: str, timeout: float) -> None:
    try:
        import asyncpg
    except ImportError:
        advice = 'pip install ".[postgres]" in the checkout'
        report.problem("store", "PostgreSQL", "its driver is not installed", advice)
        return
    where = "PostgreSQL"
    try:
        parts = urlsplit(url)
        where = f"postgresql://{parts.hostname or ''}:{parts.port or 5432}{parts.path}"
        connection = await asyncpg.connect(url, timeout=timeout, command_timeout=timeout)
        try:
            asked, facts = time.time(), await connection.fetchrow(_FACTS)
            report.clock(where, facts["now"], asked)
            query = "SELECT max(version) FROM moot_format"
            version = await connection.fetchval(query) if facts["is_used"] else 0
        finally:
            connection.terminate()
    except ValueError:  # Its text may quote a part of the password.
        report.problem("store", where, "its URL is malformed", "percent-encode the password")
        return
    except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
        advice = "start the server, or fix the host, user, password or database in --store"
        report.problem("store", where, f"cannot use it: {str(error) or 'no answer'}", advice)
        return
    if not facts["writes"]:
        report.problem("store", where, "it is read-only", "point --store at the primary")
    elif not (facts["is_used"] or facts["may_create"]):
        report.problem("store", where, "this user cannot make tables", "make it the owner")
    elif not facts["syncs"]:
        advice = "turn fsync and synchronous_commit on"
        report.warning("store", where, "a crash can lose tasks that were acknowledged", advice)
    if facts["spare"] < _FEW_CONNECTIONS:
        advice = "raise max_connections; each process takes five"
        report.warning("store", where, f"only {facts['spare']} connections are free", advice)
    if _check_format(report, version or 0, "postgres", where) and facts["writes"]:
        report.ok("store", where, "it answers")
