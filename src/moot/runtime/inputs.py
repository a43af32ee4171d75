"""A handler's typed parameters: their JSON Schema, and how data is checked against them."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import msgspec

from moot.protocol.codec import dumps, explain, invalid, loads, whole_numbers
from moot.protocol.errors import InvalidParams
from moot.runtime.output import as_json
from moot.runtime.pydantic_types import adapter_for, is_field, json_schema

_NOT_FINITE = "expected a finite number"


class Inputs:
    """Raises TypeError or NameError for a parameter that JSON cannot fill."""

    def __init__(self, function: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
        hints = _hints(function, parameters)
        for each in parameters:
            hint = hints.get(each.name, Any)
            hints[each.name] = Annotated[hint, each.default] if is_field(each.default) else hint
        fields = [(each.name, hints[each.name], _field(each)) for each in parameters]
        self._kind = msgspec.defstruct("_Input", fields, kw_only=True, forbid_unknown_fields=True)
        self.schema = _schema_of(self._kind)
        shown = self.schema["properties"]
        self._texts = {name for name in shown if shown[name].get("type") == "string"}
        self._adapters = {name: found for name in hints if (found := adapter_for(hints[name]))}
        for name, adapter in self._adapters.items():
            shown[name] = _own_schema(name, adapter)
        # No JSON number is infinite, but a Decimal and Pydantic both read numbers from text.
        self._reads_text = bool(
            self._adapters or re.search(rb'"decimal"|"\$id"', dumps(self.schema))
        )
        self.makes_defaults = _makes_defaults([*self.schema.values()]) or any(
            is_field(each.default) and each.default.default_factory for each in parameters
        )
        for each in parameters:
            with suppress(TypeError):  # A default that is not JSON is not shown.
                default = None if each.default is each.empty else loads(as_json(each.default))
                if default not in (None, "", [], {}):  # Signing would drop it.
                    shown[each.name]["default"] = default

    def fill(self, data: Any, text: str) -> dict[str, Any]:
        """The arguments, or InvalidParams naming the one at fault."""
        values = {} if data is None else data
        if isinstance(values, dict) and text:
            missing = [name for name in self.schema.get("required", ()) if name not in values]
            if len(missing) == 1 and missing[0] in self._texts:
                values = {**values, missing[0]: text}
        try:
            arguments = self._convert(values)
        except ArithmeticError:  # A class's own check has compared a NaN.
            if not (path := next(_not_finite(values, "data", as_text=True), None)):
                raise
            raise invalid(path, _NOT_FINITE) from None
        if self._reads_text:
            for name, value in values.items():
                path = next(_not_finite(arguments[name], f"data.{name}"), None)
                # The author's own default or sum may well be infinite.
                if path and any(_not_finite(value, "data", as_text=True)):
                    raise invalid(path, _NOT_FINITE)
        return arguments

    def _convert(self, values: Any) -> dict[str, Any]:
        try:
            try:  # As given first, so that `Any` keeps its 3.0.
                made = msgspec.convert(values, self._kind, dec_hook=_model)
            except msgspec.ValidationError:
                values = whole_numbers(values)
                made = msgspec.convert(values, self._kind, dec_hook=_model)
        except msgspec.ValidationError as error:
            raise _refusal(*explain(error), error.__cause__) from None
        arguments = msgspec.structs.asdict(made)
        for name, adapter in self._adapters.items():
            if name in values:
                try:
                    arguments[name] = adapter.validate_python(values[name])
                except ValueError as error:
                    raise _refusal(name, str(error)[:200], error) from None
        return arguments


def _refusal(path: str, problem: str, cause: BaseException | None) -> InvalidParams:
    if errors := getattr(cause, "errors", None):  # Pydantic's, which know the place inside a value
        first = errors()[0]
        path += "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in first["loc"])
        problem = first["msg"][:1].lower() + first["msg"][1:200]
    return invalid(f"data.{path}".rstrip("."), problem)


def _not_finite(value: Any, path: str, *, as_text: bool = False) -> Iterator[str]:
    """Yield the path of each number that no float can hold, or of each text that reads as one."""
    left, seen = [(path, value)], set()
    while left:
        path, value = left.pop()
        if isinstance(value, str | int | float | Decimal):
            if as_text or isinstance(value, float | Decimal):
                with suppress(ArithmeticError):
                    if not ((number := Decimal(value)).is_finite() and math.isfinite(number)):
                        yield path
        elif id(value) not in seen:
            seen.add(id(value))
            left += [(path + step, each) for step, each in _members(value)]


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [*((f".{key}", each) for key, each in value.items()), *(("", k) for k in value)]
    if isinstance(value, Collection) and not isinstance(value, bytes | bytearray | memoryview):
        return [(f"[{index}]", each) for index, each in enumerate(value)]
    names = (
        getattr(value, "model_fields_set", None)
        or getattr(value, "__struct_fields__", None)
        or getattr(value, "__dataclass_fields__", None)
        or [each.name for each in getattr(value, "__attrs_attrs__", ())]
    )
    return [(f".{name}", getattr(value, name, None)) for name in names]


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
    if default is parameter.empty or (is_field(default) and default.is_required()):
        return msgspec.field()
    if is_field(default):
        made = partial(default.get_default, call_default_factory=True, validated_data={})
        return msgspec.field(default_factory=made)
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


def _own_schema(name: str, adapter: Any) -> dict[str, Any]:
    schema = json_schema(adapter)
    return {"$id": name, **schema} if "$defs" in schema else schema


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
