"""Ranks agents' skills against a text.

A search has two steps, so that its cost hardly grows with the mesh: a rough pass picks a
shortlist, and only that is scored in full. numpy is imported when the first index is made.
"""

import math
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from moot.match.texts import MAX_TEXT, Corrected, Texts, spaced
from moot.protocol.cards.model import Card, Skill
from moot.protocol.errors import Unavailable

if TYPE_CHECKING:
    from moot.match.arrays import Floats
    from moot.match.embedder import Embedder
    from moot.match.lexical import QueryTerms
    from moot.match.semantic import Meaning

T = TypeVar("T")
Allow = Callable[[str, str], bool]

_SCORED_WHOLE = 200
_SHORTLIST = 64
_PER_AGENT = 16
_COMMON_WORDS_ONLY = 0.45
_CROWDED = 500


class Match(NamedTuple):
    agent: str
    skill: str
    score: float  # From 0 to 1.
    confident: bool


class Ranking(NamedTuple):
    """The outcome of a search."""

    matches: list[Match]
    method: str
    refused: bool = False  # A correction says that no agent fits, so no match is confident.


class _IndexedSkill(NamedTuple):
    agent: str
    skill: str
    texts: Texts


class Index:
    """Safe to share among threads. With an embedder, calls take milliseconds: use a thread.

    If the embedder fails, the index ranks by words from then on, and calls `on_failure`. It never
    ranks by the vectors of only some skills.
    """

    def __init__(
        self,
        embedder: "Embedder | None" = None,
        on_failure: Callable[[Unavailable], object] | None = None,
    ) -> None:
        from moot.match.calibration import Calibration
        from moot.match.corrections import Corrections
        from moot.match.lexical import Lexical
        from moot.match.semantic import Semantic

        self._embedder, self._on_failure = embedder, on_failure
        self._lexical, self._semantic, self._corrections = Lexical(), Semantic(), Corrections()
        self._entries: dict[int, _IndexedSkill] = {}
        self._rows: dict[str, list[int]] = {}
        self._spare: list[int] = []
        self._lock = threading.RLock()
        if calibration := self._with_model(Calibration):
            self._calibration = calibration

    @property
    def method(self) -> str:
        return "semantic" if self._embedder else "lexical"

    def _with_model(self, work: Callable[["Embedder"], T]) -> T | None:
        """Return what `work` makes with the embedder, or None if there is none or it fails."""
        try:
            return work(embedder) if (embedder := self._embedder) else None
        except Unavailable as error:
            with self._lock:
                is_first, self._embedder = self._embedder is not None, None
            if is_first and self._on_failure:
                self._on_failure(error)
            return None

    def put(self, agent: str, card: Card) -> None:
        """Add an agent, or replace its skills. If that fails, the index stays as it was."""
        self.put_all({agent: card})

    def put_all(self, cards: Mapping[str, Card]) -> None:
        """Put several agents. Their texts are embedded together, which saves an endpoint calls."""
        self._put_all({agent: _entries(agent, card) for agent, card in cards.items()})

    def _put_all(self, agents: Mapping[str, list[_IndexedSkill]]) -> None:
        with self._lock:
            changed = {
                agent: entries
                for agent, entries in agents.items()
                if entries != [self._entries[row] for row in self._rows.get(agent, ())]
            }
        skills = [entry for entries in changed.values() for entry in entries]
        meanings = iter(self._with_model(lambda model: _meanings(model, skills)) or ())
        for agent, entries in changed.items():
            self._put(agent, entries, list(islice(meanings, len(entries))))

    def _put(self, agent: str, entries: list[_IndexedSkill], meanings: list["Meaning"]) -> None:
        chances = [each.scores(self._calibration.background) for each in meanings]
        with self._lock:
            self.remove(agent)
            for number, entry in enumerate(entries):
                row = self._spare.pop() if self._spare else len(self._entries)
                self._entries[row] = entry
                self._rows.setdefault(agent, []).append(row)
                self._lexical.add(row, entry.texts)
                if self._embedder:
                    self._semantic.add(row, meanings[number])
                    key = zlib.crc32(ascii(entry[:2]).encode())
                    self._calibration.add(row, key, chances[number])

    def remove(self, agent: str) -> None:
        with self._lock:
            for row in reversed(self._rows.pop(agent, [])):
                del self._entries[row]
                self._spare.append(row)
                self._lexical.remove(row)
                if self._embedder:
                    self._semantic.remove(row)
                    self._calibration.remove(row)

    def correct(self, requests: AbstractSet[Corrected]) -> None:
        """Make these the corrected requests. They are users' words, so no vector goes to disk."""
        known = self._corrections.rows
        with self._lock:
            new = [each for each in requests if each not in known]
        texts = [each.text for each in new]
        vectors = self._with_model(lambda model: model.vectors(texts, queries=True))
        with self._lock:
            for each in known.keys() - requests:
                self._corrections.remove(each)
            for number, each in enumerate(new):
                if each not in known:
                    self._corrections.add(each, None if vectors is None else vectors[number])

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
        return self.rank(text, limit=limit, allow=allow, among=among).matches

    def rank(
        self,
        text: str,
        *,
        limit: int = 10,
        allow: Allow | None = None,
        among: Collection[str] | None = None,
    ) -> Ranking:
        """Do what `search` does, and say how the matches were found."""
        text = text.strip()[:MAX_TEXT]
        if not text or limit < 1 or not self._entries:
            return Ranking([], self.method)
        vector = self._with_model(lambda model: model.embed(text))
        with self._lock:
            if not self._entries:
                return Ranking([], self.method)
            vector = vector if self._embedder else None
            query = self._lexical.query(text)
            if (rows := self._few(among)) is None:
                rows = self._shortlist(query, vector, limit, allow)
            elif allow:
                rows = [row for row in rows if allow(*self._entries[row][:2])]
            taught, unfit = self._taught(text, vector, allow)
            scores = self._scores(query, vector, list(dict.fromkeys([*rows, *taught])), taught)
            refused = unfit > max(scores.values(), default=0)
            is_sure = self._judge(query, vector)
            matches = [
                Match(
                    *self._entries[row][:2],
                    scores[row],
                    not refused and (row in taught or is_sure(row, scores[row])),
                )
                for row in islice(self._best_of_each(scores), limit)
            ]
            return Ranking(matches, self.method, refused)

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

    def _taught(
        self, text: str, vector: "Floats | None", allow: Allow | None
    ) -> tuple[dict[int, float], float]:
        """How like the query is to requests corrected to each row, and to those that none fits."""

        def cosines(requests: "Floats") -> "Floats":
            assert vector is not None
            return self._calibration.scaled_pairs(requests @ vector)

        taught: dict[int, float] = {}
        unfit = 0.0
        alike = self._corrections.like(text, None if vector is None else cosines)
        for (_, agent, skill), likeness in alike.items():
            if not agent:
                unfit = max(unfit, likeness)
            for row in self._rows.get(agent, ()):
                if self._entries[row].skill == skill and (not allow or allow(agent, skill)):
                    taught[row] = max(taught.get(row, 0), likeness)
        return taught, unfit

    def _scores(
        self,
        query: "QueryTerms",
        vector: "Floats | None",
        rows: list[int],
        taught: Mapping[int, float],
    ) -> dict[int, float]:
        from moot.match.corrections import raised
        from moot.match.semantic import mixed

        if not rows:
            return {}
        found = self._lexical.scores(query, rows)
        if vector is not None:
            found = mixed(
                self._calibration.scaled(self._semantic.scores(vector, rows), rows), found
            )
        scores = dict(zip(rows, found.clip(0, 1).astype(float).round(4).tolist(), strict=True))
        best = max(scores.values())
        return scores | {row: raised(scores[row], like, best) for row, like in taught.items()}

    def _best_of_each(self, scores: Mapping[int, float]) -> Iterable[int]:
        """The row of each agent's best skill, best first."""
        seen = set()
        # Ties go by name, so that the order in which agents joined does not matter.
        for row in sorted(scores, key=lambda row: (-scores[row], self._entries[row].agent)):
            if scores[row] and (agent := self._entries[row].agent) not in seen:
                seen.add(agent)
                yield row

    def _judge(self, query: "QueryTerms", vector: "Floats | None") -> Callable[[int, float], bool]:
        """Return a test of whether a row's score is more than an unrelated query gets."""

        def examples(row: int) -> int:
            return len(self._entries[row].texts.examples)

        def by_words(row: int, score: float) -> bool:
            if not self._lexical.shares_a_word(query, row):
                return score >= _COMMON_WORDS_ONLY
            # Chance scores rise with the number of skills, and with a skill's examples.
            size, count = math.log(min(len(self._entries), _CROWDED)), examples(row)
            return score >= 0.1 + 0.007 * size + 0.04 * count / (count + 2)

        if vector is None:
            return by_words
        threshold = self._calibration.threshold(vector)
        return lambda row, score: score >= threshold + self._calibration.for_examples(examples(row))


