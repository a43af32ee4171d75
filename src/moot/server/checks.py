"""Checks what every request must satisfy, whichever binding and version it came by."""

from typing import Any

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import invalid
from moot.protocol.errors import (
    ExtensionRequired,
    Forbidden,
    PushNotSupported,
    UnsupportedOperation,
)
from moot.protocol.extensions import TRANSCRIPT
from moot.server.service import CallContext

_MOST_REFERENCES = 100
_LARGEST_PAGE = 100
# An agent whose proof has ended must still be able to follow and cancel the tasks that it opened.
_WINDING_UP = t.GetTaskRequest, t.ListTasksRequest, t.SubscribeRequest, t.CancelRequest


def check_request(call: CallContext, request: Any, longest: int) -> None:
    """Raise InvalidParams, naming the field, or Forbidden at what this caller may not send."""
    if call.proof.lapse and not isinstance(request, _WINDING_UP):
        raise Forbidden(call.proof.lapse)
    match request:
        case t.SendRequest(message=message, configuration=configuration):
            _check_id("message.messageId", message.message_id, longest, required=True)
            _check_id("message.taskId", message.task_id, longest)
            _check_id("message.contextId", message.context_id, longest)
            _check_speakers(call, request)
            if not message.parts:
                raise invalid("message.parts", "at least one part is required")
            if len(message.reference_task_ids) > _MOST_REFERENCES:
                raise invalid("message.referenceTaskIds", f"at most {_MOST_REFERENCES} are allowed")
            for task_id in message.reference_task_ids:
                _check_id("message.referenceTaskIds", task_id, longest)
            if configuration is not None:
                _check_length("configuration.historyLength", configuration.history_length)
                if push := configuration.task_push_notification_config:
                    _check_id("configuration.taskPushNotificationConfig.id", push.id, longest)
        case t.GetTaskRequest() | t.CancelRequest() | t.SubscribeRequest():
            _check_id("id", request.id, longest, required=True)
        case t.ListTasksRequest(page_size=size):
            _check_id("contextId", request.context_id, longest)
            if size is not None and not 1 <= size <= _LARGEST_PAGE:
                raise invalid("pageSize", f"it must be from 1 to {_LARGEST_PAGE}")
        case t.PushConfig() | t.PushConfigRef():
            _check_id("taskId", request.task_id, longest, required=True)
            named = isinstance(request, t.PushConfigRef) and call.version == "1.0"
            _check_id("id", request.id, longest, required=named)
        case t.ListPushConfigsRequest():
            _check_id("taskId", request.task_id, longest, required=True)
    _check_length("historyLength", getattr(request, "history_length", None))


def check_capabilities(
    call: CallContext, operation: op.Operation, request: Any, card: Card
) -> None:
    """Hold the request to what the card declares (specification 3.3.4)."""
    able = card.capabilities
    configuration = getattr(request, "configuration", None)
    pushes = configuration is not None and configuration.task_push_notification_config is not None
    if (pushes or operation in op.PUSH_OPERATIONS) and not able.push_notifications:
        raise PushNotSupported
    if operation is op.EXTENDED_CARD and not able.extended_agent_card:
        raise UnsupportedOperation("This agent has no extended card")
    asked = call.extensions
    if asked:
        call.activated = tuple(each.uri for each in able.extensions if each.uri in asked)
    if isinstance(request, t.SendRequest):
        for extension in able.extensions:
            if extension.required and extension.uri not in asked:
                raise ExtensionRequired(f"Name {extension.uri} in A2A-Extensions: it is required")


def _check_speakers(call: CallContext, request: t.SendRequest) -> None:
    """Keep a user from putting words in an agent's mouth, by a transcript or by a role.

    The gateway runs this check on what it is sent, and its router adds a transcript only
    afterwards. So one in a forwarded request is the router's or an agent's.
    """
    is_trusted = call.caller.is_agent or call.proof.forwarded or call.has_checked_transcript
    if request.metadata.get(TRANSCRIPT) is not None and not is_trusted:
        raise Forbidden(
            f"Only the gateway's router and the mesh's agents may send {TRANSCRIPT}; "
            "to go on with a conversation, send its contextId"
        )
    if not call.caller.is_agent:  # It is no error, as some SDKs' helpers default to ROLE_AGENT.
        request.message.role = t.Role.USER


def _check_id(field: str, value: str, longest: int, *, required: bool = False) -> None:
    if not value:
        if required:
            raise invalid(field, "this field is required")
    elif len(value) > longest or not value.isprintable():
        raise invalid(field, f"an id may have up to {longest} printable characters")


def _check_length(field: str, length: int | None) -> None:
    if length is not None and length < 0:
        raise invalid(field, "it cannot be negative")
