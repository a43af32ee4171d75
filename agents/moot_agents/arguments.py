"""A tool's arguments from a message, asking for those that are missing."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from jsonschema import Draft202012Validator
from jsonschema.exceptions import UnknownType
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from moot import Context, Message
from moot.tools.types import Tool

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_MAX_REFERENCES = 8


async def gather_arguments(ctx: Context, tool: Tool) -> dict[str, Any]:
    form = _Form(tool.input_schema)
    problem = form.take_request(ctx.message)
    while missing := form.missing():
        others = f" It also needs {', '.join(missing[1:])}." if missing[1:] else ""
        question = f"{tool.name} needs {form.describe(missing[0])}.{others} What is {missing[0]}?"
        problem = form.take_answer(missing[0], await ctx.ask(problem + question))
    return form.values


class _Form:
    """Each `take_` method keeps the values that fit the schema, and says which did not."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._schema = schema
        self._fields: dict[str, Any] = schema.get("properties", {})
        # With an empty registry, a schema cannot make us fetch the URLs that it refers to.
        self._validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def missing(self) -> list[str]:
        return [name for name in self._schema.get("required", ()) if name not in self.values]

    def describe(self, name: str) -> str:
        field = self._field(name)
        kind = " or ".join(map(str, field.get("enum") or self._types(name)))
        about = " ".join(str(field.get("description", "")).split()).rstrip(".")
        details = ": ".join(filter(None, (kind, about)))
        return f"{name} ({details})" if details else name

    def take_request(self, message: Message) -> str:
        if isinstance(message.data, dict):
            self.values.update(message.data)
        elif named := self._named(_parsed(message.text)):
            return self._take_all(named)
        strings = [name for name in self.missing() if "string" in self._types(name)]
        if len(strings) == 1 and message.text.strip() and self._fits(strings[0], message.text):
            self.values[strings[0]] = message.text
        return ""

    def take_answer(self, name: str, answer: Message) -> str:
        value = answer.text if answer.data is None else answer.data
        named = self._named(_parsed(value) if isinstance(value, str) else value)
        if named and (name in named or "object" not in self._types(name)):
            return self._take_all(named)
        return self._take(name, value)

    def _named(self, value: Any) -> dict[str, Any]:
        """`value`, if it is an object whose keys are all arguments."""
        known = {*self._fields, *self._schema.get("required", ())}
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
            return self._validator.evolve(schema=self._fields.get(name, {})).is_valid(value)
        except (Unresolvable, UnknownType):
            return True  # The server is the judge of a schema that we cannot follow.

    def _types(self, name: str) -> list[str]:
        field = self._field(name)
        choices = [field, *map(self._resolved, field.get("anyOf") or field.get("oneOf") or ())]
        kinds = [choice.get("type", []) for choice in choices]
        names = [each for kind in kinds for each in ([kind] if isinstance(kind, str) else kind)]
        return [each for each in dict.fromkeys(names) if each != "null"]

    def _field(self, name: str) -> dict[str, Any]:
        return self._resolved(self._fields.get(name))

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
    yield _parsed(text)
    if text.lower() in _BOOLEANS:
        yield _BOOLEANS[text.lower()]
    items = [item.strip() for item in text.replace("\n", ",").split(",") if item.strip()]
    yield items
    yield [_parsed(item) for item in items]


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
