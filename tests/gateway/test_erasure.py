"""`moot erase`, `moot export` and `moot task retry`, against a whole mesh."""

import asyncio
import hashlib
import json
import socket
import subprocess
from types import SimpleNamespace

import asyncpg
import httpx
import pytest
from msgspec.structs import replace

from moot import Agent, Context, Failed
from moot.protocol.errors import TaskNotFound, Unavailable
from moot.protocol.lifecycle import WAITING, is_held
from moot.protocol.types import TaskState
from moot.runtime.questions import answer_as
from moot.server.admin import erasures
from moot.server.agent_app import running_agent
from moot.testing import serve
from moot.trust.tokens import issue
from moot_agents import from_entry
from moot_gateway import erasures as members
from moot_gateway.tasks import stores
from tests.cli import command
from tests.gateway.mesh import Mesh, running_mesh
from tests.support.runtime import serving
from tests.support.waiting import eventually

ALICE, SECRET = "alice-liddell", "jabberwocky"


def desk(undone):
    agent = Agent("desk", "Takes orders.")

    @agent.skill(examples=["order tea"])
    async def order(ctx: Context):
        """Order tea."""
        await ctx.notes.put(f"last/{ctx.caller.user}", ctx.text, user=ctx.caller.user)
        kept = await ctx.call(ctx.text, agent="archive")

        async def take_back():
            undone.append((await ctx.call(f"undo {ctx.text}", agent="archive")).text)

        await ctx.undo("take back", take_back)
        if "later" in ctx.text:
            await ctx.ask("When?")
        return kept

    return agent


def archive(broken=()):
    agent = Agent("archive", "Keeps papers.")

    @agent.skill()
    async def keep(ctx: Context):
        """Keep a paper."""
        if broken:
            raise Failed("The shelf is broken")
        return await ctx.step("copy", str, ctx.text * (1 if "undo" in ctx.text else 400))

    return agent


async def moot(mesh, *arguments, typed=""):
    flags = "--gateway", mesh.url, "--token", mesh.token("operator"), "--state", mesh.folder
    done = await asyncio.to_thread(command.moot, mesh.folder, *arguments, *flags, stdin=typed)
    return done.returncode, done.stdout, done.stderr


async def erase(mesh, user=ALICE, **more):
    return (await mesh.post("/admin/erasures", {"user": user, **more})).raise_for_status().json()


def files_with(folder, *words):
    # Another process reads them, since closing a file would drop this one's locks on it.
    patterns = [each for word in words for each in ("-e", word)]
    found = subprocess.run(["grep", "-rla", *patterns, folder], capture_output=True, text=True)
    return [line for line in found.stdout.splitlines() if ".db" in line]


async def test_erasure_leaves_no_byte_of_a_user_and_all_of_another(tmp_path):
    undone, key = [], "moot_key_" + "k" * 43
    async with running_mesh(tmp_path, desk(undone), archive(), auth=True) as mesh:
        hashed = hashlib.sha256(key.encode()).hexdigest()
        (await mesh.post("/admin/api-keys", {"name": ALICE, "hash": hashed})).raise_for_status()
        done = await mesh.send(f"order tea {SECRET}", caller=ALICE)
        await mesh.send(f"{SECRET} later", "desk", ALICE)
        bobs = await mesh.send("order tea for bob", caller="bob")

        code, out, _ = await moot(mesh, "export", ALICE)
        items = json.loads(out)["items"]
        assert code == 0 and "for bob" not in out and hashed not in out
        assert sum(each["kind"] == "task" for each in items) == 4
        assert {"notes", "conversations", "credential", "audit"} <= {e["kind"] for e in items}

        code, out, err = await moot(mesh, "erase", ALICE)
        assert code == 2 and "unfinished tasks" in out and "nothing was erased" in err
        assert len(files_with(tmp_path, SECRET)) >= 3
        assert (await mesh.post("/admin/erasures", {"user": ALICE}, "bob")).status_code == 403

        code, out, _ = await moot(mesh, "erase", ALICE, typed="y\n")
        assert code == 0 and f"Erased {ALICE}." in out
        assert undone == [f"undo {SECRET} later"]
        assert files_with(tmp_path, SECRET, ALICE) == []

        async with mesh.client("desk", "bob") as client:
            assert (await client.get(bobs.task_id)).artifacts[0].text == bobs.text
        (_, held, _) = (await erase(mesh, "bob", dryRun=True))["holders"]
        assert held["counts"] == {"tasks": 1, "notes": 1}
        pseudonym = out.split()[-1].rstrip(".")
        entries = await mesh.http.get(
            f"{mesh.url}/admin/audit?caller={pseudonym}", headers=mesh.headers()
        )
        assert done.task_id in {each.get("task") for each in entries.json()["entries"]}
        with_key = {"authorization": f"Bearer {key}"}
        assert (await mesh.http.get(f"{mesh.url}/agents", headers=with_key)).status_code == 401


