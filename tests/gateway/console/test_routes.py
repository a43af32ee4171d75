"""The console's own routes, and its command."""

import asyncio
import time
from contextlib import aclosing

import jwt
import pytest

from moot import Part
from moot.mesh.registry_client import RegistryClient
from moot.mesh.traffic import Traffic
from moot.protocol.types import TaskState
from moot.settings import GATEWAY
from moot.store.connect import connect
from moot.store.forwarded import Forwarded, ForwardedTasks, Route
from moot.trust.callers import Caller
from moot.trust.keyring import identity
from moot.trust.tokens import Signer, issue
from tests.cli.command import moot, refusal
from tests.gateway.console import agents
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually


async def read(mesh, what, caller="operator", **query):
    return (await mesh.get(f"/console/api/{what}", caller, **query)).raise_for_status().json()


async def edges(mesh, caller="operator", **query):
    found = (await read(mesh, "map", caller, **query))["edges"]
    return {(each["caller"], each["callee"]): (each["calls"], each["failed"]) for each in found}


async def redeem(http, link):
    page, _, code = link.strip().partition("#code=")
    return await http.post(f"{page}/api/sign-in", json={"code": code})


async def test_a_link_gives_its_token_once_and_the_store_cannot(mesh):
    headers = mesh.headers()
    made = await mesh.http.post(f"{mesh.url}/console/api/links", headers=headers)
    link, token = made.json()["url"], headers["authorization"].removeprefix("Bearer ")
    stored = b"".join(path.read_bytes() for path in mesh.folder.rglob("gateway.db*"))
    assert b"console-links" in stored
    assert token.encode() not in stored and link.partition("=")[2].encode() not in stored

    assert (await redeem(mesh.http, link + "x")).status_code == 401
    tries = await asyncio.gather(*(redeem(mesh.http, link) for _ in range(5)))
    [won] = [each for each in tries if each.status_code != 401]
    assert won.json() == {"token": token}
    assert won.headers["cache-control"] == "no-store" and "set-cookie" not in won.headers
    assert (await mesh.get("/admin/audit", event="console-sign-in")).json()["entries"]
    assert (await mesh.post("/console/api/links", None, "caller-a")).status_code == 403


async def test_the_command_prints_a_link_to_a_short_lived_token(services, mesh):
    gateway = await services.gateway("--auth")
    done = await asyncio.to_thread(moot, services.folder, "console", "--state", services.state)
    assert done.stdout.startswith(f"{gateway.url}/console#code="), done.stderr
    token = (await redeem(mesh.http, done.stdout)).json()["token"]
    assert jwt.decode(token, options={"verify_signature": False})["exp"] <= time.time() + 8 * 3600

    flags = "--gateway", gateway.url, "--token", services.token("reader")
    done = await asyncio.to_thread(moot, services.folder, "console", *flags)
    assert "paste yours" in refusal(done, 1)


async def test_files_carry_the_policy_and_no_others_are_served(mesh):
    for path in "/console", "/console/static/main.js", "/console/static/icon.svg":
        got = (await mesh.http.get(mesh.url + path)).raise_for_status()
        policy = got.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        again = await mesh.http.get(mesh.url + path, headers={"if-none-match": got.headers["etag"]})
        assert again.status_code == 304
    for name in "%2e%2e/files.py", "index.html", "lib":
        assert (await mesh.http.get(f"{mesh.url}/console/static/{name}")).status_code == 404


async def test_agents_follow_the_policy_and_are_found_by_part_of_a_word(mesh):
    async def names(caller, **query):
        return [each["name"] for each in (await read(mesh, "agents", caller, **query))["agents"]]

    assert await names("caller-a", text="FAR") == ["fares", "travel"]  # by name first
    assert await names("caller-a", text="paperw") == ["clerk"]
    assert await names("caller-a", offset=1, limit=2) == ["fares", "marked-up"]
    assert await names("caller-a", show="unwell") == []
    assert await names("caller-b", text="fares") == ["travel"]  # It quotes fares.
    assert (await read(mesh, "agents", "caller-b"))["health"] == {"healthy": 3}
    assert (await mesh.get("/console/api/agents/fares", "caller-b")).status_code == 404


