"""Real processes, killed, stopped and frozen."""

import asyncio
import sys

import httpx
import psutil
import pytest

from moot import TaskState as S
from moot.protocol import types as t
from tests.support.subject import FORTY, SUBJECT, Job, chunks_of, output, settled, start, task_when
from tests.support.waiting import eventually

STEPS = "a wrote,waiting,abc"


async def test_a_kill_loses_nothing_on_default_settings(services, tmp_path):
    agent = await services.agent(SUBJECT)
    stepping, fragile, streaming = Job(tmp_path), Job(tmp_path), Job(tmp_path)
    async with agent.client() as client:
        done = await client.send("kept", skill="echo", message_id="once")
        asking = await client.send("go", skill="interview")
        stepping_id = await start(client, stepping, "steps", until="waiting,")
        fragile_id = await start(client, fragile, "fragile")
        stream = client.stream(streaming.text, skill="halves")
        events = [await anext(stream) for _ in range(22)]

        await agent.crash_and_restart()
        stepping.open()
        streaming.open()

        assert await client.send("kept", skill="echo", message_id="once") == done
        assert (await client.send("reader", task_id=asking.task_id)).text == "Sign in"
        task = await settled(client, stepping_id)
        assert (task.status.state, output(task)) == (S.COMPLETED, STEPS)
        assert sorted(stepping.marks) == ["a", "b", "began", "began", "c"]
        task = await settled(client, fragile_id)
        assert task.status.state is S.FAILED and "not safe to run again" in task.status.message.text
        assert fragile.marks == ["began"]

        # The stream carried on by itself; the rerun's first chunk replaces the first attempt's.
        events += [event async for event in stream]
        appends = [event.artifact_update.append for event in events if event.artifact_update]
        assert appends == [False, *[True] * 19, False, *[True] * 39]
        assert chunks_of(events[22:]) == output(await client.get(events[0].task.id)) == FORTY


async def test_a_task_that_keeps_crashing_fails_with_the_reason(services, tmp_path):
    agent, job = await services.agent(SUBJECT, lease=0.5), Job(tmp_path)
    message = {
        "messageId": "m",
        "role": "ROLE_USER",
        "parts": [{"text": job.text}],
        "metadata": {"skill": "poison"},
    }
    async with httpx.AsyncClient() as http:
        with pytest.raises(httpx.TransportError):
            await http.post(f"{agent.url}/rest/message:send", json={"message": message}, timeout=60)
    for _ in range(2):
        agent.kill()
        agent.launch()  # It may crash again before it is seen to listen.
        await eventually(lambda: agent.process.poll() is not None)
    await agent.crash_and_restart()
    async with agent.client() as client:
        reply = await client.send(job.text, skill="poison", message_id="m")
    assert reply.state is S.FAILED and "3 attempts" in reply.text
    assert job.marks == ["began"] * 3


async def test_sigterm_drains_and_hands_over_at_once(services, store_url, tmp_path):
    # A lease this long could never be what frees the task.
    settings = {"store": store_url, "lease": 400, "grace": 4}
    old = await services.agent(SUBJECT, **settings)
    quick, slow = Job(tmp_path), Job(tmp_path)
    async with old.client() as client, httpx.AsyncClient(timeout=30) as http:
        quick_id = await start(client, quick, "fragile")
        slow_id = await start(client, slow, "steps", until="waiting,")
        assert (await http.get(f"{old.url}/readyz")).status_code == 200
        stopping = asyncio.create_task(old.stop())

        async def draining():
            return (await http.get(f"{old.url}/readyz")).status_code == 503

        await eventually(draining)
        quick.open()
        assert await stopping == 0
        slow.open()
        await old.start()
        assert (await client.get(quick_id)).status.state is S.COMPLETED
        assert output(await settled(client, slow_id)) == STEPS
    assert sorted(slow.marks) == ["a", "b", "began", "began", "c"]
    assert "stopped" not in old.log, "a handover is not a crash"


async def test_any_replica_serves_any_task(services, store_url, tmp_path):
    a, b = [await services.agent(SUBJECT, store=store_url) for _ in "ab"]
    watched, cancelled, raced = Job(tmp_path), Job(tmp_path), Job(tmp_path)
    async with a.client() as at_a, b.client() as at_b:
        watching = at_b.subscribe(await start(at_a, watched, "halves", until="19,"))
        snapshot = (await anext(watching)).task
        watched.open()
        assert output(snapshot) + chunks_of([event async for event in watching]) == FORTY

        task_id = await start(at_a, cancelled, "halves", until="19,")
        assert (await at_b.cancel(task_id)).status.state is S.CANCELED
        await eventually(lambda: cancelled.marks == ["began", "stopped"])

        asking = await at_a.send("go", skill="interview")
        await at_b.send("reader", task_id=asking.task_id)
        assert (await at_a.get(asking.task_id)).status.message.text == "Sign in"
        assert (await at_a.send("1234", task_id=asking.task_id)).text == "hello\nreader/1234"

        raced.open()
        ids = [t.new_id() for _ in range(20)]
        sends = [
            c.send(raced.text, skill="halves", message_id=i) for i in ids for c in (at_a, at_b)
        ]
        replies = await asyncio.gather(*sends)
        assert replies[::2] == replies[1::2]
        assert raced.marks == ["began"] * 20
        assert [task.id async for task in at_a.tasks()] == [task.id async for task in at_b.tasks()]


