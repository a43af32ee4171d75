"""One task or caller cannot use up what the others need."""

import asyncio
import threading
import tracemalloc
from collections import Counter

import pytest

from moot import Agent, Client, Context
from moot import TaskState as S
from moot.protocol.errors import Busy, TooLarge
from moot.protocol.extensions import BUDGET
from moot.runtime.scheduling.queue import Queue
from moot.settings import MIB, Limits
from moot.store.leases import Queued
from moot.testing import serve
from moot.trust.tokens import issue
from tests.support.runtime import crash, serving
from tests.support.subject import SUBJECT, Job, output, settled
from tests.support.waiting import eventually


async def test_a_task_that_waits_for_a_call_holds_no_place():
    agent = Agent("recursive")

    @agent.skill
    async def descend(ctx: Context):
        depth = int(ctx.text)
        return await ctx.call(str(depth - 1), agent="recursive") if depth else "bottom"

    async with serve(agent, max_running=4) as client:
        replies = await asyncio.wait_for(asyncio.gather(*(client.send("3") for _ in range(12))), 30)
    assert {reply.text for reply in replies} == {"bottom"}


async def test_a_parent_outwaits_a_callee_that_has_taken_its_task(services, tmp_path):
    gateway = await services.gateway("--auth")
    _, child = await asyncio.gather(
        services.agent(SUBJECT, join=gateway, reconnect_timeout=0.2, AGENT_NAME="parent"),
        services.agent(SUBJECT, join=gateway, grace=0, AGENT_NAME="child"),
    )
    job = Job(tmp_path)
    async with gateway.client("parent", token=services.token("reader")) as client:
        content = job.parts(to=["child"], skill="steps")
        reply = await client.send(content, skill="delegate", wait=False)
        await eventually(lambda: "b" in job.marks)
        await child.stop()
        await asyncio.sleep(1)  # It is down for several times `reconnect_timeout`.
        job.open()
        await child.start()
        assert output(await settled(client, reply.task_id)) == "a wrote,waiting,abc"


async def test_one_caller_can_neither_fill_the_queue_nor_keep_another_waiting(tmp_path):
    agent, gate = Agent("busy"), asyncio.Event()

    @agent.skill
    async def work(ctx: Context):
        return ctx.text if ctx.text == "echo" else await gate.wait()

    limits = {"max_running": 10, "max_queued": 20, "auth": True, "state": str(tmp_path)}
    tokens = [issue(tmp_path, name, lifetime=600) for name in ("heavy", "light")]
    async with serve(agent, **limits) as served:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOOT_RECONNECT_TIMEOUT", "0")
            heavy, light = (Client(served.url, token=token) for token in tokens)
        async with heavy, light:
            slow = [await heavy.send("slow", wait=False) for _ in range(28)]
            with pytest.raises(Busy):
                for _ in range(2):  # A recount of the queue misses a task that is being stored.
                    await heavy.send("slow", wait=False)
            assert (await asyncio.wait_for(light.send("echo"), 10)).text == "echo"
            gate.set()
            assert (await settled(heavy, slow[-1].task_id)).status.state is S.COMPLETED


def test_callers_take_turns_at_the_places_that_come_free():
    queue = Queue(Limits(max_running=1))
    queue.replace([Queued("heavy", 0, 3000), Queued("light", 0, 2), Queued("other", 0, 1)])
    order = []
    for _ in range(7):
        owner, wanted = queue.next_turn(1)
        queue.claimed(owner, wanted, wanted)
        order.append(owner)
    assert order == ["heavy", "light", "other", "heavy", "light", "heavy", "heavy"]


async def test_a_long_history_is_loaded_only_if_it_is_read():
    agent = Agent("chatty")

    @agent.skill
    async def talk(ctx: Context):
        return {"big": lambda: "x" * MIB, "read": lambda: len(ctx.history)}.get(ctx.text, str)()

    async with serve(agent) as client:
        for _ in range(5):
            await client.send("big", context_id="long")
        tracemalloc.start()
        await asyncio.gather(*(client.send("?", context_id="long") for _ in range(4)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * MIB
        assert (await client.send("read", context_id="long")).data == 18


async def test_every_published_message_has_a_usable_budget_and_a_loop_ends():
    shop, ledger, heard = Agent("shop"), Agent("ledger"), Counter()

    @shop.skill
    async def announce(ctx: Context):
        for number in range(int(ctx.text)):
            await ctx.publish(str(number), topic="sales" if ctx.text == "100" else "loop")

    @ledger.skill(topics=["sales"])
    async def book(ctx: Context):
        heard[ctx.remaining.calls, ctx.remaining.tokens] += 1

    @ledger.skill(topics=["loop"])
    async def echo(ctx: Context):
        heard[f"loop with {ctx.remaining.calls}"] += 1
        await ctx.publish("again", topic="loop")

    async with serve(shop, ledger, replay=False) as client:
        assert (await client.send("100")).state is S.COMPLETED
        await eventually(lambda: heard == {(20, 200_000): 100})
        heard.clear()
        await client.send("1")
        await eventually(lambda: heard == {f"loop with {calls}": 1 for calls in (20, 2, 0)})


async def test_the_threads_of_cancelled_steps_keep_no_other_waiting():
    agent, release, begun = Agent("threads"), threading.Event(), []

    @agent.skill
    async def stuck(ctx: Context):
        await ctx.step("stuck", lambda: begun.append(1) or release.wait(60))

    @agent.skill
    def trivial(ctx: Context):
        return "done"

    async with serve(agent) as client:
        try:
            replies = [await client.send("go", skill="stuck", wait=False) for _ in range(70)]
            await eventually(lambda: len(begun) == 70)
            await asyncio.gather(*(client.cancel(reply.task_id) for reply in replies))
            assert (await asyncio.wait_for(client.send("go", skill="trivial"), 10)).text == "done"
        finally:
            release.set()


async def test_the_limit_on_size_counts_all_of_a_tasks_turns():
    agent = Agent("growing")

    @agent.skill
    async def grow(ctx: Context):
        while True:
            await ctx.write("x" * 40_000)
            await ctx.ask("More?")

    async with serve(agent, max_task_size=100_000, replay=False) as client:
        task_id = (await client.send("go")).task_id
        assert (await client.send("yes", task_id=task_id)).state is S.INPUT_REQUIRED
        with pytest.raises(TooLarge, match="max_task_size"):
            await client.send("y" * 30_000, task_id=task_id)
        reply = await client.send("yes", task_id=task_id)
        assert reply.state is S.FAILED and "max_task_size" in reply.text
        assert len(output(await client.get(task_id))) == 80_000


async def test_tokens_count_even_if_a_crash_cuts_their_step_off():
    agent, runs = Agent("spender"), Counter()

    @agent.skill
    async def spend(ctx: Context):
        async def think(which):
            await ctx.spend(tokens=100)
            runs[which] += 1
            if runs == {"whole": 1, "cut": 1}:
                await asyncio.Event().wait()

        await ctx.spend(tokens=1)
        await ctx.step("think", think, "whole")
        await ctx.step("think", think, "cut")
        await ctx.ask("?")

    async with serving(agent) as served:
        task_id = (await served.client.send("go", wait=False)).task_id
        await eventually(lambda: runs["cut"])
        await crash(served.worker, task_id)
        await settled(served.client, task_id)
        reply = await served.client.send("yes", task_id=task_id)
    assert reply.metadata[BUDGET]["tokens"] == 301
