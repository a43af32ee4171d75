"""Tells an agent that is restarting from one that is gone, so that a deploy fails no caller."""

import time

from moot.mesh.registry_client import Query
from moot.trust.callers import Caller
from moot_gateway.registry.filters import skill_passes
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search


class Restarts:
    """Expects an agent back for `seconds` after its last instance went, or its caller came."""

    def __init__(self, registry: Registry, search: Search, seconds: float) -> None:
        self._registry, self._search, self._seconds = registry, search, seconds
        self._started = time.monotonic()  # An agent that was down by then may have only just left.

    def will_answer(self, caller: Caller, query: Query) -> bool:
        """Return whether a look-up by name, skill or tag that found nothing may soon find one."""
        if query.text or not (query.name or query.skill or query.tag):
            return False
        agents = self._registry.agents
        named = filter(None, [agents.get(query.name)]) if query.name else agents.values()
        is_new = self._has_just_come(caller)
        due = (each for each in named if self._is_due(each, is_caller_new=is_new))
        visible = (self._search.visible(caller, each) for each in due)
        return any(
            skill_passes(query, agent.card, skill)
            for agent in filter(None, visible)
            for skill in agent.card.skills
        )

    def _has_just_come(self, caller: Caller) -> bool:
        """Agents that were down together, however long, come back in any order."""
        own = self._registry.live(caller.subject)
        instances = own.instances.values() if own else ()  # Its tasks resume before it registers.
        return all(time.time() < each.presence.since + self._seconds for each in instances)

    def _is_due(self, agent: RegisteredAgent, *, is_caller_new: bool) -> bool:
        if agent.is_live:
            return agent.is_healthy  # It has just come back, and is listed once it is indexed.
        went = max(agent.stores.values(), default=self._started)
        return not agent.is_external and (is_caller_new or time.monotonic() < went + self._seconds)
