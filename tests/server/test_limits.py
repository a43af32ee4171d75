"""Everything is bounded, and a refusal says which bound."""

import asyncio
import json
import re
import socket
import sqlite3
from contextlib import aclosing, closing
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from moot import Agent, Context
from moot import TaskState as S
from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.protocol import errors
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import dumps
from moot.settings import MIB, Limits, Settings
from moot.testing import serve
from tests.support.services import ROOT
from tests.support.subject import SUBJECT, settled
from tests.support.waiting import eventually


def request(content="x", skill="", **configuration):
    message = t.Message(t.new_id(), t.Role.USER, t.to_parts(content), metadata={"skill": skill})
    return t.SendRequest(message, t.SendConfiguration(**configuration))


@pytest.fixture
async def http():
    async with httpx.AsyncClient(
        timeout=60, headers={"content-type": "application/json"}
    ) as client:
        yield client


def gated():
    agent, gate, began = Agent("gated"), asyncio.Event(), []

    @agent.skill
    async def wait(ctx: Context):
        began.append(ctx.text)
        await gate.wait()

    return agent, gate, began


async def test_tasks_queue_in_order_and_then_are_refused(http):
    agent, gate, began = gated()
    async with serve(agent, max_running=1, max_queued=2) as client:
        replies = [await client.send(text, message_id=text, wait=False) for text in "abc"]
        refused = await http.post(
            f"{client.url.rstrip('/')}/rest/message:send", content=dumps(request())
        )
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        async with open_http(Settings()) as pool:
            remote = Remote(await client.card(), pool, Settings(), binding="GRPC", retry=False)
            async with aclosing(remote):
                with pytest.raises(errors.Busy, match="max_queued"):
                    await remote.call(op.SEND, request())
        again = await client.send("c", message_id="c", wait=False)
        assert (again.task_id, again.state) == (replies[2].task_id, S.SUBMITTED)
        assert began == ["a"]
        gate.set()
        assert (await settled(client, again.task_id)).status.state is S.COMPLETED
        assert began == ["a", "b", "c"]


async def test_streams_and_rates_are_limited(http):
    agent, _, _ = gated()
    async with serve(agent, max_streams=1) as client:
        url = f"{client.url.rstrip('/')}/rest/message:stream"
        async with http.stream("POST", url, content=dumps(request())):
            assert (await http.post(url, content=dumps(request()))).status_code == 429

        async def freed():
            async with http.stream("POST", url, content=dumps(request())) as response:
                return response.status_code == 200

        await eventually(freed)
    async with serve(agent, rate=0.01) as client:
        first, second = [await http.get(f"{client.url.rstrip('/')}/rest/tasks") for _ in range(2)]
        assert (first.status_code, second.status_code) == (200, 429)
        assert int(second.headers["retry-after"]) > 50


async def test_bad_bodies_never_reach_a_handler(http):
    agent, _, began = gated()
    good = dumps(request({"n": 1}))
    async with serve(agent, max_body=10_000) as client:
        url = f"{client.url.rstrip('/')}/rest/message:send"
        for value in (b"NaN", b"1e999", b'"\xff"', b"[" * 70 + b"]" * 70):
            assert (
                await http.post(url, content=good.replace(b":1}", b":%b}" % value))
            ).status_code == 400
        assert (await http.post(url, content=good + b" " * 10_000)).status_code == 413
        assert ([task async for task in client.tasks()], began) == ([], [])


async def test_a_task_cannot_grow_without_bound():
    agent = Agent("flood")

    @agent.skill
    async def flood(ctx: Context):
        while True:
            await ctx.write("x" * 1000)

    async with serve(agent, max_task_size=100_000) as client:
        assert "max_task_size" in (await client.send("go")).text


async def test_a_result_is_either_readable_or_refused_for_its_depth():
    agent = Agent("deep")

    @agent.skill
    async def nest(ctx: Context):
        return json.loads("[" * int(ctx.text) + "]" * int(ctx.text))

    async with serve(agent) as client:
        assert dumps((await client.send("64")).data).count(b"[") == 64
        assert "max_nesting" in (await client.send("65")).text


async def test_a_subscriber_that_stops_reading_costs_little_and_catches_up(services):
    agent = await services.agent(SUBJECT)
    count, size, where = 4000, 10_000, urlsplit(agent.url)
    body = dumps(request({"count": count, "size": size}, "chunks"))
    head = f"POST /rest/message:stream HTTP/1.0\r\nhost: {where.netloc}\r\n"
    head += f"content-length: {len(body)}\r\n\r\n"
    process = psutil.Process(agent.process.pid)
    before = process.memory_info().rss
    with socket.create_connection((where.hostname, where.port), timeout=60) as stalled:
        stalled.sendall(head.encode() + body)
        with closing(sqlite3.connect(services.state / "data" / "subject.db")) as store:
            done = "SELECT 1 FROM moot_tasks WHERE state = 'COMPLETED'"
            await eventually(lambda: store.execute(done).fetchall())
        assert process.memory_info().rss - before < count * size / 2 < 20 * MIB
        received = stalled.makefile("rb").read()
    assert [int(text) for text in re.findall(rb'"text":"0*(\d+),"', received)] == list(range(count))
    assert b"TASK_STATE_COMPLETED" in received[-500:]


async def test_retention_removes_a_task_and_all_that_goes_with_it(store_url):
    agent = Agent("brief")

    @agent.skill
    async def work(ctx: Context):
        await ctx.step("one", asyncio.sleep, 0)
        return await ctx.ask("?") if ctx.text == "wait" else "done"

    async with serve(agent, store=store_url, retention=1) as client:
        waiting = await client.send("wait")
        await asyncio.gather(*(client.send("go") for _ in range(300)))

        async def only_the_waiting_one():
            return [task.id async for task in client.tasks()] == [waiting.task_id]

        await eventually(only_the_waiting_one)


def test_every_setting_is_documented():
    limits, others = (
        (ROOT / "docs" / "reference" / name).read_text() for name in ("limits.md", "settings.md")
    )
    for name in Settings.__struct_fields__:
        page = limits if name in Limits.__struct_fields__ else others
        assert f"| `{name}` |" in page, name
