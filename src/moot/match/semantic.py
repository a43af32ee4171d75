"""Scores skills by meaning: the cosine between sentence vectors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moot.match.arrays import Floats, Ints, unit, with_room
from moot.match.texts import Texts, words

_BEST_TEXT = 0.25
_WORDS = 0.22


class Meaning(NamedTuple):
    """The vectors of a skill's texts, and their centroid."""

    centre: Floats
    texts: Floats

    @classmethod
    def of(cls, vectors: Floats) -> "Meaning":
        return cls(unit(vectors.sum(axis=0)), vectors)

    def scores(self, queries: Floats) -> Floats:
        """Return the skill's score for each of several queries."""
        return _blend(queries @ self.centre, (queries @ self.texts.T).max(axis=1))


def descriptions(texts: Texts) -> list[str]:
    """What is embedded for a skill, besides its examples."""
    summary = f"{texts.title}: {texts.description}"
    if not set(words(summary)).issuperset(words(texts.tags)):
        summary += f" ({texts.tags})"
    return [summary, texts.description or texts.title]


def mixed(by_meaning: Floats, by_words: Floats) -> Floats:
    """Return the scores that take both meaning and words into account."""
    return np.asarray((1 - _WORDS) * by_meaning.clip(0) + _WORDS * by_words, np.float32)


def _blend(centres: Floats, nearest: Floats) -> Floats:
    return np.asarray((1 - _BEST_TEXT) * centres + _BEST_TEXT * nearest, np.float32)


def _signs(vector: Floats) -> NDArray[np.uint64]:
    return np.packbits(np.pad(vector > 0, (0, -len(vector) % 64))).view(np.uint64)


class Semantic:
    def __init__(self) -> None:
        self._rows: dict[int, Meaning] = {}
        # One bit per dimension, a column per row: small enough to scan whole for each query.
        self._signs: NDArray[np.uint64] = np.zeros((0, 0), np.uint64)
        self._live: NDArray[np.bool_] = np.zeros(0, np.bool_)

    def add(self, row: int, skill: Meaning) -> None:
        signs = _signs(skill.centre)
        if not len(self._signs):
            self._signs = np.zeros((len(signs), 0), np.uint64)
        self._signs = with_room(self._signs, row + 1)
        self._live = with_room(self._live, row + 1)
        self._signs[:, row], self._live[row], self._rows[row] = signs, True, skill

    def remove(self, row: int) -> None:
        del self._rows[row]
        self._live[row] = False

    def rough(self, query: Floats) -> tuple[Ints, Ints]:
        """Every row, and a score that falls with the signs in which it differs from the query."""
        rows = np.flatnonzero(self._live)
        used = self._signs[:, : rows[-1] + 1]
        differing = np.bitwise_count(used ^ _signs(query)[:, None]).sum(axis=0, dtype=np.int32)
        return rows, -differing[rows]

    def scores(self, query: Floats, rows: list[int]) -> Floats:
        chosen = [self._rows[row] for row in rows]
        starts = np.cumsum([0, *(len(row.texts) for row in chosen[:-1])])
        centres = np.array([row.centre for row in chosen]) @ query
        best = np.maximum.reduceat(np.concatenate([row.texts for row in chosen]) @ query, starts)
        return _blend(centres, best)
