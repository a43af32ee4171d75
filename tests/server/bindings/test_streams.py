"""How streams end, on every binding."""

import asyncio

import grpc
import httpx
import pytest
from sse_starlette.sse import AppStatus

from moot.protocol import errors as e
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC
from moot.protocol.codec import loads
from moot.protocol.wire import error_mapping, protobuf
from moot.protocol.wire.dialects import VERSIONS, dialect
from tests.server.bindings.stub import chunk, events, serving

SUBSCRIBE = {"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": {"id": "a"}}


@pytest.fixture(scope="module")
async def served():
    async with serving(keep_alive=0.02) as pipeline:
        yield pipeline


@pytest.fixture(params=["/rpc", "/rest/tasks/a:subscribe"])
def subscribe(request):
    return lambda pipeline: pipeline.http.stream("POST", request.param, json=SUBSCRIBE)


def grpc_subscribe(pipeline, version="1.0"):
    wire = dialect(GRPC, version)
    method = pipeline.channel.unary_stream(protobuf.method_path(version, wire.names[op.SUBSCRIBE]))
    return method(wire.write_request(op.SUBSCRIBE, t.SubscribeRequest("a")))


async def forever():
    await asyncio.Future()
    yield


async def flood():
    for _ in range(1000):
        yield [t.Frame("", chunk(t.Part(text="x" * 200_000)))]


async def test_events_have_ids_and_one_line_each(pipeline, subscribe):
    async def script():
        yield [t.Frame("9\ndata: 1", chunk(t.Part(text="日\u2028\x85\u2029\n")))]

    pipeline.script = script
    async with subscribe(pipeline) as response:
        lines = (await response.aread()).decode().splitlines()
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [line for line in lines if line.startswith("id")] == ["id: 1", "id: 2", "id: 3"]
    data = [loads(line[5:]) for line in lines if line.startswith("data:")]
    update = data[1].get("result", data[1])["artifactUpdate"]
    assert (len(data), update["artifact"]["parts"]) == (4, [{"text": "日\u2028\x85\u2029\n"}])


async def test_an_idle_stream_is_kept_alive_through_sigterm(pipeline, subscribe, monkeypatch):
    monkeypatch.setattr(AppStatus, "should_exit", True)  # What the library's signal handler sets.
    pipeline.script = forever
    async with subscribe(pipeline) as response:
        lines, pings = response.aiter_lines(), 0
        while pings < 2:
            pings += await anext(lines) == ": ping"
        assert not pipeline.closed.is_set()
    await pipeline.closed.wait()


async def test_an_error_is_the_last_event(pipeline, subscribe):
    async def script():
        raise e.Unavailable("shutting down", retry_after=2)
        yield

    pipeline.script = script
    async with subscribe(pipeline) as response:
        last = (await response.aread()).rpartition(b"data: ")[2].splitlines()[0]
    error = error_mapping.from_http(200, {}, last)
    assert (type(error), error.retry_after) == (e.Unavailable, 2)


async def test_a_stream_cancelled_from_within_gets_no_clean_end(pipeline, subscribe):
    async def script():
        raise asyncio.CancelledError
        yield

    pipeline.script = script
    async with subscribe(pipeline) as response:
        with pytest.raises(httpx.TransportError):
            await response.aread()


async def test_a_stalled_reader_gets_no_clean_end(subscribe):
    async with serving(stall_timeout=0.1) as pipeline:
        pipeline.script = flood
        async with subscribe(pipeline) as response:
            await pipeline.closed.wait()
            with pytest.raises(httpx.TransportError):
                await response.aread()


@pytest.mark.parametrize("version", VERSIONS)
async def test_grpc_positions_travel_in_metadata(pipeline, version):
    read = dialect(GRPC, version).read_response
    seen = [read(op.SUBSCRIBE, data) async for data in grpc_subscribe(pipeline, version)]
    expected = [(str(n), event) for n, event in enumerate(events([t.Part(text="more")]), 1)]
    assert [protobuf.take_position(event) for event in seen] == expected


async def test_a_cancelled_grpc_call_closes_the_stream(pipeline):
    pipeline.script = forever
    call = grpc_subscribe(pipeline)
    await call.read()
    call.cancel()
    await pipeline.closed.wait()


async def test_a_stalled_grpc_reader_gets_no_clean_end():
    async with serving(stall_timeout=0.1) as pipeline:
        pipeline.script = flood
        call = grpc_subscribe(pipeline)
        await pipeline.closed.wait()
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            async for _ in call:
                pass
    assert isinstance(error_mapping.from_grpc(caught.value.code().name, ""), e.Retryable)
