"""Reads Agent Cards as vendors really write them, of any version, into the 1.0 form.

Every repair gives a warning. Translating a correct 0.3 card is not a repair.
"""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from moot.protocol.cards.fields import Fields, as_text, decode, shown
from moot.protocol.cards.interfaces import V03_FIELDS, read_interfaces
from moot.protocol.cards.model import Capabilities, Card, Extension, Provider, Signature, Skill
from moot.protocol.cards.security import Security
from moot.protocol.cards.signed_forms import pruned
from moot.protocol.codec import check_depth
from moot.protocol.errors import BadCard, ParseError

_MAX_WARNINGS = 200
_MAX_PARAMS_DEPTH = 30  # Protobuf parsers stop at 100 messages, and a level takes up to three.
_ENVELOPES = ("agentCard", "agent_card", "card", "agent", "result", "data")
_MEDIA_TYPES = {
    "text": "text/plain",
    "string": "text/plain",
    "markdown": "text/markdown",
    "html": "text/html",
    "json": "application/json",
    "data": "application/json",
    "form": "application/json",
    "pdf": "application/pdf",
    "image": "image/*",
    "audio": "audio/*",
    "video": "video/*",
    "file": "*/*",
}
_EXTENDED = ("supportsAuthenticatedExtendedCard", "supportsExtendedAgentCard")
_REPEATED_FOR_V03 = (*V03_FIELDS, _EXTENDED[0], "security")


def read_card(raw: bytes | dict[str, Any], url: str = "") -> tuple[Card, list[str]]:
    """A valid 1.0 card and a warning per repair. `url` is where the card was fetched."""
    fields = _open(raw)
    interfaces = read_interfaces(fields, url)
    card = replace(_read(fields), supported_interfaces=interfaces)
    card = complete(card, fields.warnings)
    if not fields.has("capabilities") and fields.values.get("capabilities") != {}:
        fields.warn("capabilities", "missing; assumed none")
    card.signatures = _signatures(fields, card)
    fields.finish(*_REPEATED_FOR_V03)
    return card, _bounded(fields.warnings)


def read_texts(raw: bytes | dict[str, Any]) -> tuple[Card, list[str]]:
    """A card file that a person edits. It needs no endpoint, and what it leaves out stays empty."""
    fields = _open(raw)
    card = _read(fields)
    fields.finish(*_REPEATED_FOR_V03, "supportedInterfaces", "signatures")
    return card, _bounded(fields.warnings)


def complete(card: Card, warnings: list[str]) -> Card:
    """A copy of `card` in which no required field is empty."""

    def filled(path: str, value: Any, default: Any, source: str = "") -> Any:
        if not value:
            warnings.append(f"{path}: missing; used {source or as_text(default)}")
        return value or default

    name = filled("name", card.name, _host(card), "the endpoint's host")
    description = filled("description", card.description, name, "the name")
    general = [Skill("general", name, description, ["general"])]
    skills = [
        replace(
            skill,
            name=(title := filled(f"skills[{n}].name", skill.name, skill.id, "the id")),
            description=filled(f"skills[{n}].description", skill.description, title, "the name"),
            tags=filled(f"skills[{n}].tags", skill.tags, [skill.id], "the id"),
        )
        for n, skill in enumerate(filled("skills", card.skills, general, "the description as one"))
    ]
    return replace(
        card,
        name=name,
        description=description,
        version=filled("version", card.version, "0.0.0"),
        default_input_modes=filled("defaultInputModes", card.default_input_modes, ["text/plain"]),
        default_output_modes=filled(
            "defaultOutputModes", card.default_output_modes, ["text/plain"]
        ),
        skills=skills,
    )


def _host(card: Card) -> str:
    address = card.supported_interfaces[0].url if card.supported_interfaces else ""
    try:
        return urlsplit(address if "//" in address else f"//{address}").hostname or "agent"
    except ValueError:
        return "agent"


def _bounded(warnings: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(warnings))
    extra = len(distinct) - _MAX_WARNINGS
    return distinct if extra <= 0 else [*distinct[:_MAX_WARNINGS], f"and {extra} more repairs"]


def _open(raw: bytes | dict[str, Any]) -> Fields:
    value, repeated = decode(raw)
    warnings = [f"{shown(key)}: written twice; read the last with a value" for key in repeated]
    if isinstance(value, list) and len(value) == 1:
        warnings.append("card: read from inside a list")
        value = value[0]
    if not isinstance(value, dict):
        raise BadCard("a card must be one JSON object")
    fields = Fields(value, "", warnings)
    if not fields.has("skills", "supportedInterfaces", "url"):
        for key in _ENVELOPES:
            if isinstance(value.get(key), dict):
                warnings.append(f"card: read from inside {key}")
                return Fields(value | value[key], "", warnings)
    return fields


def _read(card: Fields) -> Card:
    security = Security(card)
    return Card(
        name=card.text("name", "agentName", "displayName", "title", "id"),
        description=card.text("description", "summary", "about"),
        version=card.text("version", "agentVersion"),
        supported_interfaces=[],
        capabilities=_capabilities(card),
        default_input_modes=_modes(card, "defaultInputModes", "inputModes"),
        default_output_modes=_modes(card, "defaultOutputModes", "outputModes"),
        security_requirements=security.requirements(card) or security.misplaced(card),
        skills=_skills(card, security),
        provider=_provider(card),
        documentation_url=_link(card, "documentationUrl", "docsUrl"),
        icon_url=_link(card, "iconUrl", "logoUrl"),
        security_schemes=security.schemes,
    )


