"""Makes the tools that the `approve` key names wait for a person's approval."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from moot import Context
from moot.kit import Tool, UsageError, confirm, dumps, unknown_name


def needs_approval(patterns: Iterable[str], tool: Tool) -> bool:
    """A pattern is `tool` or `server.tool`, and may hold `*`."""
    names = (tool.name, f"{tool.server}.{tool.name}")
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


def check_patterns(patterns: Iterable[str], tools: Sequence[Tool], where: str) -> None:
    """A misspelt name would let its tool run unasked, so it stops the agent from starting."""
    for pattern in patterns:
        if not any(needs_approval([pattern], tool) for tool in tools):
            problem = unknown_name("tool", pattern, {tool.name for tool in tools})
            raise UsageError(f"{where}: approve: {problem}")


async def refusal(ctx: Context, tool: str, arguments: Mapping[str, Any]) -> str:
    """Ask whether this call may be made. Gives "" for a yes, and otherwise the reason."""
    text = f"Allow {tool} with {_shown(arguments)}?"
    allowed, remark = await confirm(ctx.ask, text, tool, arguments)
    return (
        "" if allowed else f"The call to {tool} was not approved{f': {remark}' if remark else ''}"
    )


def _shown(arguments: Mapping[str, Any]) -> str:
    """JSON in which nothing is invisible, since a person decides by what they see."""
    return "".join(
        letter if letter.isprintable() else letter.encode("unicode_escape").decode()
        for letter in dumps(arguments).decode()
    )
