"""Reads what a person answers, as values for a JSON Schema or as a yes or no."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from moot.protocol.errors import UsageError
from moot.protocol.types import Message, Part
from moot.tools.schemas import json_or_text, schema_errors

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_MAX_REFERENCES = 8
_YES = re.compile(r"(yes|y|ok|okay|approved?|allow|accept|true)(,? please)?[.!]*", re.IGNORECASE)
_NO = re.compile(
    r"(?:no|n|deny|denied|declined?|reject(?:ed)?|cancel|false)(?:$|[\s,.:;!]+(.*))",
    re.IGNORECASE | re.DOTALL,
)


class Form:
    """Each `take_` method keeps the values that fit the schema, and says which did not."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._schema = schema
        self.fields: dict[str, Any] = schema.get("properties", {})

    def missing(self) -> list[str]:
        return [name for name in self._schema.get("required", ()) if name not in self.values]

    def describe(self, name: str) -> str:
        field = self._field(name)
        kind = " or ".join(map(str, self.choices(name) or self.types(name)))
        about = " ".join(str(field.get("description", "")).split()).rstrip(".")
        details = ": ".join(filter(None, (kind, about)))
        return f"{name} ({details})" if details else name

    def choices(self, name: str) -> list[Any]:
        field = self._field(name)
        titled = [each for each in field.get("oneOf") or () if isinstance(each, dict)]
        return field.get("enum") or [each["const"] for each in titled if "const" in each]

    def take_request(self, message: Message) -> str:
        if isinstance(message.data, dict):
            self.values.update(message.data)
        elif named := self._named(json_or_text(message.text)):
            return self._take_all(named)
        strings = [name for name in self.missing() if "string" in self.types(name)]
        if len(strings) == 1 and message.text.strip() and self._fits(strings[0], message.text):
            self.values[strings[0]] = message.text
        return ""

    def take_answer(self, name: str, value: Any) -> str:
        named = self._named(json_or_text(value) if isinstance(value, str) else value)
        if named and (name in named or "object" not in self.types(name)):
            return self._take_all(named)
        return self._take(name, value)

    def _named(self, value: Any) -> dict[str, Any]:
        """`value`, if it is an object whose keys are all arguments."""
        known = {*self.fields, *self._schema.get("required", ())}
        return value if isinstance(value, dict) and known.issuperset(value) else {}

    def _take_all(self, values: dict[str, Any]) -> str:
        return "".join(self._take(name, value) for name, value in values.items())

    def _take(self, name: str, value: Any) -> str:
        for reading in _readings(value):
            if self._fits(name, reading):
                self.values[name] = reading
                return ""
        return f"That value does not fit {name}. "

    def _fits(self, name: str, value: Any) -> bool:
        try:
            return not schema_errors(value, self._schema, self.fields.get(name, {}))
        except UsageError:
            return True  # The server is the judge of a schema that we cannot follow.

    def types(self, name: str) -> list[str]:
        field = self._field(name)
        choices = [field, *map(self._resolved, field.get("anyOf") or field.get("oneOf") or ())]
        kinds = [choice.get("type", []) for choice in choices]
        names = [each for kind in kinds for each in ([kind] if isinstance(kind, str) else kind)]
        return [each for each in dict.fromkeys(names) if each != "null"]

    def _field(self, name: str) -> dict[str, Any]:
        return self._resolved(self.fields.get(name))

    def _resolved(self, schema: Any) -> dict[str, Any]:
        field: dict[str, Any] = dict(schema) if isinstance(schema, dict) else {}
        for _ in range(_MAX_REFERENCES):
            if not (reference := field.pop("$ref", "")).startswith("#/"):
                break
            target: Any = self._schema
            with suppress(LookupError, TypeError):
                for key in reference.split("/")[1:]:
                    target = target[key]
                field = {**target, **field}
        return field


def _readings(value: Any) -> Iterator[Any]:
    """What a person may have meant by `value`, most literal first."""
    yield value
    if not isinstance(value, str):
        yield [value]
        if isinstance(value, int | float):
            yield str(value)
        return
    text = value.strip()
    yield text
    yield text.lower()
    yield json_or_text(text)
    if text.lower() in _BOOLEANS:
        yield _BOOLEANS[text.lower()]
    items = [item.strip() for item in text.replace("\n", ",").split(",") if item.strip()]
    yield items
    yield [json_or_text(item) for item in items]


def yes_or_no(reply: Message) -> bool | None:
    """Only a plain yes counts: "yes, but not that file" is no consent to the call as it is."""
    data = reply.data.get("approve") if isinstance(reply.data, dict) else reply.data
    if isinstance(data, bool):
        return data
    text = reply.text.strip()
    return True if _YES.fullmatch(text) else False if _NO.fullmatch(text) else None


async def confirm(
    ask: Callable[[Part], Awaitable[Message]], text: str, tool: str, arguments: Mapping[str, Any]
) -> tuple[bool, str]:
    """Ask until a call is allowed or denied. Gives which, and what was said after a no."""
    about = {"approval": {"tool": tool, "arguments": dict(arguments)}}
    problem = ""
    while True:
        reply = await ask(Part(text=f"{problem}{text} Answer yes or no.", metadata=about))
        if (allowed := yes_or_no(reply)) is not None:
            said = _NO.fullmatch(reply.text.strip())
            return allowed, (said[1] or "") if said else reply.text.strip()
        problem = "That is neither yes nor no. "
