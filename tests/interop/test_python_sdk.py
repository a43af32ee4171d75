"""The official Python client against real processes that ask for tokens."""

from contextlib import asynccontextmanager
from uuid import uuid4

import grpc
import httpx
import pytest
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, ClientFactory
from a2a.types import a2a_pb2 as pb
from a2a.utils.errors import A2AError, TaskNotFoundError
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier
from jwt import PyJWK

BINDINGS = ["JSONRPC", "HTTP+JSON", "GRPC"]
TEXT = "日本語 🙂 a\u2028b\x85c"


def verifier(way):
    keys = {key["kid"]: PyJWK(key) for key in way.jwks["keys"]}
    return create_signature_verifier(lambda kid, jku: keys[kid], ["ES256"])


@asynccontextmanager
async def connected(way, binding, *, streaming):
    async with httpx.AsyncClient(timeout=60) as http:
        card = await A2ACardResolver(http, way.url).get_agent_card(signature_verifier=verifier(way))
        config = ClientConfig(
            streaming=streaming,
            httpx_client=http,
            grpc_channel_factory=grpc.aio.insecure_channel,
            supported_protocol_bindings=[binding],
        )
        async with ClientFactory(config).create(card) as client:
            yield client


def holding(token):
    return ClientCallContext(service_parameters={"Authorization": f"Bearer {token}"})


def saying(text, **ids):
    message = pb.Message(message_id=str(uuid4()), role="ROLE_USER", parts=[{"text": text}], **ids)
    return pb.SendMessageRequest(message=message)


def result(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


async def test_the_card_verifies_until_its_scheme_is_altered(way):
    async with httpx.AsyncClient(timeout=60) as http:
        card = await A2ACardResolver(http, way.url).get_agent_card(signature_verifier=verifier(way))
    assert card.name == "Café"
    assert card.capabilities.extensions[-1].params["🙂"] == 0.000001
    card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Basic"
    with pytest.raises(InvalidSignaturesError):
        verifier(way)(card)


@pytest.mark.parametrize("binding", BINDINGS)
async def test_send_answer_get_and_list(way, binding):
    context = holding(way.token)
    async with connected(way, binding, streaming=False) as client:

        async def send(text, context=context, **ids):
            (only,) = [e async for e in client.send_message(saying(text, **ids), context=context)]
            return only.task

        asked = await send("ask")
        assert asked.status.state == pb.TASK_STATE_INPUT_REQUIRED
        done = await send(TEXT, task_id=asked.id, context_id=asked.context_id)
        assert (done.id, done.status.state) == (asked.id, pb.TASK_STATE_COMPLETED)
        stored = await client.get_task(pb.GetTaskRequest(id=done.id), context=context)
        assert result(done) == result(stored) == TEXT
        wanted = pb.ListTasksRequest(context_id=done.context_id)
        assert [t.id for t in (await client.list_tasks(wanted, context=context)).tasks] == [done.id]

        with pytest.raises(TaskNotFoundError):
            await client.get_task(pb.GetTaskRequest(id=done.id), context=holding(way.other))
        with pytest.raises(A2AError, match=r"401|UNAUTHENTICATED|token"):
            await send("hello", context=None)


@pytest.mark.parametrize("binding", BINDINGS)
async def test_stream_and_cancel(way, binding):
    context = holding(way.token)
    async with connected(way, binding, streaming=True) as client:
        events = [event async for event in client.send_message(saying(TEXT), context=context)]
        assert events[0].HasField("task")
        assert "".join(p.text for e in events for p in e.artifact_update.artifact.parts) == TEXT
        assert events[-1].status_update.status.state == pb.TASK_STATE_COMPLETED

        # The chunk must arrive while the task still runs, or there would be nothing to cancel.
        async for event in client.send_message(saying("wait 600"), context=context):
            if event.HasField("artifact_update"):
                request = pb.CancelTaskRequest(id=event.artifact_update.task_id)
                await client.cancel_task(request, context=context)
        assert event.status_update.status.state == pb.TASK_STATE_CANCELED
