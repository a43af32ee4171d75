"""Loads the gRPC descriptors, and defines a dialect that wraps REST's in protobuf.

The descriptors live in a private pool, so that another A2A library can load in the same process.
"""

from datetime import datetime
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from msgspec import Struct, to_builtins
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import check_depth, invalid_response
from moot.protocol.errors import InvalidParams, ParseError
from moot.protocol.extensions import RESUME
from moot.protocol.operations import EXTENDED_CARD, Dialect, Operation
from moot.protocol.wire.protojson import from_json, to_json
from moot.protocol.wire.reading import Json, rename

SERVICES = {"1.0": "lf.a2a.v1.A2AService", "0.3": "a2a.v1.A2AService"}


def load_pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    compiled = (files("moot.protocol.wire") / "a2a.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


POOL = load_pool()


class ProtobufDialect:
    """Reads and writes serialized messages."""

    def __init__(self, version: str, json: Dialect) -> None:
        self.names = json.names
        self._json = json
        self._old = version == "0.3"
        methods = POOL.FindServiceByName(SERVICES[version]).methods_by_name
        build = message_factory.GetMessageClass
        self._requests = {op: build(methods[name].input_type) for op, name in self.names.items()}
        self._responses = {op: build(methods[name].output_type) for op, name in self.names.items()}

    def tenant(self, operation: Operation, payload: bytes) -> str:
        """Whom a request is for, without the cost of reading it. Empty if it cannot be read."""
        try:
            return getattr(self._requests[operation].FromString(payload), "tenant", "")
        except DecodeError:
            return ""

    def read_request(self, operation: Operation, payload: Any, max_depth: int = 64) -> Any:
        value = _decode(self._requests[operation], payload)
        check_depth(value, max_depth)
        return self._json.read_request(operation, value)

    def write_request(self, operation: Operation, request: Any) -> bytes:
        return _encode(self._requests[operation], self._json.write_request(operation, request))

    def read_response(self, operation: Operation, payload: Any) -> Any:
        try:
            value = _decode(self._responses[operation], payload)
        except (InvalidParams, ParseError) as error:
            raise invalid_response(error) from None
        if self._old and operation is EXTENDED_CARD:
            for holder in (value, *value.get("skills", ())):
                rename(holder, security="securityRequirements")
        return self._json.read_response(operation, value)

    def write_response(self, operation: Operation, response: Any) -> bytes:
        value = self._json.write_response(operation, response)
        if self._old and operation is EXTENDED_CARD:
            value = _with_proto_security(value, response)
        try:
            return _encode(self._responses[operation], value)
        except InvalidParams as error:
            raise invalid_response(error) from None


def _decode(kind: Any, payload: bytes) -> Json:
    try:
        return to_json(kind.FromString(payload))
    except DecodeError:
        raise ParseError(
            f"Invalid {kind.DESCRIPTOR.name}: it is malformed, is nested too deeply for protobuf, "
            "or holds text that is not valid UTF-8"
        ) from None


def _encode(kind: Any, value: Any) -> bytes:
    if isinstance(value, Struct):
        value = to_builtins(value, builtin_types=(bytes, datetime), str_keys=True)
    encoded: bytes = from_json(kind, value).SerializeToString()
    return encoded


def _with_proto_security(old: Json, card: Card) -> Json:
    """In a 0.3 card, security has OpenAPI's shape as JSON but 1.0's shape as protobuf."""
    skills = [
        written | {"security": skill.security_requirements}
        for written, skill in zip(old["skills"], card.skills, strict=True)
    ]
    security = {"securitySchemes": card.security_schemes, "security": card.security_requirements}
    return old | security | {"skills": skills}


def method_path(version: str, name: str) -> str:
    return f"/{SERVICES[version]}/{name}"


def with_position(frame: t.Frame) -> t.Event:
    """gRPC has no event ids, so a frame's position travels in its event's metadata."""
    if not frame.position:
        return frame.event
    name, payload = _payload(frame.event)
    marked = replace(payload, metadata=payload.metadata | {RESUME: frame.position})
    return t.Event(**{name: marked})


def take_position(event: t.Event) -> t.Frame:
    """Undo `with_position`, changing the event."""
    position = _payload(event)[1].metadata.pop(RESUME, "")
    return t.Frame(position if isinstance(position, str) else "", event)


def _payload(event: t.Event) -> tuple[str, Any]:
    return next((name, held) for name in event.__struct_fields__ if (held := getattr(event, name)))
