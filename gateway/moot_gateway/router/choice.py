"""Chooses the one agent that gets a message, by the agents' skills and the conversation so far."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from moot.match.index import Ranking
from moot.match.texts import COMMON, stem, words
from moot.mesh.registry_client import Query
from moot.protocol.codec import invalid
from moot.protocol.errors import UnsupportedOperation
from moot.protocol.lifecycle import WAITING
from moot.protocol.types import Message
from moot.settings import Settings, read_table
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import NOISE, Search
from moot_gateway.router.memory import (
    Candidate,
    Choice,
    Clarification,
    Conversation,
    Decision,
    Turn,
)

_CONSIDERED = 4
_OFFERED = 3
_INTRODUCED = 10  # agents, where none is near
_SMALL_TALK = COMMON | {"hello", "hey", "hi"}
_STICKINESS = 0.05  # how far another agent must outscore the one that has the conversation
_PLAIN_MATCH = 0.4
_FILLERS = {"ask", "number", "one", "option", "please", "the", "use"}
_ORDINALS = ("first", "second", "third")


class RouterConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The [router] table."""

    fallback: str = ""
    unmatched: Literal["ask", "refuse"] | None = None
    announce: bool = False
    share_with: tuple[str, ...] = ()


def read_router(document: Mapping[str, Any]) -> RouterConfig:
    """Read the [router] table of moot.toml, or raise UsageError."""
    return read_table(document.get("router", {}), RouterConfig, "moot.toml: [router]")


