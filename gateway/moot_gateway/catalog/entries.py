"""Writes agents as entries of AI Catalog and Agentic Resource Discovery (ARD), and filters them."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any, NamedTuple

from moot.protocol.cards.model import CARD_PATH
from moot.protocol.codec import invalid
from moot_gateway.registry.filters import bindings_of
from moot_gateway.registry.models import RegisteredAgent

AGENT_CARD = "application/a2a-agent-card+json"
CATALOG = "application/ai-catalog+json"
REGISTRY = "application/ai-registry+json"
WELL_KNOWN = ("/.well-known/ard.json", "/.well-known/ai-catalog.json")

Item = dict[str, Any]
Test = Callable[[Item], bool]

_CLAUSE = re.compile(r"""\s*([\w.]+)\s*[=>]\s*(?:'([^']*)'|"([^"]*)"|(\S+))\s*(?:AND\s|$)""", re.I)
_ORDERS = {
    "name": "displayName",
    "displayname": "displayName",
    "identifier": "identifier",
    "updatedat": "updatedAt",
    "createdat": "createdAt",
}


class Publisher(NamedTuple):
    """Writes this mesh's catalogue and its entries."""

    domain: str
    name: str
    url: str
    mesh: str  # Tells this mesh's entries from others', wherever they have been copied to.

    def item(self, agent: RegisteredAgent) -> Item:
        card, seen = agent.card, [each.first_seen for each in list(agent.history.values())]
        turns = zip_longest(*(skill.examples for skill in card.skills[:5]))
        examples = list(dict.fromkeys(text for turn in turns for text in turn if text))[:5]
        modes = [*card.default_input_modes, *card.default_output_modes]
        modes += [mode for each in card.skills for mode in (*each.input_modes, *each.output_modes)]
        provider = {"provider": card.provider.organization} if card.provider else {}
        return {
            **self._head(agent.name, card.name, AGENT_CARD),
            "url": f"{self.url}/agents/{agent.name}{CARD_PATH}",
            "description": card.description,
            "version": card.version,
            "tags": list(dict.fromkeys(tag for skill in card.skills for tag in skill.tags)),
            "capabilities": [skill.id for skill in card.skills],
            **({"representativeQueries": examples} if len(examples) > 1 else {}),
            "bindings": bindings_of(card),
            "modes": list(dict.fromkeys(modes)),
            "createdAt": _stamp(min(seen, default=0)),
            "updatedAt": _stamp(max(seen, default=0)),
            "metadata": {"verified": agent.verified, "mesh": self.mesh, **provider},
        }

    def catalog(self, agents: list[RegisteredAgent]) -> Item:
        registry = {
            **self._head("registry:search", self.name, REGISTRY),
            "url": f"{self.url}/",
            "description": "Searches this mesh's agents by what they can do.",
        }
        items = [*map(self.item, agents), registry]
        return {"specVersion": "1.0", "host": {"displayName": self.name}, "entries": items}

    def _head(self, name: str, title: str, kind: str) -> Item:
        # ARD calls the media type `type`, and AI Catalog `mediaType`.
        identifier = f"urn:air:{self.domain}:{name}"
        return {"identifier": identifier, "displayName": title, "type": kind, "mediaType": kind}


def _stamp(milliseconds: int) -> str:
    moment = datetime.fromtimestamp(milliseconds / 1000, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def has_any(item: Item, path: str, wanted: list[Any]) -> bool:
    """Return whether an item passes one key of a search's filter (ARD 7.1)."""
    if path in ("publisher", "publisherId"):
        return item["identifier"].split(":")[2] in wanted
    texts = set(map(_text, wanted))
    return any(_text(value) in texts for value in _at(item, path.split(".")))


def _text(value: Any) -> str:
    """ARD's schema has filters hold only strings, so `"true"` must find `true`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _at(value: Any, path: list[str]) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _at(each, path)
    elif not path:
        yield value
    elif isinstance(value, dict) and path[0] in value:
        yield from _at(value[path[0]], path[1:])


def read_filter(expression: str) -> list[Test]:
    """Parse the `filter` of GET /agents (ARD appendix A)."""
    tests, rest = [], expression.strip()
    while rest:
        if not (clause := _CLAUSE.match(rest)):
            raise invalid("filter", "write it like tags = 'a,b' AND updatedAfter > '2026-01-01'")
        tests.append(_test(clause[1], clause[2] or clause[3] or clause[4] or ""))
        rest = rest[clause.end() :]
    return tests


def _test(field: str, value: str) -> Test:
    if field == "displayName":
        return lambda item: value.casefold() in item[field].casefold()
    if field not in ("createdAfter", "updatedAfter"):
        return lambda item: has_any(item, field, [each.strip() for each in value.split(",")])
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        raise invalid("filter", f"{field} takes an ISO 8601 time") from None
    after, key = moment.replace(tzinfo=moment.tzinfo or UTC), field.replace("After", "At")
    return lambda item: datetime.fromisoformat(item[key]) > after


def read_order(text: str) -> tuple[str, bool]:
    """Return the field of an `orderBy`, and whether it descends."""
    field, _, direction = " ".join(text.lower().split()).partition(" ")
    known = _ORDERS.get(field.replace("_", "") or "identifier")
    if known is None or direction not in ("", "asc", "desc"):
        raise invalid("orderBy", "it takes displayName, createdAt or updatedAt, and DESC")
    return known, direction == "desc"
