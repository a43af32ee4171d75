"""Finds out whether Ollama would cut a prompt, or has cut one.

Ollama drops what does not fit the window that it loaded the model with, and reports success. Its
chat completions can neither set that window nor turn the cutting off.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx2
import msgspec

from moot_agents.model.completion import estimate_tokens
from moot_agents.model.errors import ModelError, SmallWindow

FINGERPRINT = "fp_ollama"
_USUAL_WINDOW = 4096
_ADVICE = "start Ollama with a larger OLLAMA_CONTEXT_LENGTH"


class _Weights(msgspec.Struct):
    family: str = ""
    parameter_size: str = ""
    quantization_level: str = ""


class _Model(msgspec.Struct):
    name: str = ""
    context_length: int = 0
    details: _Weights | None = None


class _Running(msgspec.Struct):
    models: list[_Model]


async def read_window(http: httpx2.AsyncClient, url: str, name: str) -> int:
    """Return the model's window, or 0 if it is unknown. Only a loaded model has one, so load it."""
    api, names = f"{url.removesuffix('/v1')}/api", (name.lower(), f"{name.lower()}:latest")

    async def running() -> list[_Model]:
        return msgspec.json.decode((await http.get(f"{api}/ps")).content, type=_Running).models

    with suppress(httpx2.HTTPError, msgspec.DecodeError):
        found = [each for each in await running() if each.name.lower() in names]
        if not found:
            await http.post(f"{api}/generate", json={"model": name})
            # Models that share their weights are listed under the name that was loaded first.
            shown = await http.post(f"{api}/show", json={"model": name})
            weights = msgspec.json.decode(shown.content, type=_Model).details
            models = await running()
            found = [each for each in models if each.name.lower() in names]
            found = found or [each for each in models if weights and each.details == weights]
        return min((each.context_length for each in found), default=0)
    return 0


def check_prompt(request: dict[str, Any], window: int) -> None:
    """Raise SmallWindow if the prompt does not fit the window."""
    room = window * 7 // 8  # The reply needs the rest.
    if (tokens := estimate_tokens(request, wary=True)) > room:
        raise SmallWindow(
            f"Ollama runs it with a window of {window} tokens, which is too small for this prompt "
            f"of about {tokens} and a reply; {_ADVICE}",
            room,
        )


def check_usage(tokens: int, usage: Mapping[str, int], window: int) -> None:
    """Raise ModelError if Ollama's counts show that it dropped part of a prompt of `tokens`."""
    read = usage.get("input_tokens", 0)
    if window and sum(usage.values()) > window:
        raise ModelError(
            f"the prompt and the reply outgrew Ollama's window of {window} tokens, so Ollama "
            f"dropped the start of the prompt; {_ADVICE}"
        )
    if not window and tokens > _USUAL_WINDOW and 0 < read < tokens // 2:
        raise ModelError(f"Ollama read only {read} of about {tokens} tokens; {_ADVICE}")
