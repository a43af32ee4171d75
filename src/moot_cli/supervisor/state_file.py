"""Publishes the supervisor's status to other commands, with locks that show if it is alive.

The kernel drops a lock when its holders die, so unlike a pid in a file it is never out of date.
"""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

import msgspec

from moot.protocol.errors import UsageError
from moot_cli.output import table

_LEFTOVERS = 15  # Seconds to wait for the services of a supervisor that was killed.


class Phase(StrEnum):
    STARTING = "starting"
    UP = "up"
    DOWN = "down"


class ServiceStatus(msgspec.Struct):
    name: str
    state: Phase = Phase.STARTING
    pid: int | None = None
    url: str = ""
    grpc: str = ""
    restarts: int = 0
    problem: str = ""


def _path(state: Path, name: str) -> Path:
    return state / "run" / f"_{name}"  # No agent's name begins so.


@contextmanager
def claim(state: Path) -> Iterator[int]:
    """Be this folder's one supervisor. Gives a descriptor for each of its services to hold."""
    (state / "run").mkdir(mode=0o700, exist_ok=True)
    with _path(state, "up").open("a") as own, _path(state, "services").open("a") as shared:
        # `moot status` holds the lock for an instant, hence the wait.
        if not _lock(own.fileno(), fcntl.LOCK_EX, 0.3):
            raise UsageError(
                f"a mesh is already running from {state}; see `moot status`, "
                "or give this one another folder with --state"
            )
        _path(state, "roster").unlink(missing_ok=True)
        _lock(shared.fileno(), fcntl.LOCK_EX, _LEFTOVERS)
        yield shared.fileno()


def _lock(descriptor: int, kind: int, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)


def write(state: Path, rows: Sequence[ServiceStatus]) -> None:
    with suppress(OSError):  # A full disk is no reason to stop supervising.
        draft = _path(state, "draft")
        draft.write_bytes(msgspec.json.encode(rows))
        draft.replace(_path(state, "roster"))


def read(state: Path) -> list[ServiceStatus]:
    """The services of the supervisor that is running from this folder, if one is."""
    with suppress(FileNotFoundError), _path(state, "up").open() as lock:
        if not _lock(lock.fileno(), fcntl.LOCK_SH, 0):
            return msgspec.json.decode(
                _path(state, "roster").read_bytes(), type=list[ServiceStatus]
            )
    return []


def show(rows: Sequence[ServiceStatus]) -> None:
    table(
        ("SERVICE", "STATE", "PID", "RESTARTS", "URL", "GRPC"),
        ((r.name, r.state, r.pid or "", r.restarts, r.url, r.grpc) for r in rows),
    )
