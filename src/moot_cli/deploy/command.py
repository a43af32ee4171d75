"""`moot deploy` writes Compose or Kubernetes files for a moot.toml."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moot.protocol.errors import UsageError
from moot_cli.config import DEFAULT_FILE
from moot_cli.deploy import compose, kubernetes, secrets
from moot_cli.deploy import files as deploy_files
from moot_cli.deploy import image as deploy_image
from moot_cli.deploy import stack as deploy_stack
from moot_cli.options import DEFAULT_STATE, State
from moot_cli.output import note, say

_GITIGNORE = f"{secrets.FOLDER}/\n.env\n"


class Platform(StrEnum):
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"


def deploy(
    platform: Annotated[Platform, Argument(metavar="compose|kubernetes")],
    file: Annotated[Path, Argument(metavar="FILE", help="The mesh to deploy.")] = DEFAULT_FILE,
    into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to write. [default: deploy/PLATFORM, beside FILE]"),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The project or namespace. [default: moot-FOLDER]"),
    ] = None,
    image: Annotated[
        str | None, Option(metavar="NAME:TAG", help="The mesh's image. [default: NAME:dev]")
    ] = None,
    public_url: Annotated[
        str | None,
        Option(metavar="URL", help="Where callers reach the gateway. [default: on localhost]"),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Overwrite files that you have edited. Keys are still kept.")
    ] = False,
    state: State = DEFAULT_STATE,
) -> None:
    """Write the files that run a mesh in containers, with a key and a database for each service.

    Run it again after each change to FILE. Keys and passwords go to .moot in DIR, which git and
    the image leave out. The local mesh's keys, in --state, are not used.
    """
    file = file / DEFAULT_FILE if file.is_dir() else file
    into = into or file.parent / "deploy" / platform
    stack = deploy_stack.read(file, name=name or "", image=image or "", public_url=public_url or "")
    if into.resolve() in (stack.folder.resolve(), *stack.folder.resolve().parents):
        raise UsageError(f"--into must be a folder of its own, and {into} holds the mesh")
    writer = compose if platform is Platform.COMPOSE else kubernetes
    files = {**writer.files(stack, into), **deploy_image.files(stack, into, state)}
    outcomes = deploy_files.write(into, {**files, ".gitignore": _GITIGNORE}, force=force)
    for written, outcome in outcomes.items():
        say(f"{outcome} {into / written}")
    if new := secrets.make(stack, into):
        say(f"Made keys for {', '.join(new)} in {into / secrets.FOLDER}; back that folder up")
    elif not outcomes:
        say(f"{into} is up to date")

    remarks = [remark for service in stack.services for remark in service.needs.remarks]
    remarks += [*deploy_image.remarks(stack), *secrets.remarks(stack, into)]
    for remark in dict.fromkeys([*remarks, *writer.finish(stack, into)]):
        note(f"Note: {remark}", style="yellow")
    say("\nOnce, in Moot's checkout:\n  docker build -f deploy/Dockerfile -t moot .\nThen, here:")
    for step in writer.next_steps(stack, into):
        say(f"  {step}")
