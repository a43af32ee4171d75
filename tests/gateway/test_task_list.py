"""One true list of tasks, and what an operator can do with it."""

import asyncio
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from moot import Agent, Client, Context
from moot import TaskState as S
from moot.protocol.errors import TaskNotFound
from moot.server.agent_app import running_agent
from moot.store.connect import connect
from moot.store.listing import Listing, TaskQuery
from moot.store.tasks import Tasks
from moot.testing import serve
from tests.cli.command import moot
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually


def desk(version="1.0.0"):
    agent = Agent("desk", "Takes orders.", version=version)
    amounts = iter(range(1000))

    @agent.skill
    async def order(ctx: Context):
        """Take an order."""
        verb = ctx.text.split()[0]
        if verb == "fail":
            raise ValueError("out of stock")
        if verb == "sleep":
            await ctx.sleep(3600)
        if verb == "vary":
            await ctx.step("charge", str, next(amounts))
        if verb in ("ask", "vary"):
            return f"{(await ctx.ask('Sure?')).text} under {version}"
        return "done"

    return agent


def relay():
    agent = Agent("relay", "Passes orders on.")

    @agent.skill
    async def forward(ctx: Context):
        """Pass an order on."""
        await ctx.send(ctx.text, agent="desk")

    return agent


async def listed(mesh, **query):
    found, page = [], {"next": ""}
    while True:
        got = await mesh.get("/admin/tasks", cursor=page["next"], **query)
        page = got.raise_for_status().json()
        found += page["tasks"]
        if not page["next"]:
            return found


async def titles(mesh, **query):
    return [task["title"] for task in await listed(mesh, limit=2, **query)]


async def acted(mesh, verb, **query):
    return (await mesh.post(f"/admin/tasks/{verb}", query)).raise_for_status().json()["outcomes"]


@pytest.fixture
async def mesh(tmp_path):
    async with running_mesh(tmp_path, relay(), auth=True) as running:
        running.desk = await running.add(desk())
        yield running


async def test_every_filter_on_each_database(tmp_path, store_url):

    async with running_mesh(tmp_path, auth=True) as mesh:
        settings = replace(mesh.settings, join=mesh.url, store=store_url)
        async with running_agent(desk(), settings):
            await eventually(lambda: mesh.find(name="desk"))
            await mesh.send("buy Äpfel, 100%\0", "desk", "ann")
            await mesh.send("fail red apples", "desk", "ann")
            middle = datetime.now(UTC).isoformat()
            await mesh.send("ask red pears 東京都", "desk", "bob")
            await mesh.send("sleep red", "desk", "bob", wait=False)
            await eventually(lambda: titles(mesh, status="suspended"))
            varying = await mesh.send("vary", "desk", "bob")
            await mesh.send("yes", "desk", "bob", task_id=varying.task_id)
            buy, fail, ask, sleep, vary = reversed(await titles(mesh))
            for query, expected in [
                ({"status": "failed"}, [fail]),
                ({"status": "held"}, [vary]),
                ({"status": "suspended", "user": "bob"}, [sleep]),
                ({"status": "stranded"}, [vary]),
                ({"status": "unfinished"}, [vary, sleep, ask]),
                ({"user": "ann"}, [fail, buy]),
                ({"user": "ann", "status": "input-required"}, []),
                ({"words": "RED"}, [sleep, ask, fail]),
                ({"words": "apples red"}, [fail]),
                ({"words": "red", "status": "failed"}, [fail]),
                ({"words": "red", "since": middle}, [sleep, ask]),
                ({"words": "äpfel"}, [buy]),
                ({"words": "東京"}, [ask]),
                ({"until": middle}, [fail, buy]),
                ({"agent": "nobody"}, []),
            ]:
                assert await titles(mesh, **query) == expected, query
                page = (await mesh.get("/admin/tasks", count=True, **query)).json()
                assert page["total"] == len(expected), query
            [held] = await listed(mesh, status="held")
            assert "charge" in held["waitsFor"] and "--use-record" in held["advice"]
            for bad in ({"words": "%"}, {"cursor": "x"}, {"user": "\0"}, {"since": "2030-01-01"}):
                assert (await mesh.get("/admin/tasks", **bad)).status_code == 400, bad
            assert (
                "query: object contains unknown" in (await mesh.get("/admin/tasks", usr="a")).text
            )
            [edge] = [
                e for e in (await mesh.get("/console/api/map")).json()["edges"] if e["failed"]
            ]
            assert (edge["caller"], edge["calls"], edge["failed"]) == ("ann", 2, 1)
            async with aclosing(await connect(store_url)) as database:
                await Tasks(database, "desk").expire(2**62)
                assert await Listing(database, "desk").total(TaskQuery(words="red")) == 2
                [[left, _]] = await database.read("count_word", agent="desk", word="apples")
                assert left == 0


async def test_list_tasks_finds_each_state_with_nobody_watching(mesh):
    texts = ["buy"] * 4 + ["ask"] * 110
    async with mesh.client("desk") as client:
        await asyncio.gather(*(client.send(text, wait=False) for text in texts))
    async with Client(mesh.desk.url, token=mesh.token("caller-a")) as direct:
        own = await direct.send("buy directly")
    async with mesh.client() as client:

        async def completed():
            return len([task async for task in client.tasks(state=S.COMPLETED)]) == 5

        await eventually(completed)
        assert (await client.get(own.task_id)).status.state is S.COMPLETED
    async with mesh.client(caller="caller-b") as other:
        assert [task async for task in other.tasks()] == []
    scraped = await mesh.http.get(f"{mesh.desk.url}/metrics", headers=mesh.headers(audience="desk"))
    assert 'moot_stored_tasks{state="completed"} 5.0' in scraped.text


