"""Scores memories by the words, and parts of words, that they share with a query (BM25)."""

import math
import re
from array import array
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moot.match.arrays import Floats
from moot.match.texts import COMMON, stem, words

_PREFIX = 4
_LENGTH_WEIGHT = 0.27  # With each term counted once, BM25's k1 = 1.2 and b = 0.5 come to this.
_SPEAKER = re.compile(r"([^:：\n]{1,40})(?::\s|：)")
_BYTES_PER_TERM = 200


@lru_cache(maxsize=32768)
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
    """Holds, for each term, the rows that have it."""

    def __init__(self) -> None:
        self._postings: dict[str, array[int]] = {}
        self._entries = 0

    @property
    def size(self) -> int:
        """Roughly how many bytes it takes."""
        return 4 * self._entries + _BYTES_PER_TERM * len(self._postings)

    def add(self, row: int, text: str) -> int:
        """Index a text, and return how many of its words are not common ones."""
        found = words(text)
        terms = {term for word in found for term, _ in _terms(word)}
        if speaker := _SPEAKER.match(text):
            terms.update(f"{word}:" for word in words(speaker[1]))
        for term in terms:
            if (posting := self._postings.get(term)) is None:
                posting = self._postings[term] = array("i")
            posting.append(row)
        self._entries += len(terms)
        return sum(word not in COMMON for word in found)

    def scores(self, query: list[str], lengths: Floats, visible: NDArray[np.bool_]) -> Floats:
        """Return a score for each row. The best is 1, unless no visible row has the words."""
        telling = [word for word in query if word not in COMMON] or query
        scores, count = np.zeros(len(visible), np.float32), np.count_nonzero(visible)
        for term, weight in dict(pair for word in telling for pair in _terms(word)).items():
            rows = self._rows(term)
            rows = rows[visible[rows]]
            scores[rows] += weight * math.log(1 + (count - len(rows) + 0.5) / (len(rows) + 0.5))
        usual = max(float(lengths[visible].mean()), 1)
        scores /= 1 + _LENGTH_WEIGHT * (lengths / usual - 1)
        scores /= max(float(scores.max()), 1e-9)
        return scores

    def spoken_by(self, query: list[str], size: int) -> NDArray[np.bool_]:
        """Return which rows begin as "Ana: …" does, with a name that is in the query."""
        found = np.zeros(size, np.bool_)
        for word in set(query) - COMMON:
            found[self._rows(f"{word}:")] = True
        return found

    def _rows(self, term: str) -> NDArray[np.intp]:
        return np.frombuffer(self._postings.get(term, b""), np.intc).astype(np.intp)
