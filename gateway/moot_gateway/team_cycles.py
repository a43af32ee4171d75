"""Lists each team's members, and refuses a team that contains itself.

Only here is the whole of moot.toml in view.
"""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from moot.protocol.errors import UsageError
from moot_gateway.registry.references import Reference


def check_teams(document: Mapping[str, Any]) -> None:
    uses = {  # A team's one skill has the team's name.
        name: [each.agent or each.skill for each in members]
        for name, members in team_members(document).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        loop = error.args[1][::-1]
        raise UsageError(
            f"moot.toml: agents.{loop[0]}: the team contains itself ({' → '.join(loop)}); "
            "take one of these out of the other"
        ) from None


def team_members(document: Mapping[str, Any]) -> dict[str, list[Reference]]:
    """Return whom each team calls. Entries of the wrong shape are refused elsewhere."""
    agents = document.get("agents")
    return {
        name: list(_members(f"agents.{name}", [entry.get("members"), entry.get("judge")]))
        for name, entry in (agents.items() if isinstance(agents, dict) else ())
        if isinstance(entry, dict) and "team" in entry
    }


def _members(where: str, members: Any) -> Iterator[Reference]:
    if isinstance(members, str):
        yield Reference(where, skill=members.strip(), is_member=True, either=True)
    elif isinstance(members, list):
        for member in members:
            yield from _members(where, member)
    elif isinstance(members, dict):
        agent, skill = (str(members.get(key, "")).strip() for key in ("agent", "skill"))
        yield Reference(where, agent, skill, is_member=True)
        yield from _members(where, members.get("check"))
