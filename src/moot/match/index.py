"""Ranks agents' skills against a text.

A search has two steps, so that its cost hardly grows with the mesh: a rough pass picks a
shortlist, and only that is scored in full. numpy is imported when the first index is made.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from moot.match.texts import MAX_TEXT, Texts, spaced
from moot.protocol.cards.model import Card, Skill

if TYPE_CHECKING:
    from moot.match.arrays import Floats
    from moot.match.embedder import Embedder
    from moot.match.lexical import QueryTerms

Allow = Callable[[str, str], bool]

_SCORED_WHOLE = 200
_SHORTLIST = 64
_PER_AGENT = 16
_MEANING = 0.75
_THRESHOLDS = {"lexical": (0.1, 0.007, 0.04), "semantic": (0.17, 0.012, 0.11)}
_COMMON_WORDS_ONLY = 0.45
_CROWDED = 500


class Match(NamedTuple):
    agent: str
    skill: str
    score: float  # From 0 to 1.
    confident: bool


class _IndexedSkill(NamedTuple):
    agent: str
    skill: str
    texts: Texts


class Index:
    """Safe to share among threads. With an embedder, calls take milliseconds: use a thread."""

    def __init__(self, embedder: "Embedder | None" = None) -> None:
        from moot.match.lexical import Lexical
        from moot.match.semantic import Semantic

        self.method = "semantic" if embedder else "lexical"
        self._embedder = embedder
        self._lexical, self._semantic = Lexical(), Semantic()
        self._entries: dict[int, _IndexedSkill] = {}
        self._rows: dict[str, list[int]] = {}
        self._spare: list[int] = []
        self._lock = threading.RLock()

    def put(self, agent: str, card: Card) -> None:
        """Add an agent, or replace its skills. If that fails, the index stays as it was."""
        about = f"{spaced(card.name)}: {card.description}"
        self._put(
            agent, [_IndexedSkill(agent, skill.id, Texts.of(skill, about)) for skill in card.skills]
        )

    def _put(self, agent: str, entries: list[_IndexedSkill]) -> None:
        from moot.match.semantic import meaning, sentences

        with self._lock:
            if entries == [self._entries[row] for row in self._rows.get(agent, ())]:
                return
        meanings = []
        if embedder := self._embedder:
            meanings = [meaning(embedder.stored(sentences(entry.texts))) for entry in entries]
        with self._lock:
            self.remove(agent)
            for number, entry in enumerate(entries):
                row = self._spare.pop() if self._spare else len(self._entries)
                self._entries[row] = entry
                self._rows.setdefault(agent, []).append(row)
                self._lexical.add(row, entry.texts)
                if meanings:
                    self._semantic.add(row, meanings[number])

    def remove(self, agent: str) -> None:
        with self._lock:
            for row in reversed(self._rows.pop(agent, [])):
                del self._entries[row]
                self._spare.append(row)
                self._lexical.remove(row)
                if self._embedder:
                    self._semantic.remove(row)

    def search(
        self,
        text: str,
        *,
        limit: int = 10,
        allow: Allow | None = None,
        among: Collection[str] | None = None,
    ) -> list[Match]:
        """Each agent's best skill, best first. `allow` takes an agent's name and a skill's id.

        `among` names every agent that `allow` might pass. If they are few, no other is looked at.
        """
        text = text.strip()[:MAX_TEXT]
        if not text or limit < 1 or not self._entries:
            return []
        vector = self._embedder.embed(text) if self._embedder else None
        with self._lock:
            if not self._entries:
                return []
            query = self._lexical.query(text)
            if (rows := self._few(among)) is None:
                rows = self._shortlist(query, vector, limit, allow)
            elif allow:
                rows = [row for row in rows if allow(*self._entries[row][:2])]
            return self._ranked(query, vector, rows, limit) if rows else []

    def _few(self, among: Collection[str] | None) -> list[int] | None:
        """The rows to choose from, if they are few enough to score them all."""
        if len(self._entries) <= _SCORED_WHOLE:
            return list(self._entries)
        if among is None or len(among) > _SCORED_WHOLE:
            return None
        rows = [row for agent in among for row in self._rows.get(agent, ())]
        return rows if len(rows) <= _SCORED_WHOLE else None

    def _shortlist(
        self, query: "QueryTerms", vector: "Floats | None", limit: int, allow: Allow | None
    ) -> list[int]:
        from moot.match.arrays import best_first

        for thorough in (False, True):
            rough = self._lexical.rough(query, thorough=thorough)
            rows, enough = self._take(best_first(*rough, 2 * _SHORTLIST), limit, allow)
            if enough or vector is not None:
                break
        if vector is not None:
            near = best_first(*self._semantic.rough(vector), 2 * _SHORTLIST)
            rows += self._take(near, limit, allow)[0]
        return list(dict.fromkeys(rows))

    def _take(self, rows: Iterable[int], limit: int, allow: Allow | None) -> tuple[list[int], bool]:
        """The first rows that are allowed, and whether there were enough of them."""
        taken: list[int] = []
        agents: Counter[str] = Counter()
        for row in rows:
            agent, skill, _ = self._entries[row]
            crowding = len(taken) >= _SHORTLIST and agents[agent] >= _PER_AGENT
            if not crowding and (not allow or allow(agent, skill)):
                taken.append(row)
                agents[agent] += 1
                if len(taken) >= _SHORTLIST and len(agents) >= min(limit, len(self._rows)):
                    return taken, True
        return taken, False

    def _ranked(
        self, query: "QueryTerms", vector: "Floats | None", rows: list[int], limit: int
    ) -> list[Match]:
        scores = self._lexical.scores(query, rows)
        if vector is not None:
            scores[:] = (1 - _MEANING) * scores + _MEANING * self._semantic.scores(vector, rows)
        scored = zip(scores.clip(0, 1).astype(float).round(4).tolist(), rows, strict=True)
        best: dict[str, Match] = {}
        # Ties go by name, so that the order in which agents joined does not matter.
        for score, row in sorted(scored, key=lambda pair: (-pair[0], self._entries[pair[1]].agent)):
            if not score or len(best) == limit:
                break
            agent, skill, _ = self._entries[row]
            if agent not in best:
                best[agent] = Match(agent, skill, score, score >= self._threshold(query, row))
        return list(best.values())

    def _threshold(self, query: "QueryTerms", row: int) -> float:
        """What an unrelated query rarely scores. Chance scores rise with the number of skills, and
        with a skill's examples, which are phrased as queries are."""
        if self.method == "lexical" and not self._lexical.shares_a_word(query, row):
            return _COMMON_WORDS_ONLY
        base, per_size, for_examples = _THRESHOLDS[self.method]
        examples = len(self._entries[row].texts.examples)
        size = math.log(min(len(self._entries), _CROWDED))
        return base + per_size * size + for_examples * examples / (examples + 2)


def best_skill(skills: Sequence[Skill], text: str) -> Match:
    """The one of an agent's skills that suits `text` best, by words; the first if none does."""
    index = _index_of(tuple(_IndexedSkill("", skill.id, Texts.of(skill)) for skill in skills))
    return next(iter(index.search(text, limit=1)), Match("", skills[0].id, 0.0, False))


@lru_cache(maxsize=32)
def _index_of(entries: tuple[_IndexedSkill, ...]) -> Index:
    index = Index()
    index._put("", list(entries))
    return index
