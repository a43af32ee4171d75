"""`moot register` adds another vendor's agent to the mesh."""

import asyncio
from typing import Annotated, Any
from urllib.parse import quote

import typer

from moot import settings
from moot.client.cards import check_url
from moot.client.secrets import Outbound
from moot.client.user_oauth import UserOAuth
from moot.protocol.errors import BadCard, InvalidParams, UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, note, say, show_list

_PATH = "/registry/foreign"


def register(
    url: Annotated[
        str, typer.Argument(metavar="CARD_URL", help="The agent's card, or its base URL.")
    ] = "",
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Its name here. [default: its card's]")
    ] = "",
    allow_unsigned: Annotated[
        bool,
        typer.Option("--allow-unsigned", help="List it as unverified if no trusted key signed it."),
    ] = False,
    credential: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="What the gateway calls it with, as in 'token=${VAR}' or "
            "'headers.X-Api-Key=${file:PATH}'. The gateway looks the secret up.",
        ),
    ] = None,
    oauth: Annotated[
        list[str] | None,
        typer.Option(
            metavar="true|KEY=VALUE",
            help="Call it with each user's own OAuth grant. The keys are those of an oauth table.",
        ),
    ] = None,
    remove: Annotated[
        str,
        typer.Option(
            "--remove", metavar="NAME", help="Remove this agent instead, or a stopped one of yours."
        ),
    ] = "",
    show: Annotated[
        bool, typer.Option("--list", help="Show these agents instead, and what ails them.")
    ] = False,
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Add another vendor's agent to the mesh. The gateway then polls it and fronts it."""
    if bool(url) + bool(remove) + show != 1:
        raise UsageError("give one of a card's URL, --remove NAME and --list")
    access = Access(state, gateway, token)
    if show:
        _show(asyncio.run(_ask(access, "GET", _PATH)), output)
    elif remove:
        asyncio.run(_ask(access, "DELETE", f"{_PATH}/{quote(remove, safe='')}"))
        note(f"Removed {remove}.")
    else:
        asked = {"url": str(check_url(url)), "name": name, "allow_unsigned": allow_unsigned}
        body = {**asked, "credentials": _credentials(credential) if credential else None}
        body |= {"oauth": _oauth(oauth)} if oauth else {}
        _report(asyncio.run(_ask(access, "POST", _PATH, body)), output)


def _credentials(pairs: list[str]) -> Outbound:
    written: dict[str, Any] = {"headers": {}}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (equals and value):  # The pair may be a secret, so it is not shown.
            raise UsageError("--credential takes KEY=VALUE in single quotes, like 'token=${VAR}'")
        if key.startswith("headers."):
            written["headers"][key.removeprefix("headers.")] = value
        elif key != "headers":
            written[key] = value.split() if key == "scopes" else value
        else:
            raise UsageError("--credential: name the header, as in 'headers.X-Api-Key=${VAR}'")
    return settings.read_table(written, Outbound, "--credential")


def _oauth(pairs: list[str]) -> UserOAuth:
    written: dict[str, Any] = {"params": {}}
    for key, equals, value in (pair.partition("=") for pair in pairs if pair != "true"):
        if not (equals and value) or key == "params":
            raise UsageError("--oauth takes true, or KEY=VALUE, like 'scopes=read write'")
        if key.startswith("params."):
            written["params"][key.removeprefix("params.")] = value
        elif (key, value) == ("resource", "false"):
            written[key] = False
        else:
            written[key] = value.split() if key == "scopes" else value
    return settings.read_table(written, UserOAuth, "--oauth")


async def _ask(access: Access, method: str, path: str, body: Any = None) -> Any:
    try:
        return await access.request(method, path, object, body)
    except InvalidParams as error:
        raise (BadCard if error.field == "card" else UsageError)(str(error)) from None


def _report(added: dict[str, Any], output: Format) -> None:
    for warning in added["warnings"]:
        note(f"warning: {warning}", style="yellow")
    if output is Format.TEXT:
        trust = "verified" if added["verified"] else "unverified"
        say(f"Registered {added['name']} ({trust}) at {added['url']}")
    else:
        emit(added, output)


def _show(rows: list[dict[str, Any]], output: Format) -> None:
    cells = ((row["name"], _standing(row), row["source"], row["problem"]) for row in rows)
    header = "AGENT", "STATE", "SOURCE", "PROBLEM"
    show_list(rows, output, header, cells, "No agent of another vendor is registered.")


def _standing(row: dict[str, Any]) -> str:
    return "down" if not row["listed"] else "verified" if row["verified"] else "unverified"
