"""Finds what makes a mesh hard to route: skills that overlap, and skills without examples."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from moot.match.index import Index, Match
from moot.match.texts import Texts
from moot.protocol.cards.model import Card, Skill

_OVERLAP = {"lexical": 0.4, "semantic": 0.55}


class SkillProblem(Struct, omit_defaults=True):
    problem: Literal["overlap", "no-examples"]
    agent: str
    skill: str
    other_agent: str = ""
    other_skill: str = ""
    score: float = 0


def review(index: Index, cards: Mapping[str, Card]) -> list[SkillProblem]:
    """Overlaps, worst first, then the skills without examples. `index` holds `cards`."""
    skills = [(agent, skill) for agent, card in cards.items() for skill in card.skills]
    overlaps = [
        SkillProblem("overlap", agent, skill.id, rival.agent, rival.skill, rival.score)
        for agent, skill in skills
        for rival in _rivals(index, agent, skill)
    ]
    pairs: dict[frozenset[tuple[str, str]], SkillProblem] = {}
    for each in sorted(overlaps, key=lambda each: -each.score):
        pair = frozenset({(each.agent, each.skill), (each.other_agent, each.other_skill)})
        pairs.setdefault(pair, each)
    bare = [
        SkillProblem("no-examples", agent, skill.id)
        for agent, skill in skills
        if not skill.examples
    ]
    return [*pairs.values(), *bare]


def _rivals(index: Index, agent: str, skill: Skill) -> Iterator[Match]:
    """The other skills that suit this one's description well, or would take one of its examples."""
    texts = Texts.of(skill)
    others = index.search(
        " ".join((texts.title, texts.description, *texts.examples)),
        limit=3,
        allow=lambda *other: other != (agent, skill.id),
    )
    yield from (match for match in others if match.score >= _OVERLAP[index.method])
    for example in texts.examples:
        for match in index.search(example, limit=1):
            if (match.agent, match.skill) != (agent, skill.id):
                yield match
