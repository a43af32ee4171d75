"""Runs a sentence model in this process, with the pooling, prompts and length that it states."""

import ctypes
import hashlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, Truncation

from moot.match.arrays import Floats
from moot.match.models.encoders import Encoder
from moot.match.models.files import CONFIG, LENGTH, MODULES, POOLING, PROMPTS, Files, brief, find
from moot.match.models.graph import open_session
from moot.protocol.errors import UsageError

_USUAL_TOKENS = 256  # For a model that states no length.
_MOST_TOKENS = 512
_MODULES = {"Transformer", "Pooling", "Normalize"}
_POOLINGS: dict[str, Callable[[Floats], Any]] = {
    "mean": lambda tokens: tokens.mean(axis=0),
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "lasttoken": lambda tokens: tokens[-1],
    "weightedmean": lambda tokens: np.arange(1, len(tokens) + 1) @ tokens,
}


class LocalModel:
    """Each call uses one core, and releases the GIL."""

    def __init__(self, files: Files) -> None:
        configs = files.configs
        modules = {each["type"].rpartition(".")[2] for each in configs[MODULES]}
        if unknown := modules - _MODULES:
            raise ValueError(f"Moot cannot run its {min(unknown)} module")
        self._pooling = _pooling(configs[POOLING])
        self._prompts = _prompts(configs[PROMPTS])
        self._lowers = bool(configs[LENGTH].get("do_lower_case"))
        length = min(configs[LENGTH].get("max_seq_length") or _USUAL_TOKENS, _MOST_TOKENS)
        editable = Tokenizer.from_file(files.tokenizer)
        editable.padding, editable.truncation = None, Truncation(length)
        self._tokenizer = editable.compile()
        del editable
        self._encode: Callable[[list[int]], Floats] = (
            _exported(files.weights)
            if files.weights.suffix == ".onnx"
            else Encoder(files.weights, configs[CONFIG], length)
        )
        self._unpooled = dict.fromkeys(self._prompts, 0)
        if not configs[POOLING].get("include_prompt", True):
            for prompt in filter(None, self._prompts):
                self._unpooled[prompt] = len(self._tokenizer.encode(prompt).ids) - 1
        self.has_prompts = len(set(self._prompts)) > 1
        self.size = len(self._vector("Fails now if this is no sentence model.", self._prompts[0]))
        self.traits: object = [
            [_digest(files.weights), _digest(files.tokenizer)],
            [self._pooling, self._prompts, self._unpooled, self._lowers, length],
        ]

    def vectors(self, texts: Sequence[str], *, queries: bool) -> Floats:
        """Embed texts one by one: in a quantised model, each of a batch would change the others."""
        prompt = self._prompts[0 if queries else 1]
        return np.array([self._vector(text, prompt) for text in texts], np.float32)

    def _vector(self, text: str, prompt: str) -> Any:
        text = prompt + text
        tokens = self._encode(self._tokenizer.encode(text.lower() if self._lowers else text).ids)
        skipped = 0 if self._pooling == "cls" else min(self._unpooled[prompt], len(tokens) - 1)
        return _POOLINGS[self._pooling](tokens[skipped:])


def open_model(model: str) -> LocalModel:
    """Load the model in a folder, or of that name on the hub, or raise UsageError."""
    try:
        loaded = LocalModel(find(model))
    except UsageError:
        raise
    except Exception as error:  # The libraries' errors have no common base.
        cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        raise UsageError(f"cannot load the search model {model}: {cause}") from error
    # Loading makes several passing copies of the weights, whose memory glibc would keep.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    return loaded


def _exported(weights: Path) -> Callable[[list[int]], Floats]:
    """Return a function from token ids to token vectors, for a model in ONNX form."""
    session = open_session(weights)
    names = [each.name for each in session.get_inputs()]

    def encode(ids: list[int]) -> Floats:
        row = np.array([ids], np.int64)
        given = {
            "input_ids": row,
            "attention_mask": np.ones_like(row),
            "token_type_ids": np.zeros_like(row),
        }
        return np.atleast_2d(session.run(None, {name: given[name] for name in names})[0][0])

    return encode


def _pooling(config: dict[str, Any]) -> str:
    """Read the mode, which sentence-transformers writes either as a name or as flags."""
    flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    stated = config.get("pooling_mode") or [flag.split("_")[2] for flag in flags] or "mean"
    mode = stated if isinstance(stated, str) else "+".join(stated)
    if mode not in _POOLINGS:
        raise ValueError(f"Moot cannot do its {mode} pooling")
    return mode


def _prompts(config: dict[str, Any]) -> tuple[str, str]:
    """Return what goes before a query, and before a document."""
    prompts = config.get("prompts") or {}
    default = prompts.get(config.get("default_prompt_name"), "")
    document = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default)
    return prompts.get("query") or default, document


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
