"""Two gateways on one store, and agents that go for good."""

import asyncio

import pytest

from moot import Agent, Context, TaskState
from moot.protocol.errors import NotFound, Unavailable
from moot.store.documents import Documents
from moot_gateway.registry import registry
from tests.gateway.mesh import payroll, running_mesh, travel, weather
from tests.support import scripted as s
from tests.support.waiting import eventually


async def lists(mesh, *names):
    async def holds():
        return sorted(await mesh.find()) == sorted(names)

    await eventually(holds, what=f"a list of {names}")


async def forgets(mesh, name):
    async def holds():
        return (await mesh.get(f"/agents/{name}/history")).status_code == 404

    await eventually(holds, what=f"{name} to be forgotten")


async def remove(mesh, name):
    return await mesh.http.delete(f"{mesh.url}/registry/foreign/{name}", headers=mesh.headers())


def vendor(reply="done"):
    async def serve(peer):
        if peer.verb == "GET":
            card = s.card(f"http://{peer.headers['host']}", streaming=False)
            return await s.respond(card)(peer)
        return await s.result(s.snapshot("COMPLETED", reply))(peer)

    return s.scripted(serve)


async def test_replicas_share_agents_conversations_and_vendors(tmp_path, postgres):
    settings = {"store": postgres, "auth": True, "registration_lease": 3}
    async with (
        running_mesh(tmp_path, weather(), **settings) as one,
        running_mesh(tmp_path, travel(), **settings) as two,
        vendor() as outside,
    ):
        asked = {"url": outside.url, "allow_unsigned": True, "name": "acme"}
        (await one.post("/registry/foreign", asked)).raise_for_status()
        for mesh in (one, two):
            await lists(mesh, "weather", "travel", "acme")
        assert (await two.send("hi", "acme")).text == "done"

        first = await one.send("will it rain in Oslo?")
        question = await two.send("book a flight to Rome", context_id=first.context_id)
        assert question.state is TaskState.INPUT_REQUIRED
        answer = await one.send("window", context_id=first.context_id)
        assert (answer.task_id, answer.data["answer"]) == (question.task_id, "window")
        assert answer.data["history"][0] == "will it rain in Oslo?"

        sent = [await mesh.send("is snow forecast?", message_id="once") for mesh in (one, two)]
        assert sent[0].task_id == sent[1].task_id

        (await remove(two, "acme")).raise_for_status()
        for mesh in (one, two):
            await forgets(mesh, "acme")
            await lists(mesh, "weather", "travel")


async def test_an_agent_that_joins_one_replica_is_at_once_known_to_another(tmp_path, postgres):
    async with (
        running_mesh(tmp_path, store=postgres) as one,
        running_mesh(tmp_path, store=postgres) as two,
    ):

        async def join(name):
            agent = Agent(name, "Is new.")

            @agent.skill(id=name, tags=[name])
            async def work(ctx: Context):
                """Say who this is."""
                return name

            await one.add(agent)

        await join("routed")
        assert (await two.send("hello")).text == "routed"
        await join("called")
        assert (await two.send("hello", "called")).text == "called"
        await join("posted")
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]}
        sent = await two.post("/agents/posted/rest/message:send", {"message": message})
        assert "TASK_STATE_COMPLETED" in sent.text
        await join("found")
        assert list(await two.find(skill="found")) == ["found"]
        await join("subscribed")
        audience = await two.post("/registry/audience", {"tag": "subscribed"})
        assert audience.json() == {"subscribed": ["subscribed"]}


@pytest.mark.parametrize("is_silent", [False, True])
async def test_the_registry_answers_while_its_store_is_down(tmp_path, monkeypatch, is_silent):
    async def changed(*_):
        if is_silent:
            await asyncio.Future()
        raise Unavailable

    async with running_mesh(tmp_path, weather()) as mesh:
        monkeypatch.setattr(registry, "_PATIENCE", 0.05 if is_silent else 600)
        monkeypatch.setattr(Documents, "changed", changed)
        assert await mesh.find(skill="none") == {}
        assert "weather" in (await mesh.post("/registry/audience", {"tag": "health"})).json()


async def test_no_replica_calls_a_vendor_that_another_has_replaced(tmp_path):
    async with (
        running_mesh(tmp_path) as one,
        running_mesh(tmp_path) as two,
        vendor("old") as old,
        vendor("new") as new,
    ):
        for outside, reply in ((old, "old"), (new, "new")):
            await remove(one, "acme")
            asked = {"url": outside.url, "allow_unsigned": True, "name": "acme"}
            (await one.post("/registry/foreign", asked)).raise_for_status()
            assert (await two.send("hi", "acme")).text == reply
        await remove(one, "acme")
        with pytest.raises(NotFound):
            await two.send("hi", "acme")


async def test_an_agent_that_is_removed_makes_room(tmp_path):
    async with running_mesh(tmp_path, max_agents=2) as mesh, vendor() as outside:
        asked = {"url": outside.url, "allow_unsigned": True}
        ours = await mesh.add(payroll())
        (await mesh.post("/registry/foreign", {**asked, "name": "a"})).raise_for_status()
        assert "is full" in (await mesh.post("/registry/foreign", {**asked, "name": "b"})).text
        (await remove(mesh, "a")).raise_for_status()
        (await mesh.post("/registry/foreign", {**asked, "name": "b"})).raise_for_status()

        paid = await mesh.send("show my payslip")
        assert "stop it first" in (await remove(mesh, "payroll")).text
        await ours.aclose()
        (await remove(mesh, "payroll")).raise_for_status()
        assert (await remove(mesh, "payroll")).status_code == 404
        (last_seen,) = (await mesh.get("/rest/tasks", caller="caller-a")).json()["tasks"]
        assert (last_seen["id"], last_seen["metadata"]["agent"]) == (paid.task_id, "payroll")
        await mesh.restart()
        for name in ("a", "payroll"):
            await forgets(mesh, name)
        await mesh.add(payroll())
        assert (await mesh.send("show my payslip")).metadata["agent"] == "payroll"


async def test_a_vendor_that_leaves_the_file_is_forgotten(tmp_path):
    async with vendor() as outside:
        config = {"agents": {"acme": {"url": outside.url, "allow_unsigned": True}}}
        async with running_mesh(tmp_path, config=config, registration_lease=0.3) as mesh:
            await lists(mesh, "acme")
            mesh.config = {}
            await mesh.restart()
            await forgets(mesh, "acme")
