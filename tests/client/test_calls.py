"""Unary calls: what goes on the wire, what is retried, and what is bounded."""

import asyncio
import gzip
import json
import time
import tracemalloc

import pytest

from moot.client.reply import Reply
from moot.client.transports.base import choose
from moot.protocol import errors
from moot.protocol import types as t
from moot.protocol.cards.model import Card, Interface
from moot.protocol.codec import convert, dumps, loads
from moot.protocol.extensions import DEDUPE
from moot.protocol.operations import GET_TASK
from tests.support.scripted import (
    card,
    dead_port,
    hang_up,
    respond,
    result,
    said,
    silence,
    snapshot,
    stream,
    task,
)

DONE = result(snapshot("COMPLETED", "done"))
GET = (GET_TASK, t.GetTaskRequest("t1", tenant="the-callers"))


def test_the_interface_is_the_first_that_fits_with_1_0_ahead():
    offered = convert(card("unused"), Card)
    offered.supported_interfaces = [
        Interface("wss://agent.example", "WEBSOCKET", "1.0"),
        Interface("http://agent.example:port", "JSONRPC", "1.0"),
        Interface("https://agent.example/old", "JSONRPC", "0.2.5"),
        Interface("https://agent.example/rest", "HTTP+JSON", "1.0"),
        Interface("agent.example:443", "GRPC", "1.0"),
    ]
    assert choose(offered, None, None, None).url.endswith("/rest")
    assert choose(offered, "jsonrpc", None, None).protocol_version == "0.3"
    assert choose(offered, None, "0.3", None).url.endswith("/old")
    with pytest.raises(errors.VersionNotSupported, match=r"no grpc 0\.3 interface.*GRPC 1\.0"):
        choose(offered, "grpc", "0.3", None)


@pytest.mark.parametrize("path", ["/rpc", "/rpc/", "/a%2Fb?code=1"])
@pytest.mark.parametrize("tenant", ["", "acme"])
async def test_url_version_and_tenant_come_from_the_card(play, path, tenant):
    agent = await play(result(task("WORKING")), path=path, tenant=tenant)
    await agent.remote.call(*GET, headers={"traceparent": "00-1", "a2a-version": "9"})
    (sent,) = agent.requests
    assert (sent.path, sent.body["params"].get("tenant", "")) == (path, tenant)
    assert (sent.headers["a2a-version"], sent.headers["traceparent"]) == ("1.0", "00-1")


async def test_rest_paths_follow_the_cards_url(play):
    agent = await play(respond(task("WORKING")), binding="HTTP+JSON", path="/x/?k=1", tenant="a")
    await agent.remote.call(GET_TASK, t.GetTaskRequest("b/../c", history_length=2))
    assert agent.requests[0].path == "/x/a/tasks/b%2F..%2Fc?k=1&historyLength=2"


async def test_a_0_2_agent_is_called_as_0_3(play):
    reply = {"kind": "message", "role": "agent", "parts": [{"kind": "text", "text": "hi"}]}
    agent = await play(result(reply), version="0.2.5")
    assert (await agent.send()).message.text == "hi"
    assert (agent.methods, agent.requests[0].headers["a2a-version"]) == (["message/send"], "0.3")


async def test_a_send_that_comes_back_unsettled_is_followed(play):
    steps = (result(snapshot("SUBMITTED")), hang_up, result(task("COMPLETED", "done")))
    agent = await play(*steps, retry=False)
    assert (await agent.send()).task.artifacts[0].text == "done"
    assert agent.methods == ["SendMessage", "GetTask", "GetTask"]


async def test_a_blocking_send_is_bounded_by_the_total_only(play):
    async def slow(peer):
        await asyncio.sleep(0.2)
        await DONE(peer)

    assert (await (await play(slow, idle_timeout=0.05)).send()).task
    with pytest.raises(errors.TimedOut, match=r"within 0\.1 s"):
        await (await play(silence, total_timeout=0.1)).send()
    with pytest.raises(errors.TimedOut, match="idle_timeout"):
        await (await play(silence, idle_timeout=0.05)).remote.call(*GET)


async def test_retry_after_is_honoured(play):
    agent = await play(respond(status=429, retry_after="0.3"), DONE)
    began = time.monotonic()
    assert (await agent.send()).task
    assert time.monotonic() - began >= 0.3
    for options in ({"retry": False}, {"reconnect_timeout": 5}):
        agent = await play(respond(status=429, retry_after="10"), **options)
        with pytest.raises(errors.Busy) as raised:
            await agent.send()
        assert (raised.value.retry_after, len(agent.requests)) == (10, 1)


