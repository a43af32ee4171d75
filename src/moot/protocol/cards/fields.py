"""Decodes a card's JSON, and reads its fields however they were spelled or typed."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from moot.protocol.codec import check_depth, dumps
from moot.protocol.errors import BadCard, ParseError

MAX_DEPTH = 64
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TEXT_KEYS = ("text", "en", "en-US", "name", "id", "value", "input", "query", "prompt", "url")
_PLAIN = re.compile(r"[\w.+/-]{1,60}", re.ASCII)


def load_document(raw: bytes) -> dict[str, Any]:
    """A card's JSON, for verifying. A repeated key is refused: parsers differ on which counts."""
    value, repeated = decode(raw)
    if repeated:
        raise BadCard(f"the card has the key {shown(repeated[0])} twice in one object; keep one")
    if not isinstance(value, dict):
        raise BadCard("a card must be a JSON object")
    return value


def decode(raw: bytes | dict[str, Any]) -> tuple[Any, list[str]]:
    """A fresh copy of the JSON value, and the keys that were repeated within an object."""
    repeated: list[str] = []

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built: dict[str, Any] = {}
        for key, value in pairs:
            if key in built:
                repeated.append(key)
            if key not in built or not is_empty(value):
                built[key] = value
        return built

    try:
        value = json.loads(
            dumps(raw) if isinstance(raw, dict) else raw,
            object_pairs_hook=build,
            parse_constant=_finite,
            parse_float=_finite,
            parse_int=lambda text: int(text) if _finite(text) else 0,
        )
        check_depth(value, MAX_DEPTH)
        dumps(value)  # Refuses half a surrogate pair, which nothing could serve or print.
    except json.JSONDecodeError as error:
        raise BadCard(f"the card is not JSON: {_mistake(error)}") from None
    except UnicodeError:
        raise BadCard("the card's text is not valid UTF-8; save it as UTF-8") from None
    except (RecursionError, ParseError):
        raise BadCard(f"the card is nested more than {MAX_DEPTH} levels deep") from None
    return value, repeated


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise BadCard(f"the card holds {shown(text)}, which is not a number that JSON can carry")
    return number


def _mistake(error: json.JSONDecodeError) -> str:
    start = error.doc.lstrip()[:1]
    if start in ("", "<"):
        return "it is an HTML or XML page" if start else "it is empty"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    problem = error.msg.removesuffix(" at").lower()
    if after.startswith(("//", "/*", "#", "```")):
        problem = "JSON has no comments or code fences"
    elif before.endswith(",") and after.startswith(("}", "]")):
        problem = "remove the comma before this bracket"
    return f"line {error.lineno}, column {error.colno}: {problem}"


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def fold(name: str) -> str:
    """What is left of a name without its case and punctuation."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def shown(text: str) -> str:
    """A card's own words, short and harmless enough for a message."""
    return text if _PLAIN.fullmatch(text) else repr(text[:60] + "…" * (len(text) > 60))


def as_text(value: Any) -> str:
    """The text that a value of any type most likely stands for."""
    if isinstance(value, list):
        return " ".join(filter(None, map(as_text, value)))
    if isinstance(value, dict):
        return next(filter(None, (as_text(value.get(key)) for key in _TEXT_KEYS)), "")
    return "" if value is None or isinstance(value, bool) else str(value).strip()


class Fields:
    """One JSON object of a card. Each read that needed a repair adds a line to `warnings`.

    A read takes the field's proper name first, then other names that vendors give it.
    """

    def __init__(self, values: dict[str, Any], path: str, warnings: list[str]) -> None:
        self.values, self.path, self.warnings = values, path, warnings
        self._unread = dict.fromkeys(values)
        self._spellings: dict[str, list[str]] = {}
        for key in values:
            self._spellings.setdefault(fold(key), []).append(key)

    def at(self, name: str) -> str:
        return ".".join(filter(None, (self.path, name)))

    def warn(self, name: str, problem: str) -> None:
        self.warnings.append(f"{self.at(name) or 'card'}: {problem}")

    def has(self, *names: str) -> bool:
        return any(not is_empty(self.values[key]) for key in self._keys(names))

    def get(self, name: str, *others: str) -> Any:
        """The first value that is not empty, or None."""
        for key in self._keys((name, *others)):
            self._unread.pop(key, None)
            if not is_empty(self.values[key]):
                if key != name:
                    self.warn(name, f"read from {shown(key)}")
                return self.values[key]
        return None

    def _keys(self, names: tuple[str, ...]) -> Iterator[str]:
        for name in names:
            if name in self.values:
                yield name
            yield from (key for key in self._spellings.get(fold(name), ()) if key != name)

    def text(self, name: str, *others: str) -> str:
        value = self.get(name, *others)
        if value is None or isinstance(value, str):
            return value if value and not value.isspace() else ""
        text = as_text(value)
        self.warn(name, f"not a string; read as {shown(text)}" if text else "not a string; dropped")
        return text

    def texts(self, name: str, *others: str, separator: str = "") -> list[str]:
        """A list of strings. A lone string is split at `separator`, a regular expression."""
        value = self.get(name, *others) or []
        if isinstance(value, list):
            items = value
        elif isinstance(value, str) and separator:
            items = re.split(separator, value)
        else:
            items = list(value) if isinstance(value, dict) and separator else [value]
        if items is value and all(isinstance(item, str) and item.strip() for item in items):
            return items
        self.warn(name, "not a list of non-empty strings; converted")
        return [text for item in items if (text := _item_text(item))]

    def flag(self, name: str, *others: str) -> bool | None:
        value = self.get(name, *others)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, dict):
            value = value.get("enabled", value.get("supported", True))
        flag = _BOOLEANS.get(str(value).strip().lower())
        outcome = "dropped" if flag is None else f"read as {str(flag).lower()}"
        self.warn(name, f"not a boolean; {outcome}")
        return flag

    def child(self, name: str, values: dict[str, Any]) -> "Fields":
        return Fields(values, self.at(name), self.warnings)

    def objects(self, name: str, *others: str, key: str, bare: str) -> Iterator["Fields"]:
        """A list of objects. It may be one object, or a map whose keys are each one's `key` field.

        A string in an object's place is taken as its `bare` field.
        """
        value = self.get(name, *others) or []
        if not isinstance(value, list):
            self.warn(name, "not a list; converted")
            value = _listed(value, key, bare)
        for number, item in enumerate(value):
            place = f"{name}[{number}]"
            if isinstance(item, dict):
                yield self.child(place, item)
            elif isinstance(item, str) and item.strip():
                self.warn(place, f"not an object; read as its {bare}")
                yield self.child(place, {bare: item})
            else:
                self.warn(place, "not an object; dropped")

    def finish(self, *expected: str) -> None:
        """Report the fields that nothing read, apart from `expected`."""
        if unread := [key for key in self._unread if key not in expected]:
            more = f" and {len(unread) - 12} more" if len(unread) > 12 else ""
            names = ", ".join(map(shown, unread[:12]))
            self.warn("", f"dropped what A2A 1.0 has no place for: {names}{more}")


def _item_text(item: Any) -> str:
    return as_text(item) or (dumps(item).decode() if isinstance(item, dict) and item else "")


def _listed(value: Any, key: str, bare: str) -> list[Any]:
    if not isinstance(value, dict) or {fold(key), fold(bare), "name"} & set(map(fold, value)):
        return [value]
    return [
        {key: label, **item} if isinstance(item, dict) else {bare: item, key: label}
        for label, item in value.items()
    ]
