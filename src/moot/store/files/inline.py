"""Moves large inline bytes out of a task's events and records, and back in when they are read.

In stored JSON, a tab and a file's id take the place of the base64. No encoder here writes a tab,
so nothing that a caller sends can pass for such a mark. The same pass notes which files a commit
refers to, so that each stays for as long as a task of its user mentions it.
"""

import re
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from moot.protocol.errors import Unavailable
from moot.protocol.files import REFERENCE
from moot.store.database import Statement
from moot.store.files.objects import ContentMissing
from moot.store.files.store import ARRIVING, FileStore, Use
from moot.store.records import PutRecord

_LARGE = 256 * 1024  # bytes of base64
_SCHEME = REFERENCE.encode()
_REFERENCE = re.compile(_SCHEME + rb"([0-9a-f]{64})")
# These are a part's bytes, and bytes in a step's value.
_BYTES = re.compile(rb'(?:"raw":|"\$":"bytes","v":)"([A-Za-z0-9+/]{%d,}+=?=?)"' % _LARGE)
_MARK = re.compile(rb'\t"([0-9a-f]{64})"')


def involves_files(body: bytes | None, also: Sequence[Statement]) -> bool:
    """Return whether a commit needs `pack`. Every commit comes by here."""
    if body is not None and (len(body) > _LARGE or body.find(_SCHEME) >= 0):
        return True
    for each in also:  # A generator would take twice as long.
        if isinstance(each, PutRecord) and involves_files(each.values["body"], ()):
            return True
    return False


async def pack(
    files: FileStore, task_id: str, body: bytes, also: Sequence[Statement]
) -> tuple[bytes, list[Statement]]:
    """Return a commit's events and statements as they are to be stored."""
    used = Counter[str]()
    body = await _packed(files, body, used)
    statements = [
        each.with_body(await _packed(files, each.values["body"], used))
        if isinstance(each, PutRecord)
        else each
        for each in also
    ]
    for file_id, size in sorted(used.items()):
        statements += (
            files.attach(file_id, task_id, size) if size else files.mention(file_id, task_id)
        )
    return body, statements


async def _packed(files: FileStore, body: bytes, used: Counter[str]) -> bytes:
    pieces, done = [], 0
    for found in _BYTES.finditer(body):
        # What cannot be moved, or would not come back the same, stays in the store.
        with suppress(ValueError, Unavailable):
            content = b64decode(encoded := found[1])
            if b64encode(content) == encoded:
                file = await files.put(content, Use(ARRIVING, seconds=files.settings.stall_timeout))
                pieces += [body[done : found.start(1) - 1], b'\t"%b"' % file.id.encode()]
                done = found.end()
                used[file.id] += len(encoded)
    body = b"".join([*pieces, body[done:]])
    used.update({file_id.decode(): 0 for file_id in _REFERENCE.findall(body)})
    return body


def is_packed(body: bytes) -> bool:
    return body.find(b"\t") >= 0


def emptied(body: bytes) -> bytes:
    """Return a body with no bytes in the place of those that were moved out."""
    return _MARK.sub(b'""', body)


async def unpack(files: FileStore, body: bytes) -> bytes:
    pieces = _MARK.split(body)
    for index in range(1, len(pieces), 2):
        if (stored := await files.get(pieces[index].decode())) is None:
            raise ContentMissing
        pieces[index] = b'"%b"' % b64encode(b"".join([each async for each in files.read(stored)]))
    return b"".join(pieces)
