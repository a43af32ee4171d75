"""Stores a Python value as JSON, so that it comes back with its type.

JSON's own values are stored as they are. Any other becomes `{"$": TAG, "v": CONTENT}`, with the
name of its class under "class" where the tag does not settle that. This is part of the stored
format. Unlike a pickle it can be read in a trace, and reading it calls no function that it names.
"""

import dataclasses
import math
import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from importlib import import_module
from ipaddress import ip_address, ip_network
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

# Records keep the names that these classes had when they were written.
_MOVED = {
    "moot:CallFailed": "moot.runtime.failures:CallFailed",
    "moot:Exhausted": "moot.runtime.failures:Exhausted",
    "moot:Failed": "moot.runtime.failures:Failed",
    "moot:Rejected": "moot.runtime.failures:Rejected",
    "moot.client.patience:Cut": "moot.client.retry:ConnectionLost",
    "moot.runtime.child:Absent": "moot.runtime.operations.child:NotRunning",
    "moot.runtime.tool_calls:OutcomeUnknown": "moot.runtime.operations.tool:OutcomeUnknown",
    "moot_agents.model.schemas:Misfit": "moot_agents.model.schemas:SchemaMismatch",
    "moot_agents.model.trouble:Trouble": "moot_agents.model.errors:ModelError",
}
_PUBLIC = {now: then for then, now in _MOVED.items() if then.startswith("moot:")}

# Types that `str` writes exactly, and what reads each back.
_AS_TEXT: dict[str, Callable[[str], Any]] = {
    "builtins:complex": complex,
    "builtins:float": float,
    "datetime:date": date.fromisoformat,
    "decimal:Decimal": Decimal,
    "fractions:Fraction": Fraction,
    "ipaddress:IPv4Address": ip_address,
    "ipaddress:IPv4Network": ip_network,
    "ipaddress:IPv6Address": ip_address,
    "ipaddress:IPv6Network": ip_network,
    "uuid:UUID": UUID,
}
_PATHS: dict[str, type[PurePath]] = {
    "PosixPath": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
    "WindowsPath": Path,
}
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BINARY: dict[str, type] = {kind.__name__: kind for kind in (bytes, bytearray)}
_FACTORIES: dict[str, Any] = {
    "None": None,
    **{kind.__name__: kind for kind in (list, dict, set, int, float, str)},
}


class Unrecordable(TypeError):
    """The value, or something inside it, cannot be stored so that it comes back the same."""

    def __init__(self, value: object) -> None:
        super().__init__(f"a value of type {type(value).__qualname__}")


