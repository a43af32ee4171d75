"""Turns A2A messages into a model's messages, and keeps them within a limit of tokens."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from moot import Failed, Message, Part
from moot.kit import Role
from moot_agents.model.completion import estimate_tokens
from moot_agents.parts import in_words

Chat = list[dict[str, Any]]

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_CUT = "\n[The rest is left out: it does not fit.]"
_SHORTEST_RESULT = 200  # characters


def _turn(role: Role, parts: list[Part]) -> dict[str, Any]:
    if role is Role.AGENT:
        return {"role": "assistant", "content": in_words(parts)}
    images = [
        {"type": "image_url", "image_url": {"url": _data_url(part.media_type, part.bytes)}}
        for part in parts
        if part.bytes and part.media_type in _IMAGES
    ]
    text = in_words(parts)
    return {
        "role": "user",
        "content": [{"type": "text", "text": text}, *images] if images else text,
    }


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


class Prompt:
    """The instructions, the conversation before the task, and the task's own messages.

    What is `recalled` goes before the request, in the user's turn, where it has no more authority
    than the user who said it.
    """

    def __init__(
        self, instructions: str, history: Sequence[Message], request: Message, recalled: str = ""
    ) -> None:
        self._system: Chat = [{"role": "system", "content": instructions}] if instructions else []
        self._exchanges = _exchanges(history)
        self._request = _turn(Role.USER, request.parts)
        before = [Part(text=f"{recalled}\n\n")] if recalled else []
        self.current: Chat = [_turn(Role.USER, [*before, *request.parts])]

    def within(self, limit: int) -> Chat:
        """Drop the oldest exchanges and then, if need be, cut the longest tool results."""
        room = limit - estimate_tokens(self._system)
        current = _shortened(self.current, room)
        if estimate_tokens(current) > room:  # The request may still fit without its memories.
            current = _shortened([self._request, *self.current[1:]], room)
        room -= estimate_tokens(current)
        if room < 0:
            raise Failed(
                f"The request is about {-room} tokens too long for the model (context_tokens)"
            )
        earlier: Chat = []
        for exchange in reversed(self._exchanges):
            if (room := room - estimate_tokens(exchange)) < 0:
                break
            earlier = exchange + earlier
        return [*self._system, *earlier, *current]


def _exchanges(history: Sequence[Message]) -> list[Chat]:
    """Pairs of a request and its answer, since many chat templates insist on taking turns."""
    turns = [
        _turn(role, [part for message in run for part in message.parts])
        for role, run in groupby(history, lambda message: message.role)
    ]
    starts = [number for number, turn in enumerate(turns[:-1]) if turn["role"] == "user"]
    return [turns[start : start + 2] for start in starts]


def _shortened(chat: Chat, room: int) -> Chat:
    longest = max((len(turn["content"]) for turn in chat if turn["role"] == "tool"), default=0)
    shortened = chat
    while estimate_tokens(shortened) > room and longest > _SHORTEST_RESULT:
        longest = max(min(longest * 4 // 5, room * 3), _SHORTEST_RESULT)
        shortened = [
            {**turn, "content": turn["content"][:longest] + _CUT}
            if turn["role"] == "tool" and len(turn["content"]) > longest + len(_CUT)
            else turn
            for turn in chat
        ]
    return shortened
