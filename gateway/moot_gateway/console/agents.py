"""The agents that a caller may use, those that are down included."""

import time
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from moot.match.index import Match
from moot.mesh.registry_client import Query
from moot.protocol.cards.model import Card
from moot.protocol.errors import NotFound
from moot.trust.callers import Caller
from moot_gateway.console.routes import read_query
from moot_gateway.registry.registry import AgentInstance, RegisteredAgent
from moot_gateway.state import Gateway

Health = Literal["healthy", "degraded", "failing", "down"]

_MOST_RANKED = 20
_SKILLS_SHOWN = 3


class Wanted(Struct):
    text: str = ""
    show: Literal["", "healthy", "unwell", "unverified"] = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 48


class Summary(Struct, rename="camel"):
    name: str
    description: str
    version: str
    health: Health
    instances: int
    verified: bool
    foreign: bool
    skills: list[str]  # the first few names
    skill_count: int
    score: float | None  # of the first skill, where a search ranked it


class Page(Struct):
    agents: list[Summary]
    total: int
    health: dict[Health, int]  # of all the caller's agents, whatever the filters
    method: str


class Instance(Struct, rename="camel"):
    id: str
    url: str
    version: str
    since: float
    in_flight: int
    ejected: bool


class Detail(Struct):
    summary: Summary
    card: Card
    url: str
    instances: list[Instance]
    problem: str  # why another vendor's agent is not listed; for operators


class Agents:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._search = gateway, gateway.search

    async def page(self, caller: Caller, request: Request) -> Page:
        wanted, matches = read_query(request, Wanted), {}
        if text := wanted.text.strip():
            hits = await self._search.find(caller, Query(text, limit=_MOST_RANKED), failing=True)
            matches = {hit.entry.name: hit.match for hit in hits if hit.match}
        visible = await self._visible(caller)
        found = _found(visible, text.casefold(), matches) if text else visible
        found = [entry for entry in found if _shown(entry, wanted.show)]
        page = found[wanted.offset : wanted.offset + wanted.limit]
        summaries = [_summary(entry, matches.get(entry.name)) for entry in page]
        return Page(summaries, len(found), Counter(map(health, visible)), self._search.method)

    async def _visible(self, caller: Caller) -> list[RegisteredAgent]:
        """By name, with those that are down last."""
        entries = list(self._gateway.registry.entries.values())
        entries.sort(key=lambda entry: (not entry.is_live, entry.name))
        return [seen for entry in entries if (seen := self._search.visible(caller, entry))]

    async def one(self, caller: Caller, request: Request) -> Detail:
        name = request.path_params["name"]
        entry = self._gateway.registry.entries.get(name)
        if entry is None or (seen := self._search.visible(caller, entry)) is None:
            raise NotFound(f"No agent is named {name[:100]!r}")
        url = f"{self._gateway.addresses.seen_by(request).url}/agents/{name}"
        instances = [_instance(member) for member in entry.members.values()]
        # Another vendor's own addresses are the operator's business, and may hold a key.
        card = replace(seen.card, supported_interfaces=[])
        told = entry.is_foreign and self._gateway.keys.guard.is_operator(caller)
        problem = self._gateway.foreign.problem(name) if told else ""
        return Detail(_summary(seen, None), card, url, instances, problem)


def health(entry: RegisteredAgent) -> Health:
    if not entry.is_live:
        return "down"
    if not entry.is_healthy:
        return "failing"
    return "degraded" if any(map(_is_ejected, entry.members.values())) else "healthy"


def _is_ejected(member: AgentInstance) -> bool:
    return member.ejected_until > time.monotonic()


def _found(
    entries: list[RegisteredAgent], text: str, matches: dict[str, Match]
) -> list[RegisteredAgent]:
    """Half a word means nothing to the ranking, so names and texts are also searched by letter."""

    def order(entry: RegisteredAgent) -> tuple[bool, bool, float]:
        match, name = matches.get(entry.name), entry.name.casefold()
        return name != text, text not in name, -match.score if match else 0

    return sorted((e for e in entries if e.name in matches or text in _words(e)), key=order)


def _words(entry: RegisteredAgent) -> str:
    skills = (word for skill in entry.card.skills for word in (skill.id, skill.name, *skill.tags))
    return "\n".join((entry.name, entry.card.description, *skills)).casefold()


def _shown(entry: RegisteredAgent, show: str) -> bool:
    if show == "unverified":
        return not entry.verified
    return not show or (health(entry) == "healthy") == (show == "healthy")


def _summary(entry: RegisteredAgent, match: Match | None) -> Summary:
    card = entry.card
    skills = sorted(card.skills, key=lambda skill: not (match and skill.id == match.skill))
    return Summary(
        entry.name,
        card.description[:400],
        card.version[:40],
        health(entry),
        len(entry.members),
        entry.verified,
        entry.is_foreign,
        [skill.name[:80] for skill in skills[:_SKILLS_SHOWN]],
        len(skills),
        match.score if match else None,
    )


def _instance(member: AgentInstance) -> Instance:
    presence = member.presence
    url = presence.url if presence.store else ""
    return Instance(
        member.id, url, member.card.version, presence.since, member.in_flight, _is_ejected(member)
    )
