"""Moot: an A2A agent mesh.

from moot import Agent, Context

agent = Agent("word-count", "Counts the words in a text.")

@agent.skill
async def count_words(ctx: Context) -> str:
    return f"{len(ctx.text.split())} words"
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moot.client.client import Client
    from moot.client.reply import Reply
    from moot.protocol.errors import MootError
    from moot.protocol.types import Message, Part, TaskState
    from moot.runtime.agent import Agent
    from moot.runtime.context import Context
    from moot.runtime.failures import CallFailed, Exhausted, Failed, Rejected

__all__ = [
    "Agent",
    "CallFailed",
    "Client",
    "Context",
    "Exhausted",
    "Failed",
    "Message",
    "MootError",
    "Part",
    "Rejected",
    "Reply",
    "TaskState",
]

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "Agent": "runtime.agent",
    "CallFailed": "runtime.failures",
    "Client": "client.client",
    "Context": "runtime.context",
    "Exhausted": "runtime.failures",
    "Failed": "runtime.failures",
    "Message": "protocol.types",
    "MootError": "protocol.errors",
    "Part": "protocol.types",
    "Rejected": "runtime.failures",
    "Reply": "client.reply",
    "TaskState": "protocol.types",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'moot' has no attribute {name!r}")
        return getattr(import_module(f"moot.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
