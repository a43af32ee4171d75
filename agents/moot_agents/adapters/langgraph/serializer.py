"""Stores a graph's state so that it comes back as it was.

LangGraph's own format is used where it is exact, because it outlasts changes to a class. It turns
a tuple into a list and refuses a numpy number, so such values are pickled. What cannot be pickled
either, such as an open connection, stays in this process's memory.
"""

import dataclasses
import io
import pickle
import sys
import uuid
from contextlib import suppress
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from moot import Failed
from moot_agents.adapters.langgraph.records import Typed

_PROTOCOL = 5  # It tells a read-only array from a writable one.
# A task can be cancelled or finished elsewhere without a word to us, so the oldest are dropped.
_MOST_TASKS_IN_MEMORY = 1000
_in_memory: dict[str, dict[bytes, Any]] = {}
_local_classes: WeakValueDictionary[tuple[str, str, int], type] = WeakValueDictionary()


def serializer_for(task_id: str, own: SerializerProtocol) -> SerializerProtocol:
    """Return the serializer for a task. One that encrypts or restricts classes is left alone."""
    # By default LangGraph's format can name any function to call, so pickle adds no new trust.
    is_default = type(own) is JsonPlusSerializer and own._allowed_msgpack_modules is True
    return _ExactSerializer(task_id, own) if is_default else own


def forget(task_id: str) -> None:
    """Release the values that were kept in memory for a task."""
    _in_memory.pop(task_id, None)


class _ExactSerializer(SerializerProtocol):
    def __init__(self, task_id: str, usual: SerializerProtocol) -> None:
        self._task_id, self._usual = task_id, usual

    def dumps_typed(self, obj: Any) -> Typed:
        # Either format may run a class's own code, which can raise anything.
        with suppress(Exception):
            if _same(obj, self._usual.loads_typed(typed := self._usual.dumps_typed(obj))):
                return typed
        try:
            _Pickler(file := io.BytesIO(), _PROTOCOL).dump(obj)
            self.loads_typed(typed := ("pickle", file.getvalue()))
        except Exception as error:
            typed = "memory", f"{uuid.uuid4().hex} {error!s:.200}".encode(errors="replace")
            _in_memory.setdefault(self._task_id, {})[typed[1]] = obj
            if len(_in_memory) > _MOST_TASKS_IN_MEMORY:
                forget(next(iter(_in_memory)))
        return typed

    def loads_typed(self, data: Typed) -> Any:
        kind, body = data
        if kind == "pickle":
            return _Unpickler(io.BytesIO(body)).load()
        if kind != "memory":
            return self._usual.loads_typed(data)
        if body not in (kept := _in_memory.get(self._task_id, {})):
            raise Failed(
                "The graph's state holds a value that could not be stored "
                f"({body.decode().partition(' ')[2]}), and this process does not have it"
            )
        return kept[body]


def _same(one: Any, other: Any) -> bool:
    """Tell whether two values are equal, and of the same types throughout."""
    if type(one) is not type(other):
        return False
    if isinstance(one, str | bytes | int | None):
        return bool(one == other)
    if isinstance(one, dict):
        return _same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, BaseModel):
        hidden = ("__dict__", "__pydantic_extra__", "__pydantic_private__")
        return all(_same(getattr(one, name), getattr(other, name)) for name in hidden)
    if dataclasses.is_dataclass(one):
        return _same(object.__getstate__(one), object.__getstate__(other))
    return pickle.dumps(one, _PROTOCOL) == pickle.dumps(other, _PROTOCOL)


class _Pickler(pickle.Pickler):
    """Also takes instances of a class that was defined inside a function."""

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, type):
            return None
        with suppress(AttributeError, KeyError):
            if reduce(getattr, obj.__qualname__.split("."), sys.modules[obj.__module__]) is obj:
                return None
        _local_classes[key := (obj.__module__, obj.__qualname__, id(obj))] = obj
        return key


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> type:
        if found := _local_classes.get(pid):
            return found
        # Another process stored it, and this one has run the same function to build its graph.
        classes: list[type] = [object]
        for each in classes:
            if (getattr(each, "__module__", ""), each.__qualname__) == pid[:2]:
                _local_classes[pid] = each
                return each
            classes += type.__subclasses__(each)
        raise Failed(f"The graph's state holds a {pid[1]}, and this process has no such class")
