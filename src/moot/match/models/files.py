"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from moot.match.models.encoders import ARCHITECTURES
from moot.protocol.errors import UsageError

CONFIG = "config.json"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
LENGTH = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"

_TOKENIZER = "tokenizer.json"
_SAFETENSORS = "model.safetensors"
# Safetensors come before a full ONNX file, whose whole vocabulary would be held in memory.
_WEIGHTS = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    _SAFETENSORS,
    "onnx/model.onnx",
    "model.onnx",
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_TIMEOUT = 30


class Files(NamedTuple):
    """What a model is loaded from."""

    weights: Path
    tokenizer: Path
    configs: dict[str, Any]  # By file name. One that the model does not have is empty.


def find(model: str) -> Files:
    """Return the files in a folder, or of a name on the hub, or raise UsageError."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        files = _gather(lambda name: folder / name if (folder / name).is_file() else None)
    elif _HUB_NAME.fullmatch(model):
        files = _downloaded(model) or _gather(lambda name: _download(model, name))
    else:
        raise UsageError(
            f"the search model {model} is neither a folder nor a name like owner/model, "
            "openai:model or https://host/v1#model"
        )
    if not files:
        raise UsageError(
            f"the search model {model} needs a {_TOKENIZER}, and either an onnx/model.onnx or a "
            f"{_SAFETENSORS} of one of these types: {', '.join(ARCHITECTURES)}"
        )
    return files


def _gather(fetch: Callable[[str], Path | None]) -> Files | None:
    if not (tokenizer := fetch(_TOKENIZER)):
        return None
    # The weights are fetched last, so that a download that was cut short does not look whole.
    paths = {name: fetch(name) for name in (CONFIG, MODULES, POOLING, LENGTH, PROMPTS)}
    configs = {
        name: json.loads(path.read_bytes() if path else "{}") for name, path in paths.items()
    }
    runnable = configs[CONFIG].get("model_type") in ARCHITECTURES
    names = [name for name in _WEIGHTS if runnable or name != _SAFETENSORS]
    weights = next(filter(None, map(fetch, names)), None)
    return Files(weights, tokenizer, configs) if weights else None


def _downloaded(model: str) -> Files | None:
    def cached(name: str) -> Path | None:
        found = hub.try_to_load_from_cache(model, name)
        return Path(found) if isinstance(found, str) else None

    files = _gather(cached)
    # Another program may have fetched the weights without the files that say how to pool.
    partial = files and files.weights.name == _SAFETENSORS and not files.configs[POOLING]
    return None if partial and hub.try_to_load_from_cache(model, POOLING) is None else files


def _download(model: str, name: str) -> Path | None:
    try:
        # With no network this fails at once, whereas a download retries for long.
        if name == _TOKENIZER:
            hub.get_hf_file_metadata(hub.hf_hub_url(model, name), timeout=_HUB_TIMEOUT)
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:  # Those of its HTTP library come through too.
        # A mirror's 404 lacks the hub's own header, and so arrives as the cause of another error.
        answers = (each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
        status = next((each.response.status_code for each in answers), None)
        if isinstance(error, EntryNotFoundError) and status == 404:
            return None
        problem = f"cannot download the search model {model}: {brief(error)}"
        raise UsageError(problem, is_transient=status not in (401, 403, 404)) from error


def brief(error: Exception) -> str:
    """Return the first line of what a library says of an error."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
