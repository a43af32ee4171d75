"""`moot store copy` and `moot restore`."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import aclosing, closing

import pytest

from moot import Client
from moot.protocol.errors import UsageError
from moot.store.backends import postgres as postgres_store
from moot.store.backends import sqlite as sqlite_store
from moot.store.connect import connect
from moot.store.copying import transfer
from moot.store.copying.transfer import Source, copy_stores, open_tables
from moot.store.database import migrations_after
from moot.store.documents import Documents, Trail
from moot.store.identity import OtherStore
from moot.store.urls import NoStore, sqlite_path
from tests.cli.command import moot, refusal
from tests.store.test_format1 import restore
from tests.support.postgres import run_sql
from tests.trust.mesh import Mesh, agent

AGENTS = ("front", "back")


@pytest.fixture
async def mesh(tmp_path):
    async with Mesh(tmp_path) as made:
        yield made


async def start(mesh, **settings):
    await mesh.gateway(**settings)
    await mesh.join(*AGENTS, **settings)


async def stop(mesh):
    for name in (*AGENTS, "gateway"):
        await mesh.stop(name)


async def copy(source, target, progress=lambda *_: None):
    return await copy_stores([Source(source, [])], target, progress, are_backups=True)


async def with_note(url, text="kept"):
    async with aclosing(await connect(url)) as database:
        await Documents(database, "notes", str).put("a", text)
    return url


async def test_a_mesh_moves_to_postgres_and_back(mesh, postgres, tmp_path):
    await start(mesh)
    token, revoked = mesh.token("reader"), mesh.token("leaver")
    key = await mesh.moot("keys", "api-key", "holder")
    await mesh.moot("keys", "revoke", "leaver")
    done = await mesh.say(mesh.proxied("front"), token, "to back hello")
    waiting = [await mesh.say(mesh.proxied(name), token, "ask") for name in AGENTS]
    audit = await mesh.rows("audit")
    with pytest.raises(UsageError, match="stop what is running"):
        await mesh.moot("store", "copy", "--to", postgres)
    await stop(mesh)

    files = {path: path.read_bytes() for path in (mesh.state / "data").glob("*.db")}
    line = "store", "copy", "--to", postgres, "--state", mesh.state
    first = await asyncio.to_thread(moot, tmp_path, *line, MOOT_STORE=postgres)
    assert "verified" in first.stdout and "copied moot_tasks: 4" in first.stderr, first.stderr
    assert await mesh.moot("store", "copy", "--to", postgres) == first.stdout.strip()
    assert files == {path: path.read_bytes() for path in files}
    with pytest.raises(OtherStore):
        await mesh.gateway()
    with pytest.raises(UsageError, match="pg_dump"):  # The files in data/ are out of date.
        await mesh.moot("backup", tmp_path / "backup")

    back = f"sqlite:///{tmp_path}/back.db"
    for store, name, asked in zip((postgres, back), AGENTS, waiting, strict=True):
        if store == back:
            await mesh.moot("store", "copy", "--to", back)
        await start(mesh, store=store)
        assert [await mesh.status(mesh.url(), each) for each in (key, revoked)] == [200, 401]
        async with Client(mesh.proxied(name), token=token) as client:
            assert (await client.send("fine", task_id=asked.task_id)).text == "fine"
        async with Client(mesh.proxied("front"), token=token) as client:
            assert (await client.get(done.task_id)).artifacts[0].text == done.text
        later = await mesh.rows("audit")
        assert audit and all(each in later for each in audit)
        await stop(mesh)
    with closing(sqlite3.connect(sqlite_path(back))) as store:
        for counts, tasks in (("moot_ended", 4), ("moot_forwarded_ended", 3)):
            assert store.execute(f"SELECT sum(tasks) FROM {counts}").fetchone() == (tasks,)


async def test_no_table_or_column_is_left_out(store_url):
    await (await connect(store_url)).aclose()
    if path := sqlite_path(store_url):
        with closing(sqlite3.connect(path)) as store:
            query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            schema = set(store.execute(query + "WHERE t.type = 'table'"))
    else:
        query = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema "
        query += "= 'public' AND table_name <> 'moot_format' AND column_name <> 'shard'"
        schema = {tuple(row) for row in await run_sql(store_url, query)}
    async with open_tables(store_url) as tables:
        assert {
            (t, column) for t, columns in tables.columns.items() for column in columns
        } == schema


async def test_a_later_format_is_copied_and_merged_with_an_earlier(tmp_path, postgres, monkeypatch):
    old, new = f"sqlite:///{tmp_path}/old.db", f"sqlite:///{tmp_path}/new.db"
    await restore(old)
    script = """ALTER TABLE moot_tasks ADD COLUMN is_late BOOLEAN NOT NULL DEFAULT TRUE;
        CREATE TABLE moot_added (task_id TEXT REFERENCES moot_tasks, share DOUBLE PRECISION);
        INSERT INTO moot_added SELECT id, 0.5 FROM moot_tasks;
    """

    def with_another(version, dialect, where):
        scripts = migrations_after(0, dialect, where)
        return [*scripts, (len(scripts) + 1, script)][version:]

    for module in (sqlite_store, postgres_store, transfer):
        monkeypatch.setattr(module, "migrations_after", with_another)
    async with aclosing(await connect(new)) as database:
        await Trail(database, "trail", str).append("first")
    before = sqlite_path(old).read_bytes()
    sources = [Source(old, ["gateway"]), Source(new, ["desk"])]
    there = await copy_stores(sources, postgres, lambda *_: None, are_backups=True)
    assert there.rows["moot_added"] == there.rows["moot_tasks"] > 0
    assert sqlite_path(old).read_bytes() == before
    assert (await copy(postgres, f"sqlite:///{tmp_path}/back.db")).rows == there.rows
    async with aclosing(await connect(postgres)) as database:
        trail = Trail(database, "trail", str)
        await trail.append("second")
        assert [entry for _, entry in await trail.after()] == ["first", "second"]


async def test_an_interrupted_or_faulty_copy_leaves_nothing(store_url, tmp_path, monkeypatch):
    source = f"sqlite:///{tmp_path}/source.db"
    await restore(source)

    def interrupt(stage, table, rows, is_whole):
        if table == "moot_tasks" and rows:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await copy(source, store_url, interrupt)
    async with open_tables(store_url, is_target=True) as tables:
        kind, insert = type(tables), type(tables).insert

    async def spoil(self, table, columns, rows):
        if table == "moot_events":
            rows[0][columns.index("body")] += b" "
        await insert(self, table, columns, rows)

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="moot_events did not"):
        patch.setattr(kind, "insert", spoil)
        await copy(source, store_url)
    with pytest.raises(NoStore):
        await connect(store_url, read_only=True)
    assert await copy(source, store_url) == await copy(source, store_url)


async def test_a_target_with_other_data_is_refused(store_url, tmp_path):
    source = await with_note(f"sqlite:///{tmp_path}/source.db")
    await with_note(store_url, "theirs")
    with pytest.raises(UsageError, match="holds other data"):
        await copy(source, store_url)
    with pytest.raises(UsageError, match="to itself"):
        await copy(store_url, store_url)
    async with aclosing(await connect(store_url)) as database:
        assert (await Documents(database, "notes", str).get("a")).value == "theirs"


async def test_a_store_that_another_host_still_uses_is_refused(mesh, postgres, tmp_path):
    await mesh.lone(agent("front"), store=postgres, lease=1)
    line = "store", "copy", "--store", postgres, "--to", f"sqlite:///{tmp_path}/copy.db"
    with pytest.raises(UsageError, match="is in use"):
        await mesh.moot(*line, state=tmp_path / "elsewhere")
    await mesh.stop("front")
    await mesh.moot(*line, state=tmp_path / "elsewhere")
    await mesh.lone(agent("front"), store=line[-1])  # Its folder follows the data to the copy.


async def test_a_backup_comes_back_and_later_revocations_stay(mesh, postgres, tmp_path):
    await start(mesh)
    token, revoked, backup = mesh.token("reader"), mesh.token("leaver"), tmp_path / "backup"
    asked = await mesh.say(mesh.proxied("front"), token, "ask")
    await mesh.moot("backup", backup)
    await mesh.say(mesh.proxied("front"), token)
    await mesh.moot("keys", "revoke", "leaver")
    with pytest.raises(UsageError, match="stop what is running"):
        await mesh.moot("restore", backup)
    await stop(mesh)
    for path in backup.iterdir():  # These leases would only make the test wait.
        with closing(sqlite3.connect(path)) as store, store:
            store.execute("DELETE FROM moot_workers")

    damaged, data = shutil.copytree(backup, tmp_path / "damaged"), mesh.state / "data"
    (damaged / "gateway.db").write_bytes((backup / "gateway.db").read_bytes()[:20_000])
    files = {path: path.read_bytes() for path in data.glob("*.db")}
    with pytest.raises(UsageError, match=r"damaged/gateway\.db"):
        await mesh.moot("restore", damaged)
    assert files == {path: path.read_bytes() for path in files}

    for store in ("", postgres):
        await mesh.moot("restore", backup, *(("--store", store) if store else ()))
        await start(mesh, store=store)
        assert await mesh.status(mesh.url(), revoked) == 401
        async with Client(mesh.proxied("front"), token=token) as client:
            assert [task.id async for task in client.tasks()] == [asked.task_id]
            assert (await client.send("fine", task_id=asked.task_id)).text == "fine"
        await stop(mesh)
    assert sorted(path.read_bytes() for path in data.glob("replaced-*/*.db")) == sorted(
        files.values()
    )


async def test_a_store_that_is_gone_does_not_cost_the_others_their_backup(mesh, tmp_path):
    await start(mesh)
    await stop(mesh)
    (mesh.state / "data/back.db").unlink()
    with pytest.raises(UsageError, match=r"back\.db is gone.*moot store forget"):
        await mesh.moot("backup", tmp_path / "first")
    assert sorted(path.stem for path in (tmp_path / "first").iterdir()) == ["front", "gateway"]
    await mesh.moot("store", "forget", "back")
    await mesh.moot("backup", tmp_path / "second")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
async def test_what_root_restores_or_copies_belongs_to_the_service(mesh, tmp_path):
    await mesh.gateway()
    await mesh.stop("gateway")
    await mesh.moot("backup", tmp_path / "backup")
    for path in (mesh.state, *mesh.state.rglob("*")):
        os.chown(path, 10001, 10001)
    mesh.state.chmod(0o700)
    (mesh.state / "link").symlink_to(tmp_path / "backup")
    moved = f"sqlite:///{mesh.state}/moved/all.db"
    for line in (("restore", tmp_path / "backup"), ("store", "copy", "--to", moved)):
        await mesh.moot(*line)
        assert {path.lstat().st_uid for path in mesh.state.rglob("*")} == {10001}
    assert {(tmp_path / name).stat().st_uid for name in ("backup", "backup/gateway.db")} == {0}


def test_a_url_is_not_taken_for_a_folder(tmp_path):
    for command in ("backup", "restore"):
        line = refusal(moot(tmp_path, command, "postgresql://moot:hunter2@127.0.0.1/moot"))
        assert "not a URL" in line and "hunter2" not in line
    assert not list(tmp_path.iterdir())
