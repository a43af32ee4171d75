"""Finds the place that a service's files go to."""

from importlib.util import find_spec
from pathlib import Path

from moot.protocol.errors import UsageError
from moot.store.backends.sqlite import Sqlite
from moot.store.database import Database
from moot.store.files.objects import FolderObjects, Objects, TableObjects


def location_of(setting: str) -> str:
    """Return the `files` setting in a form that holds from any working folder.

    Raises:
        UsageError: It is neither a folder nor a bucket, or a bucket's library is not installed.
    """
    if setting.startswith("s3://") and not any(sign in setting for sign in "@?#"):
        if find_spec("obstore") is None:
            raise UsageError('S3 needs the `s3` extra: pip install ".[s3]" in the checkout')
        return setting.rstrip("/")
    if "://" in setting:  # It is not quoted, as it may hold a secret.
        raise UsageError("files must be a folder or s3://BUCKET/PREFIX, with no keys or options")
    return setting and str(Path(setting).expanduser().resolve())


def open_objects(location: str, database: Database) -> Objects:
    """Open a location. The default one goes wherever its store goes, so replicas share it."""
    if location:
        return open_location(location)
    return beside(database.path) if isinstance(database, Sqlite) else TableObjects(database)


def open_location(location: str) -> Objects:
    if location_of(location).startswith("s3://"):
        from moot.store.files.s3 import S3Objects

        return S3Objects(location)
    return FolderObjects(Path(location))


def beside(store: Path) -> FolderObjects:
    """Return the default location of a SQLite store's files."""
    return FolderObjects(store.absolute().parent / "moot-files")
