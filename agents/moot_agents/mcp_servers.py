"""Reads the `mcp` key of an entry, for every kind of agent that has tools."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moot.kit import Tool, UsageError, read_server, read_servers_file


def read_servers(name: str, value: Any, folder: Path) -> dict[str, dict[str, Any]]:
    """One server (named after the agent), a table of named ones, or an mcpServers file's path."""
    where = f"agents.{name}.mcp"
    if isinstance(value, str):
        try:
            servers = read_servers_file(folder / Path(value).expanduser())
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
    elif not isinstance(value, dict):
        raise UsageError(f"{where}: expected a table with `command` or `url`, or a file's path")
    elif value and all(isinstance(each, dict) for each in value.values()):
        servers = value
        for key, server in servers.items():
            read_server(server, f"{where}.{key}")
    else:
        servers = {name: value}
        read_server(value, where)
    return {key: _anchored(server, folder) for key, server in servers.items()}


def unlisted_servers(servers: Mapping[str, Mapping[str, Any]], tools: Sequence[Tool]) -> list[str]:
    """Return the servers with `oauth` that have shown no tool, since their lists take a grant."""
    listed = {tool.server for tool in tools}
    return [name for name, entry in servers.items() if _has_oauth(entry) and name not in listed]


def _has_oauth(entry: Mapping[str, Any]) -> bool:
    return entry.get("oauth", False) is not False


def _anchored(server: dict[str, Any], folder: Path) -> dict[str, Any]:
    cwd = server.get("cwd", "")
    if not cwd or cwd.startswith(("~", "$")):
        return server
    return type(server)(server, cwd=str((folder / cwd).absolute()))
