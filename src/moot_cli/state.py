"""What the command keeps in the state folder."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from moot.protocol.errors import UsageError


class Address(msgspec.Struct):
    """What a service writes to `run/<name>.json` while it listens."""

    pid: int
    url: str
    grpc: str | None = None


def prepare(state: Path) -> None:
    """Make the state folder. It holds private keys, so a new one is hidden from git."""
    try:
        with suppress(FileExistsError):
            state.mkdir(mode=0o700, parents=True)
        # A folder with other things in it may be a project's own, which git must go on seeing.
        if {each.name for each in state.iterdir()} <= {"keys", "data", "run", "logs"}:
            (state / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UsageError(
            f"cannot use {state} as the state folder: {error.strerror}; give another with --state"
        ) from None


def address_file(state: Path, name: str) -> Path:
    return state / "run" / f"{name}.json"


def address(state: Path, name: str) -> Address | None:
    """Where the service `name` listens, if it is running."""
    try:
        found = msgspec.json.decode(address_file(state, name).read_bytes(), type=Address)
        # A killed service leaves its file behind. On Windows, this probe would be a signal.
        if sys.platform != "win32":
            os.kill(found.pid, 0)
    except (OSError, msgspec.DecodeError):
        return None
    return found


def listening(state: Path) -> dict[str, Address]:
    """Each running service that was started from this state folder, by name."""
    names = sorted(path.stem for path in (state / "run").glob("*.json"))
    return {name: found for name in names if (found := address(state, name))}
