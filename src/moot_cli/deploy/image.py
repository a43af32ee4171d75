"""Describes a mesh's image, which is Moot's own plus the mesh's folder without its secrets."""

import json
import os
import posixpath
import re
from pathlib import Path

from moot_cli.deploy.files import HEADER
from moot_cli.deploy.stack import USER, WORKDIR, Stack

_IN_IMAGE = re.compile(r"python[\d.]*|(ba)?sh|git|curl|moot|mcp-server-git|cat|sort|wc|sed|grep|tr")
_IN_VENV = re.compile(r"(?P<venv>(?P<folder>.*/)\.?venv[^/]*)/bin/[^/]+")
_NEVER = (
    *(".moot", ".env", ".env.*", "*.env", ".envrc", "*.pem", "*.key", "*.p12", "mesh.ca"),
    *(".netrc", ".npmrc", ".pypirc", ".ssh", ".aws"),
    *(".git", ".venv*", "venv", "node_modules", "__pycache__"),
)


def files(stack: Stack, into: Path, state: Path) -> dict[str, str]:
    return {
        "Dockerfile": _dockerfile(stack),
        "Dockerfile.dockerignore": _ignored(stack, into, state),
    }


def _programs(stack: Stack) -> list[str]:
    return sorted({program for each in stack.services for program in each.needs.programs})


def _environments(stack: Stack) -> dict[str, str]:
    """Each virtual environment that a command runs from, and the requirements beside it."""
    found = filter(None, map(_IN_VENV.fullmatch, _programs(stack)))
    wanted = {each["venv"]: f"{each['folder']}requirements.txt" for each in found}
    return {venv: listed for venv, listed in wanted.items() if (stack.folder / listed).is_file()}


def _dockerfile(stack: Stack) -> str:
    steps = []
    environments = _environments(stack)
    own = "./requirements.txt"
    if (stack.folder / own).is_file() and own not in environments.values():
        steps.append(["pip", "install", "--no-cache-dir", "-r", own])
    for venv, listed in environments.items():
        steps.append(["python", "-m", "venv", venv])
        steps.append([f"{venv}/bin/pip", "install", "--no-cache-dir", "-r", listed])
    lines = [
        "ARG MOOT_IMAGE=moot",
        "FROM ${MOOT_IMAGE}",
        "# A builder too old for --link would also overlook Dockerfile.dockerignore.",
        f"COPY --link --chown={USER}:{USER} . {WORKDIR}",
    ]
    if steps:
        lines += ["USER root", *(f"RUN {json.dumps(step)}" for step in steps)]
        lines.append(f"USER {USER}:{USER}")
    return HEADER + "\n".join(lines) + "\n"


def _ignored(stack: Stack, into: Path, state: Path) -> str:
    secret = {Path(path).expanduser() for each in stack.services for path in each.needs.files}
    paths = [into.absolute(), state.absolute(), *(stack.folder / path for path in sorted(secret))]
    paths += [path.resolve() for path in paths]
    roots = (stack.folder, stack.folder.resolve())
    relative = [Path(os.path.relpath(path, root)) for path in paths for root in roots]
    exact = [
        "/" + re.sub(r"[*?\[\]\\]", r"\\\g<0>", path.as_posix())
        for path in relative
        if path.parts and path.parts[0] != ".." and ".moot" not in path.parts
    ]
    # This file stands in for the folder's own, whose exceptions must not bring a secret back.
    own = stack.folder / ".dockerignore"
    first = own.read_text("utf-8", "replace").splitlines() if own.is_file() else []
    lines = [*first, *(f"**/{each}" for each in _NEVER), *dict.fromkeys(exact)]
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
