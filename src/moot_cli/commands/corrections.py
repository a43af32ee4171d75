"""`moot correction` tells the router where a request should have gone."""

import asyncio
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import typer
from typer import Argument, Option

from moot.mesh.corrections import PATH, Correction, NewCorrection
from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, emit_each, note, one_line, say, table

T = TypeVar("T")

app = typer.Typer(help="Teach the router where requests belong.", no_args_is_help=True)


def _ask(access: Access, method: str, path: str, kind: type[T], body: Any = None) -> T:
    async def ask() -> T:
        async with access.registry() as registry:
            return await registry.request(method, path, kind, body)

    return asyncio.run(ask())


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
    made = _ask(Access(state, gateway, token), "POST", PATH, Correction, asked)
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
    found = _ask(Access(state, gateway, token), "GET", PATH, list[Correction])
    if output is not Format.TEXT:
        emit_each(found, output)
    elif not found:
        note("There are no corrections.")
    else:
        rows = (
            (
                each.id,
                f"{each.created.astimezone():%Y-%m-%d}",
                _target(each) + ("" if each.applies else " (gone)"),
                each.text,
            )
            for each in found
        )
        table(("ID", "MADE", "GOES TO", "REQUEST"), rows)


@app.command()
def remove(
    id: Annotated[str, Argument(metavar="ID", help="As `moot correction list` shows it.")],
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Remove a correction. The router forgets what it learned from it."""
    path = f"{PATH}/{quote(id, safe='')}"
    say(f"Removed {_ask(Access(state, gateway, token), 'DELETE', path, Correction).id}.")
