"""The store fails, and comes back, under a running agent."""

import asyncio
import resource
import sys

import httpx
import psutil
import pytest

from moot import TaskState as S
from moot.protocol.types import new_id
from tests.support.subject import FORTY, SUBJECT, Job, output, settled, start
from tests.support.waiting import eventually


async def post(agent, text="x"):
    message = {
        "messageId": new_id(),
        "role": "ROLE_USER",
        "parts": [{"text": text}],
        "metadata": {"skill": "echo"},
    }
    async with httpx.AsyncClient(timeout=60) as http:
        return await http.post(f"{agent.url}/rest/message:send", json={"message": message})


async def outage(agent, job, fail, heal):
    async with agent.client() as client:
        task_id = await start(client, job, "halves", until="19,")
        await fail()
        job.open()
        refused = await post(agent)
        assert refused.status_code == 503 and "retry-after" in refused.headers
        await heal()

        async def accepted():
            return (await post(agent, "after")).status_code == 200

        await eventually(accepted)
        task = await settled(client, task_id)
        assert (task.status.state, output(task), job.marks) == (S.COMPLETED, FORTY, ["began"])
        assert {each.history[0].text async for each in client.tasks()} == {job.text, "after"}


async def test_an_unreachable_database_acknowledges_nothing_and_heals(
    services, own_postgres, tmp_path
):
    agent = await services.agent(SUBJECT, store=own_postgres.url)
    await outage(
        agent,
        Job(tmp_path),
        lambda: asyncio.to_thread(own_postgres.crash),
        lambda: asyncio.to_thread(own_postgres.start),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_full_disk_acknowledges_nothing_and_heals(services, tmp_path):
    agent = await services.agent(SUBJECT)
    process = psutil.Process(agent.process.pid)

    async def allow(size):  # Beyond this size, writes to any file fail as on a full disk.
        process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    await outage(agent, Job(tmp_path), lambda: allow(4096), lambda: allow(resource.RLIM_INFINITY))
