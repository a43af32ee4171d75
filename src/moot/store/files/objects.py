"""Keeps pieces of bytes by key, in a folder or in the database."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from moot.protocol.errors import A2AError, Unavailable
from moot.store.database import Database
from moot.telemetry import log

T = TypeVar("T")


class ContentMissing(A2AError):
    """The store lists a file whose content is not where it was put."""

    default_message = "The content of a file is missing from the agent's file storage"


class Objects(ABC):
    """A key is `FOLDER/NAME`. A failure of the storage itself is raised as Unavailable."""

    @abstractmethod
    async def put(self, key: str, content: bytes) -> None:
        """Store an object whole and durably, in place of any that has its key."""

    @abstractmethod
    async def get(self, key: str, start: int, length: int) -> bytes:
        """Return a range of an object, or raise ContentMissing."""

    @abstractmethod
    async def names(self, folder: str) -> list[str]: ...

    @abstractmethod
    async def delete(self, folder: str, names: list[str]) -> None:
        """Remove those of these objects that exist."""


class StorageFailed(Unavailable):
    """The storage failed. Its `cause` is for the operator, and is kept from callers."""

    cause = ""


def unavailable(where: object, cause: object) -> StorageFailed:
    log.error("the file storage %s failed: %s", where, cause)
    error = StorageFailed("The file storage is unavailable for now; try again")
    error.cause = str(cause)
    return error


class FolderObjects(Objects):
    def __init__(self, root: Path) -> None:
        self._root = root

    async def put(self, key: str, content: bytes) -> None:
        await self._run(lambda: self._put(self._root / key, content))

    def _put(self, path: Path, content: bytes) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")
        while True:  # Another process may remove the folder while it is empty.
            with suppress(FileNotFoundError):
                path.parent.mkdir(parents=True, exist_ok=True)
                file = draft.open("wb")
                break
        with file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        for folder in (path.parent, path.parent.parent) if os.name == "posix" else ():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    async def get(self, key: str, start: int, length: int) -> bytes:
        def read() -> bytes:
            try:
                with (self._root / key).open("rb") as file:
                    file.seek(start)
                    return file.read(length)
            except FileNotFoundError:
                raise ContentMissing from None

        return await self._run(read)

    async def names(self, folder: str) -> list[str]:
        def scan() -> list[str]:
            try:
                return list({each.name.lstrip(".") for each in (self._root / folder).iterdir()})
            except FileNotFoundError:
                return []

        return await self._run(scan)

    async def delete(self, folder: str, names: list[str]) -> None:
        def remove() -> None:
            for name in names:
                (self._root / folder / name).unlink(missing_ok=True)
                (self._root / folder / f".{name}").unlink(missing_ok=True)
            with suppress(OSError):  # It has other objects.
                (self._root / folder).rmdir()

        await self._run(remove)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            raise unavailable(self._root, error.strerror) from None


class TableObjects(Objects):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, key: str, content: bytes) -> None:
        folder, _, name = key.rpartition("/")
        values = {"folder": folder, "name": name, "content": content}
        await self._database.write(("put_file_object", values))

    async def get(self, key: str, start: int, length: int) -> bytes:
        folder, _, name = key.rpartition("/")
        rows = await self._database.read(
            "get_file_object", folder=folder, object=name, first=start + 1, length=length
        )
        if not rows:
            raise ContentMissing
        return bytes(rows[0][0])

    async def names(self, folder: str) -> list[str]:
        return [name for (name,) in await self._database.read("list_file_objects", folder=folder)]

    async def delete(self, folder: str, names: list[str]) -> None:
        for name in names:  # One large delete would hold up the tasks' commits.
            await self._database.write(("delete_file_object", {"folder": folder, "name": name}))