def _entries(agent: str, card: Card) -> list[_IndexedSkill]:
    about = f"{spaced(card.name)}: {card.description}"
    return [_IndexedSkill(agent, skill.id, Texts.of(skill, about)) for skill in card.skills]


def _meanings(embedder: "Embedder", entries: Sequence[_IndexedSkill]) -> list["Meaning"]:
    """Embed skills' texts. Examples are requests, so they get the model's prompt for queries."""
    import numpy as np

    from moot.match.semantic import Meaning, descriptions

    skills = [(descriptions(entry.texts), entry.texts.examples) for entry in entries]
    about = iter(embedder.stored([text for texts, _ in skills for text in texts]))
    asked = iter(embedder.stored([text for _, texts in skills for text in texts], queries=True))
    return [
        Meaning.of(np.array([*islice(about, len(first)), *islice(asked, len(second))]))
        for first, second in skills
    ]


def best_skill(skills: Sequence[Skill], text: str) -> Match:
    """The one of an agent's skills that suits `text` best, by words; the first if none does."""
    index = _index_of(tuple(_IndexedSkill("", skill.id, Texts.of(skill)) for skill in skills))
    return next(iter(index.search(text, limit=1)), Match("", skills[0].id, 0.0, False))


@lru_cache(maxsize=32)
def _index_of(entries: tuple[_IndexedSkill, ...]) -> Index:
    index = Index()
    index._put("", list(entries), [])
    return index
