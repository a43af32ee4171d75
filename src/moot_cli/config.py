"""Reads moot.toml, which lists the agents of a mesh and its settings."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from moot import settings
from moot.protocol.errors import UsageError
from moot.settings import GATEWAY, Port, Settings, read_table, read_text, unknown_name
from moot.trust.keys import NAME

DEFAULT_FILE = Path("moot.toml")
# Two processes cannot share an address, so under [settings] these are the gateway's alone.
ADDRESS = frozenset({"host", "port", "grpc_port", "public_url", "public_grpc"})


class Process(Struct):
    """The keys that any agent's entry may have, whatever its kind."""

    env: dict[str, str] = {}
    settings: dict[str, Any] = {}
    port: Port | None = None


class _Python(Process, kw_only=True, forbid_unknown_fields=True):
    run: str


@dataclass(frozen=True)
class AgentEntry:
    """One [agents.NAME] table: `kind` holds the keys that say what the agent is."""

    name: str
    kind: dict[str, Any]
    process: Process

    def environment(self) -> dict[str, str]:
        """Its `env`, with each `${VAR}` filled in."""
        from moot.client.secrets import fill

        where = f"agents.{self.name}.env"
        return {key: fill(text, f"{where}.{key}") for key, text in self.process.env.items()}


@dataclass(frozen=True)
class MeshConfig:
    path: Path
    document: dict[str, Any]
    entries: dict[str, AgentEntry]  # without the `url` entries, which are the gateway's
    folder: Path  # absolute

    @property
    def is_plain(self) -> bool:
        """Whether it has only settings and Python agents, and so nothing for a gateway to check."""
        agents = self.document.get("agents", {}).values()
        return self.document.keys() <= {"agents", "settings"} and all(
            "run" in each and "url" not in each for each in agents
        )

    def entry(self, name: str) -> AgentEntry:
        if name in self.entries:
            return self.entries[name]
        if name in self.document.get("agents", {}):
            raise UsageError(f"{self.path}: {name} has a `url`, so it runs elsewhere")
        raise UsageError(f"{self.path}: {unknown_name('agent', name, self.entries)}")

    def settings_of(self, name: str) -> dict[str, Any]:
        """What the file sets for one agent, or for the gateway."""
        shared: dict[str, Any] = self.document.get("settings", {})
        if name == GATEWAY:
            return shared
        own = self.entry(name).process
        port = {} if own.port is None else {"port": own.port}
        return {key: shared[key] for key in shared.keys() - ADDRESS} | own.settings | port


def read(path: Path) -> MeshConfig:
    """Read a moot.toml, and check the parts of it that are the command's own."""
    document = _parse(path)
    _check_settings(document.get("settings", {}), f"{path}: settings")
    agents = read_table(document.get("agents", {}), dict[str, Any], f"{path}: agents")
    entries = {}
    for name, table in agents.items():
        where = f"{path}: agents.{name}"
        _check_name(name, agents, where)
        if not isinstance(table, dict) or not table:
            raise UsageError(f'{where} must be a table with a line such as run = "{name}.py"')
        if "url" not in table:
            entries[name] = _entry(name, table, where)
    return MeshConfig(path, document, entries, path.absolute().parent)


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        lines = text.rstrip().split("\n")
        number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines)
        # The line itself may hold a secret, so it is described and not shown.
        line = lines[min(number, len(lines)) - 1]
        advice = "fix the TOML there"
        if re.search("[“”‘’]", line):
            advice = 'use straight quotes (")'
        elif re.search("[\xa0\u200b\u3000\ufeff]", line):
            advice = "the line holds an invisible character; type it again"
        elif problem == "Invalid value":
            advice = "text needs quotes"
        raise UsageError(f"{path}, line {number}: {problem}; {advice}") from None


def _check_name(name: str, names: dict[str, Any], where: str) -> None:
    if not NAME.fullmatch(name):
        raise UsageError(f"{where}: a name is up to 64 letters, digits, '.', '_' and '-'")
    if name.lower() == GATEWAY:
        raise UsageError(f"{where}: that name is the gateway's; choose another")
    # Keys and stores are files named after the agent, and many file systems ignore case.
    if sum(other.lower() == name.lower() for other in names) > 1:
        raise UsageError(f"{where}: another agent's name differs only in case; rename one")


def _entry(name: str, table: dict[str, Any], where: str) -> AgentEntry:
    if "run" in table:
        read_table(table, _Python, where)
    process = read_table(table, Process, where)
    _check_settings(process.settings, f"{where}.settings")
    if any(not key or "=" in key or "\0" in key + text for key, text in process.env.items()):
        raise UsageError(f"{where}: env: a name is empty or holds '=', or there is a NUL")
    kind = {key: value for key, value in table.items() if key not in Process.__struct_fields__}
    return AgentEntry(name, kind, process)


def _check_settings(table: Any, where: str) -> None:
    read_table(table, Settings, where)
    if "state" in table:
        raise UsageError(f"{where}: `state` cannot be set here; use --state or MOOT_STATE")


def load_settings(from_file: dict[str, Any], **flags: Any) -> Settings:
    """Flags win over variables, and variables over the file."""
    given = {
        key: value
        for key, value in from_file.items()
        if not os.environ.get(f"MOOT_{key.upper()}", "").strip()
    }
    given |= {key: value for key, value in flags.items() if value is not None}
    return settings.load(**given)
