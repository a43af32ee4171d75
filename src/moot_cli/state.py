"""What the command keeps in the state folder."""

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


def address(state: Path, name: str) -> Address | None:
    """Where the service `name` last said that it listens. A killed one leaves its word behind."""
    try:
        return msgspec.json.decode((state / "run" / f"{name}.json").read_bytes(), type=Address)
    except (OSError, msgspec.DecodeError):
        return None
