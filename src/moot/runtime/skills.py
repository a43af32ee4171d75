"""A skill's handler, and how a message becomes its arguments."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

import msgspec

from moot.protocol.card import Skill
from moot.protocol.codec import explain, invalid
from moot.protocol.errors import UsageError
from moot.protocol.types import Message

REPLY = "reply"  # the skill on the card of an agent that has only `@agent.reply`


@dataclass
class Handler:
    skill: Skill
    function: Callable[..., Any]
    resume: bool
    listed: bool
    schema: dict[str, Any] | None

    def __post_init__(self) -> None:
        parameters = list(inspect.signature(self.function).parameters.values())
        self._takes_context = bool(parameters) and _is_context(parameters[0])
        self._is_async = inspect.iscoroutinefunction(self.function)
        typed = [
            parameter
            for parameter in parameters[self._takes_context :]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self._input: Any = None
        if typed and self.schema is None:
            try:
                self._input = _input_type(self.function, typed)
                self.schema = _schema_of(self._input)
            except (TypeError, NameError) as error:
                raise UsageError(
                    f"skill {self.skill.id}: its parameters must be JSON: {error}"
                ) from None

    def arguments(self, message: Message) -> dict[str, Any]:
        """The handler's arguments, or InvalidParams naming the one at fault."""
        if self.schema is None:
            return {}
        data = message.data
        if self._input is None:
            _check_schema(self.schema, data)
            return {}
        values = {} if data is None else data
        if isinstance(values, dict) and message.text:
            missing = [name for name in self.schema.get("required", ()) if name not in values]
            if len(missing) == 1 and self.schema["properties"][missing[0]].get("type") == "string":
                values = {**values, missing[0]: message.text}
        try:
            return msgspec.structs.asdict(msgspec.convert(values, self._input, dec_hook=_model))
        except msgspec.ValidationError as error:
            path, problem = explain(error)
            raise invalid(f"data.{path}".rstrip("."), problem) from None

    def fits(self, data: dict[str, Any]) -> bool:
        """Whether these are exactly the kind of arguments that it takes."""
        schema = self.schema or {}
        return set(schema.get("required", ())) <= set(data) <= set(schema.get("properties", ()))

    async def __call__(self, context: Any, message: Message) -> Any:
        arguments = self.arguments(message)
        first = (context,) if self._takes_context else ()
        if self._is_async:
            return await self.function(*first, **arguments)
        return await run_any(self.function, *first, **arguments)


async def run_any(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of either kind; a plain one in a thread, so that it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(_guarded, partial(function, *args, **kwargs))
    return await result if inspect.isawaitable(result) else result


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # A future cannot carry it, and would never be done.
        raise RuntimeError("the function raised StopIteration") from error


def _is_context(parameter: inspect.Parameter) -> bool:
    kind = parameter.annotation
    name = kind if isinstance(kind, str) else getattr(kind, "__name__", "")
    return kind is parameter.empty or name.endswith("Context") or parameter.name == "ctx"


def _input_type(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> Any:
    hints = get_type_hints(function, include_extras=True)
    fields = [
        (each.name, hints.get(each.name, Any))
        if each.default is each.empty
        else (each.name, hints.get(each.name, Any), each.default)
        for each in parameters
    ]
    return msgspec.defstruct("_Input", fields, kw_only=True, forbid_unknown_fields=True)


def _schema_of(kind: Any) -> dict[str, Any]:
    definitions = msgspec.json.schema(kind, schema_hook=_model_schema)["$defs"]
    schema: dict[str, Any] = definitions.pop("_Input")
    del schema["title"]
    return {**schema, "$defs": definitions} if definitions else schema


def _model_schema(kind: Any) -> dict[str, Any]:
    if not hasattr(kind, "model_json_schema"):
        raise NotImplementedError
    # Its `$id` keeps the model's own references pointing inside it.
    return {"$id": kind.__name__, **kind.model_json_schema()}


def _model(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)


def _check_schema(schema: dict[str, Any], data: Any) -> None:
    """Check the arguments that were given. The handler may ask for those that were not."""
    if data is None:
        return
    import jsonschema
    import referencing

    lenient = {key: value for key, value in schema.items() if key != "required"}
    kind = jsonschema.validators.validator_for(lenient)
    # With an empty registry, a `$ref` to a URL is never fetched.
    errors = kind(lenient, registry=referencing.Registry()).iter_errors(data)
    if error := jsonschema.exceptions.best_match(errors):
        raise invalid("data" + error.json_path[1:], error.message[:200])
