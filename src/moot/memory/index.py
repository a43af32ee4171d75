"""Ranks one set's memories against a text, by relevance, recency and importance.

A memory's *match* comes from its own words and meaning. Its *relevance* adds its context, since
the answer to a question is often said just after the words that the query shares. The weights were
fitted on three conversations of the data that bench/recall.py measures with.

Each memory has a row, in the order of adding. The index keeps no texts.
"""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from moot.match.arrays import Floats, Ints, with_room
from moot.match.texts import words
from moot.memory.dates import named_dates
from moot.memory.vectors import VectorIndex
from moot.memory.words import WordIndex
from moot.store.memories import Memory

_MEANING = 0.5  # its share of a match
# What a memory gets of the matches before it and after it in its source, nearest first.
_EARLIER, _LATER = (0.25, 0.2), (0.15, 0.07)
_ANSWER = 0.35  # It gets this much more from a question just before it.
_SOURCE = 0.8  # It gets this much of the best match in its source.
_FULL_LENGTH = 30  # A memory with fewer telling words, such as "Wow!", gets less of its context.
_SPEAKER, _MONTH, _DAY = 0.4, 0.5, 0.3  # where the query names them
_RECENCY, _HALF_LIFE = 0.2, 30 * 86_400  # Recency falls as 1 / age, and so never quite ends.
_IMPORTANCE = 0.15  # for each doubling
_FLOOR = 0.25  # Recency and importance multiply this too, and so order what does not match.

_BEST_BY_WORDS = 200  # These rows and their neighbours are always scored by meaning too.
_BYTES_PER_ROW = 300
_QUESTION_MARKS = frozenset("?？؟")


