"""Finds a state folder's stores, and shows the progress of copying them."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from moot.protocol.errors import UsageError
from moot.settings import GATEWAY
from moot.store.identity import bound_stores, read_binding
from moot.store.urls import redact
from moot_cli import config
from moot_cli.output import note
from moot_cli.state import listening

_SECONDS_BETWEEN_LINES = 2


def configured_stores(mesh: config.MeshConfig | None, store: str | None) -> dict[str, str]:
    """Return the `store` setting of each service that moot.toml names. It may be empty."""
    written = {name: mesh.settings_of(name) for name in (GATEWAY, *mesh.entries)} if mesh else {}
    return {name: config.load_settings(each, store=store).store for name, each in written.items()}


def find_stores(state: Path, store: str | None, *, but: str = "") -> dict[str, str]:
    """Return the URL of each service's store, with a password if the configuration has one.

    The state folder's word counts before the configuration's, which may already name the next
    store. That one, `but`, is passed over.
    """
    file = config.DEFAULT_FILE
    configured = configured_stores(config.read(file) if file.exists() else None, store)
    passwords = {redact(url): url for url in (*configured.values(), store) if url}
    found, but = bound_stores(state), but and redact(but)
    for name in found.keys() | configured.keys():
        binding, given = read_binding(state, name), store or configured.get(name)
        if binding is None and given and redact(given) != but:
            found[name] = redact(given)
        elif binding and binding.copied_from and found.get(name) == but:
            found[name] = binding.copied_from
    return {name: passwords.get(url, url) for name, url in sorted(found.items())}


def require_stopped(state: Path, names: Sequence[str] = ()) -> None:
    """Refuse if one of `names`, or else any service, is running from the state folder."""
    if running := [name for name in listening(state) if name in names or not names]:
        raise UsageError(f"stop what is running from {state} first: {', '.join(running)}")


@contextmanager
def for_its_owner(state: Path) -> Iterator[None]:
    """Give what root makes meanwhile in a service's private folder to that service's user."""
    began = time.time() - 1  # Files' times are coarse.
    try:
        yield
    finally:
        if sys.platform != "win32" and os.geteuid() == 0 and state.is_dir():
            _give_away(state.resolve(), began)


def _give_away(state: Path, since: float) -> None:
    owner = state.stat()
    if owner.st_uid == 0 or owner.st_mode & 0o077:
        return
    # No link is followed, since the owner could point it at a file of the system's.
    for _, folders, files, parent in os.fwalk(state):
        for name in (*folders, *files):
            with suppress(OSError):  # A container may withhold the right.
                found = os.lstat(name, dir_fd=parent)
                is_new = found.st_uid == 0 and found.st_ctime >= since
                if is_new and (name in folders or found.st_nlink == 1):
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


class ProgressLines:
    """Prints a line for each table that has rows, and more while a large one lasts."""

    def __init__(self) -> None:
        self._shown = time.monotonic()

    def __call__(self, stage: str, table: str, rows: int, is_whole: bool) -> None:
        if rows and (is_whole or time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES):
            note(f"{stage} {table}: {rows:,}{'' if is_whole else ' so far'}", style="dim")
            self._shown = time.monotonic()
