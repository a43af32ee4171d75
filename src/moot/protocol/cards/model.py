"""Defines the Agent Card in its A2A 1.0 form."""

from typing import Any

from moot.protocol.types import WireModel

CARD_PATH = "/.well-known/agent-card.json"
OLD_CARD_PATH = "/.well-known/agent.json"
HTTP_CARD_PATH = "/.well-known/agent-card-http.json"
JWKS_PATH = "/.well-known/jwks.json"

JSONRPC = "JSONRPC"
REST = "HTTP+JSON"
GRPC = "GRPC"


class Interface(WireModel):
    url: str
    protocol_binding: str
    protocol_version: str
    tenant: str = ""


class Provider(WireModel):
    organization: str
    url: str


class Extension(WireModel):
    uri: str
    description: str = ""
    required: bool = False
    params: dict[str, Any] = {}


class Capabilities(WireModel):
    streaming: bool | None = None
    push_notifications: bool | None = None
    extensions: list[Extension] = []
    extended_agent_card: bool | None = None


class Skill(WireModel):
    id: str
    name: str
    description: str
    tags: list[str]
    examples: list[str] = []
    input_modes: list[str] = []
    output_modes: list[str] = []
    security_requirements: list[dict[str, Any]] = []


class Signature(WireModel):
    protected: str
    signature: str
    header: dict[str, Any] = {}


class Card(WireModel):
    """Security schemes and requirements stay in their ProtoJSON form: Moot only relays them."""

    name: str
    description: str
    version: str
    supported_interfaces: list[Interface]
    capabilities: Capabilities
    default_input_modes: list[str]
    default_output_modes: list[str]
    skills: list[Skill]
    provider: Provider | None = None
    documentation_url: str | None = None
    icon_url: str | None = None
    security_schemes: dict[str, dict[str, Any]] = {}
    security_requirements: list[dict[str, Any]] = []
    signatures: list[Signature] = []

    def extension(self, uri: str) -> Extension | None:
        return next((found for found in self.capabilities.extensions if found.uri == uri), None)
