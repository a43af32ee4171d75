"""Works out the settings, folder and environment that a service starts with."""

import os
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from moot.settings import GATEWAY, Settings
from moot_cli import config
from moot_cli.state import address

_PATHS = ("state", "tls_cert", "tls_key", "tls_ca", "client_ca")
_LISTS = {
    "webhook_allow": "webhook_allow",
    "trusted_proxy": "trusted_proxies",
    "cors_origin": "cors_origins",
}


def from_options(options: Mapping[str, Any], from_file: dict[str, Any]) -> Settings:
    """Each option of the command that was given, as the setting of the same name."""
    given = {
        name: value
        for name, value in options.items()
        if name in Settings.__struct_fields__ and value is not False
    }
    given["state"] = str(given["state"])
    for option, setting in _LISTS.items():
        given[setting] = " ".join(options[option] or ()).replace(",", " ").split() or None
    settings = config.load_settings(from_file, **given)
    if given.get("host") is None and "host" not in from_file and _joins_remote_gateway(settings):
        return replace(settings, host="0.0.0.0")  # Off loopback, it always requires tokens.
    return settings


def enter_folder(mesh: config.MeshConfig, name: str, settings: Settings) -> Settings:
    """Go to the file's folder, where its paths start. Flags and variables keep their meaning."""
    if mesh.folder == Path.cwd():
        return settings
    from moot.store.urls import sqlite_path
    from moot_cli.supervisor.plan import SAMPLE

    if mesh.path == SAMPLE:  # It works on the folder that it is started in.
        return settings
    paths = {key: text for key in _PATHS if (text := getattr(settings, key))}
    if Path(settings.search_model).is_dir():
        paths["search_model"] = settings.search_model
    fixed = {key: str(Path(text).expanduser().absolute()) for key, text in paths.items()}
    if store := sqlite_path(settings.store):
        fixed["store"] = f"sqlite:///{store.absolute()}"
    written = mesh.settings_of(name)
    given = {key: fixed[key] for key in fixed if written.get(key) != getattr(settings, key)}
    os.chdir(mesh.folder)
    return replace(settings, **given)


def with_auth(settings: Settings, mesh: config.MeshConfig | None) -> Settings:
    """A file with [auth], [policy] or [quotas] turns authentication on."""
    from moot.trust.rules import TABLES

    has_rules = mesh is not None and any(table in mesh.document for table in TABLES)
    return replace(settings, auth=True) if has_rules and not settings.open else settings


def use_environment(mesh: config.MeshConfig, name: str) -> None:
    """Set the variables of an agent's entry, and remove those that are the gateway's secrets.

    Other vendors' credentials are not for this agent, or for the programs that it starts.
    """
    with chdir(mesh.folder):
        os.environ.update(mesh.entry(name).environment())
    agents = mesh.document["agents"]
    vendors = [table for key, table in agents.items() if key not in mesh.entries]
    own = _variables(agents[name]) | mesh.entry(name).process.env.keys()
    for variable in _variables([vendors, mesh.document.get("catalog")]) - own:
        os.environ.pop(variable, None)


def _variables(tables: object) -> set[str]:
    from moot.client.secrets import REFERENCE

    return {name for _, name, _ in REFERENCE.findall(str(tables)) if name}


def check_tables(mesh: config.MeshConfig) -> None:
    """With no gateway to read the file, a misspelt [policy] would leave the agent open."""
    from moot.trust.rules import TABLES

    if mesh.document.keys() - {"agents", "settings", *TABLES}:
        from moot_gateway.config import read  # It is slow to import.

        read(mesh.document)


def _joins_remote_gateway(settings: Settings) -> bool:
    """Whether the gateway is on another host, from which loopback cannot be reached."""
    from moot.server.address import check_url, is_loopback

    if not settings.join or settings.public_url or settings.open:
        return False
    if address(settings.folder, GATEWAY):  # as under `moot up --host`
        return False
    return not is_loopback(urlsplit(check_url(settings.join, "--join")).hostname or "")
