"""A model's reply, and how it is put together from the chunks of a stream."""

from typing import Any

import msgspec
from msgspec import Struct

from moot.kit import digest, dumps

_IMAGE_TOKENS = 1000


class ToolCall(Struct, omit_defaults=True):
    id: str
    name: str
    arguments: str  # JSON text as the model wrote it, so perhaps not valid
    extra: Any = None


class Completion(Struct, omit_defaults=True):
    """`data` is the checked value where a schema was given and no tool is called."""

    # Completions are recorded and cached as JSON, so these names are part of the stored format.
    text: str = ""
    calls: list[ToolCall] = []
    data: Any = None
    reasoning: str = ""

    @property
    def message(self) -> dict[str, Any]:
        """This reply as a message of the next request."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.calls:
            message |= {"content": self.text or None, "tool_calls": [*map(_echo, self.calls)]}
            # Thinking models want their own notes back while a round of tool calls lasts.
            if self.reasoning:
                message["reasoning_content"] = self.reasoning
        return message


def _is_object(text: str) -> bool:
    try:
        msgspec.json.decode(_mended(text), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _echo(call: ToolCall) -> dict[str, Any]:
    # Endpoints refuse a conversation that holds broken arguments, even their own model's.
    arguments = call.arguments if _is_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    extra = {} if call.extra is None else {"extra_content": call.extra}
    return {"id": call.id, "type": "function", "function": function, **extra}


def estimate_tokens(value: Any) -> int:
    """Three bytes to a token: more than most English takes, and about what Chinese does."""
    if isinstance(value, str):
        return (len(value.encode(errors="replace")) + 2) // 3
    if isinstance(value, dict):
        is_image = value.get("type") == "image_url"
        return _IMAGE_TOKENS if is_image else estimate_tokens([*value.values()])
    if isinstance(value, list):
        return sum(1 + estimate_tokens(each) for each in value)
    return 1


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallPiece(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class Draft:
    """One attempt's reply so far. A reply that is not streamed is a single chunk."""

    def __init__(self, request: Any) -> None:
        self.finish = ""
        self.refusal = ""
        self.begun = False
        self._request = request
        self._prompt_tokens = estimate_tokens(request)
        self._reported = 0
        self._size = 0
        self._half = ""
        self._texts: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._open: dict[int | None, ToolCall] = {}

    @property
    def tokens(self) -> int:
        """What the endpoint says that this cost, or else an estimate."""
        return self._reported or (self._prompt_tokens + self._size // 3 if self.begun else 0)

    def add(self, value: Any) -> str:
        """Take a chunk, and give its text. Raises msgspec.ValidationError."""
        chunk = msgspec.convert(value, _Chunk, strict=False)
        self.begun = True
        if usage := chunk.usage:
            parts = (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)
            self._reported = max(usage.total_tokens or 0, parts, 0)
        if not chunk.choices:
            return ""
        choice = chunk.choices[0]
        whole = choice.delta is None and choice.message is not None
        self.finish = choice.finish_reason or ("stop" if whole else self.finish)
        delta = choice.delta or choice.message or _Delta()
        for piece in delta.tool_calls or ():
            self._add_call(piece, whole)
        self.refusal += self._counted(delta.refusal)
        self._reasoning.append(self._counted(delta.reasoning_content))
        content = delta.content
        if isinstance(content, list):
            content = "".join(str(b.get("text", "")) for b in content if b.get("type") == "text")
        text, self._half = self._half + self._counted(content), ""
        if "\ud800" <= text[-1:] <= "\udbff":  # Half of an emoji; the rest is in the next chunk.
            text, self._half = text[:-1], text[-1]
        self._texts.append(text := _mended(text))
        return text

    def _add_call(self, piece: _CallPiece, whole: bool) -> None:
        function = piece.function or _Function()
        call = self._open.get(piece.index)
        if call is None or whole or _is_another(call, piece.id, function):
            self._open[piece.index] = call = ToolCall("", "", "")
            self._calls.append(call)
        arguments = function.arguments
        call.id = call.id or piece.id or ""
        call.name = call.name or function.name or ""
        call.extra = call.extra or piece.extra_content
        call.arguments += self._counted(
            dumps(arguments).decode() if isinstance(arguments, dict) else arguments
        )

    def _counted(self, text: str | None) -> str:
        self._size += len((text or "").encode(errors="replace"))
        return text or ""

    def completion(self) -> Completion:
        seen = {""}
        for number, call in enumerate(self._calls):
            if call.id in seen:
                call.id = digest([self._request, number])[:9]  # Mistral takes no other length.
            seen.add(call.id)
            call.arguments = _mended(call.arguments)
        reasoning = _mended("".join(self._reasoning)) if self._calls else ""
        return Completion("".join(self._texts).lstrip(), self._calls, reasoning=reasoning)


def _is_another(call: ToolCall, id: str | None, function: _Function) -> bool:
    """Some endpoints give every call the same index, or none; and some give no id either."""
    if not function.name:
        return False
    if id and call.id:
        return id != call.id
    if call.name and function.name != call.name:
        return True
    return bool(function.arguments) and _is_object(call.arguments)


def _mended(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
