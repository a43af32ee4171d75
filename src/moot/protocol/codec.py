"""Encodes and decodes JSON, with errors that name the field."""

import hashlib
import re
from enum import EnumType
from typing import Any, TypeVar, get_args

import msgspec

from moot.protocol.errors import InvalidAgentResponse, InvalidParams, MootError, ParseError

T = TypeVar("T")

dumps = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_canonical = msgspec.json.Encoder(order="sorted").encode
_PROBLEM = re.compile(r"(?P<problem>.*?)(?: - at `(?:key` in `)?\$\.?(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
# An escaped backslash and a whole pair are matched too, so that neither is taken for a half.
_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


def loads(raw: bytes | str, max_depth: int = 64, *, repair: bool = False) -> Any:
    """Decode untrusted JSON. NaN, invalid UTF-8 and deep nesting raise ParseError.

    A result cannot be sent again as a request can, so it is read with `repair`, which turns a
    broken character into U+FFFD.
    """
    if repair:
        try:
            return loads(raw, max_depth)
        except ParseError:
            raw = repair_json(well_formed(raw).encode() if isinstance(raw, str) else raw)
    try:
        raw = raw.encode() if isinstance(raw, str) else raw
        value = _decode(raw.removeprefix(b"\xef\xbb\xbf"))
    except RecursionError:
        raise _too_deep(max_depth) from None
    except UnicodeError:
        raise ParseError("Invalid JSON payload: it is not valid UTF-8") from None
    except ValueError as error:
        raise ParseError(f"Invalid JSON payload: {error}") from None
    # Counting brackets is far cheaper than walking, and clears nearly every message.
    if raw.count(b"{") + raw.count(b"[") > max_depth:
        check_depth(value, max_depth)
    return value


def repair_json(raw: bytes) -> bytes:
    """Return JSON text with U+FFFD for each invalid byte and each escaped lone surrogate."""
    valid = raw.decode(errors="replace").encode()
    return _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], valid)


def well_formed(value: Any) -> Any:
    """Return text, or lists and dicts of it, with U+FFFD for each lone surrogate."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {well_formed(key): well_formed(each) for key, each in value.items()}
    return [well_formed(each) for each in value] if isinstance(value, list) else value


def check_depth(value: Any, max_depth: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise _too_deep(max_depth)


def _too_deep(max_depth: int) -> ParseError:
    return ParseError(f"Invalid JSON payload: it is nested more than {max_depth} levels deep")


def whole_numbers(value: Any) -> Any:
    """JSON with 3.0 as 3. Clients built on protobuf, the official ones too, write only the former.

    Beyond 2^53 a double may have been rounded, so it does not pose as an integer.
    """
    if isinstance(value, dict):
        return {key: whole_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [whole_numbers(each) for each in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def convert(value: Any, kind: type[T], *, strict: bool = True) -> T:
    """Build `kind` from decoded JSON, or raise InvalidParams."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        path, problem = explain(error)
        if choices := _choices(kind, path):
            problem += f"; use one of {', '.join(choices)}"
        raise invalid(path or "params", problem) from None


def _choices(kind: Any, path: str) -> list[str]:
    """The values that the field at `path` takes, if it is an enum."""
    for name in re.findall(r"\w+", re.sub(r"\[.*?\]", "", path)):
        fields = msgspec.structs.fields(kind) if hasattr(kind, "__struct_fields__") else ()
        kind = next((each.type for each in fields if each.encode_name == name), None)
        while inner := get_args(kind):  # An optional field, or a list.
            kind = inner[0]
    return list(map(str, kind)) if isinstance(kind, EnumType) else []


def explain(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path of the field at fault, and what is wrong with it."""
    found = _PROBLEM.fullmatch(str(error))
    assert found is not None
    path, problem = found["path"] or "", found["problem"]
    if missing := _MISSING.fullmatch(problem):
        return f"{path}.{missing[1]}".lstrip("."), "this field is required"
    return path, problem[:1].lower() + problem[1:200]


def invalid(field: str, problem: str) -> InvalidParams:
    return InvalidParams(f"Invalid parameters: {field}: {problem}", field=field)


def invalid_response(error: MootError) -> InvalidAgentResponse:
    """The same complaint, where the fault is the other agent's and not the caller's."""
    problem = str(error).removeprefix("Invalid parameters: ").removeprefix("params: ")
    return InvalidAgentResponse(f"The agent's response is not valid A2A: {problem}")


def digest(value: Any) -> str:
    """A hash of a JSON value that does not depend on key order. Stored keys are made of these."""
    return hashlib.blake2b(_canonical(value), digest_size=16).hexdigest()
