"""Opens the store that a URL names."""

from pathlib import Path

from moot.protocol.errors import UsageError
from moot.store.database import Database
from moot.store.sqlite import Sqlite


def sqlite_path(url: str) -> Path | None:
    """`sqlite:///tasks.db` is relative and `sqlite:////var/tasks.db` absolute, as is usual."""
    path = url.removeprefix("sqlite:///")
    return Path(path).expanduser() if path != url and path not in ("", ":memory:") else None


async def connect(url: str) -> Database:
    database: Database
    if path := sqlite_path(url):
        database = Sqlite(path)
    elif url.startswith(("postgresql://", "postgres://")):
        try:
            from moot.store.postgres import Postgres
        except ImportError:
            raise UsageError(
                'PostgreSQL needs the `postgres` extra: pip install ".[postgres]" in the checkout'
            ) from None
        database = Postgres(url)
    else:
        raise UsageError("--store must be sqlite:///FILE or postgresql://USER@HOST/DATABASE")
    await database.open()
    return database
