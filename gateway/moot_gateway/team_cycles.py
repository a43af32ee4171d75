"""Refuses a team that contains itself. Only here is the whole of moot.toml in view."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from moot.protocol.errors import UsageError


def check_teams(document: Mapping[str, Any]) -> None:
    agents = document.get("agents")
    uses = {
        name: list(_names([entry.get("members"), entry.get("judge")]))
        for name, entry in (agents.items() if isinstance(agents, dict) else ())
        if isinstance(entry, dict) and "team" in entry
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        loop = error.args[1][::-1]
        raise UsageError(
            f"moot.toml: agents.{loop[0]}: the team contains itself ({' → '.join(loop)}); "
            "take one of these out of the other"
        ) from None


def _names(members: Any) -> Iterator[str]:
    """A team's one skill has the team's name. Entries of the wrong shape are refused elsewhere."""
    if isinstance(members, str):
        yield members.strip()
    elif isinstance(members, list):
        for member in members:
            yield from _names(member)
    elif isinstance(members, dict):
        yield from _names([members.get("agent") or members.get("skill"), members.get("check")])
