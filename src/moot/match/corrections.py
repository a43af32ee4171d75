"""Finds the corrected requests that a query resembles.

They are kept apart from the skills, so that a correction changes nothing for any other request.
"""

from collections.abc import Callable, Mapping
from itertools import islice

import numpy as np

from moot.match.arrays import Floats, best_first
from moot.match.lexical import Lexical
from moot.match.semantic import mixed
from moot.match.texts import Corrected, Texts, words

_SHORTLIST = 16
# A query that scores less against a corrected request is another request.
_LIKE_IN_MEANING, _LIKE_IN_WORDS = 0.35, 0.4
_DOUBT = 0.05  # One request is weaker evidence than a card, so in a close call the card wins.


class Corrections:
    """A set of corrected requests, each with its vector if there is a model."""

    def __init__(self) -> None:
        self.rows: dict[Corrected, int] = {}
        self._requests: dict[int, Corrected] = {}
        self._by_words: dict[tuple[str, ...], int] = {}
        self._spare: list[int] = []
        self._lexical = Lexical()
        self._vectors: Floats = np.zeros((0, 0), np.float32)

    def add(self, request: Corrected, vector: Floats | None) -> None:
        row = self._spare.pop() if self._spare else len(self.rows)
        self.rows[request], self._requests[row] = row, request
        self._by_words[tuple(words(request.text))] = row
        self._lexical.add(row, Texts(request.text, "", "", (), ""))
        if vector is not None:
            if row >= len(self._vectors):
                self._vectors = np.resize(self._vectors, (2 * row + 1, len(vector)))
            self._vectors[row] = vector

    def remove(self, request: Corrected) -> None:
        self._spare.append(row := self.rows.pop(request))
        del self._requests[row]
        if self._by_words.get(key := tuple(words(request.text))) == row:
            del self._by_words[key]
        self._lexical.remove(row)

    def like(
        self, text: str, cosines: Callable[[Floats], Floats] | None
    ) -> Mapping[Corrected, float]:
        """Return the requests that `text` resembles, each with a score. Its own words score 1."""
        if not self.rows:
            return {}
        query = self._lexical.query(text)
        rough = self._lexical.rough(query, thorough=True)
        rows = list(islice(best_first(*rough, _SHORTLIST), _SHORTLIST))
        if cosines:
            meaning, live = cosines(self._vectors), np.fromiter(self._requests, np.intp)
            rows += islice(best_first(live, meaning[live], _SHORTLIST), _SHORTLIST)
        if (same := self._by_words.get(tuple(words(text)))) is not None:
            rows.append(same)
        if not rows:
            return {}
        scores = self._lexical.scores(query, rows)
        if cosines:
            scores = mixed(meaning[rows], scores)
        return {
            self._requests[row]: 1.0 if row == same else score - _DOUBT
            for row, score in zip(rows, scores.tolist(), strict=True)
            if row == same or score >= (_LIKE_IN_MEANING if cosines else _LIKE_IN_WORDS)
        }


def raised(score: float, likeness: float, best: float) -> float:
    """Return a skill's score for a query that is like a request corrected to that skill.

    A skill that nearly had the query anyway is told from its rivals by fine differences, which one
    request must not override. So the nearer it is to the `best` score, the more its own counts.
    """
    own = 0.5 * score / best if best and likeness < 1 else 0
    return max(score, round(own * score + (1 - own) * likeness, 4))
