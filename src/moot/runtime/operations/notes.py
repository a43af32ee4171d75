"""Durable values that an agent keeps between tasks."""

import builtins
from typing import Any, NamedTuple

from msgspec import Raw

from moot.protocol.codec import digest
from moot.runtime.failures import Failed
from moot.runtime.output import as_json
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable

_LONGEST_LISTED = 500  # characters of a key; PostgreSQL indexes no more than 2,700 bytes


class Note(NamedTuple):
    """A note's value, and its version. The version is 0 where there is no such note."""

    value: Any
    version: int


class Notes:
    """JSON values by key. They are not recorded: use them inside a `step` to act only once."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._documents = run.runtime.notes

    async def get(self, key: str) -> Note:
        """Read a note.

        Args:
            key: The note's key.

        Returns:
            Its value and version, or None and 0 if there is no such note.
        """
        found = await retry_unavailable(lambda: self._documents.get(digest(key)))
        return Note(found.value, found.version) if found else Note(None, 0)

    async def put(
        self,
        key: str,
        value: Any,
        *,
        version: int | None = None,
        ttl: float | None = None,
        user: str = "",
    ) -> bool:
        """Store a note.

        Args:
            key: The note's key.
            value: Any JSON value.
            version: If given, the note is stored only if it still has this version. Give 0 to
                store it only if there is none.
            ttl: How many seconds to keep it for. By default it is kept for good.
            user: The user whose data this is, usually `ctx.caller.user`. `moot erase` removes the
                note with that user, and `moot export` includes it. Each `put` sets this anew.

        Returns:
            Whether the note was stored.

        Raises:
            Failed: The value is larger than `max_body`, or `user` is not a name.
            TypeError: The value is not JSON.
        """
        body, limit = as_json(value), self._run.runtime.settings.max_body
        if len(body) > limit:
            raise Failed(f"A note may hold at most {limit} bytes (max_body)")
        if not isinstance(user, str) or "\0" in user:
            raise Failed(f"A note's user must be a name such as ctx.caller.user, not {user!r:.60}")
        await self._run.before_new_work()
        if self._run.journal.is_dry:
            return True
        name = key if isinstance(key, str) and len(key) <= _LONGEST_LISTED else None
        stored = await retry_unavailable(
            lambda: self._documents.put(
                digest(key), Raw(body), version=version, ttl=ttl, user=user, name=name
            )
        )
        return stored is not None

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """List the keys of the notes. A key of more than 500 characters is left out.

        Args:
            prefix: Only the keys that begin with this.

        Returns:
            The keys, in order.
        """
        return await retry_unavailable(lambda: self._documents.names(prefix))

    async def delete(self, key: str, *, version: int | None = None) -> bool:
        """Delete a note.

        Args:
            key: The note's key.
            version: If given, the note is deleted only if it still has this version.

        Returns:
            Whether a note was deleted.
        """
        await self._run.before_new_work()
        found = await self.get(key)  # One that has expired may still be in the store.
        if not found.version or self._run.journal.is_dry:
            return bool(found.version)
        return await retry_unavailable(lambda: self._documents.delete(digest(key), version=version))
