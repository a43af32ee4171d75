"""No team lets work be done again that a member may have done."""

import asyncio

import pytest

from moot import Failed, TaskState
from moot.testing import serve
from tests.agents.teams.mesh import member, outcome, raising, team
from tests.support.model_server import ModelServer
from tests.support.waiting import eventually

# It is longer than what a team keeps of a reason in `missing`.
UNKNOWN = Failed(f"could not call refund: {'bad gateway ' * 100}; its outcome is unknown")


def plan(who):
    return {"subtasks": [{"member": who, "task": "refund"}]}


@pytest.mark.parametrize(
    ("kind", "keys"), [("auction", {}), ("room", {"gate": "turns"}), ("pipeline", {})]
)
async def test_nobody_stands_in(kind, keys):
    payer, spare = member("payer", raising(UNKNOWN)), member("spare")
    reply, _ = await outcome([team(kind, ["payer", "spare"], **keys), payer, spare])
    assert (len(payer.heard), spare.heard, reply.state) == (1, [], TaskState.FAILED)
    assert reply.text.endswith("its outcome is unknown")


async def test_a_lead_plans_no_further_round_even_above_another_team():
    inner = team("lead", ["payer", "other"], "inner")
    members = member("payer", raising(UNKNOWN)), member("other"), (spare := member("spare"))
    async with ModelServer(plan("inner"), plan("spare"), {"claims": []}) as model:
        lead = team("lead", ["inner", "spare"], model=model.entry())
        reply, _ = await outcome([lead, inner, *members])
    assert (spare.heard, reply.state) == ([], TaskState.FAILED)
    assert reply.text.endswith("its outcome is unknown")


@pytest.mark.parametrize("kind", ["lead", "debate"])
async def test_members_at_work_are_heard_first(kind):
    release = asyncio.Event()

    async def slowly(ctx):
        await release.wait()
        return "paid the other half"

    payer, slow = member("payer", raising(UNKNOWN)), member("slow", slowly)
    async with serve(team(kind, ["payer", "slow"]), payer, slow) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await eventually(lambda: payer.heard and slow.heard)
        release.set()
        reply, task = await client.result(task_id), await client.get(task_id)
    assert (reply.state, len(slow.heard)) == (TaskState.FAILED, 1)
    assert kind == "debate" or "paid the other half" in task.artifacts[0].parts[0].text


@pytest.mark.parametrize("kind", ["auction", "room", "lead"])
async def test_nobody_stands_in_for_a_member_that_timed_out(kind):
    """By default a team's `timeout` is up just before the `tool_timeout` of a hung tool."""
    payer, spare = member("payer", lambda ctx: asyncio.Event().wait()), member("spare")
    async with ModelServer(plan("payer"), plan("spare")) as model:
        keys = {"lead": {"model": model.entry()}, "room": {"gate": "turns"}}.get(kind, {})
        agents = [team(kind, ["payer", "spare"], timeout=0.3, **keys), payer, spare]
        reply, _ = await outcome(agents)
    assert (spare.heard, reply.state) == ([], TaskState.FAILED)
    assert "outcome is unknown: payer did not finish within 0.3 s" in reply.text
