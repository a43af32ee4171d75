"""What goes wrong around a task rather than in it: upgrades, receivers and the store."""

import asyncio
import socket
from collections import Counter
from urllib.parse import urljoin, urlsplit

import httpx
import pytest
from msgspec.structs import replace

from moot import Agent, Client, Context
from moot import TaskState as S
from moot.mesh.peers import Peers
from moot.mesh.registry_client import Instance
from moot.protocol.errors import Unavailable
from moot.protocol.types import new_id
from moot.server.agent_service import AgentService
from moot.store.connect import connect
from moot.store.documents import Documents
from moot.store.tasks import Tasks
from moot.testing import serve
from tests.support.postgres import run_sql
from tests.support.subject import settled
from tests.support.waiting import eventually
from tests.support.webhook import receiver


def versioned(version):
    agent = Agent("versioned", version=version)

    @agent.skill
    async def work(ctx: Context):
        if ctx.text == "hog":
            await asyncio.Event().wait()
        return (await ctx.ask("?")).text

    return agent


async def test_a_task_that_was_queued_before_an_upgrade_belongs_to_the_new_version(store_url):
    async with serve(versioned("1"), store=store_url, max_running=1) as client:
        await client.send("hog", wait=False)
        queued = await client.send("ask", wait=False)
    async with serve(versioned("2"), store=store_url) as client:
        assert (await settled(client, queued.task_id)).status.state is S.INPUT_REQUIRED
        assert (await client.send("yes", task_id=queued.task_id)).text == "yes"


@pytest.mark.parametrize("commit", ["create", "answer"])
async def test_a_caller_that_hangs_up_during_the_commit_is_no_crash(commit, monkeypatch):
    agent, requests, stored, gone = Agent("fragile"), [], asyncio.Event(), asyncio.Event()
    send, store = AgentService.send, getattr(Tasks, commit)

    @agent.skill(resume=False)
    async def work(ctx: Context):
        return (await ctx.ask("?")).text if commit == "answer" else ctx.text

    async def noted(*arguments):
        requests.append(asyncio.current_task())
        return await send(*arguments)

    async def slow(*arguments, **options):
        result = await store(*arguments, **options)
        stored.set()
        await gone.wait()
        return result

    monkeypatch.setattr(AgentService, "send", noted)
    monkeypatch.setattr(Tasks, commit, slow)
    async with serve(agent) as client:
        url = (await client.card()).supported_interfaces[0].url.removesuffix("/rpc")
        task_id = (await client.send("ask")).task_id if commit == "answer" else ""
        async with Client(url, binding="grpc") as hasty:
            sending = asyncio.create_task(hasty.send("done", task_id=task_id))
            await stored.wait()
            sending.cancel()
            await eventually(lambda: requests[-1].done(), what="the request to be dropped")
        gone.set()
        (task,) = [task async for task in client.tasks()]
        assert (await settled(client, task.id)).status.state is S.COMPLETED


async def test_a_write_that_the_store_refuses_fails_the_task_instead_of_looping(postgres):
    agent, ran = Agent("refused"), Counter()

    @agent.skill
    async def work(ctx: Context):
        await ctx.write("kept")
        await ctx.step("pay", ran.update, ["pay"])

    async with serve(agent, store=postgres) as client:
        await run_sql(postgres, "ALTER TABLE moot_records ADD CHECK (key NOT LIKE '%pay%')")
        reply = await asyncio.wait_for(client.send("go"), 10)
    assert (reply.state, ran) == (S.FAILED, {"pay": 1}) and "log id" in reply.text


async def test_a_database_that_turns_connections_away_is_an_outage(postgres, postgres_server):
    name, database = urlsplit(postgres).path[1:], await connect(postgres)
    notes = Documents(database, "space", int)
    await run_sql(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    for attempt in (notes.put("key", 1), notes.get("key")):
        with pytest.raises(Unavailable):
            await attempt
    await run_sql(postgres_server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    # A service that is not ready gets no requests, so it must notice the recovery by itself.
    await eventually(lambda: database.healthy, timeout=5)
    assert await notes.put("key", 1)
    await database.aclose()


async def test_a_receiver_that_hangs_holds_up_neither_cancels_nor_other_webhooks():
    parent, child, seen = Agent("parent"), Agent("child"), Counter()

    @parent.skill
    async def delegate(ctx: Context):
        if ctx.text == "call":
            await ctx.call("x", agent="child")

    @child.skill
    async def hang(ctx: Context):
        seen["hanging"] += 1
        try:
            await asyncio.Event().wait()
        finally:
            seen["stopped"] += 1

    async def never_answer(reader, writer):
        seen["posts"] += 1
        await reader.read()
        writer.close()

    async def send(url):
        message = {"messageId": new_id(), "role": "ROLE_USER", "parts": [{"text": "x"}]}
        push = {"taskPushNotificationConfig": {"url": url}}
        sent = await http.post(
            "/rest/message:send", json={"message": message, "configuration": push}
        )
        sent.raise_for_status()

    settings = {"webhook_allow": ["127.0.0.1"], "max_deliveries": 4, "delivery_timeout": 600}
    async with (
        await asyncio.start_server(never_answer, "127.0.0.1", 0) as silent,
        receiver() as hook,
        serve(parent, child, **settings) as client,
        httpx.AsyncClient(timeout=60) as http,
    ):
        http.base_url = (await client.card()).supported_interfaces[0].url.removesuffix("/rpc")
        for _ in range(8):
            await send(f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}/")
        await eventually(lambda: seen["posts"])
        calling = await client.send("call", wait=False)
        await eventually(lambda: seen["hanging"])
        await client.cancel(calling.task_id)
        await eventually(lambda: seen["stopped"], timeout=10, what="the cancel")
        await send(hook.url)
        await eventually(lambda: hook.has_state(S.COMPLETED), timeout=10, what="the other webhook")


async def test_a_call_turns_from_a_dead_replica_to_a_live_one(monkeypatch):
    caller, callee, connect_to = Agent("caller"), versioned("1"), Peers.connect

    @caller.skill
    async def ask(ctx: Context):
        await ctx.call("x", agent="versioned")

    def with_a_dead_one(peers, listing, *others):
        instances = [*listing.instances, *[Instance(dead, "test")] * 1000]
        return connect_to(peers, replace(listing, instances=instances), *others)

    monkeypatch.setattr(Peers, "connect", with_a_dead_one)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}"
        async with serve(caller, callee, reconnect_timeout=1) as client:
            assert (await client.send("go")).state is S.INPUT_REQUIRED


@pytest.mark.parametrize(("grace", "status", "text"), [(30, 200, "in time"), (0, 503, "shutting")])
async def test_a_bare_reply_under_way_gets_the_grace_of_a_stop(grace, status, text):
    agent, begun = Agent("slow"), asyncio.Event()

    @agent.reply
    async def reply(ctx: Context):
        begun.set()
        await asyncio.sleep(1.5)  # Longer than the server itself waits for open requests.
        return "in time"

    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
    async with httpx.AsyncClient(timeout=30) as http:
        async with serve(agent, grace=grace) as client:
            url = urljoin((await client.card()).supported_interfaces[0].url, "/rest/message:send")
            sending = asyncio.create_task(http.post(url, json={"message": message}))
            await begun.wait()
        answer = await sending
    assert answer.status_code == status and text in answer.text
