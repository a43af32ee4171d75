"""`moot correction` tells the router where a request should have gone."""

import asyncio
from typing import Annotated
from urllib.parse import quote

import typer
from typer import Argument, Option

from moot.mesh.corrections import PATH, Correction, NewCorrection
from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, note, one_line, say, show_list

app = typer.Typer(help="Teach the router where requests belong.", no_args_is_help=True)


def _target(correction: Correction) -> str:
    return f"{correction.agent}/{correction.skill}" if correction.agent else "no agent"


@app.command()
def add(
    task: Annotated[
        str, Argument(metavar="[TASK_ID]", help="The task that the request became.")
    ] = "",
    text: Annotated[
        str, Option("--text", metavar="TEXT", help="The request itself, if it has no task.")
    ] = "",
    user: Annotated[
        str, Option(metavar="NAME", help="Who wrote --text, so that `moot erase` covers it.")
    ] = "",
    agent: Annotated[str, Option("--agent", "-a", metavar="NAME", help="The right agent.")] = "",
    skill: Annotated[str, Option(metavar="ID", help="The right skill.")] = "",
    none: Annotated[bool, Option("--none", help="No agent fits the request.")] = False,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Mark a request as wrongly routed, and say where requests like it belong."""
    if bool(task) == bool(text):
        raise UsageError("give either a task's id or --text")
    if none == bool(agent or skill):
        raise UsageError("give --agent or --skill, or else --none")
    asked = NewCorrection(task=task, text=text, user=user, agent=agent, skill=skill, none=none)
    made = asyncio.run(Access(state, gateway, token).request("POST", PATH, Correction, asked))
    if output is not Format.TEXT:
        emit(made, output)
        return
    say(one_line(f'Requests like "{one_line(made.text, 60)}" go to {_target(made)}.'))
    note(f"To undo this: moot correction remove {made.id}", style="dim")


@app.command("list")
def list_(
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List the corrections, newest first."""
    found = asyncio.run(Access(state, gateway, token).request("GET", PATH, list[Correction]))
    header = "ID", "MADE", "GOES TO", "REQUEST"
    show_list(found, output, header, map(_row, found), "There are no corrections.")


def _row(correction: Correction) -> tuple[str, ...]:
    target = _target(correction) + ("" if correction.applies else " (gone)")
    return correction.id, f"{correction.created.astimezone():%Y-%m-%d}", target, correction.text


@app.command()
def remove(
    id: Annotated[str, Argument(metavar="ID", help="As `moot correction list` shows it.")],
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Remove a correction. The router forgets what it learned from it."""
    path = f"{PATH}/{quote(id, safe='')}"
    removed = asyncio.run(Access(state, gateway, token).request("DELETE", path, Correction))
    say(f"Removed {removed.id}.")
