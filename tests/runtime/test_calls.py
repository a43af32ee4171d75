"""Calls between agents, and the one budget that they share."""

import asyncio

import pytest

from moot import Agent, CallFailed, Context, Failed, Part
from moot import TaskState as S
from moot.client.client import Client
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from tests.support.subject import output, settled
from tests.support.waiting import eventually

seen = []


def make(name):
    agent = Agent(name)

    @agent.skill
    async def chain(ctx: Context, path: list[str], then: str):
        if not path:
            return await ctx.call(ctx.text, skill=then)
        parts = [Part(text=ctx.text), Part(data={"path": path[1:], "then": then})]
        try:
            return await ctx.call(parts, agent=path[0], skill="chain")
        except asyncio.CancelledError:
            seen.append(f"{name} stopped")
            raise

    @agent.skill
    async def bounce(ctx: Context):
        seen.append(name)
        return await ctx.call("again", agent="b" if name == "a" else "a", skill="bounce")

    return agent


a, b = make("a"), make("b")
leaf = Agent("leaf", "Translates sentences into French.")


@leaf.skill(examples=["translate this sentence into French"])
async def translate(ctx: Context):
    """Translate a sentence into French."""
    seen.append("translate")
    await ctx.spend(tokens=10)
    return {"by": ctx.caller.subject}


@leaf.skill
async def hang(ctx: Context):
    seen.append("hanging")
    try:
        await asyncio.Event().wait()
    finally:
        seen.append("leaf stopped")


@leaf.skill
async def pester(ctx: Context):
    return [(await ctx.ask("More?")).text for _ in range(2)]


@a.skill
async def fan_out(ctx: Context):
    await ctx.write("partial")
    await asyncio.gather(*(ctx.call(str(n), skill="translate") for n in range(int(ctx.text))))


@leaf.skill
async def allowance(ctx: Context):
    seen.append(ctx.remaining.tokens)
    await eventually(lambda: len(seen) == 8)


@a.skill
async def staggered(ctx: Context):
    async def branch(n):
        await ctx.step(str(n), eventually, lambda: len(seen) >= n)
        await ctx.call(str(n), skill="allowance")

    await asyncio.gather(*map(branch, range(8)))


@a.skill
async def by_meaning(ctx: Context):
    return await ctx.call(ctx.text)


@a.skill
async def impatient(ctx: Context):
    try:
        await ctx.call("x", skill="hang", timeout=0.5)
    except CallFailed as error:
        return [error.agent, error.reason]


@a.skill
async def spendthrift(ctx: Context):
    try:
        while True:
            await ctx.spend(tokens=400)
    except Failed:
        return "wrapped up"


@a.skill
async def endless(ctx: Context):
    while True:
        try:
            await ctx.step("again", asyncio.sleep, 0)
        except Exception:
            seen.append("caught")


@a.skill
async def essay(ctx: Context, then: str):
    async def revise():
        for number in range(3):
            await ctx.draft(f"version {number}", name="essay")

    await ctx.step("revise", revise)
    await ctx.draft("an outline", name="outline")
    if then == "fail":
        raise Failed("No")
    if then == "ask":
        await ctx.ask("More?")
    if then != "finish":
        await ctx.spend(tokens=10**12)


@a.skill
async def announce(ctx: Context):
    await ctx.send("news", agent="leaf", skill="translate")
    await ctx.ask("?")
    return [listing.name for listing in await ctx.find(skill="bounce")]


@pytest.fixture(scope="module")
async def mesh():
    async with serve(a, b, leaf, max_steps=100) as client:
        yield client


@pytest.fixture
def client(mesh):
    seen.clear()
    return mesh


def chain(then):
    return [Part(text="go"), Part(data={"path": ["b"], "then": then})]


async def within(client: Client, skill, text="go", **budget):
    message = t.Message(t.new_id(), t.Role.USER, t.to_parts(text), metadata={"skill": skill})
    remote = await client._connect()
    return (await remote.call(op.SEND, t.SendRequest(message, metadata={BUDGET: budget}))).task


async def test_a_task_reports_what_its_tree_used(client):
    reply = await client.send(chain("translate"), skill="chain")
    assert (reply.data, reply.metadata[BUDGET]) == ({"by": "b"}, {"calls": 2, "tokens": 10})


async def test_a_call_with_no_target_goes_by_meaning(client):
    assert (await client.send("translate hello into French", skill="by_meaning")).data == {
        "by": "a"
    }
    reply = await client.send("qzx wvk", skill="by_meaning")
    assert reply.state is S.FAILED and "No running agent fits" in reply.text


