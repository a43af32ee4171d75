"""Finds out whether Ollama would cut a prompt.

Ollama drops what does not fit the window that it loaded the model with, and reports success. Its
chat completions can neither set that window nor turn the cutting off.
"""

from contextlib import suppress

import httpx2
import msgspec

from moot_agents.model.errors import ModelError, SmallWindow

FINGERPRINT = "fp_ollama"
_USUAL_WINDOW = 4096
_ADVICE = "start Ollama with a larger OLLAMA_CONTEXT_LENGTH"


class _Loaded(msgspec.Struct):
    name: str
    context_length: int = 0


class _Running(msgspec.Struct):
    models: list[_Loaded]


async def check_window(http: httpx2.AsyncClient, url: str, name: str, tokens: int) -> bool:
    """Return whether the window is known. Raise SmallWindow if the prompt does not fit it."""
    models = []
    with suppress(httpx2.HTTPError, msgspec.DecodeError):
        reply = await http.get(f"{url.removesuffix('/v1')}/api/ps")
        models = msgspec.json.decode(reply.content, type=_Running).models
    names = name.lower(), f"{name.lower()}:latest"
    window = next((each.context_length for each in models if each.name.lower() in names), 0)
    room = window * 7 // 8  # The reply needs the rest.
    if window and tokens > room:
        raise SmallWindow(
            f"Ollama runs it with a window of {window} tokens, which is too small for this prompt "
            f"of about {tokens} and a reply; {_ADVICE}",
            room,
        )
    return bool(window)


def check_usage(tokens: int, read: int) -> None:
    """Raise ModelError if Ollama read far less than was sent, as a sign of an unknown window."""
    if tokens > _USUAL_WINDOW and 0 < read < tokens // 2:
        raise ModelError(f"Ollama read only {read} of about {tokens} tokens; {_ADVICE}")
