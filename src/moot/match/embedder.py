"""Turns texts into vectors, with the model that the setting `search_model` names."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np

from moot.match.arrays import Floats, unit
from moot.match.vector_cache import VectorCache, user_folder
from moot.protocol.errors import UsageError

OFF = "none"

_LIBRARIES = ("huggingface_hub", "onnx", "onnxruntime", "safetensors", "tokenizers")


class Model(Protocol):
    """A model that runs in this process, or behind an endpoint."""

    size: int
    traits: object  # Everything that decides the vectors, as JSON data.
    has_prompts: bool  # Whether a query's vector differs from that of the same text as a document.

    def vectors(self, texts: Sequence[str], *, queries: bool) -> Floats:
        """Return a row for each text, of any length."""


class Embedder:
    """Gives vectors of length 1. It is safe to share among threads, and its calls block.

    With an endpoint, each method raises `Unavailable` if the endpoint fails, and its subclass
    `ModelChanged` if the endpoint has begun to serve another model. `load` then gives that model.

    Attributes:
        identity: The same in every process for one model. Vectors may be compared only if they
            come from embedders of the same identity.
        size: The number of dimensions.
    """

    def __init__(self, model: Model, cache: Path | None, shared: Path | None = None) -> None:
        self._model, self.size = model, model.size
        traits = json.dumps([model.size, model.traits], sort_keys=True)
        self.identity = hashlib.sha256(traits.encode()).hexdigest()[:16]
        name = f"vectors-{self.identity}.db"
        self._cache = VectorCache(cache and cache / name, self.size)
        self._shared = shared and shared / name

    def embed(self, text: str) -> Floats:
        """Return the vector of a query."""
        vector: Floats = self.vectors([text], queries=True)[0]
        return vector

    def vectors(self, texts: Sequence[str], *, queries: bool = False) -> Floats:
        """Return a row for each document, or each query. Nothing is written to disk."""
        if not texts:
            return np.zeros((0, self.size), np.float32)
        encodable = [text.encode(errors="replace").decode() for text in texts]
        return unit(self._model.vectors(encodable, queries=queries))

    def stored(self, texts: Sequence[str], *, queries: bool = False) -> Floats:
        """Return what `vectors` does, and remember it on disk. This is not for users' texts."""
        return self._cache.get(texts, partial(self.vectors, queries=queries), self._kind(queries))

    def built_in(self, texts: Sequence[str]) -> Floats:
        """Return what `stored` does for queries that come with Moot, which all meshes share."""
        kind = self._kind(queries=True)

        def from_shared(new: list[str]) -> Floats:
            shared = VectorCache(self._shared, self.size, warns=False)  # It may be read-only.
            return shared.get(new, partial(self.vectors, queries=True), kind)

        return self._cache.get(texts, from_shared, kind)

    def _kind(self, queries: bool) -> str:
        return "query" if queries and self._model.has_prompts else ""


def is_endpoint(model: str) -> bool:
    """Return whether `model` names an endpoint, as opposed to a model that runs in this process."""
    return model.startswith(("openai:", "http://", "https://"))


def shown(model: str) -> str:
    """Return a model's name for a log, without a URL, which may hold a password."""
    return model.rpartition("#")[2] if is_endpoint(model) else model


def load(model: str, cache: Path | None) -> Embedder:
    """Load a model. This blocks while it downloads.

    Args:
        model: A folder, a name on the Hugging Face Hub, `openai:NAME`, or `URL#NAME`.
        cache: The folder for `stored` vectors. Downloads go in the hub's own cache.

    Raises:
        UsageError: The model is turned off, or cannot be had. If trying again later may help, as
            when an endpoint is down, the error `is_transient`.
    """
    if model.lower() in ("", OFF):
        raise UsageError("search by meaning is turned off")
    if is_endpoint(model):
        from moot.match.models.endpoint import connect

        return Embedder(connect(model), cache)
    check_extra()
    from moot.match.models.local import open_model

    is_download = not Path(model).expanduser().is_dir()
    return Embedder(open_model(model), cache, user_folder() if is_download else None)


def check_extra() -> None:
    """Raise `UsageError` unless the libraries that run a local model are installed."""
    if not all(map(find_spec, _LIBRARIES)):
        raise UsageError(
            'search by meaning needs an extra: pip install ".[search]" in the checkout'
        )
