"""Defines what a search can be narrowed by."""

from moot.mesh.registry_client import Query
from moot.protocol.cards.model import GRPC, JSONRPC, REST, Card, Skill

# Agents are looked up by these, so that a filter costs no more in a large mesh.
Key = tuple[str, str]

_BINDINGS = {"rest": REST, "http": REST, "json-rpc": JSONRPC}


def bindings_of(card: Card) -> list[str]:
    """Moot's own agents are stored without their interfaces, and have all three."""
    listed = dict.fromkeys(each.protocol_binding for each in card.supported_interfaces)
    return list(listed) or [JSONRPC, REST, GRPC]


def keys_of(name: str, card: Card) -> set[Key]:
    return {
        ("name", name),
        ("provider", card.provider.organization.casefold() if card.provider else ""),
        *(("binding", each.casefold()) for each in bindings_of(card)),
        *(("skill", skill.id) for skill in card.skills),
        *(("tag", tag.casefold()) for skill in card.skills for tag in skill.tags),
    }


def keys_wanted(query: Query) -> list[Key]:
    wanted = [
        ("name", query.name),
        ("provider", query.provider.casefold()),
        ("binding", _BINDINGS.get(query.binding.lower(), query.binding).casefold()),
        ("skill", query.skill),
        ("tag", query.tag.casefold()),
    ]
    return [key for key in wanted if key[1]]


def skill_passes(query: Query, card: Card, skill: Skill) -> bool:
    if query.skill not in ("", skill.id):
        return False
    if query.tag and query.tag.casefold() not in map(str.casefold, skill.tags):
        return False
    return not query.media_type or any(
        _overlap(query.media_type, mode)
        for modes in (
            skill.input_modes or card.default_input_modes,
            skill.output_modes or card.default_output_modes,
        )
        for mode in modes
    )


def _overlap(first: str, second: str) -> bool:
    """Either media type may have wildcards. Older cards say just `text`."""
    halves = (each.partition(";")[0].strip().lower().split("/", 1) for each in (first, second))
    return all(one == other or "*" in (one, other) for one, other in zip(*halves, strict=False))
