"""Defines a model's reply as it is recorded, and estimates the size of a request.

Requests are written in the form of OpenAI's chat completions, whichever API they go to. A request's
hash is part of its step's key, so a change to that form, or to the estimate that decides what a
prompt holds, would cut unfinished tasks off from their recorded turns.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from moot.kit import well_formed

_IMAGE_TOKENS = 1000
_WORD = re.compile("[A-Za-z0-9]+")


class ToolCall(Struct, omit_defaults=True):
    id: str
    name: str
    arguments: str  # JSON text as the model wrote it, so perhaps not valid
    extra: Any = None


class Completion(Struct, omit_defaults=True):
    """One reply of a model.

    `data` is the checked value where a schema was given and no tool is called. `original` is a
    reply with tool calls as pydantic-ai serializes it, with the reasoning and the signatures that
    the provider wants back.
    """

    # Completions are recorded and cached as JSON, so these names are part of the stored format.
    text: str = ""
    calls: list[ToolCall] = []
    data: Any = None
    reasoning: str = ""
    original: dict[str, Any] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """This reply as a message of the next request."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.calls:
            message |= {"content": self.text or None, "tool_calls": [*map(_echo, self.calls)]}
            # Thinking models want their own notes back while a round of tool calls lasts.
            if self.reasoning:
                message["reasoning_content"] = self.reasoning
            if self.original:
                message["original"] = self.original
        return message


def _echo(call: ToolCall) -> dict[str, Any]:
    # Endpoints refuse a conversation that holds broken arguments, even their own model's.
    arguments = call.arguments if is_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    extra = {} if call.extra is None else {"extra_content": call.extra}
    return {"id": call.id, "type": "function", "function": function, **extra}


def estimate_tokens(value: Any, *, wary: bool = False) -> int:
    """Three bytes to a token: more than most English takes, and about what Chinese does.

    If `wary`, each character of a number or an id is a token, as it is for many open models.
    """
    if isinstance(value, str):
        dense = sum(len(word) for word in _WORD.findall(value) if not word.isalpha()) if wary else 0
        return dense + (len(value.encode(errors="replace")) - dense + 2) // 3
    if isinstance(value, dict):
        if value.get("type") in ("image_url", "input_image", "image"):
            return _IMAGE_TOKENS
        repeated = "original" if value.get("role") == "assistant" else None
        return estimate_tokens([each for key, each in value.items() if key != repeated], wary=wary)
    if isinstance(value, list):
        return sum(1 + estimate_tokens(each, wary=wary) for each in value)
    return 1


def is_object(text: str) -> bool:
    try:
        msgspec.json.decode(well_formed(text), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
