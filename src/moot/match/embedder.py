"""Turns texts into vectors with a sentence model in ONNX form. Needs the `search` extra."""

import hashlib
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from moot.match.arrays import Floats
from moot.match.vector_cache import VectorCache
from moot.protocol.errors import UsageError

OFF = "none"

_MAX_TOKENS = 256
_HUB_TIMEOUT = 30
_TOKENIZER = "tokenizer.json"
_WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Embedder:
    """Safe to share among threads. Each call uses one core, and releases the GIL."""

    def __init__(self, weights: Path, tokenizer: Path, cache: Path | None) -> None:
        import onnxruntime
        from tokenizers import Tokenizer, Truncation

        editable = Tokenizer.from_file(tokenizer)
        editable.padding, editable.truncation = None, Truncation(_MAX_TOKENS)
        self._tokenizer = editable.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        size = len(self.embed("Fails now if this is no sentence model."))
        self._cache = VectorCache(cache and cache / f"{_identity(weights, tokenizer)}.db", size)

    def embed(self, text: str) -> Floats:
        """The vector of one text, of length 1.

        Texts are never batched: in a quantised model, each would change the others' vectors.
        """
        encoding = self._tokenizer.encode(text.encode(errors="replace").decode())
        given = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        inputs = {name: np.array([given[name]], np.int64) for name in self._inputs}
        tokens = np.atleast_2d(self._session.run(None, inputs)[0][0])
        vector: Floats = tokens.mean(axis=0, dtype=np.float32)
        return vector / max(float(np.linalg.norm(vector)), 1e-9)

    def stored(self, texts: Sequence[str]) -> Floats:
        """A row for each of a card's texts. Unlike queries, these are remembered on disk."""
        return np.array([self._cache.get(text, self.embed) for text in texts], np.float32)


def load(model: str, cache: Path | None) -> Embedder:
    """The model in a folder, or of that name on the Hugging Face Hub. Blocks while it downloads.

    Vectors are kept in the folder `cache`; downloads in the hub's own cache, for all projects.
    """
    if model.lower() in ("", OFF):
        raise UsageError("search by meaning is turned off")
    if not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
        raise UsageError(
            'search by meaning needs an extra: pip install ".[search]" in the checkout'
        )
    folder = Path(model).expanduser()
    if folder.is_dir():
        files = _in_folder(folder)
    elif _HUB_NAME.fullmatch(model):
        files = _from_hub(model, download=False) or _from_hub(model, download=True)
    else:
        raise UsageError(
            f"the search model {model} is neither a folder nor a name like owner/model"
        )
    if not files:
        raise UsageError(f"the search model {model} needs a {_TOKENIZER} and an onnx/model.onnx")
    try:
        return Embedder(*files, cache)
    except Exception as error:  # Neither library's errors have a common base.
        raise UsageError(f"cannot load the search model {model}: {_brief(error)}") from error


def _in_folder(folder: Path) -> tuple[Path, Path] | None:
    weights = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    return (weights, folder / _TOKENIZER) if weights and (folder / _TOKENIZER).is_file() else None


def _from_hub(model: str, *, download: bool) -> tuple[Path, Path] | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> Path | None:
        try:
            if download:  # With no network this fails at once; a download retries for long.
                hub.get_hf_file_metadata(hub.hf_hub_url(model, name), timeout=_HUB_TIMEOUT)
            return Path(hub.hf_hub_download(model, name, local_files_only=not download))
        except EntryNotFoundError:
            return None
        except Exception as error:  # Those of its HTTP library come through too.
            raise UsageError(
                f"cannot download the search model {model}: {_brief(error)}"
            ) from error

    tokenizer = fetch(_TOKENIZER)
    weights = tokenizer and next(filter(None, map(fetch, _WEIGHTS)), None)
    return (weights, tokenizer) if weights and tokenizer else None


def _identity(*files: Path) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"vectors-{digest.hexdigest()[:16]}"


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
