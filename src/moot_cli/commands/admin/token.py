"""`moot token` prints a bearer token for a caller."""

from typing import Annotated

import typer

from moot._utils.state_folder import prepare
from moot.protocol.errors import UsageError
from moot.settings import GATEWAY
from moot.trust.keys import key_path
from moot.trust.tokens import MESH, issue
from moot_cli.options import DEFAULT_STATE, AsOperator, Scopes, State, check_life, seconds
from moot_cli.output import note, say
from moot_cli.state import joined_elsewhere


def token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who the caller is.")],
    scope: Scopes = None,
    operator: AsOperator = False,
    metrics: Annotated[
        bool, typer.Option("--metrics", help="Let it read /metrics, and call nothing.")
    ] = False,
    audience: Annotated[
        str | None,
        typer.Option("--audience", metavar="AGENT", help="Make it for direct calls to one agent."),
    ] = None,
    expires: Annotated[
        float | None,
        typer.Option(parser=seconds, metavar="TIME", help="How long it lasts. [default: 30d]"),
    ] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Print a bearer token for a caller, and nothing else. The mesh need not be running."""
    check_life(expires)
    if joined_elsewhere(state):
        raise UsageError(
            f"{state} is the folder of an agent that joined a gateway; run this on that gateway's "
            "host, or give --state (to start a mesh here, first run `moot keys new gateway`)"
        )
    is_new = not key_path(state, GATEWAY).exists()
    prepare(state)
    lifetime = expires or seconds("30d")
    say(
        issue(
            state,
            name,
            operator=operator,
            only=scope or (),
            metrics=metrics,
            audience=audience or MESH,
            lifetime=lifetime,
        )
    )
    if is_new:
        note(f"No mesh has run from {state} yet; the token is for the one that will.", style="dim")
