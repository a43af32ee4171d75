"""A skill's handler, and how it is called."""

import asyncio
import contextvars
import inspect
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from moot.protocol.cards.model import Skill
from moot.protocol.codec import digest
from moot.protocol.errors import UsageError
from moot.protocol.types import Message
from moot.runtime.inputs import Inputs, check_schema
from moot.telemetry import current_task

REPLY = "reply"  # the skill on the card of an agent that has only `@agent.reply`

# A thread cannot be interrupted, so a cancelled task's function keeps one until it returns.
# Threads are made as they are needed, and there are enough that others are not left waiting.
_threads = ThreadPoolExecutor(2048, "moot-step")
_cut_off: dict[Future[Any], str | None] = {}  # such functions, each with the id of its task


@dataclass(frozen=True)
class TurnRules:
    """Says when a skill's tasks may start."""

    key: Callable[[Any], Any] | None
    concurrency: int | None  # for each key, or for the whole skill if it has no key
    gap: float  # the seconds between starts

    @classmethod
    def of(cls, skill: str, key: Any, concurrency: Any, rate: Any) -> "TurnRules | None":
        """Read the arguments of `@agent.skill`. Return None if they set no limit."""

        def refuse(rule: str, value: Any) -> UsageError:
            return UsageError(f"skill {skill}: {rule}, not {value!r}")

        if key is None and concurrency is None and rate is None:
            return None
        if key is not None and not _takes_one_argument(key):
            raise refuse("`key` must be a function of the context, as in lambda ctx: ctx.text", key)
        if concurrency is not None and not (type(concurrency) is int and 0 < concurrency < 2**31):
            raise refuse("`concurrency` must be a whole number from 1 up", concurrency)
        gap = 0.0
        if isinstance(rate, timedelta):
            gap = rate.total_seconds()
        elif isinstance(rate, int | float) and not isinstance(rate, bool) and rate > 0:
            gap = 1 / rate
        if rate is not None and not 0 < gap < math.inf:
            raise refuse("`rate` must be a positive number of starts a second or a timedelta", rate)
        return cls(key, concurrency or (None if key is None else 1), gap)

    async def hashed_key(self, context: Any) -> str:
        return "" if self.key is None else digest(_as_text(await run_any(self.key, context)))


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _as_text(key: Any) -> Any:
    """7, 7.0 and "7" are one key, since clients and bindings differ in which they send."""
    if isinstance(key, tuple | list):
        return [_as_text(each) for each in key]
    if not isinstance(key, str | int | float | UUID):
        given = "None" if key is None else f"a {type(key).__name__}"
        raise TypeError(f"a key must be text, a number or a tuple of those, not {given}")
    return str(int(key) if isinstance(key, float) and key.is_integer() else key)


@dataclass
class Handler:
    skill: Skill
    function: Callable[..., Any]
    resume: bool
    listed: bool
    schema: dict[str, Any] | None
    turns: TurnRules | None = None
    is_internal: bool = False  # Only the agent itself opens its tasks, and no card shows it.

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
        self.makes_defaults = self._inputs is not None and self._inputs.makes_defaults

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

    async def __call__(self, context: Any, arguments: dict[str, Any]) -> Any:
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
    bound = partial(function, *args, **kwargs)
    running = _threads.submit(contextvars.copy_context().run, _guarded, bound)
    try:
        result = await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        _cut_off[running] = current_task.get(None)
        running.add_done_callback(_cut_off.pop)
        raise
    return await result if inspect.isawaitable(result) else result


def has_threads(task_id: str) -> bool:
    """Return whether a task has plain functions that were cut off, and still run here."""
    return task_id in _cut_off.copy().values()


async def until_threads_end(task_id: str, timeout: float) -> None:
    end = time.monotonic() + timeout
    while has_threads(task_id) and time.monotonic() < end:
        await asyncio.sleep(0.01)


def has_stuck_threads() -> bool:
    """Return whether any plain function that was cut off still runs in this process."""
    return bool(_cut_off)


def _guarded(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # A future cannot carry it, and would never be done.
        raise RuntimeError("the function raised StopIteration") from error


def _is_context(parameter: inspect.Parameter) -> bool:
    kind = parameter.annotation
    name = kind if isinstance(kind, str) else getattr(kind, "__name__", "")
    return kind is parameter.empty or name.endswith("Context") or parameter.name == "ctx"
