"""`moot store` moves a mesh to another store, or lets it start afresh."""

import asyncio
from collections import defaultdict
from contextlib import aclosing
from typing import Annotated

import typer

from moot._utils.state_folder import prepare
from moot.protocol.errors import UsageError
from moot.store import revocations
from moot.store.connect import connect
from moot.store.copying.transfer import Source, copy_stores
from moot.store.files import ownership
from moot.store.identity import bind, unbind
from moot.store.urls import NoStore, redact
from moot_cli.options import DEFAULT_STATE, State
from moot_cli.output import say
from moot_cli.stores import ProgressLines, find_stores, for_its_owner, require_stopped

app = typer.Typer(help="Move a stopped mesh to another store, or start afresh.")
Current = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="The present store, if it needs a password."),
]


@app.command()
def copy(
    to: Annotated[
        str, typer.Option(metavar="URL", help="An empty store: sqlite:///FILE or postgresql://…")
    ],
    store: Current = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Copy all of a stopped mesh's data into one store, and verify it.

    The present stores are left as they are. After an interruption, run it again.
    """
    target = redact(to)
    require_stopped(state)
    stores, users = find_stores(state, store, but=to), defaultdict[str, list[str]](list)
    for name, url in stores.items():
        users[url].append(name)
    if store and redact(store) not in (target, *map(redact, users)):
        if users:
            raise UsageError(f"no service of {state} uses {redact(store)}; check --state")
        users[store] = []
    if not users:
        raise UsageError(f"there is no store in {state}; check --state, or give --store")
    sources = [Source(*each) for each in users.items()]
    try:
        with for_its_owner(state):
            copied = asyncio.run(copy_stores(sources, to, ProgressLines()))
    except NoStore as error:
        raise UsageError(f"{error}; `moot store forget NAME` leaves a service out") from None
    prepare(state)
    for name, url in stores.items():
        asyncio.run(revocations.rescue(url, state, name))
        bind(state, name, copied.serial, to, copied_from=redact(url))
    say(f"{target} holds all {sum(copied.rows.values()):,} rows, and they have been verified.")
    say("Give its URL as `store` in moot.toml's [settings], or as MOOT_STORE.")


@app.command()
def take_over(store: Current = None, state: State = DEFAULT_STATE) -> None:
    """Let a copied or moved store remove its files from a named folder or bucket.

    Run it only once the original is out of use for good. The mesh may be running.
    """
    urls = {store} if store else set(find_stores(state, None).values())
    if not urls:
        raise UsageError(f"there is no store in {state}; check --state, or give --store")
    with for_its_owner(state):
        for url in sorted(urls):
            done = "has taken its files over" if asyncio.run(_take_over(url)) else "needs no change"
            say(f"{redact(url)} {done}")


async def _take_over(url: str) -> bool:
    # Opening it to write would create a store that is missing, and migrate an older one.
    async with aclosing(await connect(url, read_only=True)) as database:
        if not await ownership.is_copy(database):
            return False
    async with aclosing(await connect(url)) as database:
        await ownership.take_over(database)
    return True


@app.command()
def forget(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="[default: every service]")
    ] = None,
    store: Current = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Let services start on another store, without their tasks and API keys.

    What has been revoked stays revoked, and no store is deleted.
    """
    stores = find_stores(state, store)
    if unknown := set(names or ()) - stores.keys():
        raise UsageError(f"{state} knows no store of {min(unknown)}; check the name and --state")
    if not stores:
        raise UsageError(f"{state} knows no store; check --state")
    require_stopped(state, names or ())
    prepare(state)
    for name in names or stores:
        asyncio.run(revocations.rescue(stores[name], state, name))
        unbind(state, name)
        say(f"{name} may start on any store; no data has been deleted")
