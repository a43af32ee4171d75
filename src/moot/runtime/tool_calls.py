"""`ctx.tool`: a call to an MCP server that is never silently made twice."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from moot.client.reply import Reply
from moot.runtime.failures import Failed
from moot.telemetry import span

if TYPE_CHECKING:
    from moot.runtime.run import Run


async def call_tool(
    run: "Run",
    key: str,
    name: str,
    arguments: dict[str, Any],
    progress: Callable[[str], Awaitable[None]],
) -> Reply:
    """Runs inside the recorded operation `key`. Raises Failed or ToolError."""
    toolbox = run.runtime.toolbox
    tool = await toolbox.find(name)
    if not (tool.read_only or tool.idempotent):
        if run.replay.noted(f"{key}#started", bool):
            raise Failed(
                f"The tool {name} was cut off by a restart, so its outcome is unknown; "
                "it is not called again, since it does not declare itself idempotent"
            )
        run.journal.record(f"{key}#started", True)
        await run.journal.sync()
    with span(f"tool {name}", tool=name) as current:
        meta = {
            **current.headers,
            "moot/user": run.origin.caller.user,
            "moot/agent": run.runtime.name,
        }
        return await toolbox.call(name, arguments, progress=progress, meta=meta)
