"""Checks a value against a JSON Schema that someone else wrote."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any
from uuid import UUID

import regress
from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError, UnknownType, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from moot.protocol.codec import loads, well_formed
from moot.protocol.errors import ParseError, UsageError

_MOST_PROBLEMS = 5
_FORMATS = FormatChecker(())
# JSON Schema only notes a string's format. These are the ones by which Python's types show.
_READERS: dict[str, Callable[[str], object]] = {
    "date": date.fromisoformat,
    "date-time": lambda text: datetime.fromisoformat(text.upper()),
    "time": lambda text: time.fromisoformat(text.upper()),
    "decimal": lambda text: math.isfinite(Decimal(text)),
    "uuid": UUID,
}
_VALUE_FORMATS = FormatChecker(())
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def json_or_text(text: str) -> Any:
    try:
        return loads(text)
    except ParseError:
        return text


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    try:
        kind: Any = validator_for(schema, Draft202012Validator)
        kind.check_schema(dict(schema), format_checker=_FORMATS)
    except SchemaError as error:
        raise UsageError(f"{where}: {error.json_path}: {error.message[:200]}") from None


def make_validator(schema: Mapping[str, Any]) -> Any:
    """Return a jsonschema validator that reads every legal pattern and fetches nothing."""
    kind = _extended(validator_for(schema, Draft202012Validator))
    # At a `$schema`, which `"$ref": "#"` leads back to, the library would return to its own class.
    bare = {key: value for key, value in schema.items() if key != "$schema"}
    # With an empty registry, a schema cannot make us fetch the URLs that it refers to.
    return kind(bare, registry=Registry())


def schema_errors(
    value: Any, schema: Mapping[str, Any], inner: Any = None, *, formats: bool = False
) -> str:
    """What keeps a value from fitting the schema, or an `inner` part of it. Raises UsageError."""
    validator = make_validator(schema)
    if formats:
        validator = validator.evolve(format_checker=_VALUE_FORMATS)
    if inner is not None:
        validator = validator.evolve(schema=inner)
    try:
        errors = list(islice(validator.iter_errors(value), _MOST_PROBLEMS))
    except (Unresolvable, UnknownType, re.error) as error:
        raise UsageError(f"its schema cannot be followed: {str(error)[:200]}") from None
    return "; ".join(f"{error.json_path}: {error.message[-200:]}" for error in errors)


@lru_cache(maxsize=512)
def _compile(pattern: str) -> list[Callable[[str], object]]:
    """Compile a pattern in each dialect that has it. Raises re.error if none does.

    JSON Schema prescribes ECMAScript's, which has `\\p{L}`. Schemas that were made in Python mean
    Python's, in which `\\w` also matches an accented letter.
    """
    searches: list[Callable[[str], object]] = []
    with suppress(re.error):
        searches.append(re.compile(pattern).search)
    for flags in ("u", ""):
        with suppress(regress.RegressError):
            return [*searches, regress.Regex(pattern, flags).find]
    return searches or [re.compile(pattern).search]


def _matches(pattern: str, text: str) -> bool:
    return any(search(well_formed(text)) for search in _compile(pattern))


@_FORMATS.checks("regex", raises=re.error)
def _is_pattern(value: object) -> bool:
    return not isinstance(value, str) or bool(_compile(value))


def _is_readable(read: Callable[[str], object], value: object) -> bool:
    return not isinstance(value, str) or read(value) is not False


for _name, _read in _READERS.items():
    _VALUE_FORMATS.checks(_name, (ValueError, ArithmeticError))(partial(_is_readable, _read))


@cache
def _extended(kind: Any) -> Any:
    """Extend a validator class, which knows only Python's patterns and binary fractions."""

    def pattern(validator: Any, wanted: str, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, str) and not _matches(wanted, value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    def by_pattern(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
        for wanted, inner in patterns.items():
            for key in value if isinstance(value, dict) else ():
                if _matches(wanted, key):
                    yield from validator.descend(value[key], inner, path=key, schema_path=wanted)

    def additional(validator: Any, allowed: Any, value: Any, schema: Any) -> Iterator[Any]:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {k: v for k, v in value.items() if not any(_matches(p, k) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        yield from kind.VALIDATORS["additionalProperties"](validator, allowed, value, schema)

    def multiple(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[Any]:
        # As floats, 19.99 is no multiple of 0.01.
        is_number = validator.is_type(value, "number") and step
        if is_number and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")

    def formatted(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Any]:
        errors = list(kind.VALIDATORS["format"](validator, wanted, value, schema))
        is_read = validator.format_checker and wanted == "decimal" and isinstance(value, str)
        if is_read and not errors:
            bounds = {key: schema[key] for key in _BOUNDS if key in schema}
            errors = list(validator.descend(float(Decimal(value)), bounds))
        yield from errors

    own = {
        "pattern": pattern,
        "patternProperties": by_pattern,
        "additionalProperties": additional,
        "multipleOf": multiple,
        "format": formatted,
    }
    return extend(kind, own)  # type: ignore[no-untyped-call]
