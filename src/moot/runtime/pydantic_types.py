"""Finds the types whose rules only Pydantic reads, such as `PositiveInt`. msgspec skips them."""

import dataclasses
import sys
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints

_LIBRARIES = ("pydantic", "pydantic_core", "annotated_types")


def is_field(value: Any) -> bool:
    """Return whether a value is what `pydantic.Field` gives."""
    return "pydantic.fields" in sys.modules and isinstance(
        value, sys.modules["pydantic.fields"].FieldInfo
    )


def adapter_for(kind: Any) -> Any:
    """Return a TypeAdapter if a type has such rules outside any model, or else None.

    Raises:
        TypeError: Pydantic cannot check the type.
    """
    if not _has_rules(kind, []):
        return None
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
        adapter.json_schema()
    except pydantic.PydanticUserError as error:
        problem = error.message.split(". ")[0]
        raise TypeError(f"Pydantic's constraints need types that it knows: {problem}") from None
    return adapter


def json_schema(adapter: Any) -> dict[str, Any]:
    """Return Pydantic's schema, except that a decimal's text has its format and its bounds."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            found = super().decimal_schema(schema)
            if len(forms := found.get("anyOf", ())) == 2:
                forms[1] = {**forms[0], **forms[1], "format": "decimal"}
            return found

    if hasattr(adapter, "model_json_schema"):
        return dict(adapter.model_json_schema(schema_generator=Generator))
    return dict(adapter.json_schema(schema_generator=Generator))


def _has_rules(kind: Any, seen: list[Any]) -> bool:
    if kind in seen:
        return False
    seen.append(kind)
    marks = getattr(kind, "__metadata__", ())
    if any(type(mark).__module__.partition(".")[0] in _LIBRARIES for mark in marks):
        return True
    inner = list(get_args(kind))
    source = get_origin(kind) or kind
    if isinstance(source, type) and not hasattr(source, "model_validate"):
        if hasattr(source, "__pydantic_validator__"):  # One of Pydantic's dataclasses.
            return True
        if dataclasses.is_dataclass(source) and any(
            is_field(each.default) for each in dataclasses.fields(source)
        ):
            return True
        with suppress(NameError, TypeError):  # msgspec reports a class that it cannot read.
            inner += get_type_hints(source, include_extras=True).values()
    # A `type` statement has a value, and a NewType has a supertype.
    inner += [getattr(source, name, None) for name in ("__value__", "__supertype__")]
    return any(_has_rules(each, seen) for each in inner)