async def test_the_map_counts_direct_calls_and_a_caller_sees_only_its_own(mesh):
    for place in "Rome", "Oslo", "Atlantis":
        await mesh.send(place, "travel", skill="quote")
    await mesh.send("Atlantis", "fares")
    await mesh.send("it", "clerk", "caller-b", skill="shred")
    own = {("caller-a", "travel"): (3, 0), ("caller-a", "fares"): (1, 1)}
    whole = {**own, ("caller-b", "clerk"): (1, 0), ("travel", "fares"): (3, 1)}

    async def is_whole():
        return await edges(mesh) == whole

    await eventually(is_whole)
    assert await edges(mesh, "caller-a") == own
    assert set(await edges(mesh, around="fares")) == {("caller-a", "fares"), ("travel", "fares")}
    assert (await mesh.post("/registry/traffic", {"fares": [9, 9]})).status_code == 403


async def test_a_narrow_token_lists_no_task_at_an_agent_beyond_its_scope(mesh):
    await mesh.send("Rome", "travel", "reader", skill="quote")
    await mesh.send("it", "clerk", "reader", skill="shred")
    token = issue(mesh.folder, "reader", only=["clerk"], lifetime=3600)
    headers = {"authorization": f"Bearer {token}"}
    page = (await mesh.http.get(f"{mesh.url}/console/api/tasks", headers=headers)).json()
    assert [task["agent"] for task in page["tasks"]] == ["clerk"]


async def test_a_task_without_text_is_listed_by_its_skill_and_files(mesh):
    file = Part(bytes=b"x", filename="fares.csv")
    begun = await mesh.send([file], "fares", "operator", skill="price")
    [task] = (await read(mesh, "tasks", id=begun.task_id))["tasks"]
    assert task["title"] == "price, fares.csv"


async def test_a_list_catches_up_with_a_task_that_nobody_watched(mesh):
    begun = await mesh.send("Rome", "fares", "operator", wait=False)

    async def is_completed():
        [task] = (await read(mesh, "tasks", id=begun.task_id))["tasks"]
        assert (task["title"], task["stale"]) == ("Rome", False)
        return task["state"] == TaskState.COMPLETED

    await eventually(is_completed)


@pytest.mark.parametrize(
    "asked", ["tasks?state=x", "tasks?page=x", "tasks?id=%00", "agents?limit=0", "map?minutes=61"]
)
async def test_a_bad_query_is_refused(mesh, asked):
    got = await mesh.http.get(f"{mesh.url}/console/api/{asked}", headers=mesh.headers())
    assert got.status_code == 400


async def test_pages_filters_and_reports_on_either_store(tmp_path, store_url):
    async def ids(caller, **query):
        found, page = [], {"next": ""}
        while True:
            page = await read(mesh, "tasks", caller, limit=2, page=page["next"], **query)
            found += [int(task["id"]) for task in page["tasks"]]
            if not page["next"]:
                assert page["total"] == len(found)
                return found

    async with aclosing(await connect(store_url)) as database:
        now = int(time.time() * 1e6)
        for n in range(8):
            owner = Caller("moot", f"caller-{'ab'[n % 2]}").owner
            state = TaskState.FAILED if n % 3 == 0 else TaskState.WORKING
            where = "fares" if n < 2 else "gone"
            task = Forwarded(str(n), where, owner, f"c{n // 5}", state, now + n // 3, Route())
            await ForwardedTasks(database).put(task)

    async with running_mesh(tmp_path, store=store_url, auth=True) as mesh:
        assert await ids("operator") == [7, 6, 5, 4, 3, 2, 1, 0]
        assert await ids("operator", state=TaskState.FAILED.value, agent="gone") == [6, 3]
        assert await ids("operator", id="c0") == [4, 3, 2, 1, 0]
        assert await ids("operator", mine="true") == []
        assert await ids("caller-a") == [6, 4, 2, 0]
        assert await ids("caller-a", id="c0") == [4, 2, 0]
        assert await ids("caller-a", id="1") == []
        assert (await read(mesh, "tasks", id="1"))["tasks"][0]["stale"]

        await mesh.pretend(agents.fares(), "http://127.0.0.1:9")
        signer = Signer("fares", identity(tmp_path, "fares"))

        async def credentials():
            return {"authorization": signer.header(GATEWAY)}

        replicas = [Traffic(RegistryClient(mesh.http, mesh.url, credentials)) for _ in range(3)]
        for each in replicas:
            each.add("fares", calls=2, failed=1)
            each.add("no-such-agent", calls=1)
        await asyncio.gather(*(each.report() for each in replicas * 2))
        own = {("caller-a", "fares"): (1, 1), ("caller-a", "gone"): (3, 1)}
        others = {("caller-b", "fares"): (1, 0), ("caller-b", "gone"): (3, 1)}
        assert await edges(mesh, "caller-a") == own
        assert await edges(mesh) == {**own, **others, ("fares", "fares"): (6, 3)}
