"""One service's files: which it has, what uses each, and where their content is.

A file is named by its content, so nothing is stored twice. It stays while it has a use, which is a
task or an upload that has not expired. A pin is recorded before its first object is written, and
expires unless its writer renews it, so even a crash leaves nothing behind for long.
"""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from moot._utils.periodic import background
from moot.protocol.errors import A2AError, TooLarge, Unavailable, UsageError
from moot.settings import Settings
from moot.store.database import Database, Statement, retry_unavailable
from moot.store.files import blobs, ownership
from moot.store.files.blobs import CHUNK, Pin
from moot.store.files.locations import location_of, open_objects
from moot.store.files.objects import ContentMissing, Objects, StorageFailed
from moot.telemetry import log

ARRIVING = "arriving"  # This use covers inline bytes until their commit is stored.
_ARRIVING_FOR = "arriving for "
_Attempt = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


class File(NamedTuple):
    """A file's content is hashed to its `proof`, and that to its `id`.

    Services share a file only with one that shows the proof, which neither the id nor an ordinary
    checksum gives away.
    """

    proof: str
    size: int

    @property
    def id(self) -> str:
        return hashlib.sha256(self.proof.encode()).hexdigest()


class Stored(NamedTuple):
    file: File
    pin: Pin | None  # There is none while the content has yet to be copied here.
    source: str  # the token of the link that it is copied from


class Use(NamedTuple):
    """What keeps a file: a task, or something else for some seconds."""

    name: str
    task_id: str | None = None
    user: str = ""
    seconds: float | None = None

    @classmethod
    def by_task(cls, task_id: str) -> "Use":
        return cls(task_id, task_id)

    @classmethod
    def arriving_for(cls, user: str, seconds: float) -> "Use":
        """Return what covers a link's file until the user's task that it came for is stored."""
        return cls(_ARRIVING_FOR + user, None, user, seconds)


@dataclass
class _Draft:
    pin: Pin
    objects: Objects


def new_digest() -> "hashlib._Hash":
    """Return what hashes a file's content to its proof."""
    return hashlib.sha256(b"moot file proof\0")


def _try_once(work: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
    return work()


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"The file is larger than the limit of {limit} bytes (max_file)")


