"""Learns why a chat completion ended, which the OpenAI Agents SDK does not pass on."""

import copy
from collections.abc import AsyncIterator
from typing import Any

import agents as sdk


def noting_endings(model: sdk.Model, endings: list[str]) -> sdk.Model:
    """The model, made to add each streamed reply's `finish_reason` to `endings`."""
    if not isinstance(model, sdk.OpenAIChatCompletionsModel):
        return model
    fetch = model._fetch_response

    async def watched(*args: Any, **kwargs: Any) -> Any:
        response, stream = await fetch(*args, **kwargs)
        return response, _Watched(stream, endings)

    twin = copy.copy(model)  # Other tasks share the model.
    twin._fetch_response = watched  # type: ignore[method-assign]
    return twin


class _Watched:
    def __init__(self, stream: Any, endings: list[str]) -> None:
        self._stream, self._endings = stream, endings
        self._chunks = aiter(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        chunk = await anext(self._chunks)
        self._endings += [each.finish_reason for each in chunk.choices or () if each.finish_reason]
        return chunk
