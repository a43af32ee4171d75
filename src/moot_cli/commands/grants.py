"""`moot grants` lists and revokes the OAuth grants that users have given to agents."""

import asyncio
from typing import Annotated

import typer

from moot.mesh.grants import GrantInfo, Revocation
from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Format, Gateway, Output, State, Token
from moot_cli.output import emit, note, show_list


def grants(
    everyone: Annotated[
        bool, typer.Option("--all", help="List every user's. This is for operators.")
    ] = False,
    revoke: Annotated[
        str, typer.Option("--revoke", metavar="ID", help="Revoke this grant, at its issuer too.")
    ] = "",
    gateway: Gateway = None,
    token: Token = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """List where agents may act as you, or revoke one such grant."""
    access = Access(state, gateway, token)
    if not revoke:
        path = "/grants?all=true" if everyone else "/grants"
        found = asyncio.run(access.request("GET", path, list[GrantInfo]))
        header = "ID", "USER", "AGENT", "SERVER", "SCOPES", "GRANTED"
        show_list(found, output, header, map(_row, found), "No grants.")
        return
    if not (revoke.isascii() and revoke.isalnum()):
        raise UsageError("--revoke takes an ID that `moot grants` lists")
    done = asyncio.run(access.request("DELETE", f"/grants/{revoke}", Revocation))
    if output is not Format.TEXT:
        emit(done, output)
    elif done.at_issuer:
        note("Revoked, at its issuer too.")
    else:
        note("Revoked here, but its issuer did not confirm; revoke it there too.", style="yellow")


def _row(grant: GrantInfo) -> tuple[str, ...]:
    when = f"{grant.granted.astimezone():%Y-%m-%d %H:%M}{' (expired)' if grant.expired else ''}"
    return grant.id, grant.user, grant.agent, grant.server, " ".join(grant.scopes), when
