"""Scores memories by the words, and parts of words, that they share with a query (BM25)."""

import math
import re
from array import array

import numpy as np
from numpy.typing import NDArray

from moot.match.arrays import Floats
from moot.match.texts import COMMON, stem, words

_PREFIX = 4
_LENGTH_WEIGHT = 0.27  # With each term counted once, BM25's k1 = 1.2 and b = 0.5 come to this.
_SPEAKER = re.compile(r"([^:：\n]{1,40})(?::\s|：)")
_BYTES_PER_KEY = 200


def _terms(word: str) -> tuple[tuple[str, float], ...]:
    """A word counts as much by its stem as by its parts, which outlast typos and inflection."""
    if word in COMMON or word.isdigit():
        return ((word, 2.0),)
    if word.isascii():
        root = stem(stem(word))
        root = root[:-1] if len(root) > 3 and root[-1] == root[-2] else root
        return (root, 1.0), (f"{word[:_PREFIX]}-", 1.0)
    # Other scripts also inflect at the start, or have words of one character.
    size = 1 if len(word) <= 2 else 3
    parts = [word[start : start + size] for start in range(len(word) - size + 1)]
    return (word, 1.0), *((f"{part}-", 1 / len(parts)) for part in parts)


class WordIndex:
    """Holds the rows that have each word, and the words that have each term.

    A word is thus cut into terms once, and not for each text, so a large set is read quickly.
    """

    def __init__(self) -> None:
        self._postings: dict[str, array[int]] = {}
        self._words_of: dict[str, list[array[int]]] = {}  # as their postings
        self._entries = 0

    @property
    def size(self) -> int:
        """Roughly how many bytes it takes."""
        return 4 * self._entries + _BYTES_PER_KEY * (len(self._postings) + len(self._words_of))

    def add(self, row: int, text: str) -> int:
        """Index a text, and return how many of its words are not common ones."""
        found = words(text)
        distinct, postings = set(found), self._postings
        if speaker := _SPEAKER.match(text):
            distinct.update(f"{word}:" for word in words(speaker[1]))
        for word in distinct.difference(postings):
            postings[word] = array("i")
            for term in [word] if word.endswith(":") else dict(_terms(word)):
                self._words_of.setdefault(term, []).append(postings[word])
        for word in distinct:
            postings[word].append(row)
        self._entries += len(distinct)
        return len(found) - sum(map(COMMON.__contains__, found))

    def scores(self, query: list[str], lengths: Floats, visible: NDArray[np.bool_]) -> Floats:
        """Return a score for each row. The best is 1, unless no visible row has the words."""
        telling = [word for word in query if word not in COMMON] or query
        scores, count = np.zeros(len(visible), np.float32), np.count_nonzero(visible)
        for term, weight in dict(pair for word in telling for pair in _terms(word)).items():
            rows = np.flatnonzero(self._having([term], len(visible)) & visible)
            scores[rows] += weight * math.log(1 + (count - len(rows) + 0.5) / (len(rows) + 0.5))
        usual = max(float(lengths[visible].mean()), 1)
        scores /= 1 + _LENGTH_WEIGHT * (lengths / usual - 1)
        scores /= max(float(scores.max()), 1e-9)
        return scores

    def spoken_by(self, query: list[str], size: int) -> NDArray[np.bool_]:
        """Return which rows begin as "Ana: …" does, with a name that is in the query."""
        return self._having([f"{word}:" for word in set(query) - COMMON], size)

    def _having(self, terms: list[str], size: int) -> NDArray[np.bool_]:
        """Return which rows have any of these terms."""
        rows = b"".join(posting for term in terms for posting in self._words_of.get(term, ()))
        found = np.zeros(size, np.bool_)
        found[np.frombuffer(rows, np.intc)] = True
        return found
