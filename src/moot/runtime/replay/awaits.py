"""Finds out what a suspended asyncio task is waiting for.

This is the only place that looks inside asyncio. Whatever it does not recognise counts as work in
progress, which can delay a rerun or a suspension, but cannot change a result.
"""

import asyncio
import gc
from collections.abc import Callable, Iterator
from enum import Enum, auto
from types import FrameType, MethodType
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


def is_runnable(task: asyncio.Task[Any]) -> bool:
    waiter = getattr(task, "_fut_waiter", None)
    return waiter is None or waiter.done()


def awaiting(task: asyncio.Task[Any]) -> Awaiting:
    if is_runnable(task):
        return Awaiting.NOTHING
    waiter = getattr(task, "_fut_waiter", None)
    if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # The latter is a gather.
        return Awaiting.BRANCHES
    for _, frame in list(_coroutines(task))[-1:]:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "asyncio.tasks" and name == "sleep":
            return Awaiting.SLEEP
        if module in _JOINS:
            return Awaiting.BRANCHES
    return Awaiting.UNKNOWN


def timers(task: asyncio.Task[Any]) -> Iterator[Timer]:
    """Yield the sleep that a task is in, and the time-outs that it is inside."""
    for coroutine, frame in _coroutines(task):
        if frame.f_globals.get("__name__") == "asyncio.tasks" and (timer := _own_timer(frame)):
            yield timer
        # `async with` keeps its manager on the frame's stack, which only the collector can see.
        for each in gc.get_referents(coroutine):
            limit = each.__self__ if type(each) is MethodType else each
            if type(limit) is asyncio.Timeout and _is_set(limit):
                yield _timeout(limit)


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
    while frame := getattr(coroutine, "cr_frame", None):
        yield coroutine, frame
        coroutine = coroutine.cr_await
