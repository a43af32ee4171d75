"""Moot's client against the official a2a-sdk's server, on every binding and both versions."""

import asyncio
import re
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from moot.client.client import Client
from moot.client.credentials import bearer
from moot.client.remote import Remote
from moot.client.reply import Reply
from moot.protocol import errors, operations
from moot.protocol import types as t
from moot.protocol.lifecycle import fold
from moot.settings import Settings
from moot.trust.keys import Key
from tests.support.sdk_agent import BINDINGS, VERSIONS, sdk_agent

TOKEN = "letmein"
ODD_TEXT = "日本語 🙂 a\u2028b\u0085c\r\nd"
S = t.TaskState


@pytest.fixture(scope="module")
def agent():
    with sdk_agent(token=TOKEN) as running:
        yield running


@pytest.fixture(params=[(b, v) for b in BINDINGS for v in VERSIONS], ids="-".join)
def form(request):
    return dict(zip(("binding", "version"), request.param, strict=True))


@pytest.fixture
async def client(agent, form):
    async with Client(agent.url, token=TOKEN, keys=agent.jwks, timeout=30, **form) as opened:
        yield opened


def numbered(count):
    return "".join(f"{number} " for number in range(count))


def streamed_text(events):
    return "".join(e.artifact_update.artifact.text for e in events if e.artifact_update)


async def test_every_kind_of_part_comes_back(client):
    parts = [
        t.Part(text=ODD_TEXT),
        t.Part(data={"n": 3, "list": ["a", True]}),
        t.Part(bytes=b"\x00\xff", media_type="image/png", filename="a.png"),
        t.Part(url="https://files.example/a.txt", media_type="text/plain", filename="a.txt"),
    ]
    reply = await client.send(parts)
    assert (reply.state, reply.agent, reply.parts) == (S.COMPLETED, "sdk-echo", parts)
    assert (await client.get(reply.task_id)).artifacts[0].parts == parts


async def test_results_as_a_message_a_status_or_a_failure(client):
    bare = await client.send("message hi")
    assert (bare.text, bare.task_id, bare.state) == ("echo: hi", "", S.COMPLETED)
    assert [event.message.text async for event in client.stream("message hi")] == ["echo: hi"]
    assert (await client.send("status all done")).text == "all done"
    failed = await client.send("fail")
    assert (failed.state, failed.text) == (S.FAILED, "It broke")


async def test_stream(client):
    events = [event async for event in client.stream("chunks 20")]
    assert [e.status.state for e in events if e.status] == [S.SUBMITTED, S.WORKING, S.COMPLETED]
    assert events[0].task
    assert streamed_text(events) == numbered(20)
    assert streamed_text([event async for event in client.stream(ODD_TEXT)]) == ODD_TEXT


async def test_question_and_streamed_answer(client):
    asked = await client.send("ask")
    assert (asked.state, asked.text) == (S.INPUT_REQUIRED, "Which one?")
    answer = client.stream("the red one", task_id=asked.task_id, context_id=asked.context_id)
    reply = Reply.of(fold([event async for event in answer]), "")
    assert (reply.task_id, reply.state, reply.text) == (asked.task_id, S.COMPLETED, "the red one")


async def test_subscribe_then_cancel(client):
    started = await client.send("hang", wait=False)
    async with aclosing(client.subscribe(started.task_id)) as events:
        assert (await anext(events)).task.id == started.task_id
        assert (await client.cancel(started.task_id)).status.state is S.CANCELED
        assert [event async for event in events][-1].status.state is S.CANCELED
    (ended,) = [event async for event in client.subscribe(started.task_id)]
    assert ended.task.status.state is S.CANCELED


async def test_errors_keep_their_type(client):
    with pytest.raises(errors.TaskNotFound):
        await client.get("no-such-task")
    with pytest.raises(errors.TaskNotFound):
        await anext(client.subscribe("no-such-task"))


async def test_tasks_cover_every_page(agent):
    async with Client(agent.url, token=TOKEN) as client:
        sent = await asyncio.gather(*(client.send("x", context_id="paged") for _ in range(51)))
        listed = [task.id async for task in client.tasks(context_id="paged", state="completed")]
    assert sorted(listed) == sorted(reply.task_id for reply in sent)
    async with Client(agent.url, token=TOKEN, version="0.3") as client:
        with pytest.raises(errors.UnsupportedOperation, match="ListTasks"):
            await anext(client.tasks())


