"""Writes generated files without losing anyone's edits."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from moot.protocol.errors import UsageError
from moot.settings import read_text

HEADER = "# Written by `moot deploy`, which will not overwrite your edits unless told to.\n"
_RECORD = ".written"
# PyYAML leaves these bare, and the readers of Compose and Kubernetes take them for other types.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]?\d[\w.:+-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _AMBIGUOUS.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(*documents: Any) -> str:
    return HEADER + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def literal(text: str) -> str:
    """Escape a text, so that Compose and Kubernetes fill in no variable in it."""
    return text.replace("$", "$$")


def write(into: Path, files: Mapping[str, str], *, force: bool) -> dict[str, str]:
    """Say what became of each file. An edited one is kept for as long as its source is the same.

    If it has to change, nothing at all is written without `force`.
    """
    before = _read_record(into)
    wanted = {name: _digest(text) for name, text in files.items()}
    found = {
        name: _digest(read_text(into / name))
        for name in {**wanted, **before}
        if (into / name).exists()
    }
    edited = [name for name in found if found[name] not in (before.get(name), wanted.get(name))]
    if not force and (clashes := [name for name in edited if before.get(name) != wanted.get(name)]):
        raise UsageError(
            f"{', '.join(str(into / name) for name in clashes)} would lose your edits, so nothing "
            "was written; give --force, or another folder with --into"
        )
    into.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name in {**wanted, **found}:
        if name in edited and not force:
            outcomes[name] = "Kept your edits to"
        elif name not in wanted:
            (into / name).unlink()
            outcomes[name] = "Removed"
        elif found.get(name) != wanted[name]:
            (into / name).write_text(files[name], "utf-8", newline="\n")
            outcomes[name] = "Wrote"
    (into / _RECORD).write_text("".join(f"{wanted[name]}  {name}\n" for name in wanted), "utf-8")
    return outcomes


def _read_record(into: Path) -> dict[str, str]:
    text = read_text(into / _RECORD) if (into / _RECORD).exists() else ""
    lines = re.findall(r"^([0-9a-f]{64})  (\.?\w[\w.-]*)$", text, re.MULTILINE)
    return {name: digest for digest, name in lines}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
