"""`moot invite` lets an agent on another host join the mesh."""

import asyncio
from typing import Annotated

from typer import Argument, Option

from moot.protocol.errors import UsageError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Gateway, State, Token, seconds
from moot_cli.output import note, say


def invite(
    name: Annotated[str, Argument(metavar="NAME", help="The name that the agent will have.")],
    hostname: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="A name for its TLS certificate, besides its own address."),
    ] = None,
    expires: Annotated[
        float | None,
        Option(parser=seconds, metavar="TIME", help="How long it may wait. [default: 15m]"),
    ] = None,
    gateway: Gateway = None,
    token: Token = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Print a token with which one agent can join from another host, once."""
    if expires is not None and not 0 < expires <= seconds("7d"):
        raise UsageError("--expires must be more than 0, and at most 7d")
    asked = {"name": name, "hosts": hostname or [], "lifetime": 900 if expires is None else expires}
    access = Access(state, gateway, token)
    made = asyncio.run(access.request("POST", "/admin/invites", dict[str, str], asked))
    say(made["invite"])
    note(f"On its host: moot serve FILE.py --join {made['url']} --invite TOKEN", style="dim")
