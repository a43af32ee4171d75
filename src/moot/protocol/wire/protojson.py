"""Converts protobuf messages to and from JSON, by a plan compiled once for each descriptor.

This does json_format's job at a fraction of its cost, for the field types that A2A uses. Bytes and
timestamps stay `bytes` and `datetime`.
"""

import math
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeAlias

from google.protobuf.descriptor import FieldDescriptor
from msgspec import to_builtins

from moot.protocol.codec import invalid, whole_numbers
from moot.protocol.wire.reading import Json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Read: TypeAlias = Callable[[Any], Any]
Fill: TypeAlias = Callable[[Any, Any], None]


class _Unrepresentable(Exception):
    """A value that the other form cannot hold. It gathers its path on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []


def to_json(message: Any) -> Json:
    """Raises InvalidParams for what JSON cannot hold, such as NaN."""
    try:
        value: Json = _reader(message.DESCRIPTOR)(message)
    except _Unrepresentable as error:
        raise invalid(".".join(reversed(error.path)), error.problem) from None
    return value


def from_json(kind: Any, value: Json) -> Any:
    """A message of the class `kind`. Keys that it has no field for are left out."""
    message = kind()
    try:
        _filler(kind.DESCRIPTOR)(message, value)
    except _Unrepresentable as error:
        raise invalid(".".join(reversed(error.path)), error.problem) from None
    return message


@cache
def _reader(descriptor: Any) -> Read:
    if descriptor.full_name in _WELL_KNOWN:
        return _WELL_KNOWN[descriptor.full_name][0]
    plan = {field: (field.json_name, _field_reader(field)) for field in descriptor.fields}

    def read(message: Any) -> Json:
        result = {}
        try:
            for field, value in message.ListFields():
                name, convert = plan[field]
                result[name] = convert(value) if convert else value
        except _Unrepresentable as error:
            error.path.append(name)
            raise
        return result

    return read


def _field_reader(field: Any) -> Read | None:
    if field.type == FieldDescriptor.TYPE_ENUM:
        names = {each.number: each.name for each in field.enum_type.values}
        return lambda number: names.get(number, number)
    if field.message_type is None:
        return list if field.is_repeated else None
    if field.message_type.GetOptions().map_entry:
        entry = _field_reader(field.message_type.fields_by_name["value"]) or str
        return lambda entries: {key: entry(entries[key]) for key in sorted(entries)}
    read = _reader(field.message_type)
    return (lambda items: [read(item) for item in items]) if field.is_repeated else read


@cache
def _filler(descriptor: Any) -> Fill:
    if descriptor.full_name in _WELL_KNOWN:
        return _WELL_KNOWN[descriptor.full_name][1]
    plan = {field.json_name: _field_filler(field) for field in descriptor.fields}
    # Null stands for an absent field, except where the field can hold any JSON value.
    nullable = {
        field.json_name
        for field in descriptor.fields
        if field.message_type and field.message_type.full_name == "google.protobuf.Value"
    }

    def fill(message: Any, value: Json) -> None:
        try:
            for name, item in value.items():
                if name in plan and (item is not None or name in nullable):
                    plan[name](message, item)
        except _Unrepresentable as error:
            error.path.append(name)
            raise
        except (TypeError, ValueError, OverflowError, KeyError):
            unfit = _Unrepresentable("gRPC cannot carry this value")
            unfit.path.append(name)
            raise unfit from None

    return fill


def _field_filler(field: Any) -> Fill:
    name = field.name
    if field.type == FieldDescriptor.TYPE_ENUM:
        numbers = {each.name: each.number for each in field.enum_type.values}
        return lambda message, label: setattr(message, name, _number(numbers, label))
    if field.message_type is None:
        if field.is_repeated:
            return lambda message, items: getattr(message, name).extend(items)
        return lambda message, value: setattr(message, name, value)
    if field.message_type.GetOptions().map_entry:
        return _map_filler(name, field.message_type.fields_by_name["value"].message_type)
    fill = _filler(field.message_type)

    def fill_many(message: Any, items: list[Any]) -> None:
        add = getattr(message, name).add
        for item in items:
            fill(add(), item)

    def fill_one(message: Any, value: Any) -> None:
        child = getattr(message, name)
        child.SetInParent()
        fill(child, value)

    return fill_many if field.is_repeated else fill_one


def _number(numbers: dict[str, int], label: Any) -> int:
    """A value that a newer .proto has added is known only by its number."""
    return numbers[label] if type(label) is not int else label


def _map_filler(name: str, entry: Any) -> Fill:
    if entry is None:
        return lambda message, entries: getattr(message, name).update(entries)
    fill = _filler(entry)

    def fill_map(message: Any, entries: Json) -> None:
        for key, value in entries.items():
            fill(getattr(message, name)[key], value)

    return fill_map


def _read_struct(struct: Any) -> Json:
    # Sorted, because a protobuf map has no order and the same bytes should give the same JSON.
    entries = struct.fields
    return {key: _read_value(entries[key]) for key in sorted(entries)}


def _read_value(value: Any) -> Any:
    match value.WhichOneof("kind"):
        case "string_value":
            return value.string_value
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                raise _Unrepresentable("NaN and infinity are not JSON numbers")
            return whole_numbers(number)
        case "bool_value":
            return value.bool_value
        case "struct_value":
            return _read_struct(value.struct_value)
        case "list_value":
            return [_read_value(item) for item in value.list_value.values]
    return None


def _fill_struct(struct: Any, value: Json) -> None:
    entries = struct.fields
    for key, item in value.items():
        _fill_value(entries[key], item)


def _fill_value(target: Any, value: Any) -> None:
    if isinstance(value, str):
        target.string_value = value
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and abs(value) > 2**53:
        # A double would round it. Protobuf's own JSON also writes 64-bit integers as strings.
        target.string_value = str(int(value))
    elif isinstance(value, int | float):
        target.number_value = float(value)
    elif isinstance(value, dict):
        target.struct_value.SetInParent()
        _fill_struct(target.struct_value, value)
    elif isinstance(value, list | tuple):
        target.list_value.SetInParent()
        add = target.list_value.values.add
        for item in value:
            _fill_value(add(), item)
    elif value is None:
        target.null_value = 0
    else:  # Bytes, a date and the like: whatever it would be in JSON.
        _fill_value(target, to_builtins(value))


def _read_timestamp(stamp: Any) -> datetime:
    if not 0 <= stamp.nanos < 10**9:
        raise _Unrepresentable("this time is out of range")
    try:
        return _EPOCH + timedelta(0, stamp.seconds, stamp.nanos // 1000)
    except OverflowError:
        raise _Unrepresentable("this time is out of range") from None


def _fill_timestamp(stamp: Any, moment: datetime) -> None:
    since = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
    stamp.seconds = since.days * 86_400 + since.seconds
    stamp.nanos = since.microseconds * 1000


_WELL_KNOWN: dict[str, tuple[Read, Fill]] = {
    "google.protobuf.Struct": (_read_struct, _fill_struct),
    "google.protobuf.Value": (_read_value, _fill_value),
    "google.protobuf.Timestamp": (_read_timestamp, _fill_timestamp),
}
