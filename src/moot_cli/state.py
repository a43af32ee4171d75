"""Finds the services that run from a state folder."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from moot.settings import GATEWAY


class ServiceAddress(msgspec.Struct):
    """What a service writes to `run/<name>.json` while it listens."""

    pid: int
    url: str
    grpc: str | None = None
    outbound: bool = False  # It has no port, and `url` is its address at its gateway.


def address_file(state: Path, name: str) -> Path:
    return state / "run" / f"{name}.json"


def address(state: Path, name: str) -> ServiceAddress | None:
    """Where the service `name` listens, if it is running."""
    try:
        found = msgspec.json.decode(address_file(state, name).read_bytes(), type=ServiceAddress)
        # A killed service leaves its file behind, and its pid or its port may have been reused.
        _check_alive(found.pid)
        if found.outbound:
            return found if _is_locked(address_file(state, name)) else None
        place = urlsplit(found.url)
        socket.create_connection((place.hostname, place.port or 80), timeout=2).close()
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return found


def joined_elsewhere(state: Path) -> set[str]:
    """The agents here that joined a gateway whose key is elsewhere.

    No gateway key may be made in their folder: it would be taken for the one that they pinned.
    """
    # Not `key_path`, whose module would slow the start of `moot status`.
    return set() if (state / "keys" / f"{GATEWAY}.pem").exists() else joined(state)


def joined(state: Path) -> set[str]:
    return {path.stem.rpartition("-")[0] for path in (state / "joined").glob("*.json")}


def _is_locked(path: Path) -> bool:
    import fcntl

    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _check_alive(pid: int) -> None:
    if sys.platform != "win32":  # There, this probe would be a signal.
        os.kill(pid, 0)
    with suppress(FileNotFoundError):  # In a container, often nothing reaps the dead.
        if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):
            raise ProcessLookupError


def listening(state: Path) -> dict[str, ServiceAddress]:
    """Each running service that was started from this state folder, by name."""
    names = sorted(path.stem for path in (state / "run").glob("*.json"))
    return {name: found for name in names if (found := address(state, name))}
