"""The exceptions that end a task with a reason, and how any exception is kept for a rerun."""

import sys
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec

from moot.protocol.codec import dumps, loads
from moot.telemetry import encodable


class Failed(Exception):
    """Raise this to fail the task. The caller reads the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Rejected(Exception):
    """Raise this to decline the task. The caller reads the reason."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class CallFailed(Failed):
    """Another agent could not be found or reached, or its task did not complete."""

    def __init__(
        self,
        reason: str,
        agent: str = "",
        task_id: str = "",
        *,
        rejected: bool = False,
        exhausted: bool = False,
    ) -> None:
        super().__init__(reason)
        self.agent = agent
        self.task_id = task_id
        self.rejected = rejected
        """Whether the agent declined the task, as opposed to failing at it."""
        self.exhausted = exhausted
        """Whether it failed because it, or an agent that it called, reached a limit."""


class Exhausted(Failed):
    """A limit was reached. A handler may catch this to wrap up, but its task still fails."""

    @classmethod
    def of(cls, limit: str, size: float) -> "Exhausted":
        return cls(f"The {limit} limit ({size:.10g}) was reached")


# Stored under these names, so that the classes are free to move.
_OWN = {f"moot:{kind.__name__}": kind for kind in (Failed, Rejected, CallFailed, Exhausted)}


class Failure(msgspec.Struct, omit_defaults=True):
    """An exception as JSON: its class and bases, its arguments and its plain attributes."""

    types: list[str]
    args: list[Any]
    attributes: dict[str, Any] = {}
    members: list["Failure"] = []  # of an ExceptionGroup

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        types = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
        attributes = {}
        for name, value in vars(error).items():
            with suppress(TypeError, ValueError, RecursionError):
                attributes[name] = loads(dumps(value))
        if isinstance(error, ExceptionGroup):
            members = [cls.of(member) for member in error.exceptions]
            return cls(types, [_plain(error.message)], attributes, members)
        return cls(types, [_plain(argument) for argument in error.args], attributes)

    def rebuild(self) -> Exception:
        """The nearest class that this process has loaded, so that the same `except` catches it."""
        args = (
            [*self.args, [each.rebuild() for each in self.members]] if self.members else self.args
        )
        for name in self.types:
            with suppress(Exception):
                error = _instance(_find(name), args)
                vars(error).update(self.attributes)
                return error
        return Exception(*self.args)


def _name(kind: type) -> str:
    module = "moot" if kind in _OWN.values() else kind.__module__
    return f"{module}:{kind.__qualname__}"


def _find(name: str) -> type[Exception]:
    module, _, path = name.partition(":")
    found: Any = _OWN.get(name) or reduce(getattr, path.split("."), sys.modules[module])
    if not issubclass(found, Exception):
        raise TypeError(name)
    kind: type[Exception] = found
    return kind


def _instance(kind: type[Exception], args: list[Any]) -> Exception:
    try:
        error = kind(*args)
    except Exception:  # Its constructor takes something other than its `args`.
        error = kind.__new__(kind)
    error.args = tuple(args)
    return error


def _plain(value: Any) -> Any:
    if isinstance(value, list | dict):
        with suppress(TypeError, ValueError, RecursionError):
            return loads(dumps(value))
    return value if isinstance(value, int | float | None) else encodable(str(value))
