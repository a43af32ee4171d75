"""Finds out what a suspended asyncio task is waiting for.

This is the only place that looks inside asyncio. Whatever it does not recognise counts as work in
progress, which can delay a rerun or a suspension, but cannot change a result.
"""

import asyncio
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from enum import Enum, auto
from types import AsyncGeneratorType, FrameType, GeneratorType, MethodType
from typing import Any, Literal, NamedTuple

_JOINS = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")
# For each function of asyncio.tasks that sets a timer: its kind, its handle and its future.
_TIMERS: dict[str, tuple[Literal["sleep", "wait", "timeout"], str, str]] = {
    "sleep": ("sleep", "h", "future"),
    "_wait": ("wait", "timeout_handle", "waiter"),
    "wait_for": ("timeout", "timeout_handle", "waiter"),
}


class Awaiting(Enum):
    NOTHING = auto()  # It is about to run.
    BRANCHES = auto()  # It waits for other tasks, a lock or a queue.
    SLEEP = auto()
    UNKNOWN = auto()  # It waits for the network or a thread, for example.


class Timer(NamedTuple):
    """A timer of the handler's own. Only a "timeout" cancels what it encloses."""

    kind: Literal["sleep", "wait", "timeout"]
    handle: object
    when: float  # by the event loop's clock
    is_set: Callable[[], bool]
    fire: Callable[[], None]


def waiter_of(task: asyncio.Task[Any]) -> Any:
    """Return the future that a task waits for. While that stays the same, it has not moved."""
    return getattr(task, "_fut_waiter", None)


def is_runnable(task: asyncio.Task[Any]) -> bool:
    waiter = getattr(task, "_fut_waiter", None)
    return waiter is None or waiter.done()


def awaiting(task: asyncio.Task[Any]) -> Awaiting:
    if is_runnable(task):
        return Awaiting.NOTHING
    waiter = waiter_of(task)
    if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # The latter is a gather.
        return Awaiting.BRANCHES
    for _, frame in list(_coroutines(task))[-1:]:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "asyncio.tasks" and name == "sleep":
            return Awaiting.SLEEP
        if module in _JOINS:
            return Awaiting.BRANCHES
    callbacks = getattr(waiter, "_callbacks", None) or ()
    is_shield = any(
        getattr(each, "__qualname__", "").startswith("shield.") for each, _ in callbacks
    )
    return Awaiting.BRANCHES if is_shield else Awaiting.UNKNOWN


def cancelled_with(future: Any) -> Iterator[asyncio.Task[Any]]:
    """Yield the tasks that a cancel of this one would reach, and itself."""
    inner = [*getattr(future, "_children", ())]
    if isinstance(future, asyncio.Task) and not future.done():
        yield future
        inner.append(waiter_of(future))
        for _, frame in list(_coroutines(future))[-1:]:
            if frame.f_globals.get("__name__") == "asyncio.taskgroups":
                inner += frame.f_locals["self"]._tasks
            elif frame.f_code is asyncio.wait_for.__code__:
                inner.append(frame.f_locals["fut"])
    for each in inner:
        yield from cancelled_with(each)


def given_to_as_completed() -> Any:
    """Return the awaitables of the `as_completed` that has called a task factory, if one has."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("asyncio."):
        if frame.f_code is asyncio.as_completed.__code__:
            return frame.f_locals["fs"]
        frame = frame.f_back
    return None


def timers(task: asyncio.Task[Any]) -> Iterator[Timer]:
    """Yield the sleep that a task is in, and the time-outs that it is inside."""
    for coroutine, frame in _coroutines(task):
        if frame.f_globals.get("__name__") == "asyncio.tasks" and (timer := _own_timer(frame)):
            yield timer
        # `async with` and `for` keep their objects on the frame's stack, which only the collector
        # can see.
        for each in gc.get_referents(coroutine):
            yield from _held_timers(each)


def _held_timers(held: Any) -> Iterator[Timer]:
    is_entered = type(held) is MethodType
    held = held.__self__ if is_entered else held
    kind, inner = type(held), []
    if kind is asyncio.Timeout and _is_set(held):
        yield _timeout(held)
    elif kind is GeneratorType and held.gi_code is asyncio.as_completed.__code__:
        names = held.gi_frame.f_locals if held.gi_frame else {}
        yield from _completion(*map(names.get, ("timeout_handle", "todo", "_on_timeout")))
    elif kind.__name__ == "_AsCompletedIterator":  # It is that generator, from Python 3.13 on.
        yield from _completion(held._timeout_handle, held._todo, held._handle_timeout)
    elif is_entered and kind is AsyncExitStack:
        inner = [callback for _, callback in held._exit_callbacks]
    elif is_entered and kind.__name__ == "_AsyncGeneratorContextManager":
        inner = [each for each in gc.get_referents(held.gen) if _is_manager(each)]
    for each in inner:
        yield from _held_timers(each)


def _is_manager(held: Any) -> bool:
    return type(held) is MethodType and isinstance(held.__self__, AbstractAsyncContextManager)


def _completion(handle: Any, unfinished: Any, fire: Any) -> Iterator[Timer]:
    if unfinished and hasattr(handle, "when"):
        yield Timer("wait", handle, handle.when(), lambda: bool(unfinished), fire)


def _own_timer(frame: FrameType) -> Timer | None:
    if (known := _TIMERS.get(frame.f_code.co_name)) is None:
        return None
    kind, names = known[0], frame.f_locals
    handle, future, result = names.get(known[1]), names.get(known[2]), names.get("result")
    if not hasattr(handle, "when") or future is None or future.done():
        return None
    assert handle is not None
    return Timer(
        kind, future, handle.when(), lambda: not future.done(), lambda: future.set_result(result)
    )


def _timeout(limit: asyncio.Timeout) -> Timer:
    when = limit.when() or 0
    return Timer("timeout", limit, when, lambda: _is_set(limit), lambda: limit.reschedule(0))


def _is_set(limit: asyncio.Timeout) -> bool:
    return getattr(limit, "_timeout_handler", None) is not None and bool(limit.when())


def _coroutines(task: asyncio.Task[Any]) -> Iterator[tuple[Any, FrameType]]:
    """Yield a task's coroutines with their frames, outermost first."""
    coroutine: Any = task.get_coro()
    while True:
        if type(coroutine).__name__.startswith("async_generator_"):  # `anext` of a generator
            owners = gc.get_referents(coroutine)
            coroutine = next((each for each in owners if type(each) is AsyncGeneratorType), None)
        prefix = "ag" if type(coroutine) is AsyncGeneratorType else "cr"
        if not (frame := getattr(coroutine, f"{prefix}_frame", None)):
            return
        yield coroutine, frame
        coroutine = getattr(coroutine, f"{prefix}_await")
