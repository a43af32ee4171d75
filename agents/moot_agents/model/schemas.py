"""Checking what a model wrote against a JSON Schema."""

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

_FENCED = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)
_MOST_PROBLEMS = 5


class Misfit(ValueError):
    """The text says what is wrong, in words for the model."""


def check_schema(schema: Mapping[str, Any], where: str) -> None:
    try:
        validator_for(schema, Draft202012Validator).check_schema(dict(schema))
    except SchemaError as error:
        raise UsageError(f"{where}: {error.json_path}: {error.message[:200]}") from None


def read_json(text: str, schema: Mapping[str, Any]) -> Any:
    """The value that `text` holds, perhaps in a code fence. Raises Misfit."""
    try:
        value = loads(text)
    except ParseError as error:
        if not (fenced := _FENCED.search(text)):
            raise Misfit(str(error).replace("Invalid JSON payload", "it is not JSON")) from None
        return read_json(fenced[1].replace("```", "`\\u0060`"), schema)
    # With an empty registry, a schema cannot make us fetch the URLs that it refers to.
    validator = validator_for(schema, Draft202012Validator)(dict(schema), registry=Registry())
    try:
        errors = list(islice(validator.iter_errors(value), _MOST_PROBLEMS))
    except (Unresolvable, UnknownType, re.error) as error:
        raise UsageError(f"its schema cannot be followed: {str(error)[:200]}") from None
    if errors:
        raise Misfit("; ".join(f"{e.json_path}: {e.message[-200:]}" for e in errors))
    return value