class ValueCodec:
    """Encodes and decodes values. It decodes with the very classes that it met while encoding.

    Libraries return their own kinds of dict and list, which may hold a client or a secret beside
    their items. Unless the codec is `exact`, it stores those items as a plain container.
    """

    def __init__(self, *, exact: bool = False) -> None:
        self.has_tags, self._exact = False, exact
        self._classes: dict[str, type] = {}

    def name(self, kind: type) -> str:
        name = f"{kind.__module__}:{kind.__qualname__}"
        name = _PUBLIC.get(name, name)
        self._classes[name] = kind
        return name

    def find(self, name: str) -> Any:
        """Return the class of this name, or raise LookupError."""
        return self._classes.get(name) or _find_class(_MOVED.get(name, name))

    def encode(self, value: Any) -> Any:
        """Return the value as JSON's own types, or raise Unrecordable or RecursionError."""
        kind = type(value)
        if value is None or kind is bool or kind is int:
            return value
        if (kind is str and _is_text(value)) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.encode(item) for item in value]
        is_object = kind is dict and "$" not in value
        if is_object and all(type(key) is str and _is_text(key) for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        self.has_tags = True
        if tagged := self._builtin(value):
            return {"$": tagged[0], "v": tagged[1]}
        if not self._exact and (plain := _plain(value)) is not None:
            return self.encode(plain)
        tag, content = self._instance(value)
        return {"$": tag, "class": self.name(kind), "v": content}

    def _builtin(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        tag = kind.__name__
        if (name := f"{kind.__module__}:{tag}") in _AS_TEXT:
            return name, str(value)
        if kind is str:  # It holds half of a surrogate pair, which UTF-8 cannot.
            return tag, b64encode(value.encode(errors="surrogatepass")).decode()
        if _BINARY.get(tag) is kind:
            return tag, b64encode(value).decode()
        if _SEQUENCES.get(tag) is kind:
            return tag, self.encode(list(value))
        if _MAPPINGS.get(tag) is kind:
            return tag, [self.encode(list(pair)) for pair in value.items()]
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            factory = getattr(value.default_factory, "__name__", "None")
            return tag, [factory, self.encode(dict(value))]
        if kind is deque:
            return tag, [self.encode(list(value)), value.maxlen]
        if kind is SimpleNamespace:
            return tag, self.encode(vars(value))
        if kind is datetime or kind is time:
            return tag, [value.replace(tzinfo=None).isoformat(), _zone(value), value.fold]
        if kind is timedelta:
            return tag, [value.days, value.seconds, value.microseconds]
        if tag in _PATHS and isinstance(value, PurePath):
            return tag, self.encode(str(value))
        return self._numpy(value) if kind.__module__ == "numpy" else None

    def _numpy(self, value: Any) -> tuple[str, Any]:
        numpy = sys.modules["numpy"]
        is_array = type(value) is numpy.ndarray
        if not (is_array or isinstance(value, numpy.generic)) or value.dtype.kind in "OVT":
            raise Unrecordable(value)
        raw = b64encode(numpy.asarray(value).tobytes()).decode()
        return "numpy", [numpy.asarray(value).dtype.str, [*value.shape] if is_array else None, raw]

    def _instance(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, Enum):
            return "enum", self.encode(value.value)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return "record", self.encode(value._asdict())
        if isinstance(value, msgspec.Struct):
            return "record", self.encode(msgspec.structs.asdict(value))
        if hasattr(type(value), "__pydantic_core_schema__") and hasattr(value, "model_dump_json"):
            return self._pydantic(value)
        has_items = isinstance(value, list | dict | set | deque)  # Its fields would leave them out.
        if (names := _field_names(type(value))) is not None and not (has_items and len(value)):
            fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
            return "object", self.encode({**getattr(value, "__dict__", {}), **fields})
        raise Unrecordable(value)

    def _pydantic(self, value: Any) -> tuple[str, Any]:
        try:
            return "pydantic", self.encode(value.__getstate__())
        except Unrecordable:  # A field has one of Pydantic's own types, such as a URL.
            with suppress(Exception):
                text = value.model_dump_json(by_alias=True, round_trip=True, exclude_unset=True)
                if type(value).model_validate_json(text) == value:
                    return "pydantic-json", text
            raise

    def decode(self, stored: Any) -> Any:
        """Return the value. Any error means that a class has gone, or no longer fits."""
        if type(stored) is list:
            return [self.decode(item) for item in stored]
        if type(stored) is not dict:
            return stored
        if "$" not in stored:
            return {key: self.decode(item) for key, item in stored.items()}
        content = self.decode(stored["v"])
        if "class" in stored:
            return _restore(stored["$"], self.find(stored["class"]), content)
        return _restore_builtin(stored["$"], content)


def readable(stored: Any) -> Any:
    """Return a stored value without its tags, for a person to look at."""
    if type(stored) is list:
        return [readable(item) for item in stored]
    if type(stored) is not dict:
        return stored
    if "$" not in stored:
        return {key: readable(item) for key, item in stored.items()}
    return readable(stored["v"]["__dict__"] if stored["$"] == "pydantic" else stored["v"])


def _restore_builtin(tag: str, content: Any) -> Any:
    if read := _AS_TEXT.get(tag) or _PATHS.get(tag) or _SEQUENCES.get(tag):
        return read(content)
    if tag in _BINARY:
        return _BINARY[tag](b64decode(content))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    match tag:
        case "str":
            return b64decode(content).decode(errors="surrogatepass")
        case "defaultdict":
            return defaultdict(_FACTORIES[content[0]], content[1])
        case "deque":
            return deque(*content)
        case "SimpleNamespace":
            return SimpleNamespace(**content)
        case "datetime" | "time":
            text, zone, fold = content
            naive = (time if tag == "time" else datetime).fromisoformat(text)
            return naive.replace(tzinfo=_read_zone(zone), fold=fold)
        case "timedelta":
            return timedelta(*content)
        case "numpy":
            dtype, shape, raw = content
            array = import_module("numpy").frombuffer(bytearray(b64decode(raw)), dtype)
            return array[0] if shape is None else array.reshape(shape)
    raise LookupError(f"the tag {tag} is unknown")


def _restore(tag: str, kind: Any, content: Any) -> Any:
    if tag == "enum" and issubclass(kind, Enum):
        return kind(content)
    if tag == "pydantic-json":
        return kind.model_validate_json(content)
    # The fields were checked and converted when the value was made, and must not be so twice.
    if tag == "record" and issubclass(kind, tuple | msgspec.Struct):
        made: Any = kind(**content)
        if not isinstance(made, msgspec.Struct):
            return made._replace(**content)
        for name, item in content.items():
            msgspec.structs.force_setattr(made, name, item)
        return made
    value = kind.__new__(kind)
    if tag == "pydantic":
        for name, field in kind.model_fields.items():
            if name not in content["__dict__"] and not field.is_required():
                content["__dict__"][name] = field.get_default(call_default_factory=True)
        value.__setstate__(content)
    elif tag == "object" and _field_names(kind) is not None:
        for name, item in {**_defaults(kind, content), **content}.items():
            object.__setattr__(value, name, item)
    else:
        raise LookupError(f"{kind.__qualname__} is no longer the kind of class that was recorded")
    return value


def _plain(value: Any) -> Any:
    """Return a library's kind of a standard value as the standard one, or None for any other."""
    is_named = isinstance(value, tuple) and hasattr(value, "_asdict")
    if is_named or isinstance(value, Enum) or _field_names(type(value)) is not None:
        return None
    if isinstance(value, memoryview):
        return bytes(value)
    if isinstance(value, UUID):
        return UUID(int=value.int)
    kinds = (dict, list, *_SEQUENCES.values())
    return next((kind(value) for kind in kinds if isinstance(value, kind)), None)


def _field_names(kind: type) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    fields = getattr(kind, "__attrs_attrs__", None)
    return None if fields is None else [field.name for field in fields]


def _defaults(kind: type, recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the fields that a dataclass has gained since the record was made."""
    gained = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in recorded or not field.init:
            continue
        if field.default_factory is not dataclasses.MISSING:
            gained[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            gained[field.name] = field.default
        else:
            raise LookupError(f"{kind.__qualname__} has gained the field {field.name}")
    return gained


def _zone(moment: datetime | time) -> str | float | list[Any] | None:
    """Return the name of a moment's zone, or else its offset in seconds and any label for that."""
    if (zone := moment.tzinfo) is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := moment.utcoffset()) is None:
        raise Unrecordable(zone)
    if isinstance(zone, timezone) and (name := zone.tzname(None)) != timezone(offset).tzname(None):
        return [offset.total_seconds(), name]
    return offset.total_seconds()


def _read_zone(zone: str | float | list[Any] | None) -> tzinfo | None:
    if zone is None:
        return None
    if isinstance(zone, list):
        return timezone(timedelta(seconds=zone[0]), zone[1])
    return ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))


def _is_text(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _find_class(name: str) -> type:
    module, _, path = name.partition(":")
    with suppress(ImportError, AttributeError):
        found = reduce(getattr, path.split("."), sys.modules.get(module) or import_module(module))
        if isinstance(found, type):
            return found
    # A class that a function defines cannot be reached by name. The latest one is the handler's.
    named = [kind for kind in _classes() if (kind.__module__, kind.__qualname__) == (module, path)]
    if not named:
        raise LookupError(f"the class {name} is gone")
    return named[-1]


def _classes() -> Iterator[type]:
    seen, waiting = set(), deque[type]([object])
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.popleft())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                yield kind