async def test_the_wait_for_a_silent_agent_counts_towards_the_time_to_answer(tmp_path, monkeypatch):
    clock = [0]

    async def ask(self, place, asked):
        if asked.action == "survey":
            clock[0] += 3600
            raise Unavailable("it does not answer")
        await asyncio.Future()

    monkeypatch.setattr(erasures, "_ANSWER_WITHIN", 3600)
    monkeypatch.setattr(erasures, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(erasures.Erasures, "_ask", ask)
    async with running_mesh(tmp_path, auth=True) as mesh:
        assert all(each["owed"] for each in (await erase(mesh))["holders"])


async def test_a_frozen_agent_does_not_hold_up_the_others(tmp_path, monkeypatch):
    monkeypatch.setitem(members._TIMEOUTS, "survey", 0.3)
    monkeypatch.setattr(stores, "READ_TIMEOUT", 1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        async with running_mesh(tmp_path, archive(), auth=True) as mesh:
            await mesh.send(SECRET, "archive", ALICE)
            await mesh.pretend(desk([]), f"http://127.0.0.1:{frozen.getsockname()[1]}")
            holders = (await erase(mesh))["holders"]
    owed = {each["place"]["service"]: each["owed"] for each in holders if each["owed"]}
    assert owed == {"desk": "it does not answer"}


async def test_an_agent_that_is_down_erases_when_it_returns_and_a_revocation_stays(tmp_path):
    agent, runs = Agent("archive", "Keeps papers."), []

    @agent.skill()
    async def keep(ctx: Context):
        """Keep a paper."""
        runs.append(ctx.text)
        await asyncio.Future()

    async with running_mesh(tmp_path, auth=True) as mesh:
        stopped, token = await mesh.add(agent), mesh.headers(ALICE)
        await mesh.send(SECRET, "archive", ALICE, wait=False)
        await eventually(lambda: runs)
        await stopped.aclose()
        (await mesh.post("/admin/revocations", {"what": ALICE})).raise_for_status()
        code, out, _ = await moot(mesh, "erase", ALICE, "--yes")
        assert code == 0 and "Still owed: archive (it is not running)" in out
        assert files_with(tmp_path, SECRET)
        await mesh.restart()
        await mesh.add(agent)
        await eventually(lambda: not files_with(tmp_path, SECRET))
        assert runs == [SECRET]
        assert (await mesh.http.get(f"{mesh.url}/agents", headers=token)).status_code == 401


async def test_erasure_on_postgres_leaves_no_row(tmp_path, postgres):
    mesh = Mesh(tmp_path, {}, {"store": postgres, "auth": True})
    await mesh.start()
    joined = replace(mesh.settings, join=mesh.url)
    async with running_agent(desk([]), joined), running_agent(archive(), joined):
        await mesh.send(f"order tea {SECRET} later", caller=ALICE)
        await mesh.send("order tea for bob", caller="bob")
        page = await mesh.post("/admin/exports", {"user": ALICE, "place": {"service": "desk"}})
        assert [each["kind"] for each in page.json()["items"]] == ["task", "notes", "usage"]
        # It is as if other connections, such as a replica's, had counted the tasks.
        await mesh.send("order tea", caller=ALICE)
        connection = await asyncpg.connect(postgres)
        for table in "moot_ended", "moot_forwarded_ended":
            await connection.execute(f"UPDATE {table} SET shard = shard + 100")
        assert not any(each["owed"] for each in (await erase(mesh))["holders"])
    await mesh.aclose()
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE tablename ~ '^moot'")
    rows = str([[*row] for (t,) in tables for row in await connection.fetch(f"SELECT * FROM {t}")])
    await connection.close()
    assert SECRET not in rows and ALICE not in rows and "for bob" in rows


async def test_notes_are_listed_and_deleted():
    agent = Agent("notes", "Keeps notes.")

    @agent.skill()
    async def keep(ctx: Context):
        """Keep notes."""
        notes = ctx.notes
        await asyncio.gather(*(notes.put(f"n/{number:03}", 1) for number in range(510)))
        for key in ("a/2", "a/é\0", "a/1", "a%"):
            await notes.put(key, 1)
        await notes.put("a/old", 1, ttl=0)
        deleted = [
            await notes.delete(k, version=v) for k, v in (("a/1", 7), ("a/2", 1), ("z", None))
        ]
        return [deleted, await notes.list("a/"), len(await notes.list())]

    async with serve(agent) as client:
        assert (await client.send("go")).data == [[False, True, False], ["a/1", "a/é\0"], 513]


async def test_an_operator_retries_through_the_gateway(tmp_path):
    broken = [True]
    async with running_mesh(tmp_path, desk([]), archive(broken), auth=True) as mesh:
        async with mesh.client("desk", ALICE) as client:
            old = (await client.send("tea", wait=False)).task_id

            async def is_in(task_id, state):
                return (await client.get(task_id)).status.state is state

            await eventually(lambda: is_in(old, TaskState.FAILED))
            assert (await mesh.post(f"/admin/tasks/{old}/retry", {}, ALICE)).status_code == 403
            assert (await mesh.post("/admin/tasks/none/retry", {})).status_code == 404
            _, out, err = await moot(mesh, "task", "retry", "--all", "--user", ALICE, "--dry-run")
            assert f"retry of {old}" in out and "runs again: it failed" in out
            assert "Tasks to retry: 1 of 2." in err  # The other is the call that it made.
            broken.clear()
            code, out, err = await moot(mesh, "task", "retry", old, "-o", "json")
            assert code == 0, err
            new = json.loads(out)["id"]
            await eventually(lambda: is_in(new, TaskState.COMPLETED))
        async with mesh.client("desk", "bob") as client:
            with pytest.raises(TaskNotFound):
                await client.get(new)
        (entry,) = (await mesh.get("/admin/audit", event="retry task")).json()["entries"]
        assert (entry["caller"], entry["task"], entry["detail"]) == ("operator", old, f"as {new}")


async def test_an_answer_to_another_users_question_is_erased_at_a_lone_agent(tmp_path):
    agent = Agent("buyer", "Buys things.")

    @agent.skill()
    async def buy(ctx: Context):
        """Buy something."""
        answer = await ctx.ask("May I?", to=ALICE)
        await ctx.ask("Ready?")
        return answer.text.startswith("yes")

    async with serving(agent, state=str(tmp_path), replay=False) as served:
        task_id = (await served.client.send("go", wait=False)).task_id
        await eventually(lambda: served.runtime.waits.questions_of(task_id))
        await answer_as(served.worker, task_id, ALICE, f"yes, {SECRET}")

        async def task_is(test):
            return test(await served.client.get(task_id))

        await eventually(lambda: task_is(lambda task: task.status.state in WAITING))
        token = issue(tmp_path, "operator", operator=True, lifetime=60)
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}) as http:
            report = await http.post(f"{served.client.url}/admin/erasures", json={"user": ALICE})
        (holder,) = report.json()["holders"]
        assert (holder["counts"], holder["owed"]) == ({"answers": 1}, "")
        assert files_with(tmp_path, SECRET) == []
        await served.client.send("ready", task_id=task_id, wait=False)
        await eventually(lambda: task_is(is_held))


