"""Cards for the tests to start from."""

import json
from pathlib import Path

import msgspec
import pytest
from a2a.types import AgentCard
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import ParseDict

from moot.protocol.cards.model import Card

DATA = Path(__file__).parents[4] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the outside data is not here")

URL = "https://agent.example/a2a"
BEARER = {"httpAuthSecurityScheme": {"scheme": "bearer"}}


def clean(**changes):
    """A correct 1.0 card. A change to None removes the field."""
    card = {
        "name": "Café",
        "description": "Takes orders.",
        "version": "1.2.0",
        "supportedInterfaces": [interface()],
        "capabilities": {"streaming": True},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "order", "name": "Order", "description": "Orders.", "tags": ["food"]}],
    }
    return {key: value for key, value in (card | changes).items() if value is not None}


def interface(url=URL, binding="JSONRPC", version="1.0"):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version}


def older(**changes):
    """A correct 0.3 card."""
    return clean(**{"supportedInterfaces": None, "url": URL, "protocolVersion": "0.3.0", **changes})


def full():
    """A card as Moot's own are, for both versions, that uses every field and kind of scheme."""
    flow = {"tokenUrl": f"{URL}/token", "scopes": {"read": "Reads."}}
    code = {**flow, "authorizationUrl": f"{URL}/ask", "pkceRequired": True}
    device = {**flow, "deviceAuthorizationUrl": f"{URL}/device"}
    params = {"😀": 0.000001, "דּ": [1, False]}
    required = [{"schemes": {"bearer": {"list": ["a2a"]}}}]
    document = clean(
        supportedInterfaces=[
            interface(url, binding, version)
            for version, grpc in (("1.0", "agent.example:50"), ("0.3", "grpc://agent.example:50"))
            for binding, url in (("JSONRPC", URL), ("HTTP+JSON", f"{URL}/rest"), ("GRPC", grpc))
        ],
        capabilities={
            "streaming": True,
            "pushNotifications": False,
            "extendedAgentCard": True,
            "extensions": [{"uri": "urn:x", "params": params}, {"uri": "urn:y", "required": True}],
        },
        provider={"organization": "Example", "url": URL},
        documentationUrl=f"{URL}/docs",
        iconUrl=f"{URL}/icon.png",
        securitySchemes={
            "bearer": {"httpAuthSecurityScheme": {"scheme": "bearer", "bearerFormat": "JWT"}},
            "key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}},
            "code": {"oauth2SecurityScheme": {"flows": {"authorizationCode": code}}},
            "device": {"oauth2SecurityScheme": {"flows": {"deviceCode": device}}},
            "oidc": {"openIdConnectSecurityScheme": {"openIdConnectUrl": URL}},
            "tls": {"mtlsSecurityScheme": {"description": "A certificate."}},
        },
        securityRequirements=required,
    )
    document["skills"][0] |= {
        "examples": ["one tea"],
        "inputModes": ["application/json"],
        "securityRequirements": required,
    }
    return json.loads(json.dumps(document))


def as_card(document):
    return msgspec.convert(document, Card)


def assert_valid(card):
    """The SDK parses it strictly, and finds every required field."""
    document = json.loads(msgspec.json.encode(card))
    for scheme in document.get("securitySchemes", {}).values():
        for flow in scheme.get("oauth2SecurityScheme", {}).get("flows", {}).values():
            flow["scopes"] = flow["scopes"] or {
                "none": "OAuth allows no scopes; protobuf cannot tell."
            }
    validate_proto_required_fields(ParseDict(document, AgentCard()))
