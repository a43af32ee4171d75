"""`moot up` runs the gateway and every agent in moot.toml."""

import asyncio
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moot_cli.config import DEFAULT_FILE
from moot_cli.options import DEFAULT_STATE, Host, Port, State
from moot_cli.output import note, say
from moot_cli.supervisor import state_file


def up(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="[default: ./moot.toml, or else the sample mesh]"),
    ] = None,
    port: Port = None,
    host: Host = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart an agent when its files or its entry change.")
    ] = False,
    state: State = DEFAULT_STATE,
) -> None:
    """Run the gateway and every agent, each as its own process, until Ctrl-C.

    A process that dies is started again. Every call needs a token: the other commands make their
    own, and `moot token` makes one for any other client. --port and --host are the gateway's.
    """
    from moot_cli.access import Access
    from moot_cli.sign_in import welcome_link
    from moot_cli.supervisor import plan
    from moot_cli.supervisor.mesh import Mesh, supervise
    from moot_cli.supervisor.reload import Reloader

    if file is None and not DEFAULT_FILE.exists():
        note("There is no moot.toml here, so this is the sample mesh; `moot init` writes one.")
        file = plan.SAMPLE
    elif file is None or file.is_dir():
        file = (file or Path()) / DEFAULT_FILE
    make_plan = partial(plan.make, file, state, port=port, host=host)

    async def run(mesh: Mesh) -> int:
        reloader = Reloader(mesh, make_plan) if reload else None
        await mesh.start(strict=not reload)
        _welcome(mesh.rows, state, await welcome_link(Access(state)))
        await (reloader.run() if reloader else asyncio.Event().wait())
        return 0

    supervise(make_plan(), state, run, echo=True)


def _welcome(rows: list[state_file.ServiceStatus], state: Path, link: str) -> None:
    option = "" if state == DEFAULT_STATE else f" --state {shlex.quote(str(state))}"
    say()
    state_file.show(rows)
    say(f"\nThe mesh is up at {rows[0].url}. Ctrl-C stops it.", style="green")
    say(f"  Open the console: {link}")
    if len(rows) > 1:
        say(f"  See its agents:   moot agents{option}")
        say(f"  Talk to one:      moot chat -a {rows[1].name}{option}")
    say(f"  Let a client in:  moot token NAME{option}\n")
