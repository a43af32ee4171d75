"""What a kind of agent needs from Moot, beyond the names in `moot` itself.

The package `moot_agents` imports only `moot` and this module, so this is the whole list of what it
depends on. Each name is imported on first use, so that commands start fast.
"""

from typing import TYPE_CHECKING, Any

from moot._utils.lazy import importer

if TYPE_CHECKING:
    from ssl import SSLContext

    from moot._utils.backoff import delays
    from moot.agent import Agent
    from moot.client.secrets import REFERENCE, SECRET_NAME
    from moot.context import Context
    from moot.protocol.codec import digest, dumps, loads, well_formed
    from moot.protocol.errors import ParseError, UsageError
    from moot.protocol.extensions import SCHEMAS
    from moot.protocol.types import Part, Role, to_parts
    from moot.runtime.operations.reflection import Reflect
    from moot.runtime.operations.tool import OutcomeUnknown
    from moot.settings import MIB, Allowance, Count, Seconds, Span, read_table, unknown_name
    from moot.telemetry import log, log_failure, span, trace_headers
    from moot.tools.config import read_server, read_servers_file
    from moot.tools.form import Form, confirm, yes_or_no
    from moot.tools.process import locate, run_child
    from moot.tools.schemas import check_schema, json_or_text, schema_errors
    from moot.tools.types import Tool
    from moot.tools.variables import Variables, check_url, scrub

__all__ = [
    "MIB",
    "REFERENCE",
    "SCHEMAS",
    "SECRET_NAME",
    "Allowance",
    "Count",
    "Form",
    "OutcomeUnknown",
    "ParseError",
    "Role",
    "Seconds",
    "Span",
    "Tool",
    "UsageError",
    "Variables",
    "adopt_links",
    "check_schema",
    "check_url",
    "confirm",
    "delays",
    "digest",
    "dumps",
    "importer",
    "is_cancelled",
    "json_or_text",
    "keep_requests",
    "loads",
    "locate",
    "log",
    "log_failure",
    "read_server",
    "read_servers_file",
    "read_table",
    "reflect_if_due",
    "reflect_with",
    "request_details",
    "run_child",
    "schema_errors",
    "scrub",
    "span",
    "tls_context",
    "to_parts",
    "trace_headers",
    "unknown_name",
    "well_formed",
    "write_chunk",
    "yes_or_no",
]

_MODULES = {
    "_utils.backoff": ["delays"],
    "client.secrets": ["REFERENCE", "SECRET_NAME"],
    "protocol.codec": ["digest", "dumps", "loads", "well_formed"],
    "protocol.errors": ["ParseError", "UsageError"],
    "protocol.extensions": ["SCHEMAS"],
    "protocol.types": ["Role", "to_parts"],
    "runtime.operations.tool": ["OutcomeUnknown"],
    "settings": ["Allowance", "Count", "MIB", "Seconds", "Span", "read_table", "unknown_name"],
    "telemetry": ["log", "log_failure", "span", "trace_headers"],
    "tools.config": ["read_server", "read_servers_file"],
    "tools.form": ["Form", "confirm", "yes_or_no"],
    "tools.process": ["locate", "run_child"],
    "tools.schemas": ["check_schema", "json_or_text", "schema_errors"],
    "tools.types": ["Tool"],
    "tools.variables": ["Variables", "check_url", "scrub"],
}


def tls_context(ctx: "Context") -> "SSLContext | None":
    """Return the TLS context that the service's settings ask for, or None if they ask for none."""
    from moot.client.transports.pool import configured_tls

    return configured_tls(ctx._run.runtime.settings)


async def write_chunk(ctx: "Context", artifact: dict[str, Any], append: bool, last: bool) -> None:
    """Add an artifact in A2A's JSON form under its own id, or append to one of this turn."""
    from msgspec import convert

    from moot.protocol.types import Artifact
    from moot.runtime.replay.records import Chunk, Effect

    await ctx._emit(Effect("chunk", chunk=Chunk(convert(artifact, Artifact), append, last)))


async def adopt_links(ctx: "Context", parts: list["Part"]) -> list["Part"]:
    """Return parts with a reference for each of the mesh's links that still holds."""
    from moot.store.database import retry_unavailable

    run = ctx._run
    files, user = run.runtime.files, run.spec.caller.user
    return await retry_unavailable(lambda: files.adopted(parts, user, run.row.id, sender=""))


def keep_requests(agent: "Agent") -> None:
    """Have an agent store, with each message, what `request_details` returns."""
    agent._keeps_requests = True


async def request_details(ctx: "Context", message_id: str) -> dict[str, Any]:
    """Return the `metadata`, `configuration` and `extensions` of the request for a message."""
    from moot.runtime.operations.request_details import read

    return await read(ctx._run, message_id)


def reflect_with(agent: "Agent", function: "Reflect") -> None:
    """Give an agent the function that condenses a user's recent memories, in a task of its own."""
    from moot.runtime.operations.reflection import SKILL, handler_of

    agent._handlers[SKILL] = handler_of(function)


async def reflect_if_due(ctx: "Context") -> None:
    """Start a reflection in the background, if the user's new memories are important enough."""
    from moot.runtime.operations.reflection import start_if_due

    await start_if_due(ctx._run)


def is_cancelled(ctx: "Context") -> bool:
    """Return whether the task was cancelled. An undo can tell that from a failure in this way."""
    from moot.protocol.types import TaskState

    return ctx._run.journal.state is TaskState.CANCELED


if not TYPE_CHECKING:
    __getattr__ = importer(
        "moot", {name: module for module, names in _MODULES.items() for name in names}
    )
