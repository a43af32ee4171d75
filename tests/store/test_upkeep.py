"""Migrations and backups."""

import asyncio
import sqlite3
import time
from contextlib import aclosing, closing

import pytest

from moot.protocol.errors import UsageError
from moot.store.connect import connect
from moot.store.documents import Documents, store_id
from moot.store.urls import sqlite_path
from tests.cli.command import moot
from tests.support.postgres import run_sql
from tests.support.subject import SUBJECT


async def test_replicas_may_start_together_on_an_empty_store(store_url):
    replicas = await asyncio.gather(*(connect(store_url) for _ in range(6)))
    assert len(set(await asyncio.gather(*map(store_id, replicas)))) == 1
    await asyncio.gather(*(replica.aclose() for replica in replicas))


async def test_a_newer_format_is_refused(store_url):
    await (await connect(store_url)).aclose()
    if path := sqlite_path(store_url):
        with closing(sqlite3.connect(path)) as store:
            store.execute("PRAGMA user_version = 99")
    else:
        await run_sql(store_url, "INSERT INTO moot_format VALUES (99)")
    with pytest.raises(UsageError, match=r"had migration 99.*upgrade Moot"):
        await connect(store_url)


async def test_a_store_opened_for_reading_is_neither_made_nor_changed(store_url):
    path = sqlite_path(store_url)
    with pytest.raises(UsageError, match=r"no store at|is empty") as refusal:
        await connect(store_url, read_only=True)
    assert store_url.rpartition("/")[2] in str(refusal.value)
    if path:
        assert not path.exists()
        path.parent.mkdir(exist_ok=True)
        path.touch()
        with pytest.raises(UsageError, match="is empty"):
            await connect(store_url, read_only=True)
    async with aclosing(await connect(store_url)) as database:
        await Documents(database, "notes", str).put("a", "kept")
    async with aclosing(await connect(store_url, read_only=True)) as database:
        notes = Documents(database, "notes", str)
        with pytest.raises(UsageError, match="reading only"):
            await notes.put("a", "changed")
        assert (await notes.get("a")).value == "kept"


async def test_a_blocked_event_loop_does_not_hold_sqlites_write_lock(tmp_path):
    async with aclosing(await connect(f"sqlite:///{tmp_path}/store.db")) as database:
        with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as neighbour:
            neighbour.execute("BEGIN IMMEDIATE")
            writing = asyncio.ensure_future(Documents(database, "notes", str).put("a", "b"))
            await asyncio.sleep(0.05)
            neighbour.execute("COMMIT")
            # From here on the loop is blocked, and the write must end without it.
            deadline = time.monotonic() + 5
            while not neighbour.execute("SELECT 1 FROM moot_documents").fetchall():
                assert time.monotonic() < deadline
            neighbour.execute("BEGIN IMMEDIATE")
        assert await writing == 1


async def test_both_databases_have_the_same_tables(postgres, tmp_path):
    for url in (postgres, f"sqlite:///{tmp_path}/store.db"):
        await (await connect(url)).aclose()
    query = "SELECT table_name, column_name FROM information_schema.columns "
    query += "WHERE table_name LIKE 'moot%'"
    theirs = {tuple(row) for row in await run_sql(postgres, query)}
    with closing(sqlite3.connect(tmp_path / "store.db")) as store:
        query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
        query += "WHERE t.type = 'table'"
        assert theirs ^ set(store.execute(query)) == {
            ("moot_format", "version"),
            ("moot_ended", "shard"),
            ("moot_usage", "shard"),
            ("moot_forwarded_ended", "shard"),
        }


async def test_sqlite_syncs_every_commit_and_keeps_to_itself(tmp_path):
    database = await connect(f"sqlite:///{tmp_path}/store.db")
    pragmas = [
        database._writer.execute(f"PRAGMA {name}").fetchone()
        for name in ("journal_mode", "synchronous")
    ]
    await database.aclose()
    assert pragmas == [("wal",), (2,)]
    assert (tmp_path / "store.db").stat().st_mode & 0o777 == 0o600


async def test_a_store_that_cannot_be_used_is_named(tmp_path, postgres):
    (tmp_path / "notes.txt").write_text("This is not a database. " * 100)
    with_secret = postgres.replace("@", ":hunter2@").replace("/moot_", "/absent_")
    for url, cause in [
        (f"sqlite:///{tmp_path}/notes.txt", "not a database"),
        ("sqlite:///:memory:", "sqlite:///FILE"),
        ("mysql://db.test/moot", "postgresql://"),
        (with_secret, "cannot open"),
    ]:
        with pytest.raises(UsageError, match=cause) as refusal:
            await connect(url)
        assert "hunter2" not in str(refusal.value)
    assert (tmp_path / "notes.txt").read_text().startswith("This is not")


async def test_a_backup_of_a_running_store_can_be_served(services, tmp_path):
    agent = await services.agent(SUBJECT)
    async with agent.client() as client:
        asking = await client.send("go", skill="interview")
    command = "backup", tmp_path / "copy", "--state", services.state
    runs = [moot(tmp_path, *command) for _ in "12"]
    assert [run.returncode for run in runs] == [0, 2] and "already exists" in runs[1].stderr
    await agent.crash_and_restart(store=f"sqlite:///{tmp_path}/copy/subject.db")
    async with agent.client() as client:
        assert (await client.send("reader", task_id=asking.task_id)).text == "Sign in"
