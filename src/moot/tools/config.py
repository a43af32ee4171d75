"""Reads the MCP servers named in Moot's own entries and in the JSON files of MCP hosts."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from moot.client.secrets import REFERENCE, Outbound
from moot.client.user_oauth import UserOAuth, check_oauth, check_transport
from moot.protocol.errors import UsageError
from moot.settings import read_json, read_table, read_text
from moot.tools.variables import Variables, check_url

log = logging.getLogger(__name__)

_EXAMPLE = "https://host/mcp"

# JSON's strings come first in each, so that nothing inside one is taken for syntax.
_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[}\]])')
_HOST_KEYS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "includeTools": "tools",
    "excludeTools": "exclude",
    "disabledTools": "exclude",
}


class Server(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One server's entry. docs/guides/tools.md has a row for each key."""

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    credentials: Outbound | None = None
    oauth: UserOAuth | bool = False
    protocol: Literal["legacy", "modern"] | None = None
    type: Literal["stdio", "http", "sse"] | None = None
    tools: list[str] | None = None
    exclude: list[str] = []
    read_only: bool = False
    arguments: dict[str, Any] = {}

    def __post_init__(self) -> None:
        check_oauth(self.oauth, self.credentials, self.headers)


class OptionalServer(dict[str, Any]):
    """An entry from a host's file. Like the host, the agent goes on without it if others work."""


def leave_out(problems: Sequence[UsageError], others_work: bool) -> None:
    if problems and not others_work:
        raise problems[0]
    for problem in problems:
        log.warning("%s; going on without this server", problem)


def read_server(entry: Any, where: str) -> Server:
    """Check one entry, leaving its variables as they are."""
    server = read_table(entry, Server, where)
    if bool(server.command) == bool(server.url):
        raise UsageError(f"{where}: give either `command` (a program to run) or `url`")
    kind = "url" if server.url else "command"
    foreign = ["args", "env", "cwd"] if server.url else ["headers", "credentials", "oauth"]
    if server.type and (server.type == "stdio") == bool(server.url):
        foreign.append("type")
    for key in foreign:
        if getattr(server, key):
            raise UsageError(f"{where}: this `{key}` does not go with `{kind}`; remove it")
    if server.url and not REFERENCE.search(server.url):
        check_url(server.url, where, _EXAMPLE)
    return server


def expand(server: Server, where: str) -> tuple[Server, set[str]]:
    """The entry with each `${VAR}` filled in, and the values that no message may show."""
    variables = Variables(where)
    filled = msgspec.structs.replace(
        server,
        command=variables.fill(server.command),
        args=[variables.fill(arg) for arg in server.args],
        env=variables.fill_table(server.env),
        cwd=variables.fill(server.cwd),
        url=variables.fill(server.url),
        headers=variables.fill_headers(server.headers),
    )
    if not (filled.command or filled.url):
        raise UsageError(f"{where}: {server.command or server.url} is empty; set the variable")
    if filled.url:
        check_url(filled.url, where, _EXAMPLE)
    if filled.oauth:
        check_transport(filled.url, where)
    return filled, variables.secrets


def read_servers_file(path: Path) -> dict[str, dict[str, Any]]:
    """The enabled servers of an `mcpServers` file, as entries. A host's own keys are ignored."""
    document = read_json(_LAST_COMMA.sub(_blanked, _COMMENT.sub(_blanked, read_text(path))), path)
    top = document if isinstance(document, dict) else {}
    listed = top.get("mcpServers", top.get("servers"))
    if not isinstance(listed, dict):
        raise UsageError(f'{path}: expected an object with the key "mcpServers"')
    folder = path.absolute().parent
    workspace = folder.parent if folder.name.startswith(".") else folder
    servers: dict[str, dict[str, Any]] = {}
    problems = []
    for name, value in listed.items():
        where = f"{path}: {name}"
        try:
            entry = read_table(value, dict[str, Any], where)
            if entry.get("disabled") is not True and entry.get("enabled") is not False:
                servers[name] = _from_host(_fill_host_variables(entry, workspace, where), where)
        except UsageError as error:
            problems.append(error)
    leave_out(problems, bool(servers))
    if not servers:
        raise UsageError(f"{path}: no server is enabled; add one")
    return servers


def _blanked(found: re.Match[str]) -> str:
    """Keep a string, and turn all else into spaces, so that an error's place stays right."""
    return found[1] or re.sub(r".", " ", found[0])


def _from_host(entry: Mapping[str, Any], where: str) -> dict[str, Any]:
    if entry.get("envFile"):
        raise UsageError(f"{where}: envFile is not read; name each variable in env as ${{VAR}}")
    renamed = {_HOST_KEYS.get(key, key): value for key, value in entry.items()}
    # Hosts write empty values for the keys of the transport that is not in use.
    own = {
        key: value
        for key, value in renamed.items()
        if key in Server.__struct_fields__ and (value or (key, value) == ("tools", []))
    }
    if own.pop("type", entry.get("transport")) == "sse":
        own["type"] = "sse"
    for key in ("credentials", "oauth", "protocol"):  # A host would mean something else by these.
        own.pop(key, None)
    if own.get("tools") in ("*", ["*"]):
        del own["tools"]
    if isinstance(own.get("env"), dict):
        own["env"] = {name: _as_text(value) for name, value in own["env"].items()}
    read_server(own, where)
    return OptionalServer(own)


def _as_text(value: Any) -> Any:
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else value


def _fill_host_variables(value: Any, workspace: Path, where: str) -> Any:
    if isinstance(value, dict):
        return {key: _fill_host_variables(each, workspace, where) for key, each in value.items()}
    if isinstance(value, list):
        return [_fill_host_variables(each, workspace, where) for each in value]
    if not isinstance(value, str):
        return value
    if asked := re.search(r"\$\{input:[^}]*\}", value):
        raise UsageError(f"{where}: nobody can be asked for {asked[0]}; write ${{VAR}} instead")
    filled = value.replace("${workspaceFolder}", str(workspace))
    return filled.replace("${userHome}", os.path.expanduser("~"))  # noqa: PTH111
