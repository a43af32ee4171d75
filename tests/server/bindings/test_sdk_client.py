"""The official client against all six wire forms."""

import pytest
from a2a.client.transports.grpc import GrpcTransport
from a2a.client.transports.jsonrpc import JsonRpcTransport
from a2a.client.transports.rest import RestTransport
from a2a.compat.v0_3.grpc_transport import CompatGrpcTransport
from a2a.compat.v0_3.jsonrpc_transport import CompatJsonRpcTransport
from a2a.compat.v0_3.rest_transport import CompatRestTransport
from a2a.types import a2a_pb2 as pb
from a2a.utils import errors as sdk_errors
from google.protobuf.json_format import MessageToDict, ParseDict

from moot.protocol import errors
from moot.protocol import types as t
from tests.server.bindings.stub import NOW

FORMS = [(binding, version) for version in ("1.0", "0.3") for binding in ("rpc", "rest", "grpc")]
PARTS = [
    {"text": "日本語 🙂 \u2028\x85\r\n", "metadata": {"n": 1}},
    {"data": {"data": [1, 2.5, None, {}], "snake_case": True}},
    {"data": [1, "two"]},
    {"raw": "AP/+gA==", "filename": "a.bin", "mediaType": "application/octet-stream"},
    {"url": "https://example.com/a.txt"},
]


@pytest.fixture(params=FORMS, ids="-".join)
def form(request):
    return request.param


@pytest.fixture
def sdk(pipeline, form):
    binding, version = form
    card = pb.AgentCard(capabilities={"extended_agent_card": True})
    if binding == "grpc":
        return (GrpcTransport if version == "1.0" else CompatGrpcTransport)(pipeline.channel, card)
    kinds = {
        "rpc": (JsonRpcTransport, CompatJsonRpcTransport),
        "rest": (RestTransport, CompatRestTransport),
    }
    return kinds[binding][version == "0.3"](pipeline.http, card, f"{pipeline.url}/{binding}")


def send_request(**configuration):
    message = {"messageId": "m1", "role": "ROLE_USER", "parts": PARTS, "contextId": "c"}
    return ParseDict({"message": message, "configuration": configuration}, pb.SendMessageRequest())


async def test_send_keeps_every_kind_of_part(pipeline, form, sdk):
    response = await sdk.send_message(send_request())
    assert MessageToDict(response.task.artifacts[0])["parts"] == PARTS
    assert response.task.status.timestamp.ToMilliseconds() == round(NOW.timestamp() * 1000)
    assert pipeline.call.version == form[1]
    parts = pipeline.request.message.parts
    assert (parts[2].data, parts[3].bytes) == ([1, "two"], b"\x00\xff\xfe\x80")
    assert not pipeline.request.configuration.return_immediately


async def test_configuration_arrives(pipeline, sdk):
    webhook = {"url": "http://127.0.0.1:1/", "authentication": {"scheme": "A", "credentials": "b"}}
    await sdk.send_message(
        send_request(returnImmediately=True, historyLength=2, taskPushNotificationConfig=webhook)
    )
    config = t.PushConfig("http://127.0.0.1:1/", authentication=t.PushAuthentication("A", "b"))
    assert pipeline.request.configuration == t.SendConfiguration([], config, 2, True)


async def test_stream_and_subscribe(pipeline, sdk):
    seen = [event async for event in sdk.send_message_streaming(send_request())]
    kinds = [event.WhichOneof("payload") for event in seen]
    assert kinds == ["task", "artifact_update", "status_update"]
    assert MessageToDict(seen[1].artifact_update.artifact)["parts"] == PARTS
    assert seen[2].status_update.status.state == pb.TASK_STATE_COMPLETED
    assert len([event async for event in sdk.subscribe(pb.SubscribeToTaskRequest(id="a"))]) == 3
    assert pipeline.request == t.SubscribeRequest("a")


async def test_get_and_cancel(pipeline, sdk):
    task = await sdk.get_task(pb.GetTaskRequest(id="urn:é 1", history_length=3))
    assert (task.id, task.status.state) == ("urn:é 1", pb.TASK_STATE_CANCELED)
    assert pipeline.request == t.GetTaskRequest("urn:é 1", 3)
    assert (await sdk.cancel_task(pb.CancelTaskRequest(id="a"))).id == "a"


@pytest.mark.parametrize("form", FORMS[:3], ids="-".join)
async def test_list_with_a_tenant(pipeline, sdk):
    request = pb.ListTasksRequest(
        tenant="x", status="TASK_STATE_FAILED", page_size=1, include_artifacts=True
    )
    request.status_timestamp_after.FromDatetime(NOW)
    page = await sdk.list_tasks(request)
    assert (len(page.tasks), page.next_page_token, page.total_size) == (1, "next", 2)
    assert pipeline.request == t.ListTasksRequest(
        "", t.TaskState.FAILED, 1, "", None, NOW, True, "x"
    )


async def test_push_configs(pipeline, sdk):
    config = pb.TaskPushNotificationConfig(task_id="a", id="b", url="http://127.0.0.1:1", token="t")
    assert await sdk.create_task_push_notification_config(config) == config
    request = pb.GetTaskPushNotificationConfigRequest(task_id="a", id="b")
    found = await sdk.get_task_push_notification_config(request)
    assert (found.task_id, found.id) == ("a", "b")
    request = pb.ListTaskPushNotificationConfigsRequest(task_id="c")
    page = await sdk.list_task_push_notification_configs(request)
    assert [each.task_id for each in page.configs] == ["c"]
    request = pb.DeleteTaskPushNotificationConfigRequest(task_id="d", id="e")
    await sdk.delete_task_push_notification_config(request)
    assert pipeline.request == t.PushConfigRef("d", "e")


async def test_extended_card(sdk):
    card = await sdk.get_extended_agent_card(pb.GetExtendedAgentCardRequest())
    assert (card.name, card.skills[0].id) == ("stub", "echo")
    assert card.security_schemes["bearer"].http_auth_security_scheme.scheme == "bearer"
    assert card.security_requirements[0].schemes["bearer"].list == ["call"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (errors.TaskNotFound, sdk_errors.TaskNotFoundError),
        (errors.TaskNotCancelable, sdk_errors.TaskNotCancelableError),
        (errors.UnsupportedOperation, sdk_errors.UnsupportedOperationError),
        (errors.InvalidParams, sdk_errors.InvalidParamsError),
    ],
)
async def test_errors_keep_their_type(pipeline, sdk, ours, theirs):
    pipeline.failure = ours("the reason")
    with pytest.raises(theirs, match="the reason"):
        await sdk.get_task(pb.GetTaskRequest(id="a"))
    with pytest.raises(theirs, match="the reason"):
        await anext(sdk.subscribe(pb.SubscribeToTaskRequest(id="a")))


async def test_an_error_in_mid_stream_is_raised(pipeline, sdk):
    async def script():
        raise errors.Unavailable("shutting down")
        yield

    pipeline.script = script
    stream = sdk.send_message_streaming(send_request())
    assert (await anext(stream)).HasField("task")
    with pytest.raises(sdk_errors.A2AError, match="shutting down"):
        await anext(stream)
