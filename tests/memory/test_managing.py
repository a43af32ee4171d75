"""Users see and delete their memories through a gateway, and operators erase and export them."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from moot import Client
from moot.trust.tokens import issue
from tests.cli.command import moot
from tests.gateway.mesh import running_mesh
from tests.memory.keeper import Keeper, agent, call, texts


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    async with running_mesh(tmp_path_factory.mktemp("mesh"), agent, auth=True) as running:
        yield running


async def remember(mesh, user, *calls, shared=""):
    async with mesh.client("keeper", user) as client:
        return await Keeper(client, shared).do(*calls)


async def listed(mesh, caller, **query):
    return (await mesh.get("/memories", caller, **query)).raise_for_status().json()


async def test_a_user_pages_through_searches_and_forgets_only_its_own(mesh):
    adds = [call("add", f"note {number}", when=1000.25 + number // 3) for number in range(7)]
    ids = await remember(mesh, "ana", *adds)
    await remember(mesh, "ana", call("add", "derived", cites=ids[:1], when=1))
    await remember(mesh, "ana", call("add", "for all"), shared="faq")

    seen, before = [], ""
    while not seen or before:
        page = await listed(mesh, "ana", limit=2, before=before)
        seen, before = [*seen, *texts(page["memories"])], page["next"]
    assert (seen[0], seen[-1], len(set(seen)), len(seen)) == ("note 6", "derived", 8, page["total"])
    assert texts((await listed(mesh, "ana", text="4", limit=1))["memories"]) == ["note 4"]
    assert (await listed(mesh, "operator", user="ana"))["total"] == 8
    assert texts((await listed(mesh, "operator", shared="faq"))["memories"]) == ["for all"]

    assert (await listed(mesh, "bo"))["total"] == 0
    assert (await mesh.post("/memories/forget", {"ids": ids}, "bo")).json()["count"] == 0
    for others in ({"user": "ana"}, {"shared": "faq"}):
        assert (await mesh.get("/memories", "bo", **others)).status_code == 403
        assert (await mesh.post("/memories/forget", {**others, "all": True}, "bo")).is_client_error
    narrow = issue(mesh.folder, "ana", only=["keeper/use"], lifetime=60)
    headers = {"authorization": f"Bearer {narrow}"}
    assert (await mesh.http.get(f"{mesh.url}/memories", headers=headers)).json()["total"] == 0
    assert (await mesh.post("/memories/forget", {}, "ana")).status_code == 400
    assert (await mesh.get("/memories", "ana", before="x")).status_code == 400

    done = (await mesh.post("/memories/forget", {"ids": ids[:1]}, "ana")).json()
    assert done == {"ids": ids[:1], "count": 2, "unreachable": []}
    assert (await mesh.post("/memories/forget", {"all": True}, "ana")).json()["count"] == 6
    assert await remember(mesh, "ana", call("list")) == [[]]


async def test_the_commands_list_forget_export_and_erase(mesh):
    async def run(*arguments, user="cy", code=0):
        options = "--gateway", mesh.url, "--token", mesh.token(user)
        done = await asyncio.to_thread(moot, mesh.folder, *arguments, *options)
        assert done.returncode == code, done.stderr
        return done.stdout

    tea, _ = await remember(mesh, "cy", call("add", "tea \x1b[2J"), call("add", "jasmine"))
    await remember(mesh, "dee", call("add", "coffee"))
    shown = await run("memory", "list")
    assert f"{tea}  keeper" in shown and "  tea \\x1b[2J\n" in shown and "coffee" not in shown
    await run("memory", "forget", "--all", "--yes", "--agent", "kepper", code=1)
    assert tea in await run("memory", "list", "tea " + "茶" * 8000, "--agent", "keeper")
    await run("memory", "list", "caf\udce9", code=2)
    assert await run("memory", "forget", tea, "unknown", code=1) == "Forgot 1 memory.\n"

    items = json.loads(await run("export", "cy", user="operator"))["items"]
    assert [each["value"]["text"] for each in items if each["kind"] == "memory"] == ["jasmine"]
    assert "memories" in await run("erase", "cy", "--yes", user="operator")
    assert not [path for path in mesh.folder.glob("keeper*") if b"jasmine" in path.read_bytes()]
    assert await remember(mesh, "cy", call("list")) == [[]]
    assert (await listed(mesh, "dee"))["total"] == 1


async def test_anonymous_callers_have_no_memory_behind_a_gateway_that_others_can_reach(tmp_path):
    async with running_mesh(tmp_path, trusted_proxies=("127.0.0.1",), open=True) as mesh:
        mesh.settings = replace(mesh.settings, trusted_proxies=(), open=False)
        await mesh.add(agent)
        async with Client(f"{mesh.url}/agents/keeper") as client:
            assert "moot token" in (await Keeper(client).send(call("list"))).text
        assert (await mesh.http.get(f"{mesh.url}/memories")).status_code == 401