class Chooser:
    """Ranks the agents for a message, and applies the router's rules to the ranking."""

    def __init__(
        self,
        config: RouterConfig,
        settings: Settings,
        guard: Guard,
        registry: Registry,
        search: Search,
    ) -> None:
        self._config, self._settings, self._guard = config, settings, guard
        self._registry, self._search = registry, search

    async def choose(
        self, caller: Caller, message: Message, conversation: Conversation
    ) -> Decision | list[Candidate]:
        """Return where the message goes or, if the caller should be asked, what to offer."""
        last = conversation.turns[-1] if conversation.turns else None
        if last is not None and not self._guard.allows(caller, last.agent, last.skill):
            last = None
        previous, wanted = last.agent if last else "", message.metadata.get("skill") or ""
        if not isinstance(wanted, str):
            raise invalid("message.metadata.skill", "it must be the id of a skill")

        method = self._search.method

        def chosen(pick: Candidate, reason: str, ranked: list[Candidate]) -> Choice:
            others = [each for each in ranked if each.agent != pick.agent][:_OFFERED]
            return Choice(pick.agent, reason, pick.skill, pick.score, others, previous, method)

        if last is not None and last.state in WAITING and wanted in ("", last.skill):
            asker = Candidate(last.agent, last.skill)
            return Decision(chosen(asker, "answer", []), task_id=last.id)
        if conversation.question and (pick := _picked(conversation.question, message)):
            choice = chosen(pick, "picked", conversation.question.options)
            return Decision(choice, request=conversation.question.request)
        ranked, sure, ranking = await self._rank(caller, message, wanted)
        if not sure and await self._registry.catch_up():
            ranked, sure, ranking = await self._rank(caller, message, wanted)
        method = ranking.method
        if wanted:
            pick = _best(ranked, previous) or self._holder(caller, wanted)
            return Decision(chosen(pick, "named-skill", ranked))
        if previous:
            sure = [c for c in sure if c.agent == previous or not self._is_weak(message, c)]
        if pick := _best(sure, previous):
            return Decision(chosen(pick, "match", ranked))
        if default := self._default(caller, last, ranked, refused=ranking.refused):
            return Decision(chosen(*default, ranked))
        return self._options(caller, [] if ranking.refused else self._near(message, ranked))

    async def _rank(
        self, caller: Caller, message: Message, skill: str
    ) -> tuple[list[Candidate], list[Candidate], Ranking]:
        """The best agents, those of them that are confident matches, and the whole ranking."""
        text = message.text.strip()[: self._settings.max_query]
        if not text:
            return [], [], Ranking([], self._search.method)
        # The right agent is worth a retry even if it has just failed; another would do harm.
        query = Query(text, skill=skill, limit=_CONSIDERED)
        hits, ranking = await self._search.rank(caller, query, failing=True)
        matches = [match for _, match in hits if match]
        ranked = [Candidate(each.agent, each.skill, each.score) for each in matches]
        sure = [each for each, match in zip(ranked, matches, strict=True) if match.confident]
        return ranked, sure, ranking

    def _is_weak(self, message: Message, match: Candidate) -> bool:
        """Whether a match rests on one stray word, as "and tomorrow?" does with any forecaster.

        That is too little to take a conversation away from the agent that has it.
        """
        telling = {stem(word) for word in words(message.text[:200]) if word not in COMMON}
        if len(telling) > 1 or match.score >= _PLAIN_MATCH:
            return False
        card = self._registry.agents[match.agent].card
        own = [
            f"{s.name} {s.description} {' '.join(s.tags)}"
            for s in card.skills
            if s.id == match.skill
        ]
        return telling.isdisjoint(map(stem, words(" ".join([card.name, card.description, *own]))))

    def _holder(self, caller: Caller, skill: str) -> Candidate:
        for agent in self._search.listed(caller, Query(skill=skill), failing=True):
            return Candidate(agent.name, skill)
        raise invalid("message.metadata.skill", f"no running agent has the skill {skill[:100]!r}")

    def _default(
        self, caller: Caller, last: Turn | None, ranked: list[Candidate], *, refused: bool
    ) -> tuple[Candidate, str] | None:
        """Who takes a message that matches nobody well, and why.

        One that an operator has said no agent fits goes only to the fallback.
        """

        def scored(agent: str, skill: str = "") -> Candidate:
            return Candidate(agent, skill, next((c.score for c in ranked if c.agent == agent), 0.0))

        if last is not None and not refused and (registered := self._usable(caller, last.agent)):
            still = any(skill.id == last.skill for skill in registered.card.skills)
            return scored(last.agent, last.skill if still else ""), "follow-up"
        if self._usable(caller, self._config.fallback):
            return scored(self._config.fallback), "fallback"
        if (
            not refused
            and self._config.unmatched is None
            and len(some := self._some(caller, 2)) == 1
        ):
            return scored(some[0].name), "only-agent"
        return None

    def _near(self, message: Message, ranked: list[Candidate]) -> list[Candidate]:
        if _SMALL_TALK.issuperset(words(message.text[:200])):
            return []
        return [each for each in ranked if each.score >= NOISE[self._search.method]][:_OFFERED]

    def _options(self, caller: Caller, near: list[Candidate]) -> list[Candidate]:
        """The near skills; or with none, whole agents, which show what the mesh can do."""
        if not (some := self._some(caller, _INTRODUCED)):
            raise UnsupportedOperation("No agent that you may use is running")
        if self._config.unmatched == "refuse":
            names = ", ".join(f"{each.agent} ({each.skill})" for each in near)
            raise UnsupportedOperation(
                "No agent fits this message" + (f"; the nearest are {names}" if near else "")
            )
        return near or [Candidate(agent.name) for agent in some]

    def _usable(self, caller: Caller, name: str) -> RegisteredAgent | None:
        agent = self._registry.live(name)
        return agent and self._search.visible(caller, agent)

    def _some(self, caller: Caller, count: int) -> list[RegisteredAgent]:
        return list(islice(self._search.listed(caller, Query(), failing=True), count))

    def wording(self, options: list[Candidate]) -> str:
        """Return the question that offers these options."""
        lines = ["I am not sure which agent should take that. The nearest are:"]
        if not any(option.skill for option in options):
            some = "some of " if len(options) == _INTRODUCED else ""
            lines = [f"I pass each message to the agent that fits it. Here is {some}what they do:"]
        for number, option in enumerate(options, 1):
            card = self._registry.agents[option.agent].card
            about = next((each for each in card.skills if each.id == option.skill), card)
            skill = f" ({option.skill})" if option.skill else ""
            summary = " ".join(about.description.split())[:160]
            lines.append(f"{number}. {option.agent}{skill}: {summary}")
        return "\n".join([*lines, "Reply with a number, or say more about what you need."])


def _best(ranked: list[Candidate], previous: str) -> Candidate | None:
    close = (c for c in ranked if c.agent == previous and c.score >= ranked[0].score - _STICKINESS)
    return next(close, ranked[0] if ranked else None)


def _picked(question: Clarification, message: Message) -> Candidate | None:
    """The option that a short reply names, by number, agent or skill."""
    found = [word.rstrip(".") for word in re.findall(r"\w[\w.-]*", message.text[:200].lower())]
    said = " ".join(word for word in found if word not in _FILLERS)
    for number, option in enumerate(question.options, 1):
        ordinal = _ORDINALS[number - 1 : number]
        names = (str(number), *ordinal, option.agent.lower(), option.skill.lower())
        if said and said in names:
            return option
    return None