class FileStore:
    def __init__(self, database: Database, service: str, settings: Settings) -> None:
        self.service, self.settings = service, settings
        self._database = database
        self._location = location_of(settings.files)
        self._opened: dict[str, Objects] = {}
        self._objects(self._location)

    async def check(self) -> None:
        """Raise UsageError unless the location that was asked for can be written."""
        if self._location:
            objects, name = self._objects(self._location), secrets.token_hex(8)
            try:
                await objects.put(f"probes/{name}", b"")
                await objects.delete("probes", [name])
            except StorageFailed as error:
                raise UsageError(f"cannot keep files in {self._location}: {error.cause}") from None

    async def claim(self) -> None:
        """Record that the files in named places are this store's, unless it is a copy."""
        if await ownership.is_copy(self._database):
            log.warning("%s; %s", ownership.PROBLEM, ownership.ADVICE)
        else:
            await ownership.take_over(self._database)

    def _objects(self, location: str) -> Objects:
        """A file stays where it was put, even if the setting has changed since."""
        if location not in self._opened:
            self._opened[location] = open_objects(location, self._database)
        return self._opened[location]

    def _statement(self, statement: str, /, **values: Any) -> Statement:
        return statement, {"service": self.service, **values}

    async def get(self, file_id: str) -> Stored | None:
        rows = await self._database.read("get_file", service=self.service, file=file_id)
        if not rows:
            return None
        proof, size, source, *pin = rows[0]
        return Stored(File(proof, size), Pin._make([*pin, file_id]) if pin[0] else None, source)

    def read(self, stored: Stored, start: int = 0) -> AsyncGenerator[bytes, None]:
        if stored.pin is None:
            raise ContentMissing
        objects = self._objects(stored.pin.location)
        return blobs.read(objects, stored.pin.blob, start, stored.file.size)

    async def read_piece(self, stored: Stored, start: int) -> bytes:
        async with aclosing(self.read(stored, start)) as pieces:
            return await anext(pieces)

    async def add(self, file: File, use: Use, source: str = "") -> bool:
        """Give a file a use. Return whether its content is here, or else has to be written."""
        values = {"file": file.id, "proof": file.proof, "size": file.size, "source": source}
        ((pin,),) = await self._database.write(
            self._statement("add_file", **values), self._use(file.id, use)
        )
        return pin is not None or await self.share(file)

    def attach(self, file_id: str, task_id: str, inline_size: int) -> list[Statement]:
        """Return what makes a task use a file, in the commit that holds it as inline bytes."""
        return [
            self._statement("touch_file", file=file_id),
            self._use(file_id, Use.by_task(task_id), inline_size),
            self._statement("delete_file_use", file=file_id, name=ARRIVING),
        ]

    def mention(self, file_id: str, task_id: str) -> list[Statement]:
        """Return what makes a task use a file that its commit names, if its user has that file."""
        values = {"file": file_id, "task_id": task_id, "prefix": _ARRIVING_FOR}
        return [
            self._statement("touch_file", file=file_id),
            self._statement("add_mentioned_file_use", **values),
            self._statement("delete_file_arrival", **values),
        ]

    def _use(self, file_id: str, use: Use, inline_size: int = 0) -> Statement:
        return self._statement(
            "add_file_use",
            file=file_id,
            name=use.name,
            task_id=use.task_id,
            user=use.user,
            ttl=None if use.seconds is None else int(use.seconds * 1000),
            inline_size=inline_size,
        )

    async def put(self, content: bytes, use: Use) -> File:
        """Store content that is in memory, without writing it if it is here already."""
        digest = new_digest()
        await asyncio.to_thread(digest.update, content)
        file = File(digest.hexdigest(), len(content))
        if not await self.add(file, use):
            await self.write(_once(content), use, file.size)
        return file

    async def write(
        self, content: AsyncIterable[bytes], use: Use | None, limit: int, *, retry: bool = False
    ) -> File:
        """Store a stream. With no `use`, it is kept only if it is a file that lacks its content.

        With `retry`, an outage of the storage is waited out.

        Raises:
            TooLarge: It has more than `limit` bytes.
            Unavailable: The storage failed.
        """
        attempt: _Attempt = retry_unavailable if retry else _try_once

        async def finish() -> None:
            if not await (self.share(file) if use is None else self.add(file, use)):
                draft.pin = draft.pin._replace(file=file.id)
                await self._renew(draft.pin)
                await blobs.pin(draft.objects, draft.pin)
                await self._settle(draft.pin)

        async with self._drafting(secrets.token_hex(16), attempt=attempt) as draft:
            file = await _write_chunks(draft, content, limit, attempt)
            await attempt(finish)
        return file

    async def share(self, file: File) -> bool:
        """Take a file's content from another service in this location, if one has it."""
        for blob in (await blobs.find(self._objects(self._location), file.id))[:1]:
            async with self._drafting(blob, file.id) as draft:
                if await blobs.join(draft.objects, draft.pin):
                    await self._settle(draft.pin)
                    return True
        return False

    @asynccontextmanager
    async def _drafting(
        self, blob: str, file_id: str = "", attempt: _Attempt = _try_once
    ) -> AsyncIterator[_Draft]:
        """Give a new pin. Unless it has been settled when the block ends, it is taken back."""
        pin = Pin(secrets.token_hex(16), blob, self._location, file_id)
        draft = _Draft(pin, self._objects(pin.location))
        await attempt(lambda: self._database.write(self._pin_statement("add_pin", pin)))

        async def keep_renewed() -> None:
            while True:
                await asyncio.sleep(self.settings.stall_timeout / 4)
                with suppress(A2AError):
                    await self._renew(draft.pin)

        try:
            async with background(keep_renewed()):
                yield draft
        finally:
            with suppress(Unavailable):  # Then it expires, and a sweep takes it.
                if await self._database.write(("give_up_pin", {"id": pin.id})):
                    await self._remove(draft.pin)

    def _pin_statement(self, statement: str, pin: Pin) -> Statement:
        ttl = int(self.settings.stall_timeout * 1000)
        return self._statement(statement, **pin._asdict(), ttl=ttl)

    async def _renew(self, pin: Pin) -> None:
        if not await self._database.write(self._pin_statement("renew_pin", pin)):
            raise A2AError("Storing the file stalled for longer than stall_timeout; try again")

    async def _settle(self, pin: Pin) -> None:
        await self._renew(pin)
        await self._database.write(
            self._pin_statement("set_file_pin", pin), ("settle_pin", {"id": pin.id})
        )

    async def _remove(self, pin: Pin) -> None:
        await blobs.unpin(self._objects(pin.location), pin)
        await self._database.write(("delete_pin", {"id": pin.id}))

    async def sweep(self) -> bool:
        """Remove the files that nothing uses, and what cut-off writes have left.

        Returns:
            False if some have to stay, because the store is a copy.
        """
        database, service = self._database, self.service
        if not await database.read("has_files", service=service):
            return True
        await database.write(self._statement("expire_file_uses"))
        while unused := await database.read("list_unused_files", service=service):
            await asyncio.gather(
                *(
                    database.write(
                        self._statement("delete_file", file=file_id, version=version),
                        ("release_pin", {"id": pin}),
                    )
                    for file_id, version, pin in unused
                )
            )
        is_copy = await ownership.is_copy(database)
        take = self._statement("take_expired_pins", is_copy=is_copy)
        while expired := await database.write(take):
            for row in expired:
                await self._remove(Pin(*row))
        return not (is_copy and await database.read("has_expired_pins", service=service))

    async def lacking(self) -> list[str]:
        """Return the files whose content has yet to be copied from another service."""
        rows = await self._database.read("list_lacking_files", service=self.service)
        return [file_id for (file_id,) in rows]

    async def drop_source(self, file_id: str, source: str) -> None:
        await self._database.write(self._statement("drop_file_source", file=file_id, source=source))

    async def keep_uploads(self, file_id: str, copier: str, seconds: int) -> None:
        """Set how long a file's uploads are kept for one agent. They stay their users' to erase."""
        values = {"file": file_id, "prefix": f"copied by {copier} for ", "ttl": seconds * 1000}
        await self._database.write(self._statement("keep_uploads", **values))

    async def uploads(self, user: str) -> list[tuple[str, int]]:
        """Return the id and the size of each of a user's uploads that has not expired."""
        rows = await self._database.read("list_uploads", service=self.service, user=user)
        return [(file_id, size) for file_id, size in rows]

    async def delete_uploads(self, user: str) -> None:
        await self._database.write(self._statement("delete_uploads", user=user))


