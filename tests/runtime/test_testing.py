"""What `moot.testing` lets a test do."""

import asyncio
import re
import time
from datetime import timedelta
from pathlib import Path

import pytest

from moot import Agent, Client, Context, Failed, Rejected, retry
from moot import TaskState as S
from moot.protocol.errors import Forbidden, TaskNotFound, UnsupportedOperation, UsageError
from moot.testing import FakeModel, fake_agent, serve
from moot_agents import ModelAgent

DAY = timedelta(days=1)
GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "testing.md"


def agent_of(handler, name="subject", **options):
    agent = Agent(name)
    agent.skill(id="work", **options)(handler)
    return agent


async def test_the_guides_examples_pass():
    names = {}
    for block in re.findall(r"```python\n(from .*?)```", GUIDE.read_text(), re.DOTALL):
        exec(block.replace("@pytest.mark.anyio", ""), names)
    began = time.monotonic()
    await names["test_a_manager_has_five_days"]()
    assert time.monotonic() - began < 5  # A loaded machine gets some slack.
    await names["test_the_planner_looks_at_the_weather"]()


async def test_a_test_chooses_the_caller():
    agent = agent_of(lambda ctx: ctx.caller.user)
    async with serve(agent) as client:
        assert isinstance(client, Client) and (await client.send("")).text == "anonymous"
        reply = await client.as_user("bob").send("")
        assert reply.text == "bob"
        with pytest.raises(TaskNotFound):
            await client.result(reply.task_id)


async def test_skipping_runs_what_falls_due_in_order_across_agents():
    seen = []

    async def note(ctx, began, what):
        await ctx.step(what, seen.append, (what, round((await ctx.now() - began) / DAY)))

    async def child(ctx: Context):
        began = await ctx.now()
        for _ in range(2):
            await ctx.sleep(2 * DAY)
            await note(ctx, began, "child")

    async def parent(ctx: Context):
        began = await ctx.now()

        async def remind():
            await ctx.sleep(3 * DAY)
            await note(ctx, began, "reminder")

        await asyncio.gather(remind(), ctx.call("go", agent="child"))
        await ctx.sleep(DAY)
        await note(ctx, began, "end")

    async with serve(agent_of(parent), agent_of(child, "child")) as client:
        await client.send("go", wait=False)
        await client.skip(DAY)
        assert seen == []
        await client.skip(4 * DAY)
        assert seen == [("child", 2), ("reminder", 3), ("child", 4), ("end", 5)]
        with pytest.raises(UsageError, match="negative"):
            await client.skip(-1)


async def test_skipping_moves_a_rate_on():
    async with serve(agent_of(lambda ctx: "done", rate=DAY)) as client:
        sent = [await client.send("go", wait=False) for _ in range(4)]
        await client.skip(2.5 * DAY)
        states = [(await client.result(each.task_id)).state for each in sent]
        assert states == [S.COMPLETED] * 3 + [S.SUBMITTED]


async def test_an_answer_reaches_a_child_and_follows_the_real_rules():
    async def child(ctx: Context):
        return (await ctx.ask("May I?", to="group:managers")).sender

    async def parent(ctx: Context):
        return await ctx.call("go", agent="child")

    agents, groups = (agent_of(parent), agent_of(child, "child")), {"managers": ["ann", "max"]}
    async with serve(*agents, user="ann", groups=groups) as client:
        task_id = (await client.send("go", wait=False)).task_id
        for user, refusal in (("ann", Forbidden), ("eve", TaskNotFound)):
            with pytest.raises(refusal):
                await client.answer(task_id, "yes", user=user)
        await client.answer(task_id, "yes", user="max")
        assert (await client.result(task_id)).text == "max"


async def test_a_late_answer_or_post_is_told_so():
    urls = []

    async def work(ctx: Context):
        callback = await ctx.callback()
        await ctx.step("tell", urls.append, callback.url)
        waits = ctx.ask("May I?", to="max", timeout=DAY), callback.wait(timeout=DAY)
        await asyncio.gather(*waits, return_exceptions=True)

    async with serve(agent_of(work)) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(DAY)
        with pytest.raises(UnsupportedOperation, match="too late"):
            await client.answer(task_id, "yes", user="max")
        assert "too late" in (await client.post(urls[0], "paid")).text
        with pytest.raises(UsageError, match="not the URL of a callback"):
            await client.post("/callbacks/none", "paid")


@pytest.mark.parametrize(("after", "times"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("name", ["pay/out", "retried", "release"])
async def test_a_crash_comes_before_a_step_or_before_its_record(name, after, times):
    effects, runs = [], []

    async def work(ctx: Context):
        runs.append(1)

        def effect(what):
            effects.append((what, ctx.idempotency_key))

        await ctx.undo("release", effect, "release")
        await ctx.step("pay/out", effect, "pay/out")
        await ctx.step("retried", retry(effect), "retried")
        raise Failed("no")

    async with serve(agent_of(work)) as client:
        client.crash(name, after=after)
        assert (await client.send("go")).text == "no" and len(runs) == 2
    assert len(set(effects)) == 3 and len(effects) == 2 + times
    assert [what for what, _ in effects].count(name) == times


async def test_a_crash_that_never_came_fails_the_test():
    with pytest.raises(AssertionError, match="'pya' was to crash"):
        async with serve(agent_of(lambda ctx: "done")) as client:
            client.crash("pya")
            await client.send("go")


@pytest.mark.parametrize("name", ["pay", "bank.pay"])
async def test_a_model_agents_tool_crashes_by_either_name(name):
    async with FakeModel({"tool": "pay"}, "Paid.") as model:
        agent = ModelAgent("payer", model={"name": "fake", "url": model.url})
        async with serve(agent, tools={"bank.pay": lambda: "paid"}) as client:
            client.crash(name)
            assert (await client.send("Pay")).text == "Paid."


async def test_a_mistake_in_the_fakes_is_named():
    with pytest.raises(UsageError, match="reply 2 is neither text nor a call"):
        FakeModel("Hello.", {"facts": []})
    with pytest.raises(UsageError, match="two of the agents are named a"):
        async with serve(fake_agent("a", "one"), fake_agent("a", "two")):
            pass


async def test_fake_agents_and_tools_answer_and_fail():
    async def work(ctx: Context, agent: str = "", tool: str = "", n: int = 1):
        return await (ctx.call("hi", agent=agent) if agent else ctx.tool(tool, {"n": n}))

    agent = Agent("subject", mcp={"maths": {"command": "no-such-program"}})
    agent.skill(work)
    fakes = [
        fake_agent("fixed", {"a": 1}),
        fake_agent("echo", lambda ctx: ctx.text),
        fake_agent("grumpy", Rejected("not today")),
    ]
    async with serve(agent, *fakes, tools={"maths.invert": lambda n: {"is": 1 / n}}) as client:
        assert (await client.send({"agent": "fixed"})).data == {"a": 1}
        assert (await client.send({"agent": "echo"})).text == "hi"
        assert "not today" in (await client.send({"agent": "grumpy"})).text
        assert (await client.send({"tool": "invert", "n": 2})).data == {"is": 0.5}
        assert "division by zero" in (await client.send({"tool": "maths.invert", "n": 0})).text
        assert "unknown tool" in (await client.send({"tool": "other"})).text


async def test_a_fake_model_refuses_when_it_has_no_reply_left():
    async with FakeModel("Hello.") as model:
        agent = ModelAgent("talker", model={"name": "fake", "url": model.url, "stream": False})
        async with serve(agent) as client:
            assert (await client.send("Hi")).text == "Hello."
            assert "no reply left" in (await client.send("Hi")).text
