"""Tells a publisher who should get its message: the holders of a tag, and those in `[topics]`.

An agent that is down still counts for a day, since the publisher's outbox can wait for it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.routing import Route

from moot.protocol.errors import UsageError
from moot.protocol.extensions import TOPIC_TAG
from moot.server.endpoints import caller_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.settings import read_table
from moot.trust.callers import Caller
from moot.trust.keys import NAME
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry

_REMEMBERED = 24 * 3600


class Subscription(Struct, forbid_unknown_fields=True):
    """An agent that `[topics]` names as a receiver, perhaps with one of its skills."""

    agent: str
    skill: str = ""


class _AudienceRequest(Struct, forbid_unknown_fields=True):
    tag: str


def read_topics(document: Mapping[str, Any]) -> dict[str, list[Subscription]]:
    """Return the subscribers in the file, by their topic's tag."""
    found = {}
    for topic, listed in read_table(
        document.get("topics", {}), dict[str, Any], "moot.toml: topics"
    ).items():
        where = f"moot.toml: topics.{topic}"
        if isinstance(listed, dict):
            raise UsageError(f'{where}: give a list of agents; quote a name with dots: "a.b" = […]')
        found[TOPIC_TAG + topic] = subscribers = [
            Subscription(each) if isinstance(each, str) else each
            for each in read_table(listed, list[str | Subscription], where)
        ]
        for each in subscribers:
            if not NAME.fullmatch(each.agent):
                raise UsageError(f"{where}: {each.agent!r} cannot be an agent's name")
    return found


class Audiences:
    """Finds the receivers of each topic."""

    def __init__(
        self,
        listed: Mapping[str, list[Subscription]],
        *,
        pipeline: RequestPipeline,
        registry: Registry,
        is_imported: Callable[[RegisteredAgent], bool],
    ) -> None:
        self._pipeline, self._registry = pipeline, registry
        self._listed, self._is_imported = listed, is_imported
        # This is only a shortlist: an agent stays under a tag that its card has since dropped.
        self._tagged: defaultdict[str, set[str]] = defaultdict(set)
        self._changed: dict[str, float] = {}

    async def start(self) -> list[Route]:
        """Follow the registry, and return the route."""
        self._registry.watchers.append(self._index)
        for agent in list(self._registry.agents.values()):
            await self._index(agent)
        return [Route("/registry/audience", endpoint(self._serve), methods=["POST"])]

    async def _serve(self, request: Request) -> dict[str, list[str]]:
        caller = await caller_of(self._pipeline, request)
        asked = await read_json(request, _AudienceRequest, self._pipeline.settings.max_card)
        await self._registry.catch_up()  # A subscriber that is left out never gets the message.
        return self.of(caller, asked.tag)

    async def _index(self, agent: RegisteredAgent) -> None:
        self._changed[agent.name] = time.monotonic()
        for tags in agent.skill_tags.values():
            for tag in tags:
                self._tagged[tag].add(agent.name)

    def of(self, caller: Caller, tag: str) -> dict[str, list[str]]:
        """Return each receiver's skills for this tag. An empty id lets the receiver choose."""
        found: dict[str, list[str]] = {}
        for name in sorted(self._tagged.get(tag, ())):
            agent = self._registry.agents.get(name)
            # An imported card's tags are for its own mesh, whose topics may have the same names.
            if agent is None or self._is_imported(agent):
                continue
            if agent.is_live or time.monotonic() - self._changed[name] < _REMEMBERED:
                found[name] = [skill for skill, tags in agent.skill_tags.items() if tag in tags]
        # Named skills first, so that a bare name beside them adds no second task.
        for each in sorted(self._listed.get(tag, ()), key=lambda each: not each.skill):
            skills = found.setdefault(each.agent, [])
            if not skills or each.skill not in ("", *skills):
                skills.append(each.skill)
        allows = self._pipeline.guard.allows
        return {
            name: allowed
            for name, skills in found.items()
            if (allowed := [skill for skill in skills if allows(caller, name, skill)])
        }
