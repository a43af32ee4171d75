"""`moot backup` copies a running SQLite store."""

from pathlib import Path
from typing import Annotated

import typer

from moot.protocol.errors import UsageError
from moot.store.connect import sqlite_path
from moot.store.sqlite import back_up
from moot_cli.options import DEFAULT_STATE, State
from moot_cli.output import say


def backup(
    target: Annotated[
        Path, typer.Argument(metavar="TO", help="A new file with --store, else a folder.")
    ],
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="sqlite:///FILE [default: all in the state folder]"),
    ] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Copy SQLite stores, each as of one moment. They may be in use meanwhile."""
    if store is None:
        stores = sorted((state / "data").glob("*.db"))
        copies = {source: target / source.name for source in stores}
        if not copies:
            raise UsageError(f"there is no store in {state}; check --state, or give --store")
    elif source := sqlite_path(store):
        copies = {source: target / source.name if target.is_dir() else target}
    else:
        raise UsageError("only sqlite:///FILE can be backed up here; for PostgreSQL use pg_dump")
    for source, copy in copies.items():
        back_up(source, copy)
        say(str(copy))
