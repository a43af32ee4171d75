"""Makes the folder that holds a service's keys and stores."""

from contextlib import suppress
from pathlib import Path

from moot.protocol.errors import UsageError

_OWN = {"keys", "trusted", "joined", "data", "stores", "run", "logs", "tls"}


def prepare(state: Path) -> None:
    """Make the state folder. It holds private keys, so a new one is hidden from git."""
    try:
        with suppress(FileExistsError):
            state.mkdir(mode=0o700, parents=True)
        # A folder with other things in it may be a project's own, which git must go on seeing.
        if {each.name for each in state.iterdir()} <= _OWN:
            (state / ".gitignore").write_text("*\n")
    except OSError as error:
        raise UsageError(
            f"cannot use {state} as the state folder: {error.strerror}; give another with --state"
        ) from None
