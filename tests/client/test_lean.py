"""The gateway's own HTTP client, against a server that answers with given bytes."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager, closing, suppress

import pytest

from moot.client.retry import ConnectionLost
from moot.client.transports.lean import LeanTransport
from moot.client.transports.lean_http import Connections
from moot.client.transports.pool import open_http
from moot.protocol import types as t
from moot.protocol.cards.model import JSONRPC, Interface
from moot.protocol.errors import A2AError, Busy, InvalidAgentResponse, TimedOut, Unreachable
from moot.protocol.operations import GET_TASK
from moot.settings import Limits
from tests.support.scripted import dead_port, task

CLOSE = None
LIMITS = Limits(idle_timeout=0.3, max_task_size=500_000, max_body=1000)


def body(text="done"):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "result": task("COMPLETED", text)}).encode()


def response(content, *headers, status=200):
    head = [f"HTTP/1.1 {status} X", f"content-length: {len(content)}", *headers, "", ""]
    return "\r\n".join(head).encode() + content


@asynccontextmanager
async def calling(url):
    async with open_http(LIMITS) as http:
        with closing(Connections(None, 5)) as connections:
            transport = LeanTransport(Interface(url, JSONRPC, "1.0"), http, LIMITS, connections)

            async def get(**headers):
                got = await transport.call(GET_TASK, t.GetTaskRequest("t"), headers)
                return got.artifacts[0].text

            yield get


@asynccontextmanager
async def answering(*answers):
    """Each request takes the next answer, which is a list of pieces to write."""
    left, writers = list(answers), []

    async def handle(reader, writer):
        writers.append(writer)
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await reader.readexactly(int(head.lower().split(b"length: ")[1].split()[0]))
                for piece in left.pop(0):
                    if piece is CLOSE:
                        return
                    writer.write(piece)
                    await asyncio.sleep(0)

    with closing(await asyncio.start_server(handle, "127.0.0.1", 0)) as server:
        async with calling(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/rpc") as get:
            yield get, writers


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    ("pieces", "text", "connections"),
    [
        ([response(body())], "done", 1),
        ([bytes([byte]) for byte in response(body())], "done", 1),
        ([response(body("x" * 66_000))], "x" * 66_000, 1),
        ([response(body("x" * 400_000))], "x" * 400_000, 1),
        ([CHUNKED, b"%x\r\n%s\r\n" % (len(body()), body()), b"0\r\n\r\n"], "done", 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n", response(body())], "done", 1),
        ([response(gzip.compress(body()), "Content-Encoding: gzip")], "done", 1),
        ([response(body(), "Connection: close")], "done", 2),
        ([b"HTTP/1.0 200 OK\r\n\r\n", body(), CLOSE], "done", 2),
        ([response(body()) + response(body("unasked"))], "done", 2),
    ],
    ids=lambda value: "" if isinstance(value, list | str) else None,
)
async def test_a_response_is_read_in_any_form_and_never_taken_for_the_next(
    pieces, text, connections
):
    async with answering(pieces, [response(body("next"))]) as (get, opened):
        assert (await get(), await get(), len(opened)) == (text, "next", connections)


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([CLOSE], ConnectionLost),
        ([response(body())[:-5], CLOSE], ConnectionLost),
        ([response(body("x" * 400_000))[:-5], CLOSE], ConnectionLost),
        ([CHUNKED, b"2\r\n{}\r\n", CLOSE], ConnectionLost),
        ([], TimedOut),
        ([response(body())[:-5]], TimedOut),
        ([b"SSH-2.0-OpenSSH\r\n"], InvalidAgentResponse),
        ([b"HTTP/1.1 200 OK\r\nx: " + b"y" * 70_000], InvalidAgentResponse),
        ([response(body("x" * 600_000))], InvalidAgentResponse),
        ([CHUNKED, b"%x\r\n%s" % (10**6, b"x" * 10**6)], InvalidAgentResponse),
        ([response(b"", "location: http://127.0.0.1/", status=302)], InvalidAgentResponse),
        ([response(b"", "Retry-After: 7", status=429)], Busy),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
async def test_a_failure_has_its_error_and_spoils_no_later_call(pieces, error):
    async with answering(pieces, [response(body("next"))]) as (get, _):
        with pytest.raises(error):
            await get()
        assert await get() == "next"


async def test_the_answer_to_a_cancelled_call_goes_to_nobody():
    async with answering([], [response(body("next"))]) as (get, opened):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(get(), 0.1)
        opened[0].write(response(body("late")))
        assert await get() == "next"


async def test_nothing_is_sent_to_a_closed_port_or_with_a_header_of_two_lines():
    with dead_port() as port:
        async with calling(f"http://127.0.0.1:{port}") as get:
            with pytest.raises(Unreachable, match="connection refused"):
                await get()
            with pytest.raises(A2AError, match="header"):
                await get(a="b\r\nauthorization: other")