class MemoryIndex:
    """Row 0 stands for no memory, so that a row with no neighbour needs no special case."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}  # of the memories that are not forgotten
        self.ids = [""]
        self.vectors = VectorIndex()
        self._words = WordIndex()
        self._sources: dict[str, int] = {}
        self._last: dict[int, int] = {}  # the latest row of each source
        self._supersedes: dict[int, list[int]] = {}
        self._hidden = np.ones(1, np.int32)  # by being forgotten, and by each that supersedes it
        self._links = np.zeros((3, 1), np.intp)  # the row before, the row after, and the source
        self._traits = np.zeros((3, 1), np.float32)  # length, whether it asks, weight
        self._dates = np.zeros((3, 1), np.int16)
        self._times = np.zeros(1, np.float64)

    @property
    def size(self) -> int:
        """Roughly how many bytes it takes."""
        return _BYTES_PER_ROW * len(self.ids) + self._words.size + self.vectors.size

    def add(self, memory: Memory) -> int:
        row = self.rows[memory.id] = len(self.ids)
        self.ids.append(memory.id)
        self._hidden = with_room(self._hidden, row + 1)
        self._links = with_room(self._links, row + 1)
        self._traits = with_room(self._traits, row + 1)
        self._dates = with_room(self._dates, row + 1)
        self._times = with_room(self._times, row + 1)
        source = self._sources.setdefault(memory.source, len(self._sources) + 1)
        before, self._last[source] = self._last.get(source, 0), row
        self._links[:, row] = before, 0, source
        if before:
            self._links[1, before] = row
        asks = not _QUESTION_MARKS.isdisjoint(memory.text)
        weight = 1 + _IMPORTANCE * math.log2(1 + memory.importance)
        self._traits[:, row] = self._words.add(row, memory.text), asks, weight
        when = memory.when
        self._dates[:, row], self._times[row] = (when.year, when.month, when.day), when.timestamp()
        if older := [self.rows[each] for each in memory.supersedes if each in self.rows]:
            self._supersedes[row] = older
            self._hidden[older] += 1
        return row

    def remove(self, memory_id: str) -> None:
        """The memories that it superseded count again."""
        if (row := self.rows.pop(memory_id, None)) is None:
            return
        self._hidden[row] += 1
        self._hidden[self._supersedes.pop(row, [])] -= 1
        before, after, source = self._links[:, row].tolist()
        if before:
            self._links[1, before] = after
        if after:
            self._links[0, after] = before
        else:
            self._last[source] = before

    def is_superseded(self, memory_id: str) -> bool:
        return memory_id in self.rows and bool(self._hidden[self.rows[memory_id]])

    def superseded_by(self, memory_id: str) -> list[str]:
        """Return the ids of the memories that this one takes the place of."""
        return [self.ids[row] for row in self._supersedes.get(self.rows[memory_id], ())]

    def current(self) -> list[str]:
        """Return the ids of the memories that are not superseded, oldest first."""
        rows = np.flatnonzero(self._visible())
        return [self.ids[row] for row in rows[np.argsort(self._times[rows], stable=True)].tolist()]

    def latest(self, before: tuple[float, str], limit: int) -> list[str]:
        """Return the ids that come before a time and an id, latest first, superseded or not."""
        rows = np.fromiter(self.rows.values(), np.intp)
        rows = rows[self._times[rows] <= before[0]]
        times = self._times[rows]
        if len(earlier := np.sort(times[times < before[0]])) > limit:
            rows = rows[times >= earlier[-limit]]
        found = zip(self._times[rows].tolist(), (self.ids[row] for row in rows), strict=True)
        return [key for _, key in heapq.nlargest(limit, (each for each in found if each < before))]

    def search(self, text: str, vector: bytes | None, limit: int, now: float) -> list[str]:
        """Return the ids of the best memories, best first. `now` is in seconds."""
        size, visible, query = len(self.ids), self._visible(), words(text)
        if not (limit := min(limit, int(np.count_nonzero(visible)))):
            return []
        match = self._match(query, vector, visible)
        relevance = match + self._context(match.clip(min=0))
        relevance += np.float32(_SPEAKER) * self._words.spoken_by(query, size)
        relevance += self._on_named_dates(text)
        recency = _HALF_LIFE / (_HALF_LIFE + (now - self._times[:size]).clip(min=0))
        scores = (relevance + _FLOOR).clip(min=0.01) * self._traits[2, :size]
        ranked = np.where(visible, scores * (1 + _RECENCY * recency), 0)
        rows = _largest(ranked, limit)
        return [self.ids[row] for row in rows[np.lexsort((-rows, -ranked[rows]))].tolist()]

    def _visible(self) -> NDArray[np.bool_]:
        visible: NDArray[np.bool_] = self._hidden[: len(self.ids)] == 0
        return visible

    def _match(self, query: list[str], vector: bytes | None, visible: NDArray[np.bool_]) -> Floats:
        by_words = self._words.scores(query, self._traits[0, : len(visible)], visible)
        if vector is None:
            return by_words
        best = _largest(by_words, _BEST_BY_WORDS)
        also = np.concatenate([best, *self._links[:2, best]])
        return (1 - _MEANING) * by_words + _MEANING * self.vectors.scores(vector, visible, also)

    def _context(self, match: Floats) -> Floats:
        before, after, sources = self._links[:, : len(match)]
        lengths, asks, _ = self._traits[:, : len(match)]
        best = np.zeros(len(self._sources) + 1, np.float32)
        np.maximum.at(best, sources, match)
        context: Floats = _SOURCE * best[sources] + _ANSWER * (match * asks)[before]
        for neighbours, weights in ((before, _EARLIER), (after, _LATER)):
            lent = match
            for weight in weights:
                lent = lent[neighbours]
                context += weight * lent
        context *= (np.log1p(lengths) / math.log1p(_FULL_LENGTH)).clip(max=1)
        return context

    def _on_named_dates(self, text: str) -> Floats:
        years, months, days = self._dates[:, : len(self.ids)]
        scores = np.zeros(len(self.ids), np.float32)
        for year, month, day in named_dates(text):
            within = (months == month) & ((years == year) | (year == 0))
            np.maximum(scores, within * (_MONTH + _DAY * (days == day)), out=scores)
        return scores


def _largest(values: NDArray[np.floating], count: int) -> Ints:
    if count >= len(values):
        return np.arange(len(values))
    return np.argpartition(-values, count)[:count]
