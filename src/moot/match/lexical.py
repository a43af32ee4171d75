"""Scores skills by the words, and parts of words, that they share with a query (TF-IDF).

Rows hold plain term weights. Rarity is applied when scoring, so adding a row changes no other.
"""

import math
from array import array
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moot.match.arrays import Floats, Ints, with_room
from moot.match.texts import COMMON, Texts, stem, words

_COMMON_WEIGHT = 0.4
_PAIR_WEIGHT = 0.5
_STEM_WEIGHT = 0.6
_ABOUT_WEIGHT = 0.3
_PRIOR_ROWS = 20  # Rarity is reckoned as if there were this many more, unrelated, skills.
_POSTINGS = 3000  # How many entries a quick shortlist may read.


class QueryTerms(NamedTuple):
    weights: Floats  # By term id, of length 1 together with the terms that no skill has.
    keys: list[str]
    phrases: list[str]


class _Row(NamedTuple):
    terms: Ints
    weights: Floats
    keys: str


@lru_cache(maxsize=16384)
def _word_terms(word: str) -> tuple[tuple[str, float], ...]:
    if word in COMMON:
        return ((f"={word}", _COMMON_WEIGHT),)
    padded = f" {word} "
    grams = [padded[n : n + size] for size in (3, 4) for n in range(len(padded) - size + 1)]
    share = len(grams) ** -0.5
    return ((f"={stem(word)}", _STEM_WEIGHT), *((gram, share) for gram in grams))


def _terms(found: list[str]) -> dict[str, float]:
    """The terms of one text, as a vector of length 1."""
    terms: dict[str, float] = defaultdict(float)
    for word, count in Counter(found).items():
        repeats = 1 + math.log(count)
        for term, weight in _word_terms(word):
            terms[term] += weight * repeats
    for first, second in pairwise(map(stem, found)):
        terms[f"{first}+{second}"] = _PAIR_WEIGHT
    length = math.hypot(*terms.values())
    return {term: weight / length for term, weight in terms.items()}


def _keys(found: list[str]) -> list[str]:
    """What a shortlist looks rows up by. A word's start still matches after most typos."""
    telling = [word for word in dict.fromkeys(found) if word not in COMMON]
    return list(dict.fromkeys(key for word in telling for key in (stem(word), f"{word[:4]}-")))


def _phrases(found: list[str]) -> list[str]:
    """Further keys, for texts such as "what can you do" that have only common words."""
    return list(dict.fromkeys(map("+".join, filter(COMMON.issuperset, pairwise(found)))))


class Lexical:
    def __init__(self) -> None:
        self._rows: dict[int, _Row] = {}
        self._ids: dict[str, int] = {}
        self._names: list[str] = []
        self._spare: list[int] = []
        self._counts: Floats = np.zeros(0, np.float32)  # How many rows have each term.
        self._postings: dict[str, array[int]] = {}
        self._brevity: Floats = np.zeros(0, np.float32)

    def add(self, row: int, texts: Texts) -> None:
        own = (texts.title, texts.description, texts.tags, *texts.examples)
        total: dict[str, float] = defaultdict(float)
        every: list[str] = []
        for text, share in (*((text, 1.0) for text in own), (texts.about, _ABOUT_WEIGHT)):
            every += (found := words(text))
            # A long text says more than a short one, but not in proportion.
            share *= len(found) ** (1 / 3)
            for term, weight in _terms(found).items():
                total[term] += (share * weight) ** 2
        total = total or {"": 1.0}
        terms = np.array([self._id(term) for term in total], np.int32)
        self._counts = with_room(self._counts, len(self._names))
        self._counts[terms] += 1
        keys = _keys(every) + _phrases(every)
        for key in keys:
            self._postings.setdefault(key, array("i")).append(row)
        self._brevity = with_room(self._brevity, row + 1)
        self._brevity[row] = (1 + len(keys)) ** -0.25
        weights = np.sqrt(np.fromiter(total.values(), np.float32))
        self._rows[row] = _Row(terms, weights, " ".join(keys))

    def remove(self, row: int) -> None:
        terms, _, keys = self._rows.pop(row)
        self._counts[terms] -= 1
        for unused in terms[self._counts[terms] == 0].tolist():
            del self._ids[self._names[unused]]
            self._spare.append(unused)
        for key in keys.split():
            posting = self._postings[key]
            del posting[int((np.frombuffer(posting, np.intc) == row).argmax())]
            if not posting:
                del self._postings[key]

    def _id(self, term: str) -> int:
        if term not in self._ids:
            if not self._spare:
                self._spare.append(len(self._names))
                self._names.append("")
            self._ids[term] = self._spare.pop()
            self._names[self._ids[term]] = term
        return self._ids[term]

    def _rarity(self, counts: Floats) -> Floats:
        rarity: Floats = 1 + np.log(np.float32(len(self._rows) + _PRIOR_ROWS) / counts)
        return rarity

    def query(self, text: str) -> QueryTerms:
        found = words(text)
        terms = _terms(found)
        ids = np.array([self._ids.get(term, -1) for term in terms], np.intp)
        known = ids >= 0
        weights = np.fromiter(terms.values(), np.float32)
        weights *= self._rarity(np.where(known, self._counts[ids], np.float32(1)))
        dense = np.zeros(len(self._names), np.float32)
        dense[ids[known]] = weights[known] / np.linalg.norm(weights)
        return QueryTerms(dense, _keys(found), _phrases(found))

    def rough(self, query: QueryTerms, *, thorough: bool) -> tuple[Ints, Floats]:
        """Rows that share a word with the query, rarest words first, and a rough score for each."""
        keys = query.keys or query.phrases
        postings = sorted(filter(None, map(self._postings.get, keys)), key=len)
        rows, shares = array("i"), array("f")
        for posting in postings:
            taken = posting if thorough else posting[: _POSTINGS - len(rows)]
            rows += taken
            shares += array("f", [math.log(1 + len(self._rows) / len(posting))]) * len(taken)
        distinct, places = np.unique(np.frombuffer(rows, np.intc), return_inverse=True)
        return distinct, np.bincount(places, shares).astype(np.float32) * self._brevity[distinct]

    def scores(self, query: QueryTerms, rows: list[int]) -> Floats:
        """The cosine between the query and each of `rows`."""
        chosen = [self._rows[row] for row in rows]
        terms = np.concatenate([row.terms for row in chosen], dtype=np.intp)
        starts = np.cumsum([0, *(len(row.terms) for row in chosen[:-1])])
        weights = np.concatenate([row.weights for row in chosen])
        weights *= self._rarity(self._counts.take(terms))
        shared = np.add.reduceat(weights * query.weights.take(terms), starts)
        return np.asarray(shared / np.sqrt(np.add.reduceat(weights * weights, starts)), np.float32)

    def shares_a_word(self, query: QueryTerms, row: int) -> bool:
        """Whether they have a word in common that is not one of the commonest."""
        return not set(query.keys).isdisjoint(self._rows[row].keys.split())
