"""Builds the agent for one `[agents.NAME]` table of moot.toml."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moot.kit import UsageError, unknown_name

if TYPE_CHECKING:
    from moot import Agent

# The key that tells each kind, and the module with its `build(name, entry, folder)`. The first
# key that an entry has wins, so a kind that may also name MCP servers goes above `mcp`.
KINDS = {
    "team": "moot_agents.teams.entry",
    "model": "moot_agents.model.agent",
    "command": "moot_agents.command.agent",
    "mcp": "moot_agents.mcp.agent",
}
_OTHER_KINDS = ("run", "url")  # The command and the gateway see to these.
_SHARED_KEYS = ("description", "tags", "card")


def from_entry(name: str, entry: Mapping[str, Any], folder: Path) -> "Agent":
    """Build the agent that one `[agents.NAME]` table describes, without starting it.

    Args:
        name: The agent's name.
        entry: The table, which has one of the keys `team`, `model`, `command` and `mcp`.
        folder: The folder that relative paths in the table start from.

    Returns:
        The agent, ready to be served.

    Raises:
        UsageError: The table names no kind of agent, or has another mistake.
    """
    for key, module in KINDS.items():
        if key in entry:
            agent: Agent = import_module(module).build(name, entry, folder)
            return agent
    kinds = sorted((*KINDS, *_OTHER_KINDS))
    if strange := [key for key in entry if key not in (*kinds, *_SHARED_KEYS)]:
        raise UsageError(f"agents.{name}: {unknown_name('key', strange[0], kinds)}")
    raise UsageError(
        f"agents.{name}: say what kind of agent it is, with one of: {', '.join(kinds)}"
    )
