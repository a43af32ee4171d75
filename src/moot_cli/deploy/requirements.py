"""Finds the variables, secret files, programs and paths that a part of moot.toml needs."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moot.client.secrets import REFERENCE
from moot.protocol.errors import UsageError
from moot.settings import read_text
from moot.tools.config import read_servers_file
from moot_cli import loader

_MESH_FOLDER = "${PWD}"
_ELSEWHERE = ("/", "~", "../", "${HOME}", "${env:HOME}")
_PATH_KEYS = ("card", "cwd", "mcp", "schema")
_URL_KEYS = ("url", "issuer", "jwks_url", "token_url")
_FREE_FORM = ("env", "headers")  # Their keys are the user's own.
# Nothing is filled in under these, so a `${name}` there is only text.
_VERBATIM = frozenset(
    {"description", "examples", "instructions", "members", "skills", "policy", "schedules"}
)
_SECRET_KEY = re.compile(r"(key|token|secret|password|authorization|cookie)$", re.IGNORECASE)
_SHORTEST_SECRET = 12  # Local servers are often given a key such as "none".
_PASSWORD_IN_URL = re.compile(r"\w+://[^/@\s]*:[^/@\s]+@|^postgres.*[?&]password=")
_LOOPBACK_URL = re.compile(r"://(localhost|127\.[\d.]+|\[::1\])(?![\w.-])")

Place = tuple[str, ...]


@dataclass
class Requirements:
    variables: dict[str, bool] = field(default_factory=dict)  # whether each must be set
    files: set[str] = field(default_factory=set)  # as written
    programs: set[str] = field(default_factory=set)  # from the mesh's folder, if they are paths
    remarks: list[str] = field(default_factory=list)

    def read(self, table: Mapping[str, Any], where: str, folder: Path) -> None:
        """Add what `table` needs. Raises UsageError at what cannot go into an image."""
        for place, value in _walk(table):
            name = ".".join(filter(None, (where, *place)))
            if isinstance(value, str) and not (place[0] in _VERBATIM or "arguments" in place[1:3]):
                self._read_text(value, place, name)
            if any(key in (*_FREE_FORM, "arguments", "parameters", "policy") for key in place):
                continue
            if isinstance(value, str):
                self._read_path(value, place, name, folder)
            else:
                self._read_program(value)

    def _read_text(self, text: str, place: Place, name: str) -> None:
        for found in REFERENCE.finditer(text):
            path, variable, default = found.groups()
            if path:
                self.files.add(path)
            else:
                self.variables[variable] = self.variables.get(variable, False) or default is None
        written = REFERENCE.sub(lambda found: found[3] or "", text)
        is_named = _SECRET_KEY.search(place[-1]) and (
            set(_FREE_FORM) & set(place) or place[-2:] == ("model", "key")
        )
        is_secret = is_named and len(written.removeprefix("Bearer ")) >= _SHORTEST_SECRET
        if is_secret or _PASSWORD_IN_URL.match(written):
            raise UsageError(
                f"{name} holds a secret, which would be built into the image; move it to a variable"
            )
        if place[-1] in _URL_KEYS and _LOOPBACK_URL.search(written):
            self.remarks.append(f"{name} is on loopback, which in a container is that container")

    def _read_path(self, text: str, place: Place, name: str, folder: Path) -> None:
        if place == ("run",) and loader.is_file(source := loader.split(text)[0]):
            inside(source, folder, name)
        elif place[-1] in _PATH_KEYS and not text.startswith(("$", "moot:")):
            inside(text, folder, name)
            if place[-1] == "mcp":
                self.read({"mcp": _servers(folder / text, folder)}, text, folder)
        elif place[-1] in ("args", "command") and text.startswith(_ELSEWHERE):
            self.remarks.append(f"{name}: {text} is outside the mesh's folder, so it is not copied")

    def _read_program(self, table: Mapping[str, Any]) -> None:
        command = table.get("command")
        program = command[0] if command and isinstance(command, list) else command
        if isinstance(program, str) and (found := _located(program, str(table.get("cwd", "")))):
            self.programs.add(found)
        model = table.get("model")
        if isinstance(model, dict | str) and not (isinstance(model, dict) and model.get("url")):
            self.variables.setdefault("OPENAI_BASE_URL", False)
            if isinstance(model, str) or not model.get("key"):
                self.variables["OPENAI_API_KEY"] = True


def _located(program: str, cwd: str) -> str:
    """A bare name, or a path from the mesh's folder in one spelling. Empty if it is neither."""
    if program.startswith(f"{_MESH_FOLDER}/"):
        program, cwd = program.replace(_MESH_FOLDER, ".", 1), ""
    if program.startswith(("$", "/", "~")):
        return ""
    path = posixpath.normpath(posixpath.join(cwd.replace(_MESH_FOLDER, ".", 1), program))
    return f"./{path}" if "/" in program else program


def _servers(path: Path, folder: Path) -> Any:
    """`${workspaceFolder}` moves with the mesh, as a path that is written out does not."""

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(each) for key, each in value.items()}
        if isinstance(value, list):
            return [moved(each) for each in value]
        if isinstance(value, str) and f"{value}/".startswith(f"{folder}/") and value not in written:
            return _MESH_FOLDER + value.removeprefix(str(folder))
        return value

    written = read_text(path)
    return moved(read_servers_file(path))


def _walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each table and each text, with the keys that lead to it."""
    if isinstance(value, dict | str):
        yield place, value
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _walk(each, (*place, key))
    elif isinstance(value, list):
        for each in value:
            yield from _walk(each, place)


def inside(written: str, folder: Path, where: str) -> None:
    """Make sure that a path will lead to the same file in the image."""
    climbs = os.path.normpath(written).startswith("..")
    is_linked_out = not (folder / written).resolve().is_relative_to(folder.resolve())
    if written.startswith(("/", "~")) or climbs or is_linked_out:
        raise UsageError(
            f"{where}: only the folder of moot.toml goes into the image; "
            f"move {written} there, and give a relative path"
        )
