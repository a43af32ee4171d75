"""Files follow their store through a backup, a restore, a copy and a change of place."""

import asyncio
import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest

from moot import Agent, Context, Part, TaskState
from moot.protocol.errors import UsageError
from moot.server.tasks.stored import StoredTasks
from moot.settings import MIB
from moot.store.listing import TaskQuery
from moot.testing import serve
from moot.trust.tokens import issue
from moot_cli.commands.admin.backup import backup, restore
from moot_cli.commands.admin.store import copy, take_over
from tests.files.test_expiry import clerk
from tests.files.test_files import CONTENT, fetch, held, worker
from tests.gateway.mesh import running_mesh
from tests.support.postgres import run_sql
from tests.support.runtime import resume, serving, skip
from tests.support.waiting import eventually

INLINE = CONTENT[:MIB]


async def fill(**settings):
    async with serve(worker, **settings) as client:
        parts = [await client.upload(CONTENT), Part(bytes=INLINE)]
        return (await client.send(parts, skill="digest")).task_id


async def check(task_id, **settings):
    async with serve(worker, **settings) as client:
        linked, inline = (await client.get(task_id)).history[0].parts
        assert ((await fetch(linked.url)).content, inline.bytes) == (CONTENT, INLINE)


async def test_a_backup_has_the_files_and_a_damaged_one_is_refused(tmp_path):
    state, place, saved = tmp_path / "state", tmp_path / "place", tmp_path / "saved"
    task_id = await fill(state=str(state), files=str(place))
    await asyncio.to_thread(backup, str(saved), None, state)
    shutil.rmtree(place)
    chunk = next(saved.glob("moot-files/content/*/000001"))
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[::-1])
    with pytest.raises(UsageError, match="missing or damaged"):
        await asyncio.to_thread(restore, str(saved), None, state, trial=False)
    chunk.write_bytes(whole)
    await asyncio.to_thread(restore, str(saved), None, state, trial=False)
    assert place.exists()
    await check(task_id, state=str(state))  # The setting has changed, and they are still found.


async def test_a_trial_of_a_backup_leaves_the_files_of_its_mesh_alone(tmp_path):
    state, place, saved, trial = (tmp_path / each for each in ("state", "place", "saved", "trial"))
    task_id = await fill(state=str(state), files=str(place))
    await asyncio.to_thread(backup, str(saved), None, state)
    async with serve(worker, state=str(state), files=str(place)) as client:
        await client.send(await client.upload(b"later"), skill="digest")
    before = set(place.rglob("*"))
    shutil.copytree(state, trial)
    with pytest.raises(UsageError, match="--take-over"):
        await asyncio.to_thread(restore, str(saved), None, trial)
    await asyncio.to_thread(restore, str(saved), None, trial, trial=True)
    await check(task_id, state=str(trial))
    async with serve(worker, state=str(trial), retention=0.1):  # The upload outlasts its task.
        await eventually(lambda: len(list(trial.glob("data/moot-files/content/*"))) == 1)
    assert set(place.rglob("*")) == before


async def erase(**settings):
    """Erase the user whose task `fill` made, and return why that is still owed."""
    async with serve(worker, **settings) as client, httpx.AsyncClient() as http:
        token = issue(Path(settings["state"]), "operator", operator=True, lifetime=60)
        http.headers["authorization"] = f"Bearer {token}"
        erased = await http.post(f"{client.url}/admin/erasures", json={"user": "anonymous"})
        return erased.json()["holders"][0]["owed"]


