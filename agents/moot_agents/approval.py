"""Makes the tools that the `approve` key names wait for a person's approval."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from moot import Context
from moot.kit import Tool, UsageError, confirm, dumps, unknown_name

# The `approve` key. A list has patterns for tools that the caller approves. A table gives each
# pattern its approvers, as `ctx.ask` takes them in `to`, or true for the caller.
Approve = Sequence[str] | Mapping[str, str | Sequence[str] | bool]


def _matches(pattern: str, tool: Tool) -> bool:
    """A pattern is `tool` or `server.tool`, and may hold `*`."""
    names = (tool.name, f"{tool.server}.{tool.name}")
    return any(fnmatchcase(name, pattern) for name in names)


def approvers_of(approve: Approve, tool: Tool) -> list[tuple[str, ...] | None]:
    """Return who must approve a call, in turn. None is the caller. Every match counts."""
    table = approve if isinstance(approve, Mapping) else dict.fromkeys(approve, True)
    named = (to for pattern, to in table.items() if _matches(pattern, tool))
    return list(
        dict.fromkeys(
            None if isinstance(to, bool) else (to,) if isinstance(to, str) else tuple(to)
            for to in named
        )
    )


def check_patterns(
    approve: Approve, tools: Sequence[Tool], where: str, unlisted: Sequence[str] = ()
) -> None:
    """A misspelt name would let its tool run unasked, so it stops the agent from starting.

    The tools of the `unlisted` servers are not known yet, so `widened` sees to their names.
    """
    for pattern in approve:
        if isinstance(approve, Mapping) and not approve[pattern]:
            problem = f"{pattern!r} names no approver; name one, or write true for the caller"
            raise UsageError(f"{where}: approve: {problem}")
        if unlisted and (pattern == "*" or pattern.partition(".")[0] in unlisted):
            continue
        if not any(_matches(pattern, tool) for tool in tools):
            problem = unknown_name("tool", pattern, {tool.name for tool in tools})
            advice = f"; for a tool of {unlisted[0]}, write {unlisted[0]}.TOOL" if unlisted else ""
            raise UsageError(f"{where}: approve: {problem}{advice}")


def widened(approve: Approve, tools: Sequence[Tool]) -> Approve:
    """Make a `server.tool` that matches none of a user's tools stand for all of that server's."""
    table = approve if isinstance(approve, Mapping) else dict.fromkeys(approve, True)
    found = dict(table)
    for pattern, to in table.items():
        server, dot, _ = pattern.partition(".")
        if dot and not any(_matches(pattern, tool) for tool in tools):
            wider = f"{server}.*"
            while wider in found:  # Each pattern keeps its own approvers.
                wider += "*"
            found[wider] = to
    return found


async def refusal(
    ctx: Context,
    tool: str,
    arguments: Mapping[str, Any],
    approvers: Iterable[Sequence[str] | None] = (None,),
) -> str:
    """Ask whether this call may be made. Gives "" for a yes, and otherwise the reason."""
    for to in approvers:
        text = f"Allow {tool} with {_shown(arguments)}?"
        allowed, remark = await confirm(partial(ctx.ask, to=to), text, tool, arguments)
        if not allowed:
            return f"The call to {tool} was not approved{f': {remark}' if remark else ''}"
    return ""


def _shown(arguments: Mapping[str, Any]) -> str:
    """JSON in which nothing is invisible, since a person decides by what they see."""
    return "".join(
        letter if letter.isprintable() else letter.encode("unicode_escape").decode()
        for letter in dumps(arguments).decode()
    )
