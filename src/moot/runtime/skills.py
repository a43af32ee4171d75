"""A skill's handler, and how it is called."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from moot.protocol.cards.model import Skill
from moot.protocol.errors import UsageError
from moot.protocol.types import Message
from moot.runtime.inputs import Inputs, check_schema

REPLY = "reply"  # the skill on the card of an agent that has only `@agent.reply`

# A thread cannot be interrupted, so a cancelled task's function keeps one until it returns.
# Threads are made as they are needed, and there are enough that others are not left waiting.
_threads = ThreadPoolExecutor(2048, "moot-step")


@dataclass
class Handler:
    skill: Skill
    function: Callable[..., Any]
    resume: bool
    listed: bool
    schema: dict[str, Any] | None

    def __post_init__(self) -> None:
        function = self.function
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise UsageError(f"skill {self.skill.id}: stream with `await ctx.write`, not `yield`")
        parameters = list(inspect.signature(function).parameters.values())
        context = parameters[0] if parameters and _is_context(parameters[0]) else None
        self._context = context.name if context else ""
        # A decorator's wrapper may name `ctx` otherwise, so it goes by position where it can.
        self._positional = [
            each.name
            for each in parameters
            if each.kind is each.POSITIONAL_ONLY
            or (each is context and each.kind is not each.KEYWORD_ONLY)
        ]
        self._is_async = inspect.iscoroutinefunction(function)
        self._inputs: Inputs | None = None
        typed = [
            parameter
            for parameter in parameters[bool(context) :]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if typed and self.schema is None:
            try:
                self._inputs = Inputs(function, typed)
            except (TypeError, NameError) as error:
                raise UsageError(
                    f"skill {self.skill.id}: its parameters must be JSON: {error}"
                ) from None
            self.schema = self._inputs.schema

    def arguments(self, message: Message) -> dict[str, Any]:
        """The handler's arguments, or InvalidParams naming the one at fault."""
        if self._inputs is not None:
            return self._inputs.fill(message.data, message.text)
        if self.schema is not None:
            check_schema(self.schema, message.data)
        return {}

    def fits(self, data: dict[str, Any]) -> bool:
        """Whether these are exactly the kind of arguments that it takes."""
        schema = self.schema or {}
        return set(schema.get("required", ())) <= set(data) <= set(schema.get("properties", ()))

    async def __call__(self, context: Any, message: Message) -> Any:
        arguments = self.arguments(message)
        if self._context:
            arguments[self._context] = context
        first = [arguments.pop(name) for name in self._positional if name in arguments]
        if self._is_async:
            return await self.function(*first, **arguments)
        return await run_any(self.function, *first, **arguments)


async def run_any(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of either kind; a plain one in a thread, so that it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.get_running_loop().run_in_executor(
        _threads, contextvars.copy_context().run, _guarded, partial(function, *args, **kwargs)
    )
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
