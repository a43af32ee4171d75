"""The spellings that readers take, and the exact forms that writers give."""

from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from moot import Client
from moot.protocol import errors as e
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST
from moot.protocol.codec import dumps, loads
from moot.protocol.wire import error_mapping, rest
from moot.protocol.wire.dialects import VERSIONS, dialect, parse_version, webhook_body
from tests.server.bindings.stub import events, task

CURRENT, OLD = dialect(JSONRPC, "1.0"), dialect(JSONRPC, "0.3")
KINDS = [
    kind
    for name, kind in vars(e).items()
    if isinstance(kind, type) and issubclass(kind, e.A2AError) and "code" in vars(kind)
]


def test_protojson_spellings():
    parts = [{"raw": "-_8", "media_type": "a/b", "text": None}, {"data": {"keep_me": None}}]
    message = {"message_id": "m", "role": 1, "parts": parts, "taskId": None, "new": 1}
    configuration = {"history_length": "2", "return_immediately": True}
    request = CURRENT.read_request(op.SEND, {"message": message, "configuration": configuration})
    expected = [t.Part(bytes=b"\xfb\xff", media_type="a/b"), t.Part(data={"keep_me": None})]
    assert request.message == t.Message("m", t.Role.USER, expected)
    assert request.configuration == t.SendConfiguration(history_length=2, return_immediately=True)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"messageId": None}, "message.messageId"),
        ({"role": "ROLE_UNSPECIFIED"}, "message.role"),
        ({"parts": [{}]}, "message.parts[0]"),
        ({"parts": [{"text": "a", "url": "b"}]}, "message.parts[0]"),
        ({"parts": [{"text": "a"}, {"raw": "!!"}]}, "message.parts[1].raw"),
        ({"metadata": []}, "message.metadata"),
    ],
)
def test_a_bad_request_names_its_field(change, field):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "a"}]} | change
    with pytest.raises(e.InvalidParams) as caught:
        CURRENT.read_request(op.SEND, {"message": message})
    assert caught.value.field == field


@pytest.mark.parametrize("wrong", ["robot", 99])
def test_a_bad_enum_lists_the_valid_values(wrong):
    message = {"messageId": "m", "role": wrong, "parts": [{"text": "a"}]}
    with pytest.raises(e.InvalidParams, match=r"message.role: .*use one of ROLE_USER, ROLE_AGENT$"):
        CURRENT.read_request(op.SEND, {"message": message})
    with pytest.raises(e.InvalidParams, match=r"status: .*use one of .*TASK_STATE_AUTH_REQUIRED$"):
        CURRENT.read_request(op.LIST_TASKS, {"status": wrong})


@pytest.mark.parametrize("length", [2**31, 1.5, "many", True])
def test_integers_are_int32(length):
    with pytest.raises(e.InvalidParams, match="historyLength"):
        CURRENT.read_request(op.GET_TASK, {"id": "a", "historyLength": length})


@pytest.mark.parametrize("wire", [CURRENT, OLD])
def test_a_sloppy_task_keeps_its_result(wire):
    payload = {
        "id": 7,
        "sessionId": "s",
        "status": {"state": "COMPLETED", "timestamp": "2030-01-02T03:04:05", "message": None},
        "artifacts": [{"parts": [{"type": "text", "text": "a"}, {}]}, {"parts": ["b"]}],
        "history": [{"role": "assistant", "parts": [{"text": "", "url": "u"}]}],
        "metadata": "",
    }
    read = wire.read_response(op.SEND, payload).task
    moment = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert (read.id, read.context_id) == ("7", "s")
    assert read.status == t.TaskStatus(t.TaskState.COMPLETED, None, moment)
    assert [artifact.text for artifact in read.artifacts] == ["a", "b"]
    assert len({artifact.artifact_id for artifact in read.artifacts}) == 2
    assert (read.history[0].role, read.history[0].parts) == (t.Role.AGENT, [t.Part(url="u")])
    assert wire.read_response(op.GET_TASK, payload) == read


@pytest.mark.parametrize(
    ("payload", "kind"),
    [
        ({"id": "a", "status": {"state": "working"}, "final": False}, "status_update"),
        ({"taskId": "a", "status": "working"}, "status_update"),
        ({"id": "a", "artifact": {"index": 0, "append": True, "parts": []}}, "artifact_update"),
        ({"role": "agent", "parts": [{"kind": "text", "text": "a"}]}, "message"),
        ({"task": {"id": "a", "status": {"state": "paused", "timestamp": "today"}}}, "task"),
    ],
)
def test_an_event_is_known_by_its_shape(payload, kind):
    assert getattr(OLD.read_response(op.STREAM, payload), kind)
    sent = OLD.read_response(op.SEND, payload)
    assert sent.task or sent.message


@pytest.mark.parametrize("payload", [None, {}, "done", {"ok": True}, {"task": {"id": "a"}}])
def test_a_response_with_nothing_in_it_is_refused(payload):
    with pytest.raises(e.InvalidAgentResponse):
        CURRENT.read_response(op.SEND, payload)


def test_only_a_settling_update_is_final():
    def final(state):
        update = t.StatusUpdate("a", "b", t.TaskStatus(state))
        return OLD.write_response(op.STREAM, t.Event(status_update=update))["final"]

    going = {t.TaskState.UNSPECIFIED, t.TaskState.SUBMITTED, t.TaskState.WORKING}
    assert {state for state in t.TaskState if not final(state)} == going


