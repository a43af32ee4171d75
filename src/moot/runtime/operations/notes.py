"""Durable values that an agent keeps between tasks."""

from typing import Any, NamedTuple

from msgspec import Raw

from moot.protocol.codec import digest
from moot.runtime.failures import Failed
from moot.runtime.output import as_json
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable


class Note(NamedTuple):
    value: Any
    version: int  # 0 where there is no such note


class Notes:
    """JSON values by key. They are not recorded: use them inside a `step` to act only once."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._documents = run.runtime.notes

    async def get(self, key: str) -> Note:
        found = await retry_unavailable(lambda: self._documents.get(digest(key)))
        return Note(found.value, found.version) if found else Note(None, 0)

    async def put(
        self, key: str, value: Any, *, version: int | None = None, ttl: float | None = None
    ) -> bool:
        """Store a value, for `ttl` seconds or for good.

        With `version`, store it only if the note is still at that version, and say whether it was.
        """
        body, limit = as_json(value), self._run.runtime.settings.max_body
        if len(body) > limit:
            raise Failed(f"A note may hold at most {limit} bytes (max_body)")
        await self._run.before_new_work()
        if self._run.journal.is_dry:
            return True
        stored = await retry_unavailable(
            lambda: self._documents.put(digest(key), Raw(body), version=version, ttl=ttl)
        )
        return stored is not None
