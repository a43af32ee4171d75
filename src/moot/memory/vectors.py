"""Scores memories by meaning.

In a large set, a scan of one bit for each dimension picks a shortlist, and only that is scored.
"""

import numpy as np
from numpy.typing import NDArray

from moot.match.arrays import Floats, Ints

SHORTLIST = 1500
_SAMPLE = 256
_USUAL_SPREAD, _PRIOR_ROWS = 0.1, 4  # A few memories say little about how cosines spread.
_BEST = 4  # A cosine this many standard deviations above the mean scores 1.


def pack(vector: Floats) -> bytes:
    """Return a vector's direction, as a signed byte for each dimension."""
    scale = 127 / max(float(np.abs(vector).max()), 1e-9)
    return np.round(vector * scale).astype(np.int8).tobytes()


class VectorIndex:
    """Holds one embedder's vectors by row. A row may have none."""

    def __init__(self) -> None:
        self._vectors = np.zeros((0, 0), np.int8)
        self._has = np.zeros(0, np.bool_)
        # Some models' vectors all lean one way, so a bit says which side of the mean a value is.
        self._mean: Floats | None = None
        self._bits = np.zeros((0, 0), np.uint64)  # a column for each row
        self._unpacked: list[int] = []  # the rows whose bits are still to be worked out

    @property
    def size(self) -> int:
        return self._vectors.nbytes + self._bits.nbytes

    def put(self, row: int, packed: bytes) -> None:
        if row >= len(self._has):
            more = row + row // 4 + 4 - len(self._has)
            columns, words = len(packed) - self._vectors.shape[1], -(-len(packed) // 64)
            self._vectors = np.pad(self._vectors, ((0, more), (0, columns)))
            self._bits = np.pad(self._bits, ((0, words - len(self._bits)), (0, more)))
            self._has = np.pad(self._has, (0, more))
        self._vectors[row], self._has[row] = np.frombuffer(packed, np.int8), True
        self._unpacked.append(row)
        if len(self._unpacked) > SHORTLIST:
            self._pack_bits()

    def scores(self, packed: bytes, visible: NDArray[np.bool_], also: Ints) -> Floats:
        """Return a score for each row, on a scale that is the same for every model.

        The mean is 0. So is the score of a row that has no vector, or that is neither on the
        shortlist nor in `also`.
        """
        scores, shared = np.zeros(len(visible), np.float32), min(len(visible), len(self._has))
        usable = np.zeros(len(visible), np.bool_)
        usable[:shared] = visible[:shared] & self._has[:shared]
        rows = np.flatnonzero(usable)
        if not len(rows):
            return scores
        query = np.frombuffer(packed, np.int8)
        if len(rows) <= SHORTLIST:
            cosines = sample = self._cosines(rows, query)
        else:
            sample = self._cosines(rows[:: len(rows) // _SAMPLE], query)
            rows = np.concatenate([self._nearest(rows, query), also[usable[also]]])
            cosines = self._cosines(rows, query)
        variance = sample.var() * len(sample) + _USUAL_SPREAD**2 * _PRIOR_ROWS
        spread = np.sqrt(variance / (len(sample) + _PRIOR_ROWS))
        scores[rows] = (cosines - sample.mean()) / (_BEST * spread)
        return scores

    def _cosines(self, rows: Ints, query: NDArray[np.int8]) -> Floats:
        # A matrix product would start a thread on every core, which costs more than it saves.
        vectors = self._vectors[rows].astype(np.float32)
        cosines: Floats = np.einsum("ij,j->i", vectors, _unit(query)) / _lengths(vectors)
        return cosines

    def _nearest(self, rows: Ints, query: NDArray[np.int8]) -> Ints:
        self._pack_bits()
        differing = np.zeros(rows[-1] + 1, np.uint16)
        for theirs, ours in zip(self._bits, self._bits_of(query[None])[0], strict=True):
            differing += np.bitwise_count(theirs[: len(differing)] ^ ours)
        return rows[np.argpartition(differing[rows].astype(np.int32), SHORTLIST)[:SHORTLIST]]

    def _pack_bits(self) -> None:
        rows, self._unpacked = self._unpacked, []
        if self._mean is None:
            self._mean = _unit(self._vectors[rows]).mean(axis=0)
        if rows:
            self._bits[:, rows] = self._bits_of(self._vectors[rows]).T

    def _bits_of(self, vectors: NDArray[np.int8]) -> NDArray[np.uint64]:
        assert self._mean is not None
        above = np.pad(_unit(vectors) > self._mean, ((0, 0), (0, -vectors.shape[1] % 64)))
        return np.packbits(above, axis=1).view(np.uint64)


def _lengths(vectors: Floats) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("...i,...i->...", vectors, vectors)).clip(min=1)
    return lengths


def _unit(vectors: NDArray[np.int8]) -> Floats:
    values = vectors.astype(np.float32)
    return values / _lengths(values)[..., None]
