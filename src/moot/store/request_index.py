"""Indexes how each task's request begins, so that a list can show it and search its words.

Storing a task only notes that it is due. The index is written in batches, away from any request.
"""

import asyncio
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from moot.protocol.codec import dumps
from moot.store.database import Database, Statement
from moot.trust.callers import Caller

TITLE_LENGTH = 120
MOST_WORDS = 32
PERIOD = 100_000  # microseconds; it is part of the stored format
_LONGEST_TEXT = 2000
_BATCH, _SMALL = 200, 8 * 1024
# Chinese and Japanese have no spaces, so each of their characters counts as a word. A long word
# counts as several, since PostgreSQL bounds the size of an index's keys.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]{1,100}")


# These leave out a file's bytes, which are then never decoded.
class _Part(Struct):
    text: str | None = None
    filename: str = ""
    data: Raw = Raw()


class _Message(Struct):
    parts: list[_Part] = []
    metadata: dict[str, Any] = {}


class _Task(Struct):
    history: list[_Message] = []


class _Event(Struct):
    task: _Task | None = None


class _Origin(Struct):
    caller: Caller | None = None
    is_sent: bool = False


_read_origin = msgspec.json.Decoder(_Origin).decode
_read_events = msgspec.json.Decoder(list[_Event]).decode


def words_of(text: str) -> list[str]:
    """Return the first distinct words of a text, without their case."""
    return [*dict.fromkeys(_WORD.findall(text[:_LONGEST_TEXT].casefold()))][:MOST_WORDS]


class RequestIndex:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent
        self._indexing = asyncio.Lock()

    async def catch_up(self, batches: int = 20) -> bool:
        """Index the tasks that are due, newest first. Return False if some may be left."""
        for _ in range(batches):
            async with self._indexing:
                if await self._index_batch():
                    return True
        return False

    async def _index_batch(self) -> bool:
        read, agent = self._database.read, self._agent
        due = await read("get_unindexed", agent=agent, size=_SMALL, limit=_BATCH)
        if not due:
            return True
        requests, periods, naming = [], dict[int, set[str]](), list[Statement]()
        for task_id, origin, began, user, body in due:
            if body is None:
                body = next((row[0] for row in await read("get_first_events", id=task_id)), b"[]")
            try:
                spec, events = _read_origin(origin), _read_events(body)
            except msgspec.DecodeError:  # One damaged task must not keep the others out.
                spec, events = _Origin(), []
            title, words = _describe(events)
            requests.append((task_id, title, int(spec.is_sent), dumps(words).decode(), began))
            periods.setdefault(began // PERIOD, set()).update(words)
            if not user and spec.caller:  # A replica of format 1 stored it.
                naming.append(("name_user", {"id": task_id, "user": spec.caller.user}))
        ids = dumps([request[0] for request in requests]).decode()
        found = dumps([(word, period) for period in periods for word in periods[period]]).decode()
        is_stored = await self._database.write(
            ("mark_indexed", {"ids": ids, "count": len(due)}),
            ("add_requests", {"agent": agent, "rows": dumps(requests).decode(), "period": PERIOD}),
            ("add_words", {"agent": agent, "rows": found}),
            *naming,
        )
        return bool(is_stored) and len(due) < _BATCH


def _describe(events: list[_Event]) -> tuple[str, list[str]]:
    """Return a request's title, and its words to index."""
    task = events[0].task if events else None
    message = task.history[0] if task and task.history else _Message()
    texts, labels, data = [], [message.metadata.get("skill")], []
    for part in message.parts[:MOST_WORDS]:
        if part.text is not None:
            texts.append(part.text[:_LONGEST_TEXT])
        if part.data:
            data.append(str(memoryview(part.data)[:_LONGEST_TEXT], "utf-8", "ignore"))
        labels.append(part.filename)
    text = "\n".join(texts)
    names = ", ".join([name for name in labels if name and isinstance(name, str)])
    title = (text or names)[:TITLE_LENGTH].replace("\0", " ")  # PostgreSQL's text cannot hold it.
    return title, words_of(" ".join([text, names, *data]))
