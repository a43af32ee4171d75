"""Lays a file's content out as objects, so that services which share a location store it once.

    content/BLOB/NUMBER      one chunk of a blob, which is one writing of a file's content
    pins/FILE/BLOB.PIN       one service's need of a whole blob
    pins/FILE/BLOB.PIN.new   the same, written before the service knows that it came in time

A blob is removed by whoever takes its last pin away. A newcomer adds its pin and then looks for a
settled one. If it finds one, that pin's owner has yet to look, and will see the newcomer's. So no
lock is needed, only listings that show every finished write.
"""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from moot.settings import MIB
from moot.store.files.objects import ContentMissing, Objects

CHUNK = 4 * MIB  # This is part of the stored format.
_PIECE = 1 * MIB  # A slow reader holds this much.


class Pin(NamedTuple):
    id: str
    blob: str
    location: str
    file: str = ""  # It is empty until the blob is whole.

    @property
    def name(self) -> str:
        return f"{self.blob}.{self.id}"

    @property
    def key(self) -> str:
        return f"pins/{self.file}/{self.name}"


def chunk_key(blob: str, number: int) -> str:
    return f"content/{blob}/{number:06}"


async def read(
    objects: Objects, blob: str, start: int, end: int, piece: int = _PIECE
) -> AsyncGenerator[bytes, None]:
    while start < end:
        number, offset = divmod(start, CHUNK)
        length = min(piece, CHUNK - offset, end - start)
        content = await objects.get(chunk_key(blob, number), offset, length)
        if len(content) != length:
            raise ContentMissing
        yield content
        start += length


async def find(objects: Objects, file: str) -> list[str]:
    """Return the blobs of a file that have a settled pin."""
    names = await objects.names(f"pins/{file}")
    return [name.partition(".")[0] for name in names if not name.endswith(".new")]


async def pin(objects: Objects, own: Pin) -> None:
    await objects.put(own.key, b"")


async def join(objects: Objects, own: Pin) -> bool:
    """Pin a blob that another service wrote. Return False if it is being removed."""
    await objects.put(f"{own.key}.new", b"")
    if own.blob not in await find(objects, own.file):
        return False
    await pin(objects, own)
    return True


async def unpin(objects: Objects, own: Pin) -> None:
    if own.file:
        folder = f"pins/{own.file}"
        await objects.delete(folder, [own.name, f"{own.name}.new"])
        if any(name.startswith(own.blob) for name in await objects.names(folder)):
            return
    folder = f"content/{own.blob}"
    await objects.delete(folder, await objects.names(folder))
