"""Reads a chat completion request, and refuses what no agent could honour."""

import base64
import mimetypes
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from moot.protocol.codec import convert, invalid
from moot.protocol.types import Part, files_among

# Clients send these unasked. They tune a model or a provider, and an agent has its own settings.
_HINTS = {
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "verbosity"),
    *("reasoning_effort", "service_tier", "store", "metadata", "prediction", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
_OWN_TOOLS = "an agent uses its own tools, and cannot call a client's"
_OWN_FORM = "an agent decides the form of its reply"
# Each of these fields has the values that ask for nothing, and the reason to refuse the others.
_LIMITED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "an agent gives one reply"),
    "tools": ([[]], _OWN_TOOLS),
    "functions": ([[]], _OWN_TOOLS),
    "tool_choice": (["none", "auto"], _OWN_TOOLS),
    "function_call": (["none", "auto"], _OWN_TOOLS),
    "response_format": ([{"type": "text"}], _OWN_FORM),
    "modalities": ([["text"]], _OWN_FORM),
    "stop": ([[], ""], _OWN_FORM),
    "logit_bias": ([{}], _OWN_FORM),
    "logprobs": ([False], "an agent reports no probabilities"),
    "top_logprobs": ([0], "an agent reports no probabilities"),
}
_MOST_MESSAGES = 10_000

_Tokens = Annotated[int, Meta(ge=1, le=2**53)]


class _Text(Struct, tag="text"):
    text: str


class _Address(Struct):
    url: str


class _Image(Struct, tag="image_url"):
    image_url: _Address


class _Sound(Struct):
    data: str
    format: Literal["wav", "mp3"]


class _Audio(Struct, tag="input_audio"):
    input_audio: _Sound


class _Attachment(Struct):
    file_data: str | None = None
    filename: str | None = None


class _File(Struct, tag="file"):
    file: _Attachment


class _Message(Struct):
    role: str
    content: str | list[_Text | _Image | _Audio | _File] | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: Annotated[str, Meta(min_length=1, max_length=256)]
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=_MOST_MESSAGES)]
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    user: Any = None
    safety_identifier: Any = None


class ChatTurn(NamedTuple):
    """What the client says that the user or the assistant said."""

    is_user: bool
    parts: list[Part]

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.parts)


class ChatRequest(Struct, frozen=True):
    """A request that an agent can answer. The last of its turns is the user's."""

    model: str
    instructions: str  # The system and developer messages.
    turns: list[ChatTurn]
    end_user: Any  # It tells apart the people who share one token, and proves nothing.
    max_tokens: int | None
    stream: bool
    include_usage: bool


def read_request(value: Any) -> ChatRequest:
    """Return the request that a decoded body holds.

    Raises:
        InvalidParams: A field is not valid, or asks for something that an agent cannot do.
    """
    if not isinstance(value, dict):
        raise invalid("body", "it must be a JSON object")
    given = {name: each for name, each in value.items() if each is not None}
    for name, each in given.items():
        if name in _LIMITED:
            harmless, reason = _LIMITED[name]
            if each not in harmless:
                raise invalid(name, f"{reason}; leave this field out")
        elif name not in _HINTS and name not in _Body.__struct_fields__:
            raise invalid(name[:100], "this field is not supported; leave it out")
    body = convert(given, _Body)
    instructions, turns = [], []
    for index, message in enumerate(body.messages):
        if message.role not in ("system", "developer", "user", "assistant"):
            problem = f"use system, developer, user or assistant, since {_OWN_TOOLS}"
            raise invalid(f"messages[{index}].role", problem)
        turn = ChatTurn(message.role == "user", _parts(message, f"messages[{index}].content"))
        if message.role in ("system", "developer"):
            if files_among(turn.parts):
                raise invalid(f"messages[{index}].content", "put files in a user's message")
            instructions.append(turn.text)
        elif turn.is_user or turn.text.strip():  # A front end keeps a failed reply as an empty one.
            turns.append(turn)
    if not (turns and turns[-1].is_user and turns[-1].parts):
        raise invalid("messages", "the last turn must be the user's, and must not be empty")
    if len(turns) == 1 and _is_background_prompt(turns[0].text):
        raise invalid(
            "messages",
            "this asks for a chat's title, tags or suggestions, and an agent would act on the chat "
            "that it quotes; give the front end a language model as its task model",
        )
    return ChatRequest(
        body.model,
        "\n\n".join(instructions).strip(),
        turns,
        [body.user, body.safety_identifier],
        body.max_completion_tokens or body.max_tokens,
        body.stream,
        bool(body.stream_options and body.stream_options.include_usage),
    )


def _is_background_prompt(text: str) -> bool:
    """Open WebUI sends these to the chat's own model by default, with nothing else to mark them."""
    return text.startswith("### Task:") and "</chat_history>" in text


def _parts(message: _Message, field: str) -> list[Part]:
    if not isinstance(message.content, list):
        return [Part(text=message.content)] if message.content else []
    parts = [_part(each, f"{field}[{index}]") for index, each in enumerate(message.content)]
    return [part for part in parts if part.text != ""]


def _part(content: _Text | _Image | _Audio | _File, field: str) -> Part:
    match content:
        case _Text(text):
            return Part(text=text)
        case _Image(_Address(url)) if url.startswith(("http://", "https://")):
            # The gateway fetches nothing, so only the name can tell the type.
            kind = mimetypes.guess_type(url.partition("?")[0].rpartition("/")[2])[0]
            return Part(url=url, media_type=kind or "image/*")
        case _Image(_Address(url)) if url.startswith("data:"):
            return _file(url, field)
        case _Audio(_Sound(data, form)):
            return _file(data, field, kind="audio/mpeg" if form == "mp3" else "audio/wav")
        case _File(_Attachment(str(data), name)):
            return _file(data, field, name or "", mimetypes.guess_type(name or "")[0] or "")
        case _File():
            raise invalid(field, "send the file itself as file_data, since no file_id is known")
    raise invalid(field, "an image needs an http, https or data URL")


def _file(data: str, field: str, name: str = "", kind: str = "") -> Part:
    """Read a file from a data URL, or from bare base64."""
    if data.startswith("data:"):
        head, _, data = data.removeprefix("data:").partition(",")
        if not head.endswith(";base64"):
            raise invalid(field, "a data URL must be in base64")
        kind = head.removesuffix(";base64") or kind
    try:
        return Part(bytes=base64.b64decode(data, validate=True), filename=name, media_type=kind)
    except ValueError:
        raise invalid(field, "the file is not valid base64") from None
