"""`moot status` shows which services are up, and where."""

from moot.protocol.errors import Unreachable
from moot_cli.options import DEFAULT_STATE, Format, Output, State
from moot_cli.output import emit_each, say
from moot_cli.state import listening
from moot_cli.supervisor import state_file
from moot_cli.supervisor.state_file import Phase, ServiceStatus


def status(output: Output = Format.TEXT, state: State = DEFAULT_STATE) -> None:
    """Show each service that runs from this state folder. The exit code is 3 if there is none."""
    rows = state_file.read(state)
    supervised = {row.name for row in rows}
    rows += [
        ServiceStatus(name, Phase.UP, each.pid, each.url, each.grpc or "")
        for name, each in listening(state).items()
        if name not in supervised
    ]
    if not rows:
        raise Unreachable(f"nothing is running from {state}; start a mesh with `moot up`")
    if output is not Format.TEXT:
        emit_each(rows, output)
        return
    state_file.show(rows)
    for row in rows:
        if row.problem:
            say(f"{row.name}: {row.problem}", style="red")
