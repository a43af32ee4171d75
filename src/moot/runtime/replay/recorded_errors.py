"""Stores an exception, and makes it again.

The first run is given the remade exception too, so that it sees exactly what a rerun will see.
"""

import inspect
from base64 import b64decode, b64encode
from contextlib import suppress
from importlib import import_module
from typing import Any

import msgspec

from moot.protocol.codec import loads
from moot.runtime.replay.values import Unrecordable, ValueCodec
from moot.settings import MIB
from moot.telemetry import encodable

_MOST_CAUSES = 3
# The body is kept decoded, and a cookie is a credential.
_DROPPED_HEADERS = ("content-encoding", "content-length", "set-cookie", "transfer-encoding")


class _ErrorCodec(ValueCodec):
    """Also keeps the errors that an error wraps, and its HTTP exchange less the credentials."""

    _is_in_wrapped = False  # One level is kept, since errors may refer to each other.

    def encode(self, value: Any) -> Any:
        if isinstance(value, Exception) and not self._is_in_wrapped:
            self._is_in_wrapped = self.has_tags = True
            try:
                return {"$": "error", "v": msgspec.to_builtins(_record(value, self, 0))}
            finally:
                self._is_in_wrapped = False
        library = type(value).__module__.partition(".")[0]
        if library not in ("httpx", "httpx2", "requests"):
            return super().encode(value)
        kept: dict[str, Any] = {"library": "httpx2" if library == "httpx2" else "httpx"}
        request = value
        if hasattr(value, "status_code"):
            headers = value.headers.items()
            kept["status"] = value.status_code
            kept["headers"] = [
                [*pair] for pair in headers if pair[0].lower() not in _DROPPED_HEADERS
            ]
            body = vars(value).get("_content")  # Asking for `content` could read the network.
            if isinstance(body, bytes) and len(body) <= MIB:
                kept["body"] = b64encode(body).decode()
            request = vars(value).get("_request") or vars(value).get("request")
        if hasattr(request, "method"):
            url = import_module("httpx").URL(str(request.url)).copy_with(userinfo=b"")
            kept["request"] = [request.method, str(url)]
        if len(kept) == 1:
            raise Unrecordable(value)
        self.has_tags = True
        return {"$": "http", "v": kept}

    def decode(self, stored: Any) -> Any:
        tag = stored.get("$") if type(stored) is dict else None
        if tag == "error":
            return msgspec.convert(stored["v"], RecordedError).rebuild(self)
        if tag != "http":
            return super().decode(stored)
        kept = stored["v"]
        library = import_module("httpx2" if kept["library"] == "httpx2" else "httpx")
        request = library.Request(*kept["request"]) if "request" in kept else None
        if "status" not in kept:
            return request
        body = {"content": b64decode(kept["body"])} if "body" in kept else {"content": iter(())}
        return library.Response(kept["status"], headers=kept["headers"], request=request, **body)


class RecordedError(msgspec.Struct, omit_defaults=True):
    """An exception as JSON: its class and bases, its arguments and the attributes that can be."""

    types: list[str]
    args: list[Any]
    attributes: dict[str, Any] = {}
    members: list["RecordedError"] = []  # of an ExceptionGroup
    binary: list[str] = []  # In format 1, these attributes are bytes, stored as base64.
    text: str | None = None  # `str(error)`, unless that is its one argument
    typed: bool = False  # Its arguments and attributes have the tags of values.py.
    cause: "RecordedError | None" = None

    def rebuild(self, codec: ValueCodec | None = None) -> Exception:
        """Return it as the nearest class that can be found, so that the same `except` catches it.

        It reads the same too: a question or a step made from its text must keep its key.
        """
        codec = codec or _ErrorCodec()
        error = self._nearest(codec)
        error.__cause__ = self.cause.rebuild(codec) if self.cause else None
        return error

    def _nearest(self, codec: ValueCodec) -> Exception:
        for name in self.types:
            with suppress(Exception):
                error = self._as(kind := codec.find(name), codec)
                with suppress(Exception):
                    if self.text is not None and not _reads(error, self.text):
                        return self._as(_reading(kind, self.text), codec)
                return error
        return Exception(*self.args)

    def _as(self, kind: type[Exception], codec: ValueCodec) -> Exception:
        if not issubclass(kind, Exception):
            raise TypeError(kind)
        members = [[each.rebuild(codec) for each in self.members]] if self.members else []
        error = _instance(kind, [*(codec.decode(self.args) if self.typed else self.args), *members])
        for name, stored in self.attributes.items():
            value = codec.decode(stored) if self.typed else stored
            value = b64decode(value) if name in self.binary else value
            if inspect.ismemberdescriptor(getattr(kind, name, None)):
                with suppress(AttributeError, TypeError):
                    setattr(error, name, value)
            else:
                vars(error)[name] = value
        return error


def record_error(error: Exception) -> tuple[RecordedError, Exception]:
    """Return the record of an error, and the error as a rerun will see it."""
    codec = _ErrorCodec()
    recorded = _record(error, codec, _MOST_CAUSES)
    rebuilt = recorded.rebuild(codec)
    _copy_tracebacks(error, rebuilt)
    return recorded, rebuilt


def _record(error: Exception, codec: ValueCodec, causes: int) -> RecordedError:
    types = [codec.name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    recorded = RecordedError(types, [_argument(each, codec) for each in error.args])
    for name, value in {**_slots(error), **vars(error)}.items():
        with suppress(Exception):  # It cannot be recorded, so no run gets it.
            recorded.attributes[name] = codec.encode(value)
    if isinstance(error, ExceptionGroup):
        recorded.args = [_argument(error.message, codec)]
        recorded.members = [_record(member, codec, causes) for member in error.exceptions]
    if causes and isinstance(error.__cause__, Exception):
        recorded.cause = _record(error.__cause__, codec, causes - 1)
    with suppress(Exception):  # This runs the error's own code.
        if _is_pydantic(type(error)):
            recorded.args = codec.encode(_pydantic_arguments(error))
        if error.args != (text := encodable(str(error)),):
            recorded.text = text
    recorded.typed = codec.has_tags
    return recorded


def _argument(value: Any, codec: ValueCodec) -> Any:
    with suppress(Exception):
        return codec.encode(value)
    return encodable(str(value))


def _copy_tracebacks(original: BaseException, rebuilt: BaseException) -> None:
    """The log should still show where it happened."""
    rebuilt.__traceback__ = original.__traceback__
    if original.__cause__ and rebuilt.__cause__:
        _copy_tracebacks(original.__cause__, rebuilt.__cause__)
    elif not original.__suppress_context__:
        rebuilt.__context__, rebuilt.__suppress_context__ = original.__context__, False
    if isinstance(original, ExceptionGroup) and isinstance(rebuilt, ExceptionGroup):
        for pair in zip(original.exceptions, rebuilt.exceptions, strict=False):
            _copy_tracebacks(*pair)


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


def _instance(kind: type[Exception], args: list[Any]) -> Exception:
    if _is_pydantic(kind):
        return _pydantic_error(kind, *args)
    try:
        error = kind(*args)
    except Exception:  # Its constructor takes something other than its `args`.
        error = kind.__new__(kind)
    error.args = tuple(args)
    return error
