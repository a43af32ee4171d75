"""A member that the policy hides from a user is named to that user nowhere."""

import pytest

from moot import Failed, TaskState
from moot.mesh.registry_client import RegistryClient
from moot.protocol.codec import dumps
from moot.protocol.errors import Unavailable
from moot.testing import serve
from moot.trust.guard import Guard
from moot_agents.mesh_tools import hand_over_tool, mesh_tools
from tests.agents.teams.mesh import member, mesh_of, raising, team

KINDS = ("lead", "pipeline", "debate", "auction", "room")
AGENTS = [*KINDS, "strict", "finder"]
VIA = ", ".join(f'"guest via {name}"' for name in AGENTS)
POLICY = f"""
[policy.agents."*"]
[policy.agents.payroll]
callers = ["clerk", {VIA}]
[policy.agents.ledger]
callers = ["clerk", {VIA}]
[policy.agents.vault]
callers = ["clerk"]
[policy.agents.archive]
callers = ["clerk"]
"""
HIDDEN = ("payroll", "ledger", "vault", "archive")  # The last is not running.


async def find(ctx):
    match ctx.text:
        case "model":
            return await mesh_tools(own="finder")[0].run(ctx, {"query": "wages"})
        case "hand over":
            await hand_over_tool(["payroll"]).run(ctx, {"agent": "payroll", "message": "go"})
            return None
        case "call":
            return (await ctx.call("go", skill="guard")).text
    return " ".join(each.name for each in await ctx.find(skill="guard", limit=1))


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    room = {"people": ["guest", "clerk", "agent:payroll"], "gate": "turns", "max_turns": 1}
    agents = [
        *(team(kind, ["payroll", "desk", *HIDDEN[1:]], kind) for kind in ("lead", "auction")),
        team("debate", ["payroll", "desk", "ledger"], "debate", judge="vault"),
        team("pipeline", ["payroll", "desk"], "pipeline"),
        team("pipeline", ["desk", {"agent": "vault", "check": "archive"}], "strict"),
        team("room", ["payroll", "archive"], "room", **room),
        member("finder", find),
        member("desk", "Filed.", "Answers about wages."),
        member("payroll", "Paid.", "Pays wages."),
        member("ledger", raising(Failed("It is closed"))),
        member("vault", "Locked.", "Keeps wages.", id="guard"),
        member("watch", "Watched.", id="guard"),
    ]
    async with mesh_of(tmp_path_factory.mktemp("hidden"), *agents, toml=POLICY) as started:
        yield started


async def all_seen(mesh, agent, text, caller):
    """The task's last state, and its card and every event as one text."""
    client = mesh.client(agent, caller)
    task = await client.get((await client.send(text)).task_id)
    seen = [await client.card(), task, *[each async for each in client.stream(text)]]
    return task.status.state, dumps(seen).decode()


@pytest.mark.parametrize("name", [*KINDS, "strict"])
async def test_a_team_names_its_members_only_to_those_who_may_see_them(mesh, name):
    state, seen = await all_seen(mesh, name, "go", "guest")
    assert state is (TaskState.FAILED if name == "strict" else TaskState.COMPLETED)
    assert [each for each in HIDDEN if each in seen] == []
    assert "member-" in seen
    _, seen = await all_seen(mesh, name, "go", "clerk")
    assert ("archive" if name == "strict" else "payroll") in seen
    assert "member-" not in seen


async def test_a_room_shows_each_reader_only_the_names_that_they_may_see(mesh):
    assert (await mesh.send("room", "@payroll now", "clerk")).text == "payroll: Paid."
    assert (await mesh.send("room", "/read", "clerk")).text.endswith("payroll: Paid.")
    assert (await mesh.send("room", "/read", "guest")).text.endswith("member-1: Paid.")
    assert (await mesh.send("room", "@member-1 now", "guest")).text == "member-1: Paid."
    assert (await mesh.send("room", "/read", "clerk")).text.endswith("payroll: Paid.")
    assert (await mesh.send("room", "/who", "guest")).text == "agent:member-1\nclerk\nguest"


async def test_a_look_up_gives_only_what_the_agent_may_call_for_its_user(mesh):
    assert (await mesh.send("finder", "find", "clerk")).text == "vault"
    assert (await mesh.send("finder", "find", "guest")).text == "watch"
    assert (await mesh.send("finder", "call", "guest")).text == "Watched."


@pytest.mark.parametrize("text", ["model", "hand over"])
async def test_a_models_tools_name_no_hidden_agent(mesh, text):
    state, seen = await all_seen(mesh, "finder", text, "guest")
    assert state is TaskState.COMPLETED
    assert [each for each in HIDDEN if each in seen] == []
    assert "payroll" in (await all_seen(mesh, "finder", text, "clerk"))[1]


async def test_a_look_up_is_narrowed_while_the_gateway_cannot_be_reached(mesh, monkeypatch):
    async def down(*_, **__):
        raise Unavailable

    assert (await mesh.send("finder", "find", "clerk")).text == "vault"
    monkeypatch.setattr(RegistryClient, "find", down)
    assert (await mesh.send("finder", "find", "clerk")).text == "vault"
    assert "vault" not in (await mesh.send("finder", "find", "guest")).text


@pytest.mark.parametrize(("at_first", "name"), [(True, "payroll"), (False, "member-1")])
async def test_a_change_of_policy_holds_no_task(monkeypatch, at_first, name):
    async def answer(ctx):
        await ctx.ask("Pay?")
        return ctx.message.metadata["team"]["member"]

    async with serve(team("pipeline", ["payroll"]), member("payroll", answer)) as client:
        monkeypatch.setattr(Guard, "may_see", lambda *_: at_first)
        asked = await client.send("go")
        monkeypatch.setattr(Guard, "may_see", lambda *_: not at_first)
        assert (await client.send("yes", task_id=asked.task_id)).text == name
