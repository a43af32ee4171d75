"""Warns of agents and skills that moot.toml names, and that do not exist.

None of these is refused, since the agent may yet join, or be deployed with the skill.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from moot.settings import unknown_name
from moot.telemetry import log
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry


class Reference(NamedTuple):
    """An agent, a skill, or that skill of that agent."""

    where: str
    agent: str = ""
    skill: str = ""
    is_member: bool = False  # A team searches for it, and so finds only listed skills.
    either: bool = False  # `skill` may also be an agent's name.


class References:
    """Looks at each reference as soon as it can be judged. Only a running agent shows its skills.

    `expected` names the agents in the file.
    """

    def __init__(
        self, references: Iterable[Reference], registry: Registry, expected: Collection[str]
    ) -> None:
        self._references, self._registry, self._expected = [*references], registry, expected
        self._lacking: set[Reference] = set()
        self._open = [each for each in self._references if not each.agent]

    async def start(self) -> None:
        known = {*self._expected, *self._registry.agents}
        for each in self._references:
            if each.agent and each.agent not in known:
                _warn(each, unknown_name("agent", each.agent, known))
        self._registry.watchers.append(self._look)
        for agent in list(self._registry.agents.values()):
            await self._look(agent)

    async def _look(self, agent: RegisteredAgent) -> None:
        if not agent.is_live:
            return
        for each in self._references:
            if each.agent != agent.name or not each.skill:
                continue
            skills = _listed(agent) if each.is_member else set(agent.skill_tags)
            if each.skill in skills:
                self._lacking.discard(each)
            elif each not in self._lacking:
                self._lacking.add(each)
                problem = unknown_name("skill", each.skill, skills)
                log.warning("moot.toml: %s cannot reach %s: %s", each.where, agent.name, problem)
        if self._open and all(map(self._registry.live, self._expected)):
            self._look_in_all()

    def _look_in_all(self) -> None:
        """Any agent might have had these skills, so they are judged once all have started."""
        agents = self._registry.agents
        skills = {skill for agent in agents.values() for skill in _listed(agent)}
        for each in self._open:
            known = {*skills, *agents} if each.either else skills
            if each.skill not in known:
                what = "agent or skill" if each.either else "skill"
                _warn(each, unknown_name(what, each.skill, known))
        self._open = []


def _listed(agent: RegisteredAgent) -> set[str]:
    return {skill.id for skill in agent.card.skills}


def _warn(reference: Reference, problem: str) -> None:
    log.warning("moot.toml: %s waits for an %s", reference.where, problem)
