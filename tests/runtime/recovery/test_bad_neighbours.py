"""A handler that crashes or blocks its process harms no other task. Only the lease is shortened."""

import asyncio
import sys
from collections import Counter

import pytest

from moot import TaskState as S
from moot.protocol.errors import Retryable
from moot.protocol.lifecycle import ENDED
from tests.support.services import AGENTS
from tests.support.subject import settled
from tests.support.waiting import eventually

UNRULY = AGENTS / "unruly.py"


@pytest.fixture
def marks(tmp_path):
    (path := tmp_path / "marks").touch()
    return path


async def start(client, skill, count, text="go"):
    sends = (client.send(text, skill=skill, wait=False) for _ in range(count))
    return [reply.task_id for reply in await asyncio.gather(*sends)]


async def endings(client, task_ids):
    return Counter([(await settled(client, task_id)).status.state for task_id in task_ids])


async def test_only_the_task_that_crashes_its_process_fails(services, marks):
    agent = await services.agent(UNRULY, lease=0.5, MARKS=marks)

    async def supervise():
        while True:
            await eventually(lambda: agent.process.poll() is not None)
            agent.kill()
            agent.launch()

    async with agent.client() as client:
        others = await start(client, "ordinary", 20)
        supervisor = asyncio.create_task(supervise())
        (culprit,) = await start(client, "crash", 1, "0.3")
        others += await start(client, "ordinary", 20)

        async def has_failed():
            try:
                task = await client.get(culprit)
            except Retryable:
                return None
            return task.status.state in ENDED and task

        task = await eventually(has_failed, timeout=120)
        supervisor.cancel()
        assert task.status.state is S.FAILED and "crashed" in task.status.message.text
        marks.with_suffix(".open").touch()
        assert await endings(client, others) == {S.COMPLETED: 40}


async def test_progress_resets_the_count_of_crashes(services, marks):
    agent = await services.agent(UNRULY, lease=0.5, MARKS=marks)
    async with agent.client() as client:
        task_ids = await start(client, "steady", 10)
        for _ in range(4):
            await eventually(lambda: marks.read_text().split().count(str(agent.process.pid)) == 10)
            await agent.crash_and_restart()
        marks.with_suffix(".open").touch()
        assert await endings(client, task_ids) == {S.COMPLETED: 10}


async def test_a_blocked_event_loop_keeps_its_lease_up_to_a_bound(services, store_url, marks):
    settings = {"store": store_url, "lease": 1, "max_blocked": 4, "MARKS": marks}
    blocked, other = [await services.agent(UNRULY, **settings) for _ in "ab"]
    async with blocked.client() as client, other.client() as elsewhere:
        task_ids = await start(client, "ordinary", 20)
        task_ids += await start(client, "block", 1, "2.5")
        marks.with_suffix(".open").touch()
        assert await endings(elsewhere, task_ids) == {S.COMPLETED: 21}
        assert len(marks.read_text().split()) == 1 and "stopped" not in other.log
        assert "unruly.py, line" in blocked.log and "should name this line" in blocked.log

        if store_url.startswith("sqlite"):  # The bound does not depend on the store.
            await start(client, "block", 1, "600")
            await eventually(lambda: "taking up 1 task" in other.log)


@pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux")
async def test_many_short_blocks_run_no_step_twice(services, marks):
    agent = await services.agent(UNRULY, "--workers", 2, lease=1, MARKS=marks)
    await eventually(lambda: agent.log.count("is listening") == 2)
    async with agent.client() as client:
        task_ids = await start(client, "block", 30, "0.15")
        assert await endings(client, task_ids) == {S.COMPLETED: 30}
    assert sorted(marks.read_text().split()) == sorted(task_ids)
    assert await agent.stop() == 0