async def test_a_missing_skill_is_named(client):
    reply = await client.send(chain("juggle"), skill="chain")
    assert reply.text == "b failed: No running agent has the skill 'juggle'"


async def test_questions_travel_up_a_chain(client):
    reply = await client.send(chain("pester"), skill="chain")
    for answer in ("1", "2"):
        assert (reply.state, reply.text) == (S.INPUT_REQUIRED, "More?")
        reply = await client.send(answer, task_id=reply.task_id)
    assert (reply.data, reply.metadata[BUDGET]["calls"]) == (["1", "2"], 2)


async def test_cancel_reaches_every_descendant(client):
    reply = await client.send(chain("hang"), skill="chain", wait=False)
    await eventually(lambda: seen)
    assert (await client.cancel(reply.task_id)).status.state is S.CANCELED
    await eventually(lambda: seen == ["hanging", "a stopped", "leaf stopped"])


async def test_a_call_that_times_out_is_cancelled(client):
    reply = await client.send("go", skill="impatient")
    assert reply.data == ["leaf", "leaf did not finish within 0.5 s"]
    await eventually(lambda: seen.count("hanging") == seen.count("leaf stopped"))


async def test_agents_that_call_each_other_for_ever_stop_at_the_depth_limit(client):
    task = await within(client, "bounce", depth=1000)
    assert task.status.state is S.FAILED and "depth limit" in task.status.message.text
    assert task.metadata[BUDGET] == {"calls": 8, "tokens": 0, "exhausted": True}
    assert seen == ["a", "b"] * 4 + ["a"], "a caller cannot raise a limit"


async def test_a_fan_out_stops_at_the_calls_limit_and_keeps_its_output(client):
    task = await within(client, "fan_out", "50", calls=20)
    assert task.status.message.text == "The calls limit (20) was reached"
    assert (len(seen), output(task)) == (20, "partial")


async def test_a_fan_out_within_its_limits_shares_them_evenly(client):
    task = await within(client, "fan_out", "50", calls=50, tokens=600)
    assert (task.status.state, task.metadata[BUDGET]) == (S.COMPLETED, {"calls": 50, "tokens": 500})


async def test_branches_that_reach_their_calls_one_by_one_share_evenly_too(client):
    task = await within(client, "staggered", tokens=8000, seconds=5)
    assert task.status.state is S.COMPLETED and min(seen) > 900


async def test_catching_an_exhausted_budget_keeps_the_result_but_fails_the_task(client):
    task = await within(client, "spendthrift", tokens=1000)
    assert (task.status.state, output(task)) == (S.FAILED, "wrapped up")
    assert task.status.message.text == "The tokens limit (1000) was reached"


async def test_the_step_cap_cannot_be_caught(client):
    reply = await client.send("go", skill="endless")
    assert (reply.text, seen) == ("The steps limit (100) was reached", [])


async def test_the_deadline_ends_the_whole_tree(client):
    task = await within(client, "chain", chain("hang"), seconds=1)
    assert task.status.state is S.FAILED and "deadline" in task.status.message.text
    await eventually(lambda: seen.count("hanging") == seen.count("leaf stopped"))


async def test_drafts_are_kept_only_when_a_limit_ends_the_task(client):
    async def kept(then):
        reply = await client.send({"then": then}, skill="essay")
        if then == "ask":
            await client.send("yes", task_id=reply.task_id)
        return [(each.name, each.text) for each in (await client.get(reply.task_id)).artifacts]

    latest = [("essay", "version 2"), ("outline", "an outline")]
    assert await kept("overspend") == await kept("ask") == latest
    assert await kept("finish") == await kept("fail") == []


async def test_a_draft_too_large_to_store_does_not_keep_its_task_from_ending():
    agent = Agent("verbose")

    @agent.skill
    async def ramble(ctx: Context):
        await ctx.draft("x" * 200_000)
        await ctx.spend(tokens=10**12)

    async with serve(agent, max_task_size=100_000) as client:
        assert "tokens limit" in (await client.send("go")).text


async def test_the_deadline_stands_still_while_a_person_is_asked(client):
    task = await within(client, "announce", seconds=2)
    await asyncio.sleep(2.1)  # The passing of time is what is tested.
    await client.send("ok", task_id=task.id, wait=False)
    assert (await settled(client, task.id)).artifacts[0].parts[0].data == ["a", "b"]
    assert await eventually(lambda: seen) == ["translate"], "`send` delivers once over two runs"
