"""Moot: an A2A agent mesh. `Agent` makes one, and `Client` calls any."""

from typing import TYPE_CHECKING

from moot._utils.lazy import importer

if TYPE_CHECKING:
    from moot.agent import Agent
    from moot.client.client import Client
    from moot.client.reply import Reply
    from moot.context import Context
    from moot.protocol.errors import MootError
    from moot.protocol.types import Message, Part, TaskState
    from moot.runtime.failures import CallFailed, Exhausted, Failed, Rejected
    from moot.runtime.operations.step import retry
    from moot.store.memories import Memory

__all__ = [
    "Agent",
    "CallFailed",
    "Client",
    "Context",
    "Exhausted",
    "Failed",
    "Memory",
    "Message",
    "MootError",
    "Part",
    "Rejected",
    "Reply",
    "TaskState",
    "retry",
]

_HOMES = {
    "Agent": "agent",
    "CallFailed": "runtime.failures",
    "Client": "client.client",
    "Context": "context",
    "Exhausted": "runtime.failures",
    "Failed": "runtime.failures",
    "Memory": "store.memories",
    "Message": "protocol.types",
    "MootError": "protocol.errors",
    "Part": "protocol.types",
    "Rejected": "runtime.failures",
    "Reply": "client.reply",
    "TaskState": "protocol.types",
    "retry": "runtime.operations.step",
}

if not TYPE_CHECKING:
    __getattr__ = importer(__name__, _HOMES)