async def test_an_owner_that_lost_its_lease_writes_nothing_more(services, postgres, tmp_path):
    frozen, other = [await services.agent(SUBJECT, store=postgres, lease=1) for _ in "ab"]
    job, old, new = Job(tmp_path), frozen.process.pid, other.process.pid
    async with frozen.client() as first, other.client() as second:
        task_id = await start(first, job, "stubborn", until=f"{old},")
        frozen.pause()
        await task_when(second, task_id, lambda task: output(task).startswith(f"{new},"))
        frozen.resume()
        await eventually(lambda: job.marks.count(f"swallowed {old}") >= 3)
        job.open()
        task = await settled(first, task_id)
    assert task.status.state is S.COMPLETED
    assert set(output(task).split(",")) == {str(new), ""}
    assert [mark for mark in job.marks if "finished" in mark] == [f"finished {new}"]


async def test_an_owner_that_was_frozen_starts_no_more_steps(services, postgres, tmp_path):
    frozen, other = [await services.agent(SUBJECT, store=postgres, lease=1) for _ in "ab"]
    job, old, new = Job(tmp_path), frozen.process.pid, other.process.pid
    async with frozen.client() as first, other.client() as second:
        sending = asyncio.create_task(first.send(job.text, skill="freezing"))
        await eventually(lambda: len(job.marks) == 3)
        await settled(second, (await anext(second.tasks())).id)
        frozen.resume()
        await sending
    assert job.marks == [f"a {old}", f"a {new}", f"b {new}"]


async def test_a_rerun_attaches_to_the_same_child(services, tmp_path):
    gateway = await services.gateway("--auth")
    parent = await services.agent(SUBJECT, join=gateway, lease=1, AGENT_NAME="parent")
    child = await services.agent(SUBJECT, join=gateway, lease=1, AGENT_NAME="child")
    job, orphan = Job(tmp_path), Job(tmp_path)
    async with gateway.client("parent", token=services.token("reader")) as client:
        reply = await client.send(
            job.parts(to=["child"], skill="steps"), skill="delegate", wait=False
        )
        await eventually(lambda: "b" in job.marks)
        await parent.crash_and_restart()
        await child.crash_and_restart()
        job.open()
        assert output(await settled(client, reply.task_id)) == STEPS
        assert sorted(job.marks) == ["a", "b", "began", "began", "c"]

        # A cancel is owed to the child even if the parent dies before it could pass it on.
        reply = await client.send(
            orphan.parts(to=["child"], skill="halves"), skill="delegate", wait=False
        )
        await eventually(lambda: orphan.marks)
        child.pause()
        await client.cancel(reply.task_id)
        await parent.crash_and_restart()
        child.resume()
        await eventually(lambda: orphan.marks == ["began", "stopped"])


async def test_an_agent_is_ready_once_it_has_registered_or_failed_to(services):
    async def is_ready(agent):
        return (await http.get(f"{agent.url}/readyz")).is_success

    gateway = await services.gateway("--auth")
    async with httpx.AsyncClient(timeout=60) as http:
        agent = await services.start("serve", SUBJECT, "--join", gateway.url)
        await eventually(lambda: is_ready(agent))
        assert list(await services.listed(gateway)) == [agent.name]
        gateway.pause()
        await agent.crash_and_restart(connect_timeout=2)
        await eventually(lambda: is_ready(agent))
        assert "cannot register" in agent.log


async def test_known_peers_are_called_after_a_restart_without_the_gateway(services, tmp_path):
    gateway = await services.gateway("--auth")
    quick = {"lease": 1, "reconnect_timeout": 3}
    parent = await services.agent(SUBJECT, join=gateway, AGENT_NAME="parent", **quick)
    await services.agent(SUBJECT, join=gateway, AGENT_NAME="child")
    job, later = Job(tmp_path), Job(tmp_path)
    async with parent.client(token=services.token("reader")) as client:
        reply = await client.send(
            job.parts(to=["child"], skill="steps"), skill="delegate", wait=False
        )
        await eventually(lambda: "b" in job.marks)
        gateway.kill()
        await parent.crash_and_restart()
        job.open()
        assert output(await settled(client, reply.task_id)) == STEPS
        later.open()
        reply = await client.send(later.parts(to=["child"], skill="steps"), skill="delegate")
        assert reply.text == STEPS


@pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux")
async def test_workers_share_a_port_and_take_up_each_others_tasks(services, tmp_path):
    agent, job = await services.agent(SUBJECT, "--workers", 2, lease=1), Job(tmp_path)
    await eventually(lambda: agent.log.count("is listening") == 2)
    parent = psutil.Process(agent.process.pid)
    async with agent.client() as client:
        task_id = await start(client, job, "stubborn", until=",")
        (owner,) = [each for each in parent.children() if job.marks == [f"began {each.pid}"]]
        owner.kill()
        await eventually(lambda: len(job.marks) == 2)
        job.open()
        task = await settled(client, task_id)
    assert task.status.state is S.COMPLETED and f"{owner.pid}," not in output(task)
    await eventually(lambda: agent.log.count("is listening") == 3)
    workers = parent.children()
    assert await agent.stop() == 0
    assert len(workers) == 2 and not any(each.is_running() for each in workers)
