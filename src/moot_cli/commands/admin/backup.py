"""`moot backup` copies running SQLite stores, and `moot restore` brings the copies back."""

import asyncio
import re
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from moot._utils.state_folder import prepare
from moot.protocol.errors import A2AError, UsageError
from moot.store import revocations
from moot.store.backends.sqlite import back_up
from moot.store.copying.files import back_up_files, move_files_aside, named_places
from moot.store.copying.transfer import Source, copy_stores
from moot.store.identity import bind, bound_stores, default_url
from moot.store.urls import redact, sqlite_path
from moot_cli.options import DEFAULT_STATE, State
from moot_cli.output import note, say
from moot_cli.stores import ProgressLines, for_its_owner, require_stopped

_ONLY_SQLITE = "only sqlite:///FILE can be backed up here; for PostgreSQL use pg_dump"


def backup(
    to: Annotated[
        str, typer.Argument(metavar="TO", help="A new file with --store, else a folder.")
    ],
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="sqlite:///FILE [default: all of the state folder's]"),
    ] = None,
    state: State = DEFAULT_STATE,
) -> None:
    """Copy SQLite stores and their files, each as of one moment. They may be in use meanwhile."""
    target = _path(to, "TO", "`moot store copy --to URL` moves a mesh to another store")
    urls = sorted({store} if store else set(bound_stores(state).values()))
    if not urls:
        raise UsageError(f"there is no store in {state}; check --state, or give --store")
    if not (sources := [path for url in urls if (path := sqlite_path(url))]):
        raise UsageError(_ONLY_SQLITE)
    for url in urls:
        if not sqlite_path(url):
            note(f"{url} is left out: {_ONLY_SQLITE}", style="yellow")
    # A store that is gone is refused last, so that it does not cost the others their backup.
    for source in sorted(sources, key=lambda path: not path.exists()):
        if not (store or source.exists()):
            raise UsageError(
                f"{source} is gone; if its service is too, run `moot store forget NAME`"
            )
        copy = target if store and not target.is_dir() else target / source.name
        back_up(source, copy)
        try:
            kept, lost = asyncio.run(back_up_files(source, copy))
        except BaseException:
            copy.unlink()  # It must not pass for a whole backup.
            raise
        say(str(copy))
        if kept:
            note(f"files of {source.name}: {kept:,}, in {copy.parent / 'moot-files'}", style="dim")
        if lost:
            note(f"files of {source.name} that were gone already: {lost:,}", style="yellow")


def restore(
    origin: Annotated[
        str, typer.Argument(metavar="FROM", help="A folder or a file that `moot backup` wrote.")
    ],
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="One store for it all. [default: each where it was]"),
    ] = None,
    state: State = DEFAULT_STATE,
    trial: Annotated[
        bool | None,
        typer.Option(
            "--trial/--take-over",
            help="Whether the mesh that was backed up goes on, and keeps its folder or bucket of "
            "files, or this one replaces it.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Bring a backup back into a stopped mesh, and verify it.

    A SQLite store that is replaced is set aside, and a PostgreSQL one must be empty. What has been
    revoked since the backup stays revoked.
    """
    path = _path(origin, "FROM", "a backup of PostgreSQL comes back with pg_restore")
    files = sorted(path.glob("*.db")) if path.is_dir() else [path]
    if not (files and path.exists()):
        raise UsageError(f"there is no backup in {path}")
    require_stopped(state)
    known = bound_stores(state)
    plan = _plan(files, store, state, known, is_renamed=not path.is_dir())
    if trial is None:
        _refuse_named_places([*files, *filter(None, map(sqlite_path, plan))])
    prepare(state)
    for name, url in known.items():
        asyncio.run(revocations.rescue(url, state, name))
    with for_its_owner(state), ExitStack() as stack:
        # Nothing is replaced until every file has proved sound.
        drafts = {url: _draft(stack, url) for url in plan}
        serials = {
            url: asyncio.run(
                copy_stores(
                    sources,
                    drafts[url],
                    ProgressLines(),
                    are_backups=True,
                    is_trial=bool(trial),
                    final_url=url,
                )
            )
            for url, sources in plan.items()
        }
        folder_in, replaced = cache(_new_folder), dict[Path, Path]()
        for url, sources in plan.items():
            if (place := sqlite_path(url)) and (draft := sqlite_path(drafts[url])):
                # The write-ahead log goes with its store, since it would damage the next one.
                for part in (Path(f"{place}{end}") for end in ("", "-wal", "-shm", "-journal")):
                    if part.exists():
                        part.rename(folder_in(place.parent) / part.name)
                        replaced[place] = folder_in(place.parent) / place.name
                draft.rename(place)
            names = {name for each in sources for name in each.names}
            for name, was in known.items():
                if name in names or was == redact(url):
                    bind(state, name, serials[url].serial, url)
            say(f"restored {redact(url)}")
    for place, aside in replaced.items():
        try:
            with for_its_owner(state):
                asyncio.run(move_files_aside(aside, place, is_trial=bool(trial)))
        except (UsageError, A2AError) as error:  # It may have been replaced for being damaged.
            note(f"files added to {place.name} since the backup stay: {error}", style="yellow")
    if not (state / "keys").exists():
        note(f"{state} has no keys; put your copy of them back before you start", style="yellow")


def _refuse_named_places(stores: list[Path]) -> None:
    """Only the operator knows whether the mesh that was backed up still needs its files."""
    places = set[str]()
    for store in stores:
        with suppress(UsageError):  # One that cannot be read has no files to remove either.
            places |= asyncio.run(named_places(store))
    if places:
        raise UsageError(
            f"the mesh that was backed up may still use its files in {', '.join(sorted(places))}; "
            "give --take-over if this one replaces it, or --trial to leave them alone"
        )


def _path(text: str, argument: str, advice: str) -> Path:
    if re.match(r"[A-Za-z][\w+.-]+:/", text):  # The URL is not quoted, as it may hold a password.
        raise UsageError(f"{argument} must be a file or a folder, not a URL; {advice}")
    return Path(text).expanduser()


def _plan(
    files: list[Path], store: str | None, state: Path, known: dict[str, str], *, is_renamed: bool
) -> dict[str, list[Source]]:
    """Return the files that go into each store. `moot backup` names a file after its store."""
    plan = defaultdict[str, list[Source]](list)
    for file in files:
        names = [n for n, url in known.items() if (p := sqlite_path(url)) and p.name == file.name]
        if is_renamed and known and not (store or names or file.stem in known):
            raise UsageError(f"no store of {state} is called {file.name}; give its URL as --store")
        url = store or (known[names[0]] if names else default_url(state, file.stem))
        source = f"sqlite:///{file}"
        if redact(source) == redact(url):
            raise UsageError(f"{file} is the store itself, not a backup of it")
        plan[url].append(Source(source, names or [file.stem]))
    return plan


def _draft(stack: ExitStack, url: str) -> str:
    """Return where to build the store `url`. A file is built beside its place."""
    if not (place := sqlite_path(url)):
        return url
    try:
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=place.parent, prefix="."))
    except OSError as error:
        raise UsageError(f"cannot write to {place.parent}: {error.strerror}") from None
    return f"sqlite:///{folder}/{place.name}"


def _new_folder(parent: Path) -> Path:
    """Make the folder for the stores in `parent` that are replaced."""
    folder = Path(tempfile.mkdtemp(dir=parent, prefix=time.strftime("replaced-%Y%m%d-%H%M%S-")))
    note(f"what was there is kept in {folder}")
    return folder
