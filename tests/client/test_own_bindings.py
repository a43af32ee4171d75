"""The client against Moot's own bindings: every operation, and resuming by position."""

from contextlib import aclosing

import pytest
from msgspec.structs import replace

from moot.client.remote import Remote
from moot.protocol import errors
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST, Capabilities, Extension, Interface
from moot.protocol.extensions import RESUME
from moot.settings import Settings
from tests.server.bindings import stub

MORE = [t.Part(text="more")]


@pytest.fixture(scope="module")
async def front():
    async with stub.serving() as served:
        yield served


@pytest.fixture(
    params=[(b, v) for b in (JSONRPC, REST, GRPC) for v in ("1.0", "0.3")], ids="-".join
)
async def remote(request, front, http):
    front.reset()
    binding, version = request.param
    url = {JSONRPC: f"{front.url}/rpc", REST: f"{front.url}/rest", GRPC: front.address}[binding]
    card = replace(
        stub.CARD,
        supported_interfaces=[Interface(url, binding, version)],
        capabilities=Capabilities(streaming=True, extensions=[Extension(RESUME)]),
    )
    async with aclosing(Remote(card, http, Settings(total_timeout=20))) as opened:
        yield opened


async def test_requests_arrive_as_they_were_made(front, remote):
    for operation, request in (
        (op.SEND, t.SendRequest(t.Message("m", t.Role.USER, MORE), t.SendConfiguration(["a/b"]))),
        (op.GET_TASK, t.GetTaskRequest("task-1", history_length=2)),
        (op.CANCEL, t.CancelRequest("task-1")),
        (op.CREATE_PUSH, t.PushConfig("http://127.0.0.1:1/hook", "a", "task-1")),
        (op.GET_PUSH, t.PushConfigRef("task-1", "a")),
        (op.LIST_PUSH, t.ListPushConfigsRequest("task-1")),
        (op.DELETE_PUSH, t.PushConfigRef("task-1", "a")),
        (op.EXTENDED_CARD, t.ExtendedCardRequest()),
    ):
        response = await remote.call(operation, request, headers={"a2a-extensions": "urn:x"})
        assert isinstance(response, operation.response)
        assert (front.request, front.call.extensions) == (request, ["urn:x"])
        assert front.call.version == remote.interface.protocol_version


async def test_a_stream_that_the_server_ends_early_is_resumed(front, remote):
    async def leave():
        front.script = None
        raise errors.Unavailable(retry_after=0)
        yield

    front.script = leave
    request = t.SendRequest(t.Message("m", t.Role.USER, MORE))
    frames = [frame async for batch in remote.stream(op.STREAM, request) for frame in batch]
    assert frames == [t.Frame(str(n), event) for n, event in enumerate(stub.events(MORE), 1)]
    assert front.request == t.SubscribeRequest("task-1")
    assert front.call.headers["last-event-id"] == "1"
