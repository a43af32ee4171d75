"""Opens the store that a URL names."""

from importlib.util import find_spec

from moot.protocol.errors import UsageError
from moot.store.backends.sqlite import Sqlite
from moot.store.database import Database
from moot.store.urls import is_postgres, sqlite_path


async def connect(url: str, *, read_only: bool = False) -> Database:
    """Open a store, creating it or bringing it up to date if need be.

    Args:
        url: The store's URL.
        read_only: Open an existing store as it is, perhaps in an older format. Writes then raise.

    Raises:
        NoStore: `read_only` is set, and the store is missing or empty.
        UsageError: The store cannot be opened.
    """
    database: Database
    if path := sqlite_path(url):
        database = Sqlite(path, read_only=read_only)
    elif is_postgres(url):
        require_postgres()
        from moot.store.backends.postgres import Postgres

        database = Postgres(url, read_only=read_only)
    else:
        raise UsageError("--store must be sqlite:///FILE or postgresql://USER@HOST/DATABASE")
    await database.open()
    return database


def require_postgres() -> None:
    """Raise UsageError unless PostgreSQL's driver is installed."""
    if find_spec("asyncpg") is None:
        raise UsageError(
            'PostgreSQL needs the `postgres` extra: pip install ".[postgres]" in the checkout'
        )
