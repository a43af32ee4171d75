"""`ctx.files`: reads and writes files as streams."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from moot.client import files as transfers
from moot.client.files import Content, chunks_of, described
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError, TooLarge
from moot.protocol.files import is_reference
from moot.protocol.types import Part
from moot.runtime.failures import Failed
from moot.runtime.operations.recorded import recorded
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.store.files.store import Use, too_large


class TaskFiles:
    """Reads the files that a task was given, and writes new ones.

    A file is a `Part`. A small one may hold its `bytes`, and a stored one has only a reference as
    its `url`. The methods here take both. A file never changes, so reading it is not recorded.
    """

    def __init__(self, run: RunState) -> None:
        self._run, self._files, self._user = run, run.runtime.files, run.spec.caller.user

    async def stream(self, file: Part) -> AsyncGenerator[bytes, None]:
        """Read a file piece by piece.

        Args:
            file: A part of a message, of an answer or of a reply, or one that `write` gave.

        Yields:
            The content, in pieces of a stored file's 1 MiB or less.

        Raises:
            Failed: The part is a URL outside the mesh, which is never fetched, or its file is gone.
        """
        if file.url is None:
            text = dumps(file.data) if file.text is None else file.text.encode()
            yield text if file.bytes is None else file.bytes
            return
        files, name = self._files, repr(file.filename[:100] or "the file")
        if (found := files.links.referred(file, self._user)) is None:
            why = "it is not this user's" if is_reference(file) else "Moot fetches no outside URL"
            raise Failed(f"Cannot read {name}: {why}; upload the file, or send its bytes")
        try:
            stored, done = await retry_unavailable(lambda: files.whole(found[0])), 0
            while done < stored.file.size:
                piece = await retry_unavailable(lambda: files.store.read_piece(stored, done))  # noqa: B023
                done += len(piece)
                yield piece
        except A2AError as error:
            raise Failed(f"Cannot read {name}: {error}") from error

    async def read(self, file: Part) -> bytes:
        """Read a whole file into memory.

        Args:
            file: The file, as for `stream`.

        Returns:
            Its content.

        Raises:
            Failed: It cannot be read, as for `stream`.
        """
        return b"".join([piece async for piece in self.stream(file)])

    async def save(self, file: Part, path: str | os.PathLike[str]) -> Path:
        """Copy a file to this machine's disk, for a library or a program that needs a path.

        Args:
            file: The file, as for `stream`.
            path: The path to write. A file that is there is replaced.

        Returns:
            The path.

        Raises:
            Failed: It cannot be read, as for `stream`.
            UsageError: The path cannot be written.
        """
        await transfers.save(self.stream(file), Path(path))
        return Path(path)

    async def write(self, content: Content, name: str = "", *, media_type: str = "") -> Part:
        """Store a file. This is recorded: a rerun gets the same file, and does not read `content`.

        Args:
            content: Bytes, a `pathlib.Path`, an open file, or a plain or async iterable of bytes or
                text.
            name: The name that callers see. By default it is that of the path.
            media_type: The media type. By default the name suggests it.

        Returns:
            A part that refers to the file. Return it, or give it to `artifact`, `call` or `send`.

        Raises:
            Failed: The file is larger than `max_file`.
            UsageError: The content is of another kind, or its path cannot be read.
        """
        run, like = self._run, described(content, name, media_type)
        limit, store = run.runtime.settings.max_file, self._files.store

        async def perform(key: str) -> Part:
            try:
                if (transfers.size_of(content) or 0) > limit:
                    raise too_large(limit)
                async with aclosing(chunks_of(content)) as chunks:
                    file = await store.write(chunks, Use.by_task(run.row.id), limit, retry=True)
            except TooLarge as error:
                raise Failed(str(error)) from None
            return self._files.links.reference(file, self._user, like)

        # A temporary path differs from run to run, so only a given name identifies the record.
        return await recorded(run, "file", name, None, perform, Part)

    def link(self, file: Part) -> Part:
        """Return a file as a part whose `url` anyone can fetch until it expires.

        Callers and other agents get links by themselves, so this is for outside systems. Each link
        differs, so make it inside the step that hands it out.

        Args:
            file: A stored file. Any other part is returned as it is.
        """
        return self._files.linked(file, self._user)
