"""Moot behind a real PgBouncer, in session mode and in transaction mode."""

import asyncio
import json
import os
from contextlib import ExitStack, aclosing

import pytest

from moot.store.connect import connect
from moot.store.documents import Documents
from tests.cli.command import moot
from tests.support.postgres import NoPostgres, pgbouncer
from tests.support.subject import SUBJECT

pytestmark = pytest.mark.interop


@pytest.fixture(params=["session", "transaction"])
def pooled(request, postgres):
    with ExitStack() as stack:
        try:
            url = stack.enter_context(pgbouncer(postgres, request.param))
        except NoPostgres as reason:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
        yield url


async def test_databases_on_several_threads_share_the_pool(pooled):
    async def work(space):
        async with aclosing(await connect(pooled)) as database:
            documents = Documents(database, space, int)

            async def one(key):
                for number in range(20):
                    await documents.put(key, number)
                    assert (await documents.get(key)).value == number

            await asyncio.gather(*map(one, "abcdef"))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, work(space)) for space in "xyz"))


async def test_replicas_follow_and_finish_each_others_tasks(services, pooled):
    first, second = [await services.agent(SUBJECT, store=pooled, lease=2) for _ in "ab"]
    async with first.client() as one, second.client() as other:
        asked = await one.send("go", skill="interview")
        events = other.subscribe(asked.task_id)
        await anext(events)
        await one.send("Ada", task_id=asked.task_id)
        async for event in events:
            if "Sign in" in repr(event):
                break
        else:
            pytest.fail("the other replica did not see the question")
        await events.aclose()
        first.kill()
        assert (await other.send("7", task_id=asked.task_id)).text.endswith("Ada/7")


async def test_a_mesh_is_copied_through_it_and_doctor_agrees_with_the_service(services, pooled):
    agent = await services.agent(SUBJECT)
    async with agent.client() as client:
        asked = await client.send("go", skill="interview")
    await agent.stop()

    async def run(*line):
        return await asyncio.to_thread(moot, services.folder, *line, "--state", services.state)

    async def store_problems(url):
        findings = json.loads((await run("doctor", "--store", url, "-o", "json")).stdout)
        return [e["detail"] for e in findings if (e["check"], e["level"]) == ("store", "problem")]

    assert "verified" in (await run("store", "copy", "--to", pooled)).stdout
    await agent.start(store=pooled)
    async with agent.client() as client:
        assert (await client.send("Ada", task_id=asked.task_id)).text == "Sign in"
    assert await store_problems(pooled) == []
    (problem,) = await store_problems(f"{pooled}?work_mem=8MB")
    assert "unsupported startup parameter" in problem
    await agent.stop()
    assert "verified" in (await run("store", "copy", "--to", "sqlite:///back.db")).stdout
