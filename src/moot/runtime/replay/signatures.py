"""Says what an operation is, so that a rerun can tell which record is its own."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import Any
from zlib import crc32

import msgspec

from moot.protocol.codec import digest, dumps
from moot.runtime import keys

_MOST_ITEMS = 20
# The keys of format 1 leave numpy's values out, so they are compared under this name instead.
NUMPY = "(numpy)"


@dataclass(eq=False, slots=True)
class Signature:
    """An operation that the handler has reached.

    Its kind, name and arguments make its key. Parallel branches can reach operations with equal
    keys, as with `lambda: price(name)`. Those are told apart by `branch` and `captures`.
    """

    base: str
    arguments: dict[str, str]  # a short hash of each, to say which one differs
    branch: str = ""  # which task of a `gather` reached it, such as ".2"; empty for the first
    captures: list[str] | None = None  # None where no other branch was running

    @classmethod
    def of(cls, parent: str, kind: str, name: str, arguments: Any) -> "Signature":
        arrays: list[int] = []
        hashable = _hashable([name, arguments], arrays)
        named = _by_name(kind, hashable[1]) if isinstance(hashable, list) else ()
        shown = {str(key)[:40]: _short(value) for key, value in islice(named, _MOST_ITEMS)}
        if arrays:
            shown[NUMPY] = _short(sorted(arrays))
        return cls(keys.base(parent, kind, name, _digest(hashable)), shown)


def _by_name(kind: str, arguments: Any) -> Iterable[tuple[object, Any]]:
    if kind in ("step", "undo") and isinstance(arguments[1], dict):
        return chain(enumerate(arguments[0], 1), arguments[1].items())
    if kind == "ask":
        return ("prompt", arguments[0]), ("options", arguments[1:])
    return arguments.items() if isinstance(arguments, dict) else ()


def captures_of(function: Any) -> list[str]:
    """Return a short hash of a function's name, and of each value that it carries with it."""
    carried: list[Any] = []
    while isinstance(function, partial):
        carried += [*function.args, *function.keywords.values()]
        function = function.func
    function = getattr(function, "__wrapped__", function)
    carried += [getattr(function, "__self__", function)]
    carried += getattr(function, "__defaults__", None) or ()
    carried += (getattr(function, "__kwdefaults__", None) or {}).values()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            carried.append(cell.cell_contents)
    return [_short(_outline(each, 2)) for each in carried[:_MOST_ITEMS]]


def _outline(value: Any, depth: int) -> Any:
    """Return the first few plain values in something. It may be large, or hold itself."""
    if isinstance(value, str | bytes):
        return ascii([len(value), value[:200], value[-50:]])
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if isinstance(value, int | float | PurePath) or type(value).__module__ in _PLAIN_MODULES:
        return ascii(value)
    inner = getattr(value, "__dict__", value)
    inner = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else inner
    inner = inner.values() if isinstance(inner, dict) else inner
    if depth and isinstance(inner, list | tuple | type({}.values())):
        # Other objects hold running state, which differs from one run to the next.
        is_data = isinstance(value, list | tuple | dict | msgspec.Struct)
        return [_outline(each, depth - 1 if is_data else 0) for each in islice(inner, _MOST_ITEMS)]
    return type(value).__qualname__


_PLAIN_MODULES = ("datetime", "decimal", "uuid")


def _short(value: Any) -> str:
    """Return a checksum, which only explains a difference or breaks a tie."""
    try:
        return f"{crc32(dumps(value)):x}"
    except UnicodeEncodeError:
        return _short(ascii(value))


def _digest(value: Any) -> str:
    try:
        return digest(value)
    except UnicodeEncodeError:  # It holds half of a surrogate pair.
        return digest(ascii(value))


def _hashable(value: Any, arrays: list[int], depth: int = 0) -> Any:
    try:
        stand_in = partial(_stand_in, arrays)
        return msgspec.to_builtins(value, str_keys=True, enc_hook=stand_in, order="deterministic")
    except (TypeError, RecursionError):  # It holds keys that JSON cannot have or sort, or itself.
        if depth > 5 or not isinstance(value, list | tuple | dict | set | frozenset):
            return type(value).__qualname__
        items = value.items() if isinstance(value, dict) else value
        hashes = [_digest(_hashable(item, arrays, depth + 1)) for item in items]
        return hashes if isinstance(value, list | tuple) else sorted(hashes)


def _stand_in(arrays: list[int], value: Any) -> Any:
    """An argument that is not JSON counts by its type alone. `arrays` gets numpy's checksums."""
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and value.dtype.kind != "O":
        arrays.append(crc32(value.tobytes()))
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        # As JSON, a set would be a list, whose order differs from one process to the next.
        if not _has_set(fields := value.model_dump()):
            with suppress(ValueError, RuntimeError):  # A field is not JSON.
                return value.model_dump(mode="json")
        return fields
    return type(value).__qualname__


def _has_set(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_set, value.values() if isinstance(value, dict) else value))
    return isinstance(value, set | frozenset) and len(value) > 1
