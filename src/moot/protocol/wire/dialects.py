"""Defines the six wire forms, which are two versions of A2A on three bindings."""

import re
from functools import cache
from typing import Any

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST
from moot.protocol.cards.reader import read_card
from moot.protocol.cards.v03 import to_v03
from moot.protocol.codec import convert, dumps, invalid_response
from moot.protocol.errors import BadCard, InvalidParams, VersionNotSupported
from moot.protocol.operations import Dialect, Operation
from moot.protocol.wire import quirks, v03_reading
from moot.protocol.wire.reading import Reader, Repairs
from moot.protocol.wire.v03_writing import ProtoForm, SchemaForm

VERSIONS = ("1.0", "0.3")

_VERSION = re.compile(r"(1\.0|0\.3)(\.\d+)?")
_NAMES = {operation: operation.name for operation in op.OPERATIONS}
_JSONRPC_03 = {
    op.SEND: "message/send",
    op.STREAM: "message/stream",
    op.GET_TASK: "tasks/get",
    op.CANCEL: "tasks/cancel",
    op.SUBSCRIBE: "tasks/resubscribe",
    op.CREATE_PUSH: "tasks/pushNotificationConfig/set",
    op.GET_PUSH: "tasks/pushNotificationConfig/get",
    op.LIST_PUSH: "tasks/pushNotificationConfig/list",
    op.DELETE_PUSH: "tasks/pushNotificationConfig/delete",
    op.EXTENDED_CARD: "agent/getAuthenticatedExtendedCard",
}
_PROTO_03 = {operation: operation.name for operation in _JSONRPC_03} | {
    op.SUBSCRIBE: "TaskSubscription",
    op.LIST_PUSH: "ListTaskPushNotificationConfig",
    op.EXTENDED_CARD: "GetAgentCard",
}
_LISTS = {op.LIST_PUSH: "configs", op.LIST_TASKS: "tasks"}
_NO_EVENT = t.Event()


class _Json:
    """1.0 as JSON, which is the data model's own form."""

    def __init__(self, names: dict[Operation, str], requests: Reader, older: Repairs) -> None:
        self.names = names
        self._requests = requests
        # Agents that claim 1.0 often answer in 0.3's words, so every dialect reads those.
        self._responses = Reader(older, quirks.REPAIRS)

    def read_request(self, operation: Operation, payload: Any) -> Any:
        return self._requests.read(operation.request, {} if payload is None else payload)

    def write_request(self, operation: Operation, request: Any) -> Any:
        return request

    def read_response(self, operation: Operation, payload: Any) -> Any:
        try:
            return self._read_response(operation, payload)
        except (InvalidParams, BadCard) as error:
            raise invalid_response(error) from None

    def _read_response(self, operation: Operation, payload: Any) -> Any:
        if operation is op.DELETE_PUSH:
            return t.Empty()
        if operation is op.EXTENDED_CARD:
            if not isinstance(payload, dict):
                raise BadCard("the card is not a JSON object")
            return read_card(payload)[0]
        if isinstance(payload, list) and operation in _LISTS:
            payload = {_LISTS[operation]: payload}
        response: Any = self._responses.read(operation.response, payload)
        if response == _NO_EVENT:
            raise InvalidParams("it holds no task, message or update")
        return quirks.as_task(response) if operation is op.SEND else response

    def write_response(self, operation: Operation, response: Any) -> Any:
        return response


class _Json03(_Json):
    def __init__(self, names: dict[Operation, str], repairs: Repairs, form: SchemaForm) -> None:
        super().__init__(names, Reader(v03_reading.REQUEST_CHECKS, repairs), repairs)
        self._form = form

    def write_request(self, operation: Operation, request: Any) -> Any:
        return self._form.request(request)

    def write_response(self, operation: Operation, response: Any) -> Any:
        return to_v03(response) if operation is op.EXTENDED_CARD else self._form.response(response)


class _Exact(_Json):
    """For what Moot's own services answer, which needs no repair and so costs less to read."""

    def _read_response(self, operation: Operation, payload: Any) -> Any:
        if operation.response is t.Event and (event := convert(payload, t.Event)) != _NO_EVENT:
            return event
        return super()._read_response(operation, payload)


@cache
def exact_dialect() -> Dialect:
    return _Exact(_NAMES, Reader(), v03_reading.REPAIRS)


@cache
def dialect(binding: str, version: str) -> Dialect:
    if binding == GRPC:
        # Importing protobuf takes a while, and most callers never need it.
        from moot.protocol.wire.protobuf import ProtobufDialect

        return ProtobufDialect(version, dialect(REST, version))
    if version == "1.0":
        return _Json(_NAMES, Reader(), v03_reading.REPAIRS)
    if binding == JSONRPC:
        return _Json03(_JSONRPC_03, v03_reading.REPAIRS, SchemaForm())
    return _Json03(_PROTO_03, v03_reading.PROTO_REPAIRS, ProtoForm())


def parse_version(text: str) -> str:
    """The version that an A2A-Version value asks for. A patch number plays no part (3.6)."""
    if text in VERSIONS:
        return text
    if found := _VERSION.fullmatch(text.strip() or "0.3"):
        return found[1]
    raise VersionNotSupported(f"A2A version {text[:40]!r} is not supported; use 1.0 or 0.3")


def webhook_body(version: str, event: t.Event, task: t.Task) -> bytes:
    """What a push notification carries: in 1.0 the event, in 0.3 the task as that event left it."""
    return dumps(event if version == "1.0" else SchemaForm().task(task))
