"""Shows the agents that a caller may use, those that are down included."""

import time
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from moot.match.index import Match
from moot.mesh.registry_client import Query
from moot.protocol.cards.model import Card
from moot.server.address import Addresses
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot_gateway.console.endpoints import read_query
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.registry.models import AgentInstance, RegisteredAgent
from moot_gateway.registry.registry import Registry, no_such_agent
from moot_gateway.registry.search import NOISE, Search

Health = Literal["healthy", "degraded", "failing", "down"]

_MOST_RANKED = 20
_MOST_UNSURE = 3
_SKILLS_SHOWN = 3


class AgentQuery(Struct):
    """The filters and the page that the list of agents is asked for."""

    text: str = ""
    show: Literal["", "healthy", "unwell", "unverified"] = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 48


class AgentSummary(Struct, rename="camel"):
    """One row of the list of agents."""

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
    unsure: bool = False  # A search found it, but it may well be unrelated.


class AgentPage(Struct):
    """One page of the list of agents."""

    agents: list[AgentSummary]
    total: int
    health: dict[Health, int]  # of all the caller's agents, whatever the filters
    method: str


class InstanceDetail(Struct, rename="camel"):
    """One instance, as its agent's page shows it."""

    id: str
    url: str
    version: str
    since: float
    in_flight: int
    ejected: bool


class AgentDetail(Struct):
    """Everything that an agent's page shows."""

    summary: AgentSummary
    card: Card
    url: str
    instances: list[InstanceDetail]
    problem: str  # why another vendor's agent is not listed; for operators


class AgentsApi:
    """Serves the list of agents, and each agent's page."""

    def __init__(
        self,
        guard: Guard,
        addresses: Addresses,
        registry: Registry,
        search: Search,
        external: ExternalAgents,
    ) -> None:
        self._guard, self._addresses, self._registry = guard, addresses, registry
        self._search, self._external = search, external

    async def page(self, caller: Caller, request: Request) -> AgentPage:
        query, matches = read_query(request, AgentQuery), {}
        if text := query.text.strip():
            asked = Query(text, limit=_MOST_RANKED)
            hits = await self._search.find(caller, asked, failing=True, down=True)
            matches = _worth_showing([hit.match for hit in hits if hit.match], self._search.method)
        visible = await self._visible(caller)
        found = _found(visible, text.casefold(), matches) if text else visible
        found = [agent for agent in found if _shown(agent, query.show)]
        page = found[query.offset : query.offset + query.limit]
        summaries = [_summary(agent, matches.get(agent.name)) for agent in page]
        for agent, summary in zip(page, summaries, strict=True):
            summary.unsure = bool(text) and not _is_sure(agent, text.casefold(), matches)
        return AgentPage(summaries, len(found), Counter(map(health, visible)), self._search.method)

    async def _visible(self, caller: Caller) -> list[RegisteredAgent]:
        """By name, with those that are down last."""
        agents = list(self._registry.agents.values())
        agents.sort(key=lambda agent: (not agent.is_live, agent.name))
        return [seen for agent in agents if (seen := self._search.visible(caller, agent))]

    async def one(self, caller: Caller, request: Request) -> AgentDetail:
        name = request.path_params["name"]
        agent = self._registry.agents.get(name)
        if agent is None or (seen := self._search.visible(caller, agent)) is None:
            raise no_such_agent(name)
        url = f"{self._addresses.seen_by(request).url}/agents/{name}"
        instances = [_instance(instance) for instance in agent.instances.values()]
        # Another vendor's own addresses are the operator's business, and may hold a key.
        card = replace(seen.card, supported_interfaces=[])
        told = agent.is_external and self._guard.is_operator(caller)
        problem = self._external.problem(name) if told else ""
        return AgentDetail(_summary(seen, None), card, url, instances, problem)


def health(agent: RegisteredAgent) -> Health:
    if not agent.is_live:
        return "down"
    if not agent.is_healthy:
        return "failing"
    return "degraded" if any(map(_is_ejected, agent.instances.values())) else "healthy"


def _is_ejected(instance: AgentInstance) -> bool:
    return instance.ejected_until > time.monotonic()


def _worth_showing(ranked: list[Match], method: str) -> dict[str, Match]:
    """Keep the sure matches, and a few unsure ones that score above chance and near the best."""
    least = max([NOISE[method], *(each.score / 2 for each in ranked)])
    unsure = [each for each in ranked if not each.confident and each.score >= least]
    return {each.agent: each for each in ranked if each.confident or each in unsure[:_MOST_UNSURE]}


def _is_sure(agent: RegisteredAgent, text: str, matches: dict[str, Match]) -> bool:
    return text in _words(agent) or matches[agent.name].confident


def _found(
    agents: list[RegisteredAgent], text: str, matches: dict[str, Match]
) -> list[RegisteredAgent]:
    """Half a word means nothing to the ranking, so names and texts are also searched by letter."""

    def order(agent: RegisteredAgent) -> tuple[bool, bool, bool, float]:
        match, name = matches.get(agent.name), agent.name.casefold()
        is_unsure = not _is_sure(agent, text, matches)
        return name != text, text not in name, is_unsure, -match.score if match else 0

    return sorted((e for e in agents if e.name in matches or text in _words(e)), key=order)


def _words(agent: RegisteredAgent) -> str:
    skills = (word for skill in agent.card.skills for word in (skill.id, skill.name, *skill.tags))
    return "\n".join((agent.name, agent.card.description, *skills)).casefold()


def _shown(agent: RegisteredAgent, show: str) -> bool:
    if show == "unverified":
        return not agent.verified
    return not show or (health(agent) == "healthy") == (show == "healthy")


def _summary(agent: RegisteredAgent, match: Match | None) -> AgentSummary:
    card = agent.card
    skills = sorted(card.skills, key=lambda skill: not (match and skill.id == match.skill))
    return AgentSummary(
        agent.name,
        card.description[:400],
        card.version[:40],
        health(agent),
        len(agent.instances),
        agent.verified,
        agent.is_external,
        [skill.name[:80] for skill in skills[:_SKILLS_SHOWN]],
        len(skills),
        match.score if match else None,
    )


def _instance(instance: AgentInstance) -> InstanceDetail:
    presence = instance.presence
    url = presence.url if presence.store else ""
    return InstanceDetail(
        instance.id,
        url,
        instance.card.version,
        presence.since,
        instance.in_flight,
        _is_ejected(instance),
    )
