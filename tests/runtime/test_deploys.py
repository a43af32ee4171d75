"""A deploy loses no task: the code or its version changes while tasks wait."""

import asyncio
from collections import Counter

import numpy
import pytest

from moot import Agent, Context
from moot import TaskState as S
from moot.protocol.lifecycle import ENDED
from moot.runtime.execution.dry_run import dry_run
from tests.support.runtime import resume, serving
from tests.support.subject import output, settled, task_when


def shop(ran, steps=(("charge", 10),), prompt="Approve?", version="1.0.0"):
    agent = Agent("shop", version=version)

    @agent.skill
    async def buy(ctx: Context):
        await ctx.write("before;")
        for name, amount in steps:
            await ctx.step(name, ran.update, [(name, amount)])
        answer = await ctx.ask(prompt)
        if ctx.text == "hog" and version == "1.0.0" and not ran["released"]:
            await asyncio.Event().wait()
        await ctx.write(f"{answer.text} under {version}")

    return agent


async def waiting_task(agent, store_url, text="go"):
    async with serving(agent, store=store_url) as old:
        return (await old.client.send(text)).task_id


@pytest.mark.parametrize("change", [{"steps": [("charge", 20)]}, {"prompt": "Approve it?"}])
async def test_a_task_is_held_until_fitting_code_runs(store_url, change):
    ran = Counter()
    task_id = await waiting_task(shop(ran), store_url)
    async with serving(shop(ran, **change), store=store_url, deadline=60) as changed:
        verdict = await dry_run(changed.runtime, await changed.runtime.tasks.get(task_id))
        assert verdict.outcome == "held" and "differs" in verdict.detail
        reply = await changed.client.send("yes", task_id=task_id)
        assert reply.state is S.WORKING and "20" not in str(reply.metadata["held"])
        assert await changed.runtime.parking.counts() == [("1.0.0", "held", 1)]
        async with serving(shop(ran), store=store_url) as rolled_back:
            assert output(await settled(rolled_back.client, task_id)) == "before;yes under 1.0.0"
    assert ran == {("charge", 10): 1}


async def test_a_check_finds_a_changed_question_beside_a_branch_that_never_rests(tmp_path):
    store_url, restless = f"sqlite:///{tmp_path}/store.db", Agent("shop")

    @restless.skill
    async def buy(ctx: Context):
        await asyncio.gather(ctx.ask("Approve it?"), wait_for_a_socket())

    async def wait_for_a_socket():
        await asyncio.Future()

    task_id = await waiting_task(shop(Counter(), steps=()), store_url)
    async with serving(restless, store=store_url) as changed:
        verdict = await dry_run(changed.runtime, await changed.runtime.tasks.get(task_id))
    assert verdict.outcome == "held"


@pytest.mark.parametrize(("amount", "state"), [(10, S.COMPLETED), (20, S.WORKING)])
async def test_a_numpy_argument_counts_by_its_value(tmp_path, amount, state):
    ran, store_url = Counter(), f"sqlite:///{tmp_path}/store.db"
    task_id = await waiting_task(shop(ran, [("charge", numpy.int64(10))]), store_url)
    async with serving(shop(ran, [("charge", numpy.int64(amount))]), store=store_url) as new:
        assert (await new.client.send("yes", task_id=task_id)).state is state
    assert ran == {("charge", 10): 1}


@pytest.mark.parametrize(
    ("names", "outcome"),
    [("abc", "fits"), ("xaybcz", "fits"), ("ac", "fits"), ("", "fits"), ("axc", "diverges")],
)
async def test_steps_may_be_added_and_removed(tmp_path, names, outcome):
    ran, store_url = Counter(), f"sqlite:///{tmp_path}/store.db"
    task_id = await waiting_task(shop(ran, [(name, 1) for name in "abc"]), store_url)
    async with serving(shop(ran, [(name, 1) for name in names]), store=store_url) as new:
        tasks = new.runtime.tasks
        before = await tasks.get(task_id), await tasks.records(task_id)
        assert (await dry_run(new.runtime, before[0])).outcome == outcome
        assert (await tasks.get(task_id), await tasks.records(task_id)) == before
        assert len(ran) == 3
        reply = await new.client.send("yes", task_id=task_id)
    assert reply.text == "before;\nyes under 1.0.0"
    assert ran == {(name, 1): 1 for name in {*"abc", *names}}


async def test_tasks_of_a_version_that_has_gone_are_held_until_they_are_moved(store_url):
    ran = Counter()
    answered, unanswered = [await waiting_task(shop(ran), store_url) for _ in range(2)]
    async with serving(shop(ran, version="1.0.1"), store=store_url) as new:
        reply = await new.client.send("yes", task_id=answered)
        assert (reply.state, reply.metadata["held"]["reason"]) == (S.WORKING, "version")
        assert await new.runtime.parking.counts() == [("1.0.0", "asking", 1), ("1.0.0", "held", 1)]
        assert sorted(await resume(new.worker)) == [answered, unanswered]
        assert output(await settled(new.client, answered)) == "before;yes under 1.0.1"
        assert (await new.client.send("no", task_id=unanswered)).text.endswith("no under 1.0.1")
    assert ran == {("charge", 10): 2}


async def test_a_begun_task_stays_with_its_own_version_while_that_runs(store_url):
    ran, settings = Counter(), {"store": store_url, "replay": False}
    async with serving(shop(ran, version="2.0.0"), **settings) as new:
        async with serving(shop(ran), **settings) as first:
            hogs = [(await first.client.send("hog")).task_id for _ in range(6)]
            for task_id in hogs:
                await first.client.send("yes", task_id=task_id, wait=False)
            asking = (await first.client.send("go")).task_id
            other = serving(shop(ran), **settings)
            await other.__aenter__()
            assert (await new.client.send("yes", task_id=asking)).text.endswith("under 1.0.0")
            ran["released"] += 1
        for task_id in hogs:
            task = await task_when(
                new.client, task_id, lambda task: task.status.state is not S.WORKING
            )
            assert output(task) == "before;yes under 1.0.0"
        await other.__aexit__(None, None, None)


async def test_a_replica_leaves_the_task_of_a_new_skill_to_one_that_has_it(store_url):
    ran, old = Counter(), Agent("shop", version="1.0.0")
    options = {"store": store_url, "lease": 1, "replay": False}
    old.skill(id="other")(lambda ctx: "other")
    async with serving(old, **options) as before, serving(shop(ran), **options) as after:
        task_id = (await after.client.send("go")).task_id
        await before.client.send("yes", task_id=task_id, wait=False)
        task = await task_when(after.client, task_id, lambda task: task.status.state in ENDED)
    assert task.status.state is S.COMPLETED and ran == {("charge", 10): 1}