@pytest.mark.parametrize("failure", [hang_up, respond(status=502, retry_after="0")])
async def test_only_what_cannot_run_twice_is_retried(play, failure):
    assert (await (await play(failure, DONE, extensions=[DEDUPE])).send()).task
    assert await (await play(failure, result(task("WORKING")))).remote.call(*GET)
    with pytest.raises(errors.Unavailable):
        await (await play(failure, DONE)).send()


@pytest.mark.parametrize(
    ("binding", "scheme"),
    [("JSONRPC", "http://"), *(("GRPC", each) for each in ("", "grpc://", "grpcs://", "https://"))],
)
async def test_a_dead_address_is_unreachable(play, binding, scheme):
    with dead_port() as port:
        agent = await play(url=f"{scheme}127.0.0.1:{port}", binding=binding, retry=False)
        for attempt in (agent.send, agent.stream):
            with pytest.raises(errors.Unreachable, match=f"127.0.0.1:{port}"):
                await attempt()


async def test_a_dead_address_is_not_retried_for_long(play):
    with dead_port() as port:
        agent = await play(url=f"http://user:secret@127.0.0.1:{port}/?key=secret")
        with pytest.raises(errors.Unreachable, match="connection refused") as raised:
            await agent.send()  # With all of reconnect_timeout, the total would run out first.
    assert "secret" not in str(raised.value)


async def test_a_task_is_polled_across_a_restart_once_the_agent_has_streamed(play, monkeypatch):
    monkeypatch.setattr("moot.client.retry._DEAD_ADDRESS", 0)
    agent = await play(stream(snapshot("AUTH_REQUIRED")), result(task("COMPLETED")))
    await agent.stream()
    transport = agent.remote._transport

    async def refuse_once(*_):
        del transport.call
        raise errors.Unreachable

    transport.call = refuse_once
    polled = await agent.remote.call(GET_TASK, t.GetTaskRequest("t1"))
    assert polled.status.state is t.TaskState.COMPLETED


async def test_after_a_send_may_have_run_no_error_says_that_it_did_not(play):
    agent = await play(hang_up, respond(status=429, retry_after="99"), extensions=[DEDUPE])
    with pytest.raises(errors.Unavailable):
        await agent.send()


async def test_a_redirect_is_followed_only_within_the_origin(play):
    agent = await play(respond(status=307, location="/rpc/"), DONE)
    assert (await agent.send()).task
    with dead_port() as port, pytest.raises(errors.InvalidAgentResponse, match="redirects"):
        await (await play(respond(status=307, location=f"http://127.0.0.1:{port}/"))).send()


async def test_what_is_not_a2a_is_an_a2a_error(play):
    async def not_http(peer):
        peer.writer.write(b"SSH-2.0\r\n\r\n")

    deep = b'{"result":' + b"[" * 5000 + b"]" * 5000 + b"}"
    odd = [respond(body) for body in (b"", b"<p>", b"\xff", b"[]", b"{}", b"7", deep)]
    odd += [respond(b"plain", content_encoding=name) for name in ("gzip", "br")]
    for step in (not_http, *odd):
        with pytest.raises(errors.InvalidAgentResponse):
            await (await play(step)).send()


@pytest.mark.parametrize("binding", ["JSONRPC", "GRPC"])
async def test_a_header_cannot_smuggle_another(play, binding):
    agent = await play(DONE, binding=binding)
    with pytest.raises(errors.InvalidRequest, match="header"):
        await agent.remote.call(*GET, headers={"traceparent": "a\r\nx-other: b"})


async def test_compressed_responses_are_read_and_bounded(play):
    text = "x" * 200_000
    raw = json.dumps({"result": snapshot("COMPLETED", text)}).encode()
    agent = await play(respond(gzip.compress(raw), content_encoding="gzip"))
    assert (await agent.send()).task.artifacts[0].text == text

    bomb = gzip.compress(bytes(30_000_000), 1)
    agent = await play(respond(bomb, content_encoding="gzip"), max_task_size=200_000, max_body=1)
    tracemalloc.start()
    try:
        with pytest.raises(errors.InvalidAgentResponse, match="max_task_size"):
            await agent.send()
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


ASKED = {"state": "TASK_STATE_INPUT_REQUIRED", "message": said("which?")}
ANSWERED = [said("which?"), said("red") | {"role": "ROLE_USER"}]


@pytest.mark.parametrize(
    ("document", "text"),
    [
        (task("COMPLETED", "a", "b", history=[said("bye")]), "ab"),
        (task("COMPLETED", history=[said("first"), said("last")]), "last"),
        (task("COMPLETED", history=ANSWERED), ""),
        (task("FAILED", "half", history=[said("why")]), "why"),
        (task("WORKING", "half", status=ASKED), "which?"),
    ],
)
def test_a_reply_finds_the_answer(document, text):
    reply = Reply.of(convert(document, t.Task), "agent")
    assert reply.text == text
    assert convert(loads(dumps(reply)), Reply) == reply
