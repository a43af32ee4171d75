"""Ties each service of a state folder to its store.

A store has a serial, and `stores/NAME.json` in the state folder holds the one that NAME last ran
on. A copy gets a new serial and lists those of its sources, so that a service may follow its data
from a source to the copy, but not back.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from moot._utils.periodic import PeriodicTask, background
from moot.protocol.codec import dumps
from moot.protocol.errors import Unavailable, UsageError
from moot.protocol.types import new_id
from moot.settings import GATEWAY, Settings, read_text
from moot.store import revocations
from moot.store.connect import connect
from moot.store.database import Database
from moot.store.documents import Documents, store_id
from moot.store.urls import NoStore, redact
from moot.telemetry import log
from moot.trust.keys import write_private

SPACE, SERIAL = "store", "serial"
_SAVE_EVERY = 0.5


class Serial(msgspec.Struct):
    """Tells a store from every other, its copies included."""

    id: str = ""
    sources: list[str] = []  # The serials of the stores whose data was copied into this one.
    adopted: bool = False  # The data is older than its first serial.


class Binding(msgspec.Struct, omit_defaults=True):
    """What a state folder knows of one service's store. It holds no password."""

    serial: str = ""  # If this is empty, the next start takes the store that it is given.
    url: str = ""  # This is empty for the default store, which moves with the folder.
    copied_from: str = ""


class OtherStore(UsageError):
    """A service was given a store other than the one that it has run on."""

    def __init__(self, detail: str, advice: str) -> None:
        super().__init__(f"{detail}; {advice}")
        self.detail, self.advice = detail, advice


@asynccontextmanager
async def open_store(settings: Settings, name: str) -> AsyncIterator[Database]:
    """Open the store of the service `name`, and keep its revocations in the state folder too.

    Raises:
        OtherStore: The state folder knows another store. Nothing has been created or changed.
        UsageError: The store cannot be opened.
    """
    state, url = settings.folder, settings.store_url(name)
    found, known = await check_binding(state, name, url), read_binding(state, name)
    async with aclosing(await connect(url)) as database:
        serials = Documents(database, SPACE, Serial)
        serial = await serials.setdefault(SERIAL, Serial(new_id(), adopted=found is not None))
        try:
            if settings.store and not (known and known.serial):
                await revocations.rescue(default_url(state, name), state, name)
            bind(state, name, serial.id, url, known.copied_from if known else "")
        except UsageError as error:
            log.warning("a change of store would go unnoticed: %s", error)
        await revocations.restore(database, state, name)
        save = partial(revocations.save, database, state, name)
        # An agent in a mesh has no revocations of its own: it is sent the gateway's.
        is_member = settings.join and name != GATEWAY
        async with background(*([] if is_member else [PeriodicTask(save, _SAVE_EVERY)()])):
            yield database
        with suppress(Unavailable):
            if database.healthy and not is_member:
                await save()


async def check_binding(state: Path, name: str, url: str) -> Serial | None:
    """Check, by reading alone, that `name` may start on `url`.

    Returns:
        The store's serial, or None if there is no store yet.

    Raises:
        OtherStore: It may not.
        UsageError: The store cannot be opened.
    """
    # The binding is read first, since a replica that starts meanwhile writes it last.
    known, own = read_binding(state, name), bound_stores(state).get(name)
    found = await _read_serial(url)
    if own is None:
        return found
    here = redact(url)
    if known is None:
        # The folder is older than bindings, and its default store may have been left long ago.
        if own == here or (found and found.adopted):
            return found
    elif found and known.serial in (found.id, *found.sources):
        return found
    afresh = f"run `moot store forget {name}` to start afresh, which keeps only revocations"
    if own == here:
        detail = f"the store that {name} has run on is gone from {here}"
        advice = "bring it back with `moot restore` or `moot store copy --to URL`"
        raise OtherStore(detail, f"{advice}, or {afresh}")
    detail = f"the tasks and keys of {name} are in {own}, not in {here}"
    advice = "set `store` or MOOT_STORE to that, move them with `moot store copy --to URL`"
    raise OtherStore(detail, f"{advice}, or {afresh}")


async def _read_serial(url: str) -> Serial | None:
    try:
        async with aclosing(await connect(url, read_only=True)) as database:
            stored = await Documents(database, SPACE, Serial).get(SERIAL)
    except NoStore:
        return None
    return stored.value if stored else Serial(adopted=True)


async def service_store_id(database: Database, name: str) -> str:
    """Return the id by which others know the store of `name`.

    Routes and records hold it, so it stays the same when several stores are copied into one.
    """
    own = await Documents(database, SPACE, str).get(f"id/{name}")
    return own.value if own else await store_id(database)


def default_url(state: Path, name: str) -> str:
    return redact(Settings(state=str(state)).store_url(name))


def bound_stores(state: Path) -> dict[str, str]:
    """Return the redacted URL of each service's store, as far as the state folder knows."""
    files = [*(state / "data").glob("*.db"), *(state / "stores").glob("*.json")]
    bindings = {name: read_binding(state, name) for name in sorted({each.stem for each in files})}
    given = {each.url for each in bindings.values() if each}
    return {
        name: (known and known.url) or default_url(state, name)
        for name, known in bindings.items()
        # A file in `data/` that a binding names is no service's default store.
        if (known.serial if known else default_url(state, name) not in given)
    }


def read_binding(state: Path, name: str) -> Binding | None:
    path = _path(state, name)
    try:
        return msgspec.json.decode(read_text(path), type=Binding) if path.exists() else None
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged ({error}); delete it") from None


def bind(state: Path, name: str, serial: str, url: str, copied_from: str = "") -> None:
    """Record that the store of `name` is the one at `url`."""
    url = redact(url)
    binding = Binding(serial, "" if url == default_url(state, name) else url, copied_from)
    if binding != read_binding(state, name):
        write_private(_path(state, name), dumps(binding))


def unbind(state: Path, name: str) -> None:
    """Let the next start of `name` take any store."""
    write_private(_path(state, name), dumps(Binding()))


def _path(state: Path, name: str) -> Path:
    return state / "stores" / f"{name}.json"
