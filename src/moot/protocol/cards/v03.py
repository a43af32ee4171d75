"""Writes a card for A2A 0.3 clients."""

from typing import Any

import msgspec

from moot.protocol.cards.model import Card, Interface
from moot.protocol.cards.security import WRAPPERS, Json

_TYPES = {wrapper: kind for kind, wrapper in WRAPPERS.items()}


def v03_interfaces(card: Card) -> list[Interface]:
    return [each for each in card.supported_interfaces if each.protocol_version.startswith("0.")]


def to_v03(card: Card) -> Json:
    """A pure 0.3 card. It has no signatures: those were made over other bytes."""
    document = with_v03_fields(card)
    for key in ("supportedInterfaces", "signatures"):
        document.pop(key, None)
    document["capabilities"].pop("extendedAgentCard", None)
    for owner in (document, *document["skills"]):
        owner.pop("securityRequirements", None)
    for scheme in document.get("securitySchemes", {}).values():
        for wrapper in _TYPES:
            scheme.pop(wrapper, None)
    return document


def with_v03_fields(card: Card) -> Json:
    """The 1.0 card, plus the fields in which 0.3 clients look for the same facts."""
    document: Json = msgspec.to_builtins(card)
    if interfaces := v03_interfaces(card) or card.supported_interfaces:
        document["protocolVersion"] = "0.3.0"
        document["url"] = interfaces[0].url
        document["preferredTransport"] = interfaces[0].protocol_binding
        document["additionalInterfaces"] = [
            {"url": each.url, "transport": each.protocol_binding} for each in interfaces
        ]
    # In 0.3 the extended card is the authenticated one, so an open agent has none to declare.
    if card.capabilities.extended_agent_card and card.security_schemes:
        document["supportsAuthenticatedExtendedCard"] = True
    for owner in (document, *document["skills"]):
        if requirements := owner.get("securityRequirements"):
            owner["security"] = [_requirement(each) for each in requirements]
    for scheme in document.get("securitySchemes", {}).values():
        scheme.update(_scheme(scheme))
    return document


def _requirement(requirement: Json) -> dict[str, list[str]]:
    schemes = requirement.get("schemes", {})
    return {name: list(scopes.get("list", ())) for name, scopes in schemes.items()}


def _scheme(scheme: Json) -> Json:
    # A 1.0 SDK that sees `type` reads these fields instead of the wrapped ones, so none is left
    # out, not even one that 0.3 lacks: the signature would no longer match.
    for wrapper, kind in _TYPES.items():
        if wrapper in scheme:
            fields: dict[str, Any] = {"type": kind, **scheme[wrapper]}
            if "location" in fields:
                fields["in"] = fields.pop("location")
            if flows := fields.get("flows"):
                fields["flows"] = {name: {"scopes": {}, **flow} for name, flow in flows.items()}
            return fields
    return {}
