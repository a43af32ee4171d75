"""`moot status` shows which services are up and where, and their unfinished tasks."""

import asyncio
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from moot.protocol.errors import MootError, Unreachable
from moot_cli.options import DEFAULT_STATE, Format, Output, State
from moot_cli.output import emit_each, say, table
from moot_cli.state import listening
from moot_cli.supervisor import state_file
from moot_cli.supervisor.state_file import Phase, ServiceStatus

_TIMEOUT = 4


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
    counts = _unfinished(state)
    if output is not Format.TEXT:
        emit_each([asdict(row) | {"tasks": counts.get(row.name, {})} for row in rows], output)
        return
    state_file.show(rows)
    for row in rows:
        if row.problem:
            say(f"{row.name}: {row.problem}", style="red")
    lines = [
        (agent, version, phases.total(), ", ".join(f"{n} {phase}" for phase, n in phases.items()))
        for agent, versions in counts.items()
        for version, phases in versions.items()
    ]
    if lines:
        say()
        table(("AGENT", "VERSION", "UNFINISHED", "OF WHICH"), lines)


def _unfinished(state: Path) -> dict[str, dict[str, Counter[str]]]:
    """Count tasks by agent, version and phase. A service that is stuck must still be shown."""
    from moot_cli.access import Access  # These are slow to import.
    from moot_cli.operator_tasks import OperatorTasks

    counts: dict[str, dict[str, Counter[str]]] = {}
    with suppress(MootError, OSError):
        asking = OperatorTasks(Access(state)).versions()
        for row in asyncio.run(asyncio.wait_for(asking, _TIMEOUT)).counts:
            phases = counts.setdefault(row.agent, {}).setdefault(row.version, Counter())
            phases[row.phase] += row.tasks
    return counts
