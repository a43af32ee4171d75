"""Finds out what a suspended asyncio task is waiting for.

This is the only place that looks inside asyncio and anyio. Whatever it does not recognise counts as
work in progress, which can delay a rerun or a suspension.
"""

import asyncio
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from enum import Enum, auto
from types import AsyncGeneratorType, FrameType, GeneratorType, MethodType
from typing import Any, Literal, NamedTuple

_JOINS = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")
_ANYIO = "anyio._backends._asyncio"
_GROUPS, _EXITS = ("asyncio.taskgroups", _ANYIO), ("__aexit__", "_aexit")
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
    # By the event loop's clock. It is infinite until a time is set, and None once it is over.
    when: Callable[[], float | None]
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
        return _awaiting_any(getattr(waiter, "_children", ()))
    for _, frame in list(_coroutines(task))[-1:]:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "asyncio.tasks" and name == "sleep":
            return Awaiting.SLEEP
        if frame.f_code is asyncio.wait_for.__code__:
            return _awaiting_any([frame.f_locals["fut"]])
        if module in _JOINS or (module == _ANYIO and name in ("__aexit__", "acquire")):
            return Awaiting.BRANCHES
    return Awaiting.BRANCHES if _is_made_by(waiter, "shield") else Awaiting.UNKNOWN


def _awaiting_any(futures: Iterable[Any]) -> Awaiting:
    """A thread has no task that would show it to be at work."""
    has_thread = any(_is_made_by(each, "_chain_future") for each in futures)
    return Awaiting.UNKNOWN if has_thread else Awaiting.BRANCHES


def _is_made_by(future: Any, function: str) -> bool:
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith(function) for each, _ in callbacks)


def cancelled_with(future: Any) -> Iterator[asyncio.Task[Any]]:
    """Yield the tasks that a cancel of this one would reach, and itself."""
    inner = [*getattr(future, "_children", ())]
    if isinstance(future, asyncio.Task) and not future.done():
        yield future
        inner.append(waiter_of(future))
        for _, frame in list(_coroutines(future))[-1:]:
            if frame.f_globals.get("__name__") in _GROUPS and frame.f_code.co_name.endswith(_EXITS):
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
        yield from _held_timers(task, gc.get_referents(coroutine), set())
    state = getattr(sys.modules.get(_ANYIO), "_task_states", {}).get(task)
    scope = state and state.cancel_scope
    while scope is not None and scope._host_task is task:
        yield _cancel_scope(scope)
        scope = scope._parent_scope


def _held_timers(task: asyncio.Task[Any], objects: list[Any], seen: set[int]) -> Iterator[Timer]:
    for each in objects:
        held: Any = each.__self__ if type(each) is MethodType else each
        if id(held) in seen:
            continue
        seen.add(id(held))
        kind = type(held)
        if issubclass(kind, asyncio.Timeout) and held._task is task:
            yield _timeout(held)
        elif kind is GeneratorType and held.gi_code is asyncio.as_completed.__code__:
            names = held.gi_frame.f_locals if held.gi_frame else {}
            yield from _completion(*map(names.get, ("timeout_handle", "todo", "_on_timeout")))
        elif kind.__name__ == "_AsCompletedIterator":  # It is that generator, from Python 3.13 on.
            yield from _completion(held._timeout_handle, held._todo, held._handle_timeout)
        elif kind is AsyncExitStack:
            yield from _held_timers(task, [callback for _, callback in held._exit_callbacks], seen)
        elif kind.__name__ == "_AsyncGeneratorContextManager":
            yield from _held_timers(task, gc.get_referents(held.gen), seen)


def _completion(handle: Any, unfinished: Any, fire: Any) -> Iterator[Timer]:
    if unfinished and hasattr(handle, "when"):
        when = handle.when()
        yield Timer("wait", handle, lambda: when if unfinished else None, fire)


def _own_timer(frame: FrameType) -> Timer | None:
    if (known := _TIMERS.get(frame.f_code.co_name)) is None:
        return None
    kind, names = known[0], frame.f_locals
    handle, future, result = names.get(known[1]), names.get(known[2]), names.get("result")
    if not hasattr(handle, "when") or future is None or future.done():
        return None
    assert handle is not None
    when = handle.when()
    return Timer(
        kind, future, lambda: None if future.done() else when, lambda: future.set_result(result)
    )


def _timeout(limit: asyncio.Timeout) -> Timer:
    def when() -> float | None:
        if limit._state.name != "ENTERED":  # type: ignore[attr-defined]
            return None
        return math.inf if limit.when() is None else limit.when() or None

    return Timer("timeout", limit, when, lambda: limit.reschedule(0))


def _cancel_scope(scope: Any) -> Timer:
    def when() -> float | None:
        return scope.deadline if scope._active and not scope.cancel_called else None

    return Timer("timeout", scope, when, lambda: setattr(scope, "deadline", 0))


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
