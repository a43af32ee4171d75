"""Checks what a model wrote against a JSON Schema."""

import re
from collections.abc import Mapping
from typing import Any

from moot.kit import ParseError, loads, schema_errors

_FENCED = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)
# An endpoint with no parser for its model's reasoning leaves that at the front of the answer.
_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class SchemaMismatch(ValueError):
    """The text says what is wrong, in words for the model."""


def read_json(text: str, schema: Mapping[str, Any]) -> Any:
    """The value that `text` holds, perhaps in a code fence. Raises SchemaMismatch."""
    text = _THOUGHTS.sub("", text)
    if not text.strip():
        raise SchemaMismatch("it is empty, and so not JSON")
    try:
        value = loads(text)
    except ParseError as error:
        if not (fenced := _FENCED.search(text)):
            raise SchemaMismatch(
                str(error).replace("Invalid JSON payload", "it is not JSON")
            ) from None
        return read_json(fenced[1].replace("```", "`\\u0060`"), schema)
    if problems := schema_errors(value, schema):
        raise SchemaMismatch(problems)
    return value
