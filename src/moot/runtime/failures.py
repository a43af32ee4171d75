"""The exceptions that end a task with a reason, and how any exception is kept for a rerun."""

import inspect
import sys
from base64 import b64decode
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

# Records keep the names that these classes had when they were written.
_MOVED = {
    "moot.client.patience:Cut": "moot.client.retry:ConnectionLost",
    "moot.runtime.child:Absent": "moot.runtime.operations.child:NotRunning",
    "moot.runtime.tool_calls:OutcomeUnknown": "moot.runtime.operations.tool:OutcomeUnknown",
    "moot_agents.model.schemas:Misfit": "moot_agents.model.schemas:SchemaMismatch",
    "moot_agents.model.trouble:Trouble": "moot_agents.model.errors:ModelError",
}


class Failure(msgspec.Struct, omit_defaults=True):
    """An exception as JSON: its class and bases, its arguments and its plain attributes."""

    types: list[str]
    args: list[Any]
    attributes: dict[str, Any] = {}
    members: list["Failure"] = []  # of an ExceptionGroup
    binary: list[str] = []  # the attributes that are bytes, stored as base64
    text: str | None = None  # `str(error)`, unless that is its one argument

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        types = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
        failure = cls(types, [_plain(argument) for argument in error.args])
        for name, value in {**_slots(error), **vars(error)}.items():
            with suppress(TypeError, ValueError, RecursionError):
                failure.attributes[name] = loads(dumps(value))
                failure.binary += [name] if isinstance(value, bytes) else []
        if isinstance(error, ExceptionGroup):
            failure.args = [_plain(error.message)]
            failure.members = [cls.of(member) for member in error.exceptions]
        with suppress(Exception):  # This runs the error's own code.
            if _is_pydantic(type(error)):
                failure.args = _pydantic_arguments(error)
            if error.args != (text := encodable(str(error)),):
                failure.text = text
        return failure

    def rebuild(self) -> Exception:
        """The nearest class that this process has loaded, so that the same `except` catches it.

        It reads the same too: a question or a step made from its text must keep its key.
        """
        for name in self.types:
            with suppress(Exception):
                error = self._as(kind := _find(name))
                with suppress(Exception):
                    if self.text is not None and not _reads(error, self.text):
                        return self._as(_reading(kind, self.text))
                return error
        return Exception(*self.args)

    def _as(self, kind: type[Exception]) -> Exception:
        members = [[each.rebuild() for each in self.members]] if self.members else []
        error = _instance(kind, [*self.args, *members])
        for name, stored in self.attributes.items():
            value = b64decode(stored) if name in self.binary else stored
            if inspect.ismemberdescriptor(getattr(kind, name, None)):
                with suppress(AttributeError, TypeError):
                    setattr(error, name, value)
            else:
                vars(error)[name] = value
        return error


def _slots(error: Exception) -> dict[str, Any]:
    """The attributes that `vars` leaves out, such as an OSError's `filename`."""
    return {
        name: value
        for kind in type(error).__mro__
        if issubclass(kind, Exception)
        for name, member in vars(kind).items()
        # `obj` and `object` are whatever was being worked on, which may be large or secret.
        if inspect.ismemberdescriptor(member) and name not in ("obj", "object")
        if (value := getattr(error, name, None)) is not None
    }


def _reads(error: Exception, text: str) -> bool:
    with suppress(Exception):  # Its `__str__` may need an attribute that was not JSON.
        return str(error) == text
    return False


def _reading(kind: type[Exception], text: str) -> type[Exception]:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), {**names, "__str__": lambda self: text})


def _is_pydantic(kind: type) -> bool:
    """Its ValidationError keeps everything out of `args` and `vars`."""
    return hasattr(kind, "from_exception_data")


def _pydantic_arguments(error: Any) -> list[Any]:
    return [error.title, loads(error.json(include_url=False, include_context=False))]


def _pydantic_error(kind: Any, title: str, errors: list[Any]) -> Exception:
    from pydantic_core import PydanticCustomError

    lines = [
        {**each, "type": PydanticCustomError(each["type"], each["msg"]), "loc": tuple(each["loc"])}
        for each in errors
    ]
    error: Exception = kind.from_exception_data(title, lines)
    return error


def _name(kind: type) -> str:
    module = "moot" if kind in _OWN.values() else kind.__module__
    return f"{module}:{kind.__qualname__}"


def _find(name: str) -> type[Exception]:
    module, _, path = _MOVED.get(name, name).partition(":")
    found: Any = _OWN.get(name) or reduce(getattr, path.split("."), sys.modules[module])
    if not issubclass(found, Exception):
        raise TypeError(name)
    kind: type[Exception] = found
    return kind


def _instance(kind: type[Exception], args: list[Any]) -> Exception:
    if _is_pydantic(kind):
        return _pydantic_error(kind, *args)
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
