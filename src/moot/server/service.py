"""Defines the interface that every binding calls, which agents and the gateway implement."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol

from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.operations import Operation
from moot.settings import Settings
from moot.trust.callers import ANONYMOUS, NO_PROOF, Caller, Proof

CALLER_VERSION = "moot-caller-version"


@dataclass(slots=True)
class CallContext:
    """What is known about a request apart from its payload."""

    binding: str
    headers: Mapping[str, str]  # HTTP headers or gRPC metadata, with lower-case names
    version: str = "1.0"  # "1.0" or "0.3": what the caller speaks
    agent: str = ""  # at a gateway, the agent that is called: the path's {agent}, or gRPC's tenant
    certificate: bytes | None = None  # the client's verified TLS certificate, in DER
    caller: Caller = ANONYMOUS  # set by `Pipeline.admit`
    activated: tuple[str, ...] = ()  # set by `Pipeline.invoke`; echoed in A2A-Extensions
    peer: str = ""  # the address that the connection came from
    proof: Proof = NO_PROOF  # set by `Pipeline.admit`: what showed who the caller is
    reached: str = ""  # at a gateway, the agent that the call was passed to
    has_checked_transcript: bool = False  # The gateway itself wrote the request's transcript.
    scope: MutableMapping[str, Any] | None = None  # ASGI's, which shows the address that was called

    @property
    def first_version(self) -> str:
        """What the first caller speaks, which a gateway passes on. Webhooks are sent in it."""
        return "0.3" if self.headers.get(CALLER_VERSION) == "0.3" else self.version

    @property
    def extensions(self) -> list[str]:
        """The extensions that the caller asked for."""
        listed = self.headers.get("a2a-extensions") or self.headers.get("x-a2a-extensions") or ""
        return listed.replace(",", " ").split()

    def extension_headers(self) -> dict[str, str]:
        """Return the response headers that say which extensions were used."""
        if not self.activated:
            return {}
        listed = ", ".join(self.activated)
        if self.version == "0.3":
            return {"a2a-extensions": listed, "x-a2a-extensions": listed}
        return {"a2a-extensions": listed}


class Service(Protocol):
    """The eleven A2A operations. A refusal is an A2AError, raised before any stream is returned."""

    @property
    def card(self) -> Card: ...

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event: ...

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream: ...

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task: ...

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage: ...

    async def cancel(self, call: CallContext, request: t.CancelRequest) -> t.Task: ...

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream: ...

    async def create_push(self, call: CallContext, request: t.PushConfig) -> t.PushConfig: ...

    async def get_push(self, call: CallContext, request: t.PushConfigRef) -> t.PushConfig: ...

    async def list_push(
        self, call: CallContext, request: t.ListPushConfigsRequest
    ) -> t.PushConfigPage: ...

    async def delete_push(self, call: CallContext, request: t.PushConfigRef) -> t.Empty: ...

    async def extended_card(self, call: CallContext, request: t.ExtendedCardRequest) -> Card: ...


class Pipeline(Protocol):
    """The two methods that a binding calls. The binding itself only decodes and encodes.

    Both raise nothing but A2AError, and so does a stream that `invoke` returns.
    """

    settings: Settings

    async def admit(self, call: CallContext) -> None:
        """Authenticate and rate-limit the caller. Called before the body is read."""

    async def invoke(self, call: CallContext, operation: Operation, request: Any) -> Any:
        """Check the request and run it. Gives the operation's response, or a Stream."""