@pytest.mark.parametrize("kind", ["folder", "folder, then store copy", "database"])
async def test_a_copy_removes_no_files_until_it_takes_them_over(tmp_path, kind, postgres):
    state, place, other = tmp_path / "state", tmp_path / "place", tmp_path / "other"
    original = {"state": str(state), "store": postgres if kind == "database" else ""}
    copied = {"state": str(other), "store": original["store"] and f"{postgres}_copy"}
    task_id = await fill(**original, files=str(place))
    shutil.copytree(state, other)
    if kind == "database":
        name = postgres.rpartition("/")[2]
        await run_sql(postgres, f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    elif kind != "folder":
        await asyncio.to_thread(copy, postgres, None, other)
        copied["store"] = postgres

    owed = await erase(**copied)
    await check(task_id, **original)
    assert "moot store take-over" in owed
    await asyncio.to_thread(take_over, None, other)
    assert not await erase(**copied)
    assert not list(place.glob("content/*"))


async def test_a_store_that_is_renamed_moved_or_restored_still_removes_its_files(
    tmp_path, postgres
):
    place, state, saved = tmp_path / "place", tmp_path / "renamed", str(tmp_path / "saved")
    await fill(state=str(tmp_path / "state"), files=str(place))
    (tmp_path / "state").rename(state)
    await asyncio.to_thread(backup, saved, None, state)
    await asyncio.to_thread(restore, saved, None, state, trial=False)
    await asyncio.to_thread(copy, postgres, None, state)
    assert not await erase(state=str(state), store=postgres)
    assert not list(place.glob("content/*"))


async def test_files_move_to_postgres_and_back(tmp_path, postgres):
    state, last = tmp_path / "state", f"sqlite:///{tmp_path}/last/all.db"
    task_id = await fill(state=str(state))
    await asyncio.to_thread(copy, postgres, None, state)
    shutil.rmtree(state / "data")
    await check(task_id, state=str(state), store=postgres)
    await asyncio.to_thread(copy, last, postgres, state)
    await check(task_id, state=str(state), store=last)
    assert held(tmp_path) == len(CONTENT) + len(INLINE)


async def test_a_restore_repairs_files_leaves_none_behind_and_can_be_undone(tmp_path):
    state, saved = tmp_path / "state", tmp_path / "saved"
    place = state / "data" / "moot-files"
    first = await fill(state=str(state))
    await asyncio.to_thread(backup, str(saved), None, state)
    before = set(place.rglob("*"))
    chunk = next(place.glob("content/*/000001"))
    chunk.write_bytes(chunk.read_bytes()[::-1])
    async with serve(worker, state=str(state)) as client:
        later = (await client.send(await client.upload(b"later"), skill="digest")).task_id

    await asyncio.to_thread(restore, str(saved), None, state)
    assert set(place.rglob("*")) == before  # No erasure could reach any other file.
    await check(first, state=str(state))

    await asyncio.to_thread(restore, str(next(state.glob("data/replaced-*"))), None, state)
    await check(first, state=str(state))
    async with serve(worker, state=str(state)) as client:
        assert (await fetch((await client.get(later)).history[0].parts[0].url)).content == b"later"


async def test_a_task_whose_file_is_lost_can_be_listed_exported_and_erased(tmp_path):
    async with running_mesh(tmp_path, clerk, auth=True) as mesh:
        await mesh.send(["draft", Part(bytes=INLINE)], "clerk", caller="ann")
        shutil.rmtree(tmp_path / "moot-files")
        listed = (await mesh.get("/admin/tasks")).json()
        assert len(listed["tasks"]) == 1 and not listed.get("unreachable")
        page = await mesh.post("/admin/exports", {"user": "ann", "place": {"service": "clerk"}})
        assert "missing" in page.json()["items"][0]["problem"]
        erased = (await mesh.post("/admin/erasures", {"user": "ann"})).json()
        assert not any(each["owed"] for each in erased["holders"])
        assert not (await mesh.get("/admin/tasks")).json()["tasks"]


@pytest.mark.parametrize("has_undo", [False, True])
async def test_a_task_that_wakes_to_a_lost_file_settles_with_all_around_it(tmp_path, has_undo):
    top, middle, leaf = (Agent(name, "Waits.", input_modes=["*/*"]) for name in ("a", "b", "c"))
    undone = []

    @top.skill
    async def calls(ctx: Context):
        await ctx.call("go", agent="b")

    @middle.skill
    async def waits(ctx: Context):
        await ctx.artifact(Part(bytes=INLINE))
        if has_undo:
            await ctx.undo("note", undone.append, "undone")
        await asyncio.gather(ctx.call("go", agent="c"), ctx.sleep(60))

    @leaf.skill
    async def sleeps(ctx: Context):
        await ctx.sleep(3600)

    async def row_of(name, **wanted):
        worker = served.workers[name]
        if name not in ids and (page := await StoredTasks(worker).page(TaskQuery())).tasks:
            ids[name] = page.tasks[0].id
        row = await worker.runtime.tasks.get(ids.get(name, ""))
        return row and all(getattr(row, key) == value for key, value in wanted.items())

    async with serving(top, middle, leaf, state=str(tmp_path), replay=False) as served:
        ids = {}
        await served.client.send("go", wait=False)
        for name in "abc":
            await eventually(partial(row_of, name, parked="suspended"))
        await served.workers["b"].runtime.outbox.suspend()
        files = tmp_path / "data" / "moot-files"
        away = shutil.move(files, tmp_path / "away")
        skip(served, minutes=2)
        await eventually(partial(row_of, "c", state=TaskState.CANCELED))
        await eventually(partial(row_of, "b", parked="held" if has_undo else None))
        shutil.copytree(away, files, dirs_exist_ok=True)
        await eventually(partial(row_of, "a", state=TaskState.FAILED))
        if has_undo:
            await resume(served.workers["b"], ids["b"])
            await eventually(lambda: undone)
