"""Chooses one of a card's interfaces, and defines what every transport offers."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from moot.client.credentials import UrlOrigin
from moot.protocol.cards.model import GRPC, JSONRPC, REST, Card, Interface
from moot.protocol.errors import (
    InvalidAgentResponse,
    InvalidRequest,
    UnsupportedOperation,
    VersionNotSupported,
)
from moot.protocol.operations import CANCEL, Dialect, Operation
from moot.protocol.types import Stream, Task, TaskState, TaskStatus
from moot.settings import Limits

_BINDINGS = {"jsonrpc": JSONRPC, "json-rpc": JSONRPC, "http+json": REST, "rest": REST, "grpc": GRPC}
# 0.2 has no wire form of its own here: its agents are called as 0.3's are.
_VERSIONS = {"1": "1.0", "1.0": "1.0", "0.3": "0.3", "0.2": "0.3"}


class Transport(Protocol):
    """One attempt at each request, with no retry. Raises only A2AError."""

    async def call(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> Any: ...

    def stream(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> Stream: ...

    async def aclose(self) -> None: ...


def binding_named(name: str) -> str | None:
    return _BINDINGS.get(name.strip().lower())


def version_named(name: str) -> str | None:
    return _VERSIONS.get(".".join(name.strip().split(".")[:2]))


def choose(
    card: Card, binding: str | None, version: str | None, home: UrlOrigin | None
) -> Interface:
    """The first interface that fits: those that credentials for `home` reach first, then 1.0."""
    usable = [found for each in card.supported_interfaces if (found := _usable(each))]
    bound = [
        each for each in usable if not binding or each.protocol_binding == binding_named(binding)
    ]
    fitting = [
        each for each in bound if not version or each.protocol_version == version_named(version)
    ]
    if fitting:
        return min(
            fitting, key=lambda each: (not reaches(home, each), each.protocol_version != "1.0")
        )
    wanted = " ".join(filter(None, (binding, version))) or "usable"
    offers = (
        f"{each.protocol_binding} {each.protocol_version}" for each in card.supported_interfaces
    )
    offered = ", ".join(dict.fromkeys(offers))[:200] or "none"
    error = VersionNotSupported if bound else UnsupportedOperation
    raise error(f"{card.name[:80]!r} has no {wanted} interface; its card lists {offered}")


def reaches(home: UrlOrigin | None, interface: Interface) -> bool:
    """Whether credentials given for `home` may be sent to `interface`."""
    grpc = interface.protocol_binding == GRPC
    return home is None or home.covers(UrlOrigin.of(interface.url), grpc=grpc)


def method_name(dialect: Dialect, version: str, operation: Operation) -> str:
    if operation not in dialect.names:
        raise UnsupportedOperation(f"A2A {version} has no {operation.name}")
    return dialect.names[operation]


def response_limit(settings: Limits, interface: Interface, *, streams: bool = False) -> int:
    """Return the most bytes that a task within `max_task_size` can take on this interface.

    An agent measures a task as A2A 1.0 JSON, and `max_body` leaves room for its final status.
    """
    if interface.protocol_binding == GRPC or interface.protocol_version == "0.3":
        growth = 8  # 0.3 wraps a one-digit data part in 72 bytes, and protobuf a digit in 11.
    else:
        growth = 3 if streams else 1  # An event stream writes U+0085 as a six-byte escape.
    return growth * (settings.max_task_size + settings.max_body)


def too_large(limit: int) -> InvalidAgentResponse:
    return InvalidAgentResponse(f"the response is over the {limit} bytes that max_task_size allows")


def oversized_response(operation: Operation, request: Any, limit: int) -> Task:
    """Return what stands for a success that is too large to read, or raise if nothing can."""
    if operation is not CANCEL:
        raise too_large(limit)
    return Task(id=request.id, status=TaskStatus(TaskState.CANCELED))


def bad_header() -> InvalidRequest:
    return InvalidRequest("a header may hold only printable ASCII, on one line")


def _usable(interface: Interface) -> Interface | None:
    binding = binding_named(interface.protocol_binding)
    version = version_named(interface.protocol_version)
    is_http = interface.url.lower().startswith(("http://", "https://"))
    if binding and version and (is_http or binding == GRPC):
        with suppress(ValueError):
            UrlOrigin.of(interface.url)
            return Interface(interface.url, binding, version, interface.tenant)
    return None
