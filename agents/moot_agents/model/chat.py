"""Adapts pydantic-ai's chat completions model to an endpoint of unknown make.

The library has a class for each provider, but an entry gives only a URL, which may be a proxy's.
So reasoning goes back in whichever fields it came in, and tool calls may lack an index or an id.
"""

import secrets
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from openai import AsyncOpenAI, AsyncStream
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import ChoiceDelta
from pydantic_ai.exceptions import ModelAPIError, ModelInvalidResponseError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

from moot.kit import dumps
from moot_agents.model.completion import is_object
from moot_agents.model.errors import cut_by
from moot_agents.model.translation import REASONING

_PROFILE = OpenAIModelProfile(
    # The library would take these tags out of any answer, even one that is about them.
    thinking_tags=("\0<think>", "\0</think>"),
    ignore_streamed_leading_whitespace=False,
    openai_chat_send_back_thinking_parts=False,
    openai_chat_streaming_repeats_usage_totals=True,
    openai_chat_completion_tokens_omit_reasoning=True,
)


class ChatModel(OpenAIChatModel):
    """A model at any endpoint that speaks OpenAI's chat completions."""

    def __init__(self, name: str, client: AsyncOpenAI) -> None:
        provider = OpenAICompatibleProvider("compatible", openai_client=client, profile=_PROFILE)
        super().__init__(name, provider=provider)

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        return _Stream

    async def _completions_create(self, *args: Any, **kwargs: Any) -> Any:
        reply = await super()._completions_create(*args, **kwargs)
        if not isinstance(reply, AsyncStream):
            return reply
        if "text/event-stream" in reply.response.headers.get("content-type", ""):
            return reply
        async with reply:  # The endpoint was asked for a stream, and answered in one piece.
            body = msgspec.json.decode(await reply.response.aread())
        return self._process_response(ChatCompletion.construct(**body))

    def _process_response(self, response: Any, **options: Any) -> ModelResponse:
        if not getattr(response, "choices", None):
            if error := getattr(response, "error", None):
                raise ModelAPIError(self.model_name, "", body=error)
            raise ModelInvalidResponseError(self.model_name, "no choices")
        # The library insists on these fields, which some endpoints leave out.
        response.id, response.object = response.id or "", "chat.completion"
        response.model = response.model or self.model_name
        choice, fields, ids = response.choices[0], dict[str, Any](), set[str]()
        choice.index, choice.message.role = 0, "assistant"
        _keep_reasoning(choice.message, fields)
        for call in choice.message.tool_calls or ():
            call.id, call.function.arguments = _unique(call.id, ids), _text(call.function.arguments)
        # It also refuses a word that it does not know, which Moot must see to name the cause.
        finish, choice.finish_reason = choice.finish_reason, "stop"
        whole = super()._process_response(response, **options)
        whole.provider_details = {
            **(whole.provider_details or {}),
            "finish_reason": finish or "stop",
            "fingerprint": response.system_fingerprint,
            REASONING: fields,
        }
        return whole

    def _map_model_response(self, message: ModelResponse) -> Any:
        mapped = super()._map_model_response(message)
        return mapped and {**mapped, **(message.provider_details or {}).get(REASONING, {})}


class _Stream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        fields: dict[str, Any] = {}
        calls, finish = _Calls(), None
        self.provider_details = {**(self.provider_details or {}), REASONING: fields}
        async for chunk in super().validate_chunks():
            if chunk.system_fingerprint:
                self.provider_details["fingerprint"] = chunk.system_fingerprint
            for choice in (chunk.choices or [])[:1]:
                choice.delta = choice.delta or ChoiceDelta.construct(
                    **getattr(choice, "message", None) or {}
                )
                if cut_by(finish):  # A later "stop" does not make up for a bad ending.
                    choice.finish_reason = None
                finish = choice.finish_reason or finish
                _keep_reasoning(choice.delta, fields)
                for piece in choice.delta.tool_calls or ():
                    calls.number(piece)
            yield chunk


class _Call(msgspec.Struct):
    number: int
    id: str | None
    name: str = ""
    arguments: str = ""


class _Calls:
    """Gives each streamed tool call an index and an id of its own, and its name only once."""

    def __init__(self) -> None:
        self._open: dict[int | None, _Call] = {}
        self._ids: set[str] = set()

    def number(self, piece: Any) -> None:
        name = piece.function and piece.function.name
        arguments = _text(piece.function and piece.function.arguments)
        call = self._open.get(piece.index)
        if call is None or (name and _is_another(call, piece.id, name, arguments)):
            call = self._open[piece.index] = _Call(len(self._ids), piece.id)
            piece.id = _unique(piece.id, self._ids)
        else:
            piece.id = None
        piece.index = call.number
        if piece.function:
            piece.function.name, piece.function.arguments = None if call.name else name, arguments
        call.name, call.arguments = call.name or name or "", call.arguments + arguments


def _is_another(call: _Call, id: str | None, name: str, arguments: str) -> bool:
    if id and call.id:
        return id != call.id
    if call.name and name != call.name:
        return True
    return bool(arguments) and is_object(call.arguments)


def _unique(id: str | None, taken: set[str]) -> str:
    if not id or id in taken:
        id = secrets.token_hex(5)[:9]  # Mistral takes no other length.
    taken.add(id)
    return id


def _text(arguments: Any) -> str:
    return dumps(arguments).decode() if isinstance(arguments, dict) else arguments or ""


def _keep_reasoning(message: Any, fields: dict[str, Any]) -> None:
    """Add a message's or a chunk's reasoning to `fields`. DeepSeek wants even an empty one back."""
    for name in ("reasoning", "reasoning_content"):
        if isinstance(text := getattr(message, name, None), str):
            fields[name] = fields.get(name, "") + text
    for detail in getattr(message, "reasoning_details", None) or ():
        details = fields.setdefault("reasoning_details", [])
        # OpenRouter streams a block of text in pieces, and its signature comes with the last.
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type"))
        last = details[-1] if details else {}
        same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key and same and isinstance(message, ChoiceDelta) and not last.get("signature"):
            joined = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: joined}
        else:
            details.append(dict(detail))
