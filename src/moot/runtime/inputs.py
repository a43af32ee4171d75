"""A handler's typed parameters: their JSON Schema, and how data is checked against them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from moot.protocol.codec import explain, invalid, loads, whole_numbers
from moot.runtime.output import as_json


class Inputs:
    """Raises TypeError or NameError for a parameter that JSON cannot fill."""

    def __init__(self, function: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
        hints = _hints(function, parameters)
        fields = [(each.name, hints.get(each.name, Any), _field(each)) for each in parameters]
        self._kind = msgspec.defstruct("_Input", fields, kw_only=True, forbid_unknown_fields=True)
        self.schema = _schema_of(self._kind)
        self.makes_defaults = _makes_defaults([*self.schema.values()])
        for each in parameters:
            with suppress(TypeError):  # A default that is not JSON is not shown.
                default = None if each.default is each.empty else loads(as_json(each.default))
                if default not in (None, "", [], {}):  # Signing would drop it.
                    self.schema["properties"][each.name]["default"] = default

    def fill(self, data: Any, text: str) -> dict[str, Any]:
        """The arguments, or InvalidParams naming the one at fault."""
        values = {} if data is None else data
        if isinstance(values, dict) and text:
            missing = [name for name in self.schema.get("required", ()) if name not in values]
            if len(missing) == 1 and self.schema["properties"][missing[0]].get("type") == "string":
                values = {**values, missing[0]: text}
        with suppress(msgspec.ValidationError):  # As given first, so that `Any` keeps its 3.0.
            return self._convert(values)
        try:
            return self._convert(whole_numbers(values))
        except msgspec.ValidationError as error:
            path, problem = explain(error)
            if errors := getattr(error.__cause__, "errors", None):  # Pydantic's, inside a model
                first = errors()[0]
                path += "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in first["loc"])
                problem = first["msg"][:1].lower() + first["msg"][1:200]
            raise invalid(f"data.{path}".rstrip("."), problem) from None

    def _convert(self, values: Any) -> dict[str, Any]:
        return msgspec.structs.asdict(msgspec.convert(values, self._kind, dec_hook=_model))


def _hints(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    """Only these are resolved: `ctx`'s type or the result's may be imported for checkers alone."""
    while isinstance(function, partial):
        function = function.func
    source = function if inspect.isroutine(function) else type(function).__call__
    written = {
        each.name: each.annotation for each in parameters if each.annotation is not each.empty
    }
    names = getattr(inspect.unwrap(source), "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)


def _field(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    if default is parameter.empty:
        return msgspec.field()
    # A copy of what can change, so that one caller's task never sees what another's did to it.
    is_mutable = type(default).__hash__ is None
    return msgspec.field(default_factory=lambda: deepcopy(default) if is_mutable else default)


def _schema_of(kind: Any) -> dict[str, Any]:
    definitions = msgspec.json.schema(kind, schema_hook=_model_schema)["$defs"]
    schema: dict[str, Any] = definitions.pop("_Input")
    del schema["title"]
    return {**schema, "$defs": definitions} if definitions else schema


def _makes_defaults(schema: Any) -> bool:
    """Return whether a class in a schema makes a field's default anew, as it may an id or a time.

    Such a field is optional and yet shows no default. A list or a dict is taken to start empty.
    """
    if isinstance(schema, list):
        return any(map(_makes_defaults, schema))
    if not isinstance(schema, dict):
        return False
    fields = schema.get("properties", {}) if schema.get("type") == "object" else {}
    optional = [each for name, each in fields.items() if name not in schema.get("required", ())]
    return _makes_defaults([*schema.values()]) or any(
        "default" not in each and each.get("type") not in ("array", "object") for each in optional
    )


def _model_schema(kind: Any) -> dict[str, Any]:
    if not hasattr(kind, "model_json_schema"):
        raise NotImplementedError
    # Its `$id` keeps the model's own references pointing inside it.
    return {"$id": kind.__name__, **kind.model_json_schema()}


def _model(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)


def check_schema(schema: dict[str, Any], data: Any) -> None:
    """Check data by a schema that was written by hand. The handler may ask for what is missing."""
    if data is None:
        return
    import jsonschema

    from moot.tools.schemas import make_validator

    lenient = {key: value for key, value in schema.items() if key != "required"}
    errors = make_validator(lenient).iter_errors(data)
    if error := jsonschema.exceptions.best_match(errors):
        raise invalid("data" + error.json_path[1:], error.message[:200])
