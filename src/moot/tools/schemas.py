"""Checks a value against a JSON Schema that someone else wrote."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, UnknownType
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from moot.protocol.codec import loads
from moot.protocol.errors import ParseError, UsageError

_MOST_PROBLEMS = 5


def json_or_text(text: str) -> Any:
    try:
        return loads(text)
    except ParseError:
        return text


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    try:
        validator_for(schema, Draft202012Validator).check_schema(dict(schema))
    except SchemaError as error:
        raise UsageError(f"{where}: {error.json_path}: {error.message[:200]}") from None


def schema_errors(value: Any, schema: Mapping[str, Any], inner: Any = None) -> str:
    """What keeps a value from fitting the schema, or an `inner` part of it. Raises UsageError."""
    # With an empty registry, a schema cannot make us fetch the URLs that it refers to.
    validator = validator_for(schema, Draft202012Validator)(dict(schema), registry=Registry())
    if inner is not None:
        validator = validator.evolve(schema=inner)
    try:
        errors = list(islice(validator.iter_errors(value), _MOST_PROBLEMS))
    except (Unresolvable, UnknownType, re.error) as error:
        raise UsageError(f"its schema cannot be followed: {str(error)[:200]}") from None
    return "; ".join(f"{error.json_path}: {error.message[-200:]}" for error in errors)
