"""Describes a mesh's image, which is Moot's own plus the mesh's folder without its secrets."""

import json
import os
import posixpath
import re
from pathlib import Path

from moot.settings import Settings
from moot_cli.deploy import left_out
from moot_cli.deploy.files import HEADER
from moot_cli.deploy.models import used_by
from moot_cli.deploy.stack import USER, WORKDIR, Stack

_IN_IMAGE = re.compile(r"python[\d.]*|(ba)?sh|git|curl|moot|mcp-server-git|cat|sort|wc|sed|grep|tr")
_ON_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_IN_VENV = re.compile(r"(?P<venv>(?P<folder>.*/)\.?venv[^/]*)/bin/[^/]+")


def files(stack: Stack, into: Path, state: Path) -> dict[str, str]:
    private = _private(stack, into, state)
    return {
        "Dockerfile": _dockerfile(stack, private),
        "Dockerfile.dockerignore": _ignored(stack, private),
    }


def _programs(stack: Stack) -> list[str]:
    return sorted({program for each in stack.services for program in each.needs.programs})


def _environments(stack: Stack) -> dict[str, str]:
    """Each virtual environment that a command runs from, and the requirements beside it."""
    found = filter(None, map(_IN_VENV.fullmatch, _programs(stack)))
    wanted = {each["venv"]: f"{each['folder']}requirements.txt" for each in found}
    return {venv: listed for venv, listed in wanted.items() if (stack.folder / listed).is_file()}


def _models(stack: Stack) -> list[str]:
    """The search models that the mesh names, apart from those that Moot's image has."""
    named = {name for each in stack.services for name in used_by(each.settings)}
    named -= used_by(Settings())
    return sorted(
        name for name in named if _ON_HUB.fullmatch(name) and not (stack.folder / name).is_dir()
    )


def _run_module(name: str, arguments: list[str]) -> list[str]:
    # With -I, no file of the mesh can stand in for a module.
    return ["python", "-I", "-m", f"moot_cli.deploy.{name}", *arguments]


def _dockerfile(stack: Stack, private: list[str]) -> str:
    steps = []
    environments = _environments(stack)
    own = "./requirements.txt"
    if (stack.folder / own).is_file() and own not in environments.values():
        steps.append(["pip", "install", "--no-cache-dir", "-r", own])
    for venv, listed in environments.items():
        steps.append(["python", "-m", "venv", venv])
        steps.append([f"{venv}/bin/pip", "install", "--no-cache-dir", "-r", listed])
    if models := _models(stack):
        steps.append(_run_module("models", models))
    lines = [
        "ARG MOOT_IMAGE=moot",
        "FROM ${MOOT_IMAGE}",
        f"COPY --chown={USER}:{USER} . {WORKDIR}",
        "# This stops a builder that overlooks Dockerfile.dockerignore, and so has copied secrets.",
        f"RUN {json.dumps(_run_module('left_out', private))}",
    ]
    if steps:
        lines += ["USER root", *(f"RUN {json.dumps(step)}" for step in steps)]
        lines.append(f"USER {USER}:{USER}")
    return HEADER + "\n".join(lines) + "\n"


def _private(stack: Stack, into: Path, state: Path) -> list[str]:
    """The paths in the mesh's folder that hold secrets, though their names do not say so."""
    secret = {Path(path).expanduser() for each in stack.services for path in each.needs.files}
    paths = [into.absolute(), state.absolute(), *(stack.folder / path for path in sorted(secret))]
    paths += [path.resolve() for path in paths]
    roots = (stack.folder, stack.folder.resolve())
    relative = [Path(os.path.relpath(path, root)) for path in paths for root in roots]
    inside = (path for path in relative if path.parts and path.parts[0] != "..")
    return list(dict.fromkeys(path.as_posix() for path in inside if ".moot" not in path.parts))


def _ignored(stack: Stack, private: list[str]) -> str:
    exact = ["/" + re.sub(r"[*?\[\]\\]", r"\\\g<0>", path) for path in private]
    # This file stands in for the folder's own, whose exceptions must not bring a secret back.
    own = stack.folder / ".dockerignore"
    first = own.read_text("utf-8", "replace").splitlines() if own.is_file() else []
    lines = [*first, *(f"**/{each}" for each in left_out.NAMES), *exact]
    return HEADER + "\n".join(lines) + "\n"


def remarks(stack: Stack) -> list[str]:
    built = _environments(stack)

    def is_there(program: str) -> bool:
        if found := _IN_VENV.fullmatch(program):
            return found["venv"] in built
        if "/" in program:
            return (stack.folder / program).is_file() and "node_modules" not in program
        return bool(_IN_IMAGE.fullmatch(program))

    lacking = [
        f"the image may lack {posixpath.normpath(program)}; "
        "install it in requirements.txt or the Dockerfile"
        for program in _programs(stack)
        if not is_there(program)
    ]
    return lacking + [
        f"{each.name} will find no git repository, since .git stays out of the image; "
        f"mount one that user {USER} owns"
        for each in stack.services
        if each.needs.programs & {"git", "mcp-server-git"}
    ]
