"""Holds the few array helpers that both rankings use."""

from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.integer[Any]]
T = TypeVar("T", bound=np.generic)


def with_room(values: NDArray[T], size: int) -> NDArray[T]:
    """`values`, or a copy twice as long if its last axis is shorter than `size`."""
    if size <= values.shape[-1]:
        return values
    grown = np.zeros((*values.shape[:-1], 2 * size), values.dtype)
    grown[..., : values.shape[-1]] = values
    return grown


def unit(vectors: NDArray[Any]) -> Floats:
    """Each vector scaled to length 1. One of length 0 stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-9), np.float32)


def best_first(rows: Ints, scores: NDArray[Any], likely: int) -> Iterator[int]:
    """`rows` by falling score. Those after the first `likely` are sorted only if asked for."""
    losses = -scores
    order = np.argpartition(losses, likely) if len(rows) > likely else np.arange(len(rows))
    for part in (order[:likely], order[likely:]):
        yield from rows[part[np.argsort(losses[part], kind="stable")]].tolist()
