"""Builds the data model from decoded JSON, taking every spelling that ProtoJSON allows.

A reader is compiled once for each type. It first tidies a value into the plain 1.0 form and then
lets msgspec check it. Tidying never refuses anything: what it cannot improve it leaves for that
check, which names the field. It never changes its input, and never looks inside data or metadata.
"""

import base64
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from types import NoneType, UnionType
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

import msgspec

from moot.protocol.codec import convert
from moot.protocol.types import Role, TaskState, WireModel

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Repair: TypeAlias = Callable[[Any], Any]
# For a struct, a repair gets its own copy of the object, as `fields` gives it, and may change it.
# For any other type it gets the value after ProtoJSON's rules. Either way it returns the result.
Repairs: TypeAlias = Mapping[Any, Repair]

_INT32 = range(-(2**31), 2**31)


class Reader:
    """Reads with ProtoJSON's rules and then each table of repairs, in order."""

    def __init__(self, *tables: Repairs) -> None:
        self._tables = (_PROTOJSON, *tables)
        self._plans: dict[Any, Repair | None] = {}

    def read(self, kind: type[T], payload: Any) -> T:
        """Raises InvalidParams, naming the field."""
        tidy = self._plan(kind)
        return convert(tidy(payload) if tidy else payload, kind)

    def _plan(self, kind: Any) -> Repair | None:
        if kind not in self._plans:
            self._plans[kind] = self._compile(kind)
        return self._plans[kind]

    def _compile(self, kind: Any) -> Repair | None:
        if isinstance(kind, UnionType):
            return self._plan(next(each for each in get_args(kind) if each is not NoneType))
        steps = [table[kind] for table in self._tables if kind in table]
        if get_origin(kind) is list:
            if item := self._plan(get_args(kind)[0]):
                steps.insert(0, _each(item))
        elif isinstance(kind, type) and issubclass(kind, WireModel):
            plans = {f.encode_name: self._plan(f.type) for f in msgspec.structs.fields(kind)}
            return _struct(steps, {name: plan for name, plan in plans.items() if plan})
        return _chain(steps) if steps else None


def fields(value: Any) -> Json:
    """A copy of an object with camelCase keys and no nulls; empty for anything else."""
    if not isinstance(value, dict):
        return {}
    return {
        _camel(key) if "_" in key else key: item for key, item in value.items() if item is not None
    }


def rename(value: Json, **names: str) -> Json:
    """Move each old key's value to its new key, unless that one is taken."""
    for old, new in names.items():
        if old in value:
            value.setdefault(new, value.pop(old))
    return value


def _camel(key: str) -> str:
    first, *rest = key.split("_")
    return first + "".join(word.capitalize() for word in rest) if first else key


def _struct(repairs: list[Repair], plans: dict[str, Repair]) -> Repair:
    def tidy(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = fields(value)
        for repair in repairs:
            value = repair(value)
        for name in plans.keys() & value.keys():
            value[name] = plans[name](value[name])
        return value

    return tidy


def _each(tidy: Repair) -> Repair:
    return lambda value: [tidy(item) for item in value] if isinstance(value, list) else value


def _chain(steps: list[Repair]) -> Repair:
    def tidy(value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    return tidy if len(steps) > 1 else steps[0]


def _integer(value: Any) -> Any:
    if type(value) not in (int, float, str):
        return value
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return str(value)
    # Every integer in A2A is an int32. One out of range stays a float, which the check refuses.
    return int(number) if number.is_integer() and int(number) in _INT32 else number


def _boolean(value: Any) -> Any:
    return value == "true" if value in ("true", "false") else value


def from_base64(value: Any) -> Any:
    """The bytes, in either alphabet and with or without padding; anything else as it is."""
    if not isinstance(value, str):
        return value
    text = "".join(value.split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        return value


def _timestamp(value: Any) -> Any:
    try:
        moment = msgspec.convert(value, datetime)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except msgspec.ValidationError:
        return value
    except OverflowError:
        return "out of range"


def _numbered(members: Mapping[int, str]) -> Repair:
    names: dict[Any, str] = {key: name for n, name in members.items() for key in (n, str(n))}
    return lambda value: names.get(value, value) if type(value) in (int, str) else value


_PROTOJSON: Repairs = {
    int: _integer,
    bool: _boolean,
    bytes: from_base64,
    datetime: _timestamp,
    TaskState: _numbered(dict(enumerate(TaskState))),
    Role: _numbered(dict(enumerate(Role, 1))),
}
