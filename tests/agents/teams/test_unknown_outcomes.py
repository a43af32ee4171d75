"""No team lets work be done again that a member may have done."""

import asyncio
from contextlib import suppress

import pytest

from moot import CallFailed, Failed, TaskState, retry
from moot.kit import OutcomeUnknown
from moot.testing import serve
from tests.agents.teams.mesh import member, outcome, raising, team
from tests.gateway.mesh import running_mesh
from tests.support.model_server import ModelServer
from tests.support.waiting import eventually

# It is longer than what a team keeps of a reason in `missing`.
UNKNOWN = OutcomeUnknown(f"could not call refund: {'bad gateway ' * 100}; its outcome is unknown")


def plan(who):
    return {"subtasks": [{"member": who, "task": "refund"}]}


@pytest.mark.parametrize(
    ("kind", "keys"), [("auction", {}), ("room", {"gate": "turns"}), ("pipeline", {})]
)
async def test_nobody_stands_in(kind, keys):
    payer, spare = member("payer", raising(UNKNOWN)), member("spare")
    reply, _ = await outcome([team(kind, ["payer", "spare"], **keys), payer, spare], replay=False)
    assert (len(payer.heard), spare.heard, reply.state) == (1, [], TaskState.FAILED)
    assert reply.outcome_unknown and reply.text.endswith("its outcome is unknown")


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


def hang(ctx):
    return asyncio.Event().wait()


async def test_the_words_of_a_reason_decide_nothing():
    payer = member("payer", raising(Failed("Its outcome is unknown; it did not finish within 1 s")))
    reply, record = await outcome([team("auction", ["payer", "spare"]), payer, member("spare")])
    assert (record["winner"], reply.outcome_unknown) == ("spare", False)


async def test_nobody_stands_in_for_a_member_that_an_operator_cancelled(tmp_path):
    payer, spare = member("payer", hang), member("spare")
    auction = team("auction", ["payer", "spare"])
    async with running_mesh(tmp_path, auction, payer, spare, auth=True) as mesh:
        sending = asyncio.create_task(mesh.send("go", "team"))
        (heard,) = await eventually(lambda: payer.heard)
        await mesh.post("/admin/tasks/cancel", {"id": heard.task_id, "agent": "payer"})
        reply = await sending
    assert (reply.text, reply.outcome_unknown, spare.heard) == ("payer was canceled", True, [])


@pytest.mark.parametrize("is_in_step", [False, True])
async def test_the_steps_limit_leaves_doubt_only_if_it_cuts_work_off(is_in_step):
    async def loop(ctx):
        while True:
            await ctx.step("count", int)

    payer = member("payer", lambda ctx: ctx.step("pay", loop, ctx) if is_in_step else loop(ctx))
    async with serve(payer, max_steps=3, replay=False) as client:
        reply = await client.send("go")
    assert ("steps limit" in reply.text, reply.outcome_unknown) == (True, is_in_step)


@pytest.mark.parametrize("error", [UNKNOWN, ExceptionGroup("", [ValueError(), UNKNOWN])])
async def test_a_step_is_not_tried_again_after_an_unknown_outcome(error):
    tries = []

    @retry(delay=0)
    def pay():
        tries.append(1)
        raise error

    async with serve(member("payer", lambda ctx: ctx.step("pay", pay))) as client:
        assert ((await client.send("go")).outcome_unknown, len(tries)) == (True, 1)


@pytest.mark.parametrize("asks", [False, True])
async def test_an_unknown_outcome_outlasts_other_words_and_a_rerun(asks):
    seen = set()

    async def pay(ctx):
        try:
            await ctx.call("pay", agent="bank")
        except CallFailed as failure:
            seen.add((failure.outcome_unknown, failure.timed_out))

    async def reword(ctx):
        await (ctx.step("pay", pay, ctx) if asks else pay(ctx))
        if asks:  # The rerun does not enter the step.
            await ctx.ask("Give up?")
        raise Failed("Sorry")

    members = member("payer", reword), member("bank", raising(UNKNOWN)), (spare := member("spare"))
    async with serve(team("auction", ["payer", "spare"]), *members) as client:
        reply = await client.send("go")
        if asks:
            reply = await client.send("yes", task_id=reply.task_id)
    assert (reply.text, reply.outcome_unknown) == ("payer failed: Sorry", True)
    assert (spare.heard, seen) == ([], {(True, False)})


async def test_a_call_that_its_handler_gave_up_has_an_unknown_outcome():
    async def give_up(ctx):
        call = asyncio.ensure_future(ctx.call("pay", agent="bank"))
        await ctx.step("wait", eventually, lambda: bool(bank.heard))
        call.cancel()
        await asyncio.wait([call])

    bank = member("bank", hang)
    async with serve(member("payer", give_up), bank, replay=False) as client:
        assert (await client.send("go")).outcome_unknown


@pytest.mark.parametrize("kind", ["lead", "debate"])
async def test_a_team_that_completes_without_a_slow_member_says_so_and_is_not_asked_again(kind):
    async def slow_bank(ctx):
        with suppress(CallFailed):
            await ctx.call("pay", agent="bank", timeout=0.05)
        return "perhaps"

    inner = team(kind, ["payer"], "inner")
    members = (
        (payer := member("payer", slow_bank)),
        member("bank", hang),
        (spare := member("spare")),
    )
    async with ModelServer(plan("inner"), plan("spare"), otherwise={"claims": []}) as model:
        keys = {"model": model.entry()} if kind == "lead" else {}
        reply, _ = await outcome(
            [team(kind, ["inner", "spare"], **keys), inner, *members], replay=False
        )
    assert (reply.state, reply.outcome_unknown) == (TaskState.COMPLETED, True)
    assert "Part of inner's work has an unknown outcome" in reply.text
    assert len(payer.heard) == 1 and (kind == "debate" or not spare.heard)
