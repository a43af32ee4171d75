"""A model agent and the `mcp` agent that it calls, both killed with tasks in every state."""

import asyncio
import json
import sys

import pytest

from moot import Reply
from moot.protocol.extensions import BUDGET
from moot.protocol.lifecycle import SETTLED
from moot.settings import Settings
from moot_gateway.app import running_gateway
from tests.agents.model import office
from tests.agents.model.talking import answer, question, reason, result
from tests.support.model_server import Calls, ModelServer, Says, results
from tests.support.waiting import eventually

SEAT = {"side": "window", "row": 7}
CONFIG = """
[agents.front]
model = {{ name = "stand-in", url = "{model}" }}
mcp = {{ url = "{office}", tools = ["pay", "nap"] }}

[agents.clerk]
approve = ["new.pay"]
mcp.new = {{ url = "{office}", tools = ["pay", "reserve"] }}
mcp.old = {{ url = "{office}", protocol = "legacy", tools = ["book", "quote"] }}
mcp.piped = {{ command = {python}, args = [{script}], protocol = "modern", tools = ["reserve"] }}
"""
# Each of these tasks has the clerk use a skill, and is waiting at the kill.
RELAYED = {
    "approval": "pay",
    "kept-state": "new.reserve",
    "lost-state": "piped.reserve",
    "harmless": "quote",
    "allowed": "book",
    "denied": "book",
}


class Mesh:
    def __init__(self):
        self.replies, self.killed = {}, asyncio.Event()

    def respond(self, body):
        label = body["messages"][1]["content"]
        if given := results(body):
            return Says(f"Done: {given[0]}", hold=self.killed if label == "loop" else None, held=1)
        if label in RELAYED:
            return Calls(
                ("call_agent", {"agent": "clerk", "skill": RELAYED[label], "message": label})
            )
        return Calls(("pay" if label == "loop" else "nap", {"label": label}), text="Working.")

    def asked(self, label):
        """How many tool results each request for this task had."""
        bodies = [body for body in self.server.requests if body["messages"][1]["content"] == label]
        return [len(results(body)) for body in bodies]

    async def settled(self, label):
        async def check():
            task = await self.client.get(self.replies[label].task_id)
            return task.status.state in SETTLED and Reply.of(task, "front")

        return await eventually(check)

    async def answer(self, label, content):
        return await answer(self.client, await self.settled(label), content)


@pytest.fixture(scope="module")
async def mesh(shared_services, office_url):
    mesh, services = Mesh(), shared_services
    own = Settings(state=str(services.state), port=0, grace=0, search_model="none")
    async with ModelServer(otherwise=mesh.respond) as mesh.server, running_gateway(own, {}) as host:
        paths = {"python": json.dumps(sys.executable), "script": json.dumps(office.__file__)}
        text = CONFIG.format(model=mesh.server.url, office=office_url, **paths)
        (services.folder / "moot.toml").write_text(text)
        gateway = host.addresses.local
        agents = await asyncio.gather(
            *(services.agent(f"moot.toml:{n}", join=gateway, lease=2) for n in ("front", "clerk"))
        )
        async with agents[0].client(token=services.token("reader")) as mesh.client:
            for label in RELAYED:
                question(mesh.replies.setdefault(label, await mesh.client.send(label)))
            for label in ("loop", "mid-tool"):
                mesh.replies[label] = await mesh.client.send(label, wait=False)
            await eventually(lambda: mesh.asked("loop") == [0, 1] and office.seen["mid-tool"])
            for agent in agents:
                agent.kill()
            mesh.killed.set()
            await asyncio.gather(*(agent.start() for agent in agents))
            await eventually(lambda: all(a.log.count("registered with") > 1 for a in agents))
            yield mesh


async def test_no_finished_call_is_repeated(mesh):
    reply = await mesh.settled("loop")
    assert result(reply) == "Working.\n\nDone: paid loop"
    assert mesh.asked("loop") == [0, 1, 1]  # Only the request that was cut off is made again.
    assert office.seen["loop"] == ["paid"]
    assert reply.metadata[BUDGET]["tokens"] == 20


async def test_a_tool_that_was_cut_off_is_not_left_to_the_model(mesh):
    assert "its outcome is unknown" in reason(await mesh.settled("mid-tool"))
    assert (mesh.asked("mid-tool"), office.seen["mid-tool"].count("began")) == ([0], 1)


async def test_an_approval_survives_and_travels_up(mesh):
    asked = await mesh.settled("approval")
    assert asked.parts[0].metadata["approval"]["arguments"] == {"label": "approval"}
    assert not office.seen["approval"]
    assert result(await mesh.answer("approval", "yes")) == "Done: paid approval"
    assert (office.seen["approval"], mesh.asked("approval")) == (["paid"], [0, 1])


@pytest.mark.parametrize("label", ["kept-state", "lost-state", "harmless"])
async def test_a_question_survives_and_is_not_asked_twice(mesh, label):
    assert result(await mesh.answer(label, SEAT)) == f"Done: {label}: window 7"
    if label == "kept-state":
        assert office.seen[label] == ["began", "resumed"]


async def test_a_tool_that_would_repeat_itself_needs_leave(mesh):
    for label in ("allowed", "denied"):
        assert "would repeat whatever it did" in question(await mesh.answer(label, SEAT))
    assert result(await mesh.answer("allowed", "yes")) == "Done: allowed: window 7"
    assert "was not run again" in reason(await mesh.answer("denied", "no"))
    assert [office.seen[label].count("began") for label in ("allowed", "denied")] == [2, 1]