def _modes(owner: Fields, name: str, *others: str) -> list[str]:
    written = owner.texts(name, *others, separator=r"[,\s]+")
    modes = [_MEDIA_TYPES.get(mode.strip().lower(), mode) for mode in written]
    if modes == written:
        return modes
    modes = list(dict.fromkeys(modes))
    owner.warn(name, f"not all media types; read as {', '.join(map(shown, modes[:8]))}")
    return modes


def _link(owner: Fields, name: str, *others: str) -> str | None:
    """A URL that people will follow, so never one that runs a script."""
    link = owner.text(name, *others)
    if link and not link.lower().startswith(("https://", "http://", "data:image/")):
        owner.warn(name, "not an http or https URL; dropped")
        return None
    return link or None


def _provider(card: Fields) -> Provider | None:
    if (value := card.get("provider")) is None:
        return None
    provider = card.child("provider", value if isinstance(value, dict) else {})
    organization = provider.text("organization", "organisation", "name", "company")
    url = _link(provider, "url", "website", "homepage")
    if not url:
        card.warn("provider", "needs an organization and a url; dropped")
        return None
    if not organization:
        provider.warn("organization", "missing; used the url")
    provider.finish()
    return Provider(organization or url, url)


def _capabilities(card: Fields) -> Capabilities:
    value = card.get("capabilities")
    if value is not None and not isinstance(value, dict):
        card.warn("capabilities", "not an object; read as the names of what is supported")
        names = value if isinstance(value, list) else as_text(value).split(",")
        value = {as_text(name): True for name in names}
    fields = card.child("capabilities", value or {})
    extended = fields.flag("extendedAgentCard", *_EXTENDED)
    listed = fields if fields.has("extensions") or not card.has("extensions") else card
    capabilities = Capabilities(
        streaming=fields.flag("streaming", "supportsStreaming", "stream", "sse"),
        push_notifications=fields.flag("pushNotifications", "supportsPushNotifications", "push"),
        extensions=_extensions(listed),
        extended_agent_card=card.flag(*_EXTENDED) if extended is None else extended,
    )
    fields.finish("stateTransitionHistory", "extensions")
    return capabilities


def _extensions(owner: Fields) -> list[Extension]:
    extensions = []
    for entry in owner.objects("extensions", key="uri", bare="uri"):
        if not (uri := entry.text("uri", "url", "id", "name")):
            entry.warn("uri", "missing; dropped the extension")
            continue
        required = bool(entry.flag("required"))
        extensions.append(Extension(uri, entry.text("description"), required, _params(entry)))
        entry.finish()
    return extensions


def _params(extension: Fields) -> dict[str, Any]:
    params = extension.get("params") or {}
    try:
        check_depth(params, _MAX_PARAMS_DEPTH)
    except ParseError:
        params = None
    if isinstance(params, dict):
        return params
    extension.warn("params", f"not an object of at most {_MAX_PARAMS_DEPTH} levels; dropped")
    return {}


def _skills(card: Fields, security: Security) -> list[Skill]:
    skills: dict[str, Skill] = {}
    for entry in card.objects("skills", "tools", key="id", bare="description"):
        name = entry.text("name", "title", "displayName")
        description = entry.text("description", "summary")
        written = entry.text("id", "skillId")
        if (skill_id := written.strip()) != written:
            entry.warn("id", "has spaces around it; removed them")
        if not skill_id:
            skill_id = "-".join(re.findall(r"\w+", (name or description).lower())[:6])
            entry.warn("id", f"missing; used {shown(skill_id)}" if skill_id else "missing; dropped")
        if not skill_id:
            continue
        if skill_id in skills:
            while skill_id in skills:
                skill_id = f"{skill_id}-{len(skills) + 1}"
            entry.warn("id", f"already taken; used {shown(skill_id)}")
        skills[skill_id] = Skill(
            skill_id,
            name,
            description,
            tags=entry.texts("tags", "keywords", separator=r"[,;]"),
            examples=entry.texts("examples", "example"),
            input_modes=_modes(entry, "inputModes"),
            output_modes=_modes(entry, "outputModes"),
            security_requirements=security.requirements(entry),
        )
        entry.finish("security")
    return list(skills.values())


def _signatures(fields: Fields, card: Card) -> list[Signature]:
    """The card's signatures, if they can still hold for it in its 1.0 form."""
    if (value := fields.get("signatures")) is None:
        return []
    try:
        signatures = msgspec.convert(value, list[Signature])
        check_depth(value, _MAX_PARAMS_DEPTH)
    except (msgspec.ValidationError, ParseError):
        signatures = []
    if not signatures or not all(each.protected and each.signature for each in signatures):
        fields.warn("signatures", "not a list of JWS signatures; dropped")
        return []
    return signatures if pruned(msgspec.to_builtins(card)) == pruned(fields.values) else []