async def test_a_user_answers_a_task_that_was_sent_for_them(mesh):
    await mesh.send("buy quietly", "relay", "ann")
    await mesh.send("ask Ann", "relay", "ann")
    [sent] = await eventually(lambda: listed(mesh, status="input-required", user="ann"))
    [quiet] = await eventually(lambda: listed(mesh, agent="desk", status="completed"))
    async with mesh.client(caller="bob") as bob:
        assert [task async for task in bob.tasks()] == []
        with pytest.raises(TaskNotFound):
            await bob.send("yes", task_id=sent["id"])
    async with mesh.client("desk", "ann") as ann:
        with pytest.raises(TaskNotFound):
            await ann.get(quiet["id"])
    async with mesh.client(caller="ann") as ann:
        [asking] = [task async for task in ann.tasks(state=S.INPUT_REQUIRED)]
        assert asking.status.message.text == "Sure?"
        assert (await ann.send("yes", task_id=asking.id)).text == "yes under 1.0.0"


async def test_an_operator_reads_and_cancels_any_task_and_is_audited(mesh):
    first, second, third = [await mesh.send("ask", "desk", name) for name in ("ann", "bob", "bob")]
    detail = (await mesh.get(f"/admin/tasks/{first.task_id}/detail")).json()
    assert detail["task"]["history"][0]["parts"] == [{"text": "ask"}]
    assert (await mesh.post("/admin/tasks/cancel", {})).status_code == 400
    outcomes = await acted(mesh, "cancel", user="bob")
    assert {(o["task"]["id"], o["task"]["state"]) for o in outcomes} == {
        (each.task_id, S.CANCELED) for each in (second, third)
    }
    assert "already ended" in (await acted(mesh, "cancel", id=third.task_id))[0]["refusal"]
    assert [task["id"] for task in await listed(mesh, status="unfinished")] == [first.task_id]
    trail = (await mesh.get("/admin/audit")).text
    assert (trail.count('"cancel task"'), trail.count('"read task"')) == (3, 1)
    await mesh.desk.aclose()
    page = (await mesh.get("/admin/tasks", id=first.task_id)).json()
    assert page["unreachable"] == ["desk"] and page["tasks"][0]["stale"]


async def test_resuming_moves_tasks_to_the_version_that_new_tasks_get(mesh):
    asking = await mesh.send("ask", "desk")
    await mesh.add(desk("2.0.0"))
    assert await acted(mesh, "resume") == []
    [outcome] = await acted(mesh, "resume", id=asking.task_id)
    assert (outcome["refusal"], outcome["task"]["version"]) == ("", "2.0.0")
    assert (await mesh.send("yes", task_id=asking.task_id)).text == "yes under 2.0.0"


async def test_a_blocking_send_gives_a_held_or_sleeping_task_as_it_stands(mesh):
    async def through_router(text, **message):
        message |= {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
        headers = {**mesh.headers(), "a2a-version": "1.0"}
        url = f"{mesh.url}/rest/message:send"
        got = await mesh.http.post(url, json={"message": message}, headers=headers)
        return got.raise_for_status().json()["task"]

    async def through_mcp(tool, **arguments):
        params = {"name": tool, "arguments": {**arguments, "wait": 3600}}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers = {**mesh.headers(), "accept": "application/json, text/event-stream"}
        return (await mesh.http.post(f"{mesh.url}/mcp", json=body, headers=headers)).text

    async with asyncio.timeout(30):
        assert "waiting" in (await through_router("sleep", metadata={"skill": "order"}))["metadata"]
        assert '"state":"working"' in await through_mcp("send_message", text="sleep", agent="desk")
        one, two = [(await mesh.send("vary", "desk", "operator")).task_id for _ in range(2)]
        assert "held" in (await through_router("yes", taskId=one))["metadata"]
        assert "until an operator" in await through_mcp("send_message", text="yes", task_id=two)
        assert "until an operator" in await through_mcp("get_task", task_id=two)


async def test_another_vendors_task_is_polled_until_it_ends(tmp_path):
    vendor, released = Agent("vendor", "Works elsewhere."), asyncio.Event()

    @vendor.skill
    async def work(ctx: Context):
        await released.wait()
        if ctx.text == "break":
            raise ValueError
        await asyncio.Future()

    async with serve(vendor, replay=False) as outside:
        config = {"agents": {"vendor": {"url": outside.url, "allow_unsigned": True}}}
        async with running_mesh(tmp_path, config=config, auth=True) as mesh:
            await eventually(lambda: mesh.find(name="vendor"))
            await mesh.send("break", "vendor", "ann", wait=False)
            going = await mesh.send("go on", "vendor", "ann", wait=False)
            released.set()
            assert await eventually(lambda: titles(mesh, status="failed")) == ["break"]
            assert await titles(mesh, user="ann", words="GO") == ["go on"]
            options = "--gateway", mesh.url, "--token", mesh.token("operator")
            done = await asyncio.to_thread(
                moot, tmp_path, "task", "cancel", going.task_id, *options
            )
            assert done.stdout == f"Task {going.task_id}: canceled\n", done.stderr