async def _once(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def _write_chunks(
    draft: _Draft, content: AsyncIterable[bytes], limit: int, attempt: _Attempt
) -> File:
    """Write each chunk while the next arrives."""
    digest, size, count = new_digest(), 0, 0
    pending = bytearray()
    writing: asyncio.Future[None] | None = None
    is_over = False

    async def write(number: int, chunk: bytes) -> None:
        await asyncio.to_thread(digest.update, chunk)
        key = blobs.chunk_key(draft.pin.blob, number)
        await attempt(lambda: put(key, chunk))

    async def put(key: str, chunk: bytes) -> None:
        if not is_over:
            await draft.objects.put(key, chunk)

    async def flush() -> None:
        nonlocal writing, count
        if writing is not None:
            await asyncio.shield(writing)
        writing, count = asyncio.ensure_future(write(count, bytes(pending))), count + 1
        pending.clear()

    try:
        async for piece in content:
            if size + len(piece) > limit:
                raise too_large(limit)
            size, rest = size + len(piece), memoryview(piece)
            while rest:
                room = CHUNK - len(pending)
                pending += rest[:room]
                rest = rest[room:]
                if len(pending) == CHUNK:
                    await flush()
        if pending:
            await flush()
        if writing is not None:
            await asyncio.shield(writing)
    finally:
        is_over = True
        if writing is not None:  # A chunk must not land after its blob has been cleared away.
            await asyncio.gather(asyncio.shield(writing), return_exceptions=True)
    return File(digest.hexdigest(), size)