async def test_a_card_must_be_signed_by_a_given_key(agent):
    stranger = {**Key().jwk, "kid": "sdk-key"}
    async with Client(agent.url, token=TOKEN, keys=[stranger]) as client:
        with pytest.raises(errors.BadCard, match="signature"):
            await client.send("hi")


async def remote_for(agent, http, form, settings=None, streaming=True, token=TOKEN, via=None):
    async with Client(agent.url, token=TOKEN) as client:
        card = await client.card()
    card.capabilities.streaming = streaming
    for interface in card.supported_interfaces if via else ():
        interface.url = re.sub(r"(?<=:)\d+", str(via), interface.url)
    credentials = bearer(token)
    return aclosing(Remote(card, http, settings or Settings(), credentials=credentials, **form))


def sending(text):
    return t.SendRequest(t.Message(t.new_id(), t.Role.USER, [t.Part(text=text)]))


async def test_polling_gives_what_a_stream_would(agent, http, form):
    async with await remote_for(agent, http, form, streaming=False) as remote:
        stream = remote.stream(operations.STREAM, sending("chunks 10 0.01"))
        events = [frame.event async for batch in stream for frame in batch]
    assert events[0].task
    assert streamed_text(events) == numbered(10)
    assert events[-1].status_update.status.state is S.COMPLETED


async def test_push_configs(agent, http, form):
    async with await remote_for(agent, http, form) as remote:
        task = (await remote.call(operations.SEND, sending("ask"))).task
        config = t.PushConfig("http://127.0.0.1/never-called", "hook", task.id)
        assert await remote.call(operations.CREATE_PUSH, config) == config
        assert await remote.call(operations.GET_PUSH, t.PushConfigRef(task.id, "hook")) == config


async def test_a_wrong_token_is_refused(agent, http, form):
    async with await remote_for(agent, http, form, token="wrong") as remote:
        with pytest.raises(errors.Unauthenticated):
            await remote.call(operations.SEND, sending("hi"))


async def test_a_response_is_bounded(agent, http, form):
    small = Settings(max_task_size=250, max_body=1)
    async with await remote_for(agent, http, form, small) as remote:
        with pytest.raises(errors.InvalidAgentResponse, match="max_task_size"):
            await remote.call(operations.SEND, sending("x" * 3000))


async def test_a_quiet_grpc_stream_lives(agent, http):
    settings = Settings(idle_timeout=1)
    async with await remote_for(agent, http, {"binding": "grpc"}, settings) as remote:
        stream = remote.stream(operations.STREAM, sending("chunks 1 1.3"))
        events = [frame.event async for batch in stream for frame in batch]
    assert streamed_text(events) == numbered(1)
    assert events[-1].status.state is S.COMPLETED


@asynccontextmanager
async def cutting_relay(address, marks):
    """A TCP relay that drops the connection just before each of `marks`, once."""

    async def pipe(reader, writer, marks=()):
        with suppress(OSError):
            while data := await reader.read(65536):
                if marks and (at := data.find(marks[0])) >= 0:
                    marks.pop(0)
                    writer.write(data[:at])
                    break
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", address.split(":")[-1])
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer, marks))

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()


async def test_a_cut_stream_still_gives_each_chunk_once(agent, http, form):
    opening = b"\x03" if form["binding"] == "GRPC" else b'"'  # What precedes a 3-byte text.
    marks = [opening + b"15 ", opening + b"27 "]
    async with (
        cutting_relay(agent.grpc if form["binding"] == "GRPC" else agent.url, marks) as port,
        await remote_for(agent, http, form, via=port) as remote,
    ):
        stream = remote.stream(operations.STREAM, sending("chunks 40 0.005"))
        events = [frame.event async for batch in stream for frame in batch]
    assert not marks
    assert streamed_text(events) == numbered(40)
    assert [e.status.state for e in events if e.status] == [S.SUBMITTED, S.WORKING, S.COMPLETED]
