"""The runtime's own uses of a mesh's policy."""

import pytest

from moot import Agent
from moot.protocol.errors import Forbidden
from tests.agents.teams.mesh import member, mesh_of
from tests.support.waiting import eventually

POLICY = """
[policy.agents."*"]
callers = ["*"]
[policy.agents.greeter]
skills = { reply = ["clerk"] }
[policy.agents.ledger]
callers = ["clerk"]
"""


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    greeter, ledger = Agent("greeter"), member("ledger", topics=["orders"])
    greeter.reply(lambda ctx: "hello")
    shop = member("shop", lambda ctx: ctx.publish(ctx.text, topic="orders"))
    async with mesh_of(tmp_path_factory.mktemp("mesh"), greeter, ledger, shop, toml=POLICY) as mesh:
        mesh.heard = ledger.heard
        yield mesh


async def test_the_one_skill_of_an_agent_that_only_replies_is_guarded(mesh):
    assert (await mesh.send("greeter", "hi", "clerk")).text == "hello"
    with pytest.raises(Forbidden):
        await mesh.send("greeter", "hi", "outsider")


async def test_a_topic_reaches_the_subscribers_that_the_user_may_call(mesh):
    assert (await mesh.send("shop", "tea", "outsider")).data == []
    assert (await mesh.send("shop", "tea", "clerk")).data == ["ledger"]
    await eventually(lambda: mesh.heard)
