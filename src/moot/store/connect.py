"""Opens the store that a URL names."""

from pathlib import Path

from moot.protocol.errors import UsageError
from moot.store.database import Database
from moot.store.sqlite import Sqlite


def sqlite_path(url: str) -> Path | None:
    """`sqlite:///tasks.db` is relative and `sqlite:////var/tasks.db` absolute, as is usual."""
    path = url.removeprefix("sqlite:///")
    return Path(path).expanduser() if path != url and path not in ("", ":memory:") else None


async def connect(url: str, *, read_only: bool = False) -> Database:
    """Open a store, creating it or bringing it up to date if need be.

    Args:
        url: The store's URL.
        read_only: Open an existing store as it is, perhaps in an older format. Writes then raise.

    Raises:
        UsageError: The store cannot be opened, or `read_only` is set and it is missing or empty.
    """
    database: Database
    if path := sqlite_path(url):
        database = Sqlite(path, read_only=read_only)
    elif url.startswith(("postgresql://", "postgres://")):
        try:
            from moot.store.postgres import Postgres
        except ImportError:
            raise UsageError(
                'PostgreSQL needs the `postgres` extra: pip install ".[postgres]" in the checkout'
            ) from None
        database = Postgres(url, read_only=read_only)
    else:
        raise UsageError("--store must be sqlite:///FILE or postgresql://USER@HOST/DATABASE")
    await database.open()
    return database
