"""`moot logs` shows the logs of the local mesh."""

import sys
from collections import deque
from itertools import chain
from typing import Annotated

import typer
from typer import Option

from moot.protocol.errors import UsageError
from moot.settings import unknown_name
from moot_cli.options import DEFAULT_STATE, Format, Output, State
from moot_cli.output import emit, note
from moot_cli.supervisor import log_file


def logs(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Only these agents, or `gateway`.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing new lines.")] = False,
    lines: Annotated[
        int, Option("--lines", "-n", min=0, metavar="N", help="How many earlier lines to print.")
    ] = 200,
    task: Annotated[str | None, Option(metavar="ID", help="Only lines about this task.")] = None,
    output: Output = Format.TEXT,
    state: State = DEFAULT_STATE,
) -> None:
    """Show the logs that `moot up` has kept, whether or not it is still running."""
    if not log_file.files(state)[1].exists():
        raise UsageError(f"there are no logs in {state}; run `moot up`, or give --state")

    def is_wanted(record: log_file.Record) -> bool:
        return (not names or record["service"] in names) and task in (None, record.get("task"))

    records = log_file.read(state, follow=follow)
    services: set[str] = set()
    latest: deque[log_file.Record] = deque(maxlen=lines)
    while record := next(records):
        services.add(record["service"])
        if is_wanted(record):
            latest.append(record)
    if unknown := set(names or ()) - services:
        problem = unknown_name("service", min(unknown), services)
        if not follow:
            raise UsageError(problem)
        note(f"Waiting for its first line: {problem}")  # It may be about to start.
    if output is Format.JSON and not follow:
        emit(list(latest), output)
        return
    shown = (names or services) if follow else {record["service"] for record in latest}
    width = max(map(len, shown), default=0)
    for record in chain(latest, filter(is_wanted, filter(None, records))):
        if output is Format.TEXT:
            print(log_file.render(record, width, sys.stdout), end="", flush=True)
        else:
            emit(record, Format.JSONL)