def test_old_rest_reads_file_bytes_encoded_once_or_twice():
    parts = [{"file": {"fileWithBytes": text}} for text in ("AP8=", "QVA4PQ==")]
    payload = {"message": {"messageId": "m", "role": "ROLE_USER", "content": parts}}
    request = dialect(REST, "0.3").read_request(op.SEND, payload)
    assert [part.bytes for part in request.message.parts] == [b"\x00\xff"] * 2


def test_grpc_sends_integers_past_a_double_as_decimal_strings():
    def trip(number):
        wire = dialect(GRPC, "1.0")
        written = wire.write_response(op.GET_TASK, task([t.Part(data=number)]))
        return repr(wire.read_response(op.GET_TASK, written).artifacts[0].parts[0].data)

    assert trip([3.0, 2**53, -(2**53), 2.0**60]) == repr([3, 2**53, -(2**53), 2.0**60])
    for number in (2**53 + 1, -(2**53) - 1, 2**60, 10**400):
        assert trip({"ids": [number]}) == repr({"ids": [str(number)]})
    with pytest.raises(e.InvalidAgentResponse, match=r"artifacts\.parts\.data"):
        trip(10**5000)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (rb"a\ud83d", "a�"),
        (rb"\uDE00\ud83d\ud83d\uDE00", "��😀"),
        (rb"\\ud83d\\\ud83d", "\\ud83d\\�"),
        (b"a\xf0\x9f", "a�"),
    ],
)
async def test_half_an_emoji_does_not_cost_another_agents_result(written, text):
    async def answer(request):
        body = b'{"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "%b"}]}}'
        if request.path.endswith(":stream"):
            return web.Response(body=b"data: " + body % written, content_type="text/event-stream")
        return web.Response(body=body % written, content_type="application/json")

    async def card(request):
        interface = {"url": url, "protocolBinding": REST, "protocolVersion": "1.0"}
        about = {"name": "other", "capabilities": {"streaming": True}}
        return web.json_response({**about, "supportedInterfaces": [interface]})

    app = web.Application()
    app.add_routes([web.get("/{path:.*}", card), web.post("/{path:.*}", answer)])
    async with TestServer(app) as server, Client(url := str(server.make_url(""))) as client:
        assert (await client.send("go")).text == text
        assert [event.message.text async for event in client.stream("go")] == [text]


def test_webhook_bodies():
    event = events([t.Part(text="a")])[-1]
    assert loads(webhook_body("1.0", event, task())).keys() == {"statusUpdate"}
    old = loads(webhook_body("0.3", event, task()))
    assert (old["kind"], old["status"]["state"]) == ("task", "completed")


def test_versions():
    assert [parse_version(text) for text in ("", "0.3.0", " 1.0.1")] == ["0.3", "0.3", "1.0"]
    for text in ("1.1", "0.30", "2.0", "latest"):
        with pytest.raises(e.VersionNotSupported):
            parse_version(text)


@pytest.mark.parametrize("task_id", ["", ".."])
def test_an_id_cannot_lead_to_another_path(task_id):
    with pytest.raises(e.InvalidParams):
        rest.to_http("1.0", op.GET_TASK, t.GetTaskRequest(task_id))


@pytest.mark.parametrize("kind", KINDS)
def test_every_error_survives_every_binding(kind):
    error = kind("why", field="a.b")
    if isinstance(error, e.Retryable):
        error.retry_after = 2.5
    code, message, details = error_mapping.to_grpc(error)
    bodies = [dumps(error_mapping.to_rest(error, version)) for version in VERSIONS]
    for read in (
        error_mapping.from_http(200, {}, {"error": error_mapping.to_jsonrpc(error)}),
        error_mapping.from_grpc(code, message, [(error_mapping.GRPC_DETAILS, details)]),
        *(error_mapping.from_http(status, {}, body) for body in bodies for status in (200, 500)),
    ):
        assert (type(read), str(read), vars(read)) == (kind, "why", vars(error))


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (error_mapping.from_http(200, {}, {"error": {"code": -32001}}), e.TaskNotFound),
        (error_mapping.from_http(200, {}, {"error": {"code": 17, "message": "odd"}}), e.A2AError),
        (error_mapping.from_http(404, {}, b'{"message": "Task not found"}'), e.TaskNotFound),
        (error_mapping.from_http(404, {}, b'{"detail": "Not Found"}'), e.NotFound),
        (error_mapping.from_http(400, {}, {"type": "TaskNotCancelableError"}), e.TaskNotCancelable),
        (error_mapping.from_http(401, {}, {"error": {"code": -32603}}), e.Unauthenticated),
        (error_mapping.from_http(401, {}, {"error": {"code": -32600}}), e.Unauthenticated),
        (error_mapping.from_http(429, {}, {"error": {"code": -32004}}), e.Busy),
        (error_mapping.from_http(502, {}, b"<html>Bad gateway</html>"), e.Unavailable),
        (
            error_mapping.from_grpc("UNIMPLEMENTED", "TaskNotCancelableError: no"),
            e.TaskNotCancelable,
        ),
        (
            error_mapping.from_grpc("RESOURCE_EXHAUSTED", "Received message larger than max"),
            e.TooLarge,
        ),
        (error_mapping.from_grpc("DEADLINE_EXCEEDED", None), e.TimedOut),
    ],
)
def test_other_vendors_errors(read, kind):
    assert type(read) is kind
    assert "<html>" not in str(read)


@pytest.mark.parametrize(
    ("header", "wait"), [("7", 7), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", 1), ("inf", 3600)]
)
def test_retry_after(header, wait):
    assert error_mapping.from_http(429, {"retry-after": header}, b"").retry_after == wait
