"""Measures what unrelated requests score, so that scores mean the same for any model and mesh.

The yardstick is background.txt: everyday requests on scattered topics, written by a model. A few
of them will suit any given mesh, which moves neither the mean nor the median by much.
"""

from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np

from moot.match.arrays import Floats, with_room

if TYPE_CHECKING:
    from moot.match.embedder import Embedder

# The weights of a threshold's terms. They were chosen on several models and many meshes at once.
_BASE = 0.012
_CHANCE = 0.5
_EXAMPLES = 0.1
_CHANCE_WITH_EXAMPLES = 0.2
_NEAREST = 0.33
_AVERAGE = 0.92
_NEIGHBOURS = 3
_CROWDED = 500  # With more skills than this, many of the background's requests are in scope.


class Calibration:
    """Follows the skills of one index."""

    def __init__(self, embedder: "Embedder") -> None:
        texts = files(__package__).joinpath("background.txt").read_text("utf-8").splitlines()
        self.background = embedder.built_in(texts)
        pairs = (self.background @ self.background.T)[np.triu_indices(len(texts), 1)]
        self._unrelated = float(pairs.mean())
        self._scores: Floats = np.zeros((len(texts), 0), np.float32)  # a column for each row
        self._means: Floats = np.zeros(0, np.float32)  # the background's mean score, by row
        self._keys: dict[int, int] = {}
        self._levels: tuple[float, float] | None = None

    def add(self, row: int, key: int, scores: Floats) -> None:
        """Note what the background scores for a skill. `key` is a hash of the skill's name."""
        self._scores = with_room(self._scores, row + 1)
        self._means = with_room(self._means, row + 1)
        self._means[row] = scores.mean()
        self._scores[:, row], self._keys[row], self._levels = scores, key, None

    def remove(self, row: int) -> None:
        del self._keys[row]
        self._levels = None

    def _measured(self) -> tuple[float, float]:
        """Return the range above an unrelated request's mean score, and its usual best score."""
        if self._levels is None:
            rows, keys = (np.fromiter(x, np.int64) for x in (self._keys, self._keys.values()))
            # A sample by hash does not depend on the order in which agents joined.
            sample = rows[np.argsort(keys)[:_CROWDED]]
            means = self._means[sample]
            spread = max(1 - float(means.mean()), 1e-6)
            best = (self._scores[:, sample] - means).max(axis=1)
            self._levels = spread, float(np.median(best)) / spread
        return self._levels

    def scaled(self, scores: Floats, rows: list[int]) -> Floats:
        """Scale skills' scores so that an unrelated request gets 0, and a perfect one about 1.

        Each skill has its own zero, or one with vague texts would draw every unclear request.
        """
        return (scores - self._means[rows]) / self._measured()[0]

    def scaled_pairs(self, cosines: Floats) -> Floats:
        """Scale the cosines between requests in the same way."""
        return (cosines - self._unrelated) / max(1 - self._unrelated, 1e-6)

    def threshold(self, query: Floats) -> float:
        """Return the score from which a skill with no examples is a confident match.

        It rises with what unrelated requests score in this mesh, and when the query is close to a
        few of them, which shows that it has a topic of its own. It also rises when the query is
        unlike requests in general.
        """
        near = np.sort(self.scaled_pairs(self.background @ query))
        own = _NEAREST * near[-_NEIGHBOURS:].mean() - _AVERAGE * near.mean()
        return _BASE + _CHANCE * self._measured()[1] + float(own)

    def for_examples(self, count: int) -> float:
        """Return how much examples raise the threshold. They are phrased as any request is."""
        return (_EXAMPLES + _CHANCE_WITH_EXAMPLES * self._measured()[1]) * count / (count + 2)
