"""`moot demo` runs the sample mesh on the current folder, and then stops it."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from moot_cli.exits import Exit
from moot_cli.output import note

_REQUEST = "Brief me on this repository."


def demo(
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep keys, tasks and logs here. [default: keep nothing]"),
    ] = None,
) -> None:
    """Start the sample mesh, have it write a briefing on the current folder, and stop.

    It needs no API key, no model and no network.
    """
    from moot_cli.access import Access
    from moot_cli.supervisor import plan
    from moot_cli.supervisor.mesh import Mesh, supervise
    from moot_cli.view import View

    # The demo stands apart from any mesh that the user's variables describe.
    for name in [name for name in os.environ if name.startswith("MOOT_")]:
        del os.environ[name]
    os.environ["MOOT_SEARCH_MODEL"] = "none"

    async def brief(mesh: Mesh) -> int:
        await mesh.start()
        for row in mesh.rows:
            note(f"  {row.name:10} {row.problem or row.url}", style="dim")
        note(f'\n$ moot send -a briefing "{_REQUEST}"', style="bold")
        access = Access(mesh.state)
        view = View(access, "briefing")
        async with view.within(120), access.connect("briefing") as client:
            async for event in client.stream(_REQUEST):
                view.add(event)
        return view.finish()

    with ExitStack() as stack:
        state = state or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moot-")))
        sample = plan.make(plan.SAMPLE, state, port=0)
        note(f"Starting a gateway and {len(sample.agents)} agents, each its own process.")
        code = supervise(sample, state, brief, echo=False)
    if code == Exit.DONE:
        note("\nThe mesh has stopped. `moot up` keeps it running; `moot init` starts your own.")
    raise typer.Exit(Exit.INTERRUPTED if code is None else code)