async def test_the_audit_trail_keeps_no_answer_of_an_erased_user(tmp_path):
    agent = Agent("buyer", "Buys things.")

    @agent.skill()
    async def buy(ctx: Context):
        """Buy something."""
        for user in (ALICE, "bob"):
            await ctx.ask("May I?", to=user)

    async def answers():
        entries = (await mesh.get("/admin/audit", event="answer")).json()["entries"]
        return sorted(each["detail"].partition(": ")[2] for each in entries)

    async def is_taken(user, text):
        return (await mesh.post(f"/inbox/{task_id}", {"text": text}, user)).is_success

    async with running_mesh(tmp_path, agent, auth=True) as mesh:
        task_id = (await mesh.send("go", "buyer", wait=False)).task_id
        await eventually(lambda: is_taken(ALICE, f"yes: {SECRET}"))
        await eventually(lambda: is_taken("bob", "fine"))
        await erase(mesh)
        assert files_with(tmp_path, SECRET) == []

        async def has_only_bobs():
            return await answers() == ["", "fine"]

        await eventually(has_only_bobs)


async def test_a_room_goes_on_without_an_erased_users_posts(tmp_path):
    room = from_entry("room", {"team": "room", "members": ["archive"], "gate": "mention"}, tmp_path)
    async with running_mesh(tmp_path, room, archive(), auth=True) as mesh:
        for guest in (ALICE, "bob"):
            await mesh.send(f"/invite {guest}", "room", "operator")
        for caller, text in ((ALICE, SECRET), ("bob", "hello"), (ALICE, SECRET)):
            await mesh.send(text, "room", caller)
        await erase(mesh)
        assert files_with(tmp_path, SECRET) == []
        await mesh.send("anyone?", "room", "bob")
        posts = (await mesh.send({"command": "/read"}, "room", "bob")).data["posts"]
        assert [(each["number"], each["text"]) for each in posts] == [(2, "hello"), (4, "anyone?")]
        assert (await mesh.send("/who", "room", "bob")).text == "bob"
