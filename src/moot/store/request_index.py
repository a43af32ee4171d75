"""Indexes how each task's request begins, so that a list can show it and search its words.

Storing a task only notes that it is due. The index is written in batches, away from any request.
"""

import asyncio
import hashlib
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from moot.protocol.codec import dumps
from moot.store.database import Database

TITLE_LENGTH = 120
MOST_WORDS = 32
_LONGEST_TEXT = 2000
_BATCH, _BATCH_BYTES = 100, 1024 * 1024
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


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
    is_sent: bool = False


def words_of(text: str) -> list[str]:
    """Return the first distinct words of a text, without their case."""
    return list(dict.fromkeys(_WORD.findall(text[:_LONGEST_TEXT].casefold())))[:MOST_WORDS]


def word_key(agent: str, word: str) -> int:
    hashed = hashlib.blake2b(f"{agent} {word}".encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)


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
        due = await self._database.read("list_unindexed", agent=self._agent, limit=_BATCH)
        chosen: list[str] = []
        room = _BATCH_BYTES
        for task_id, size in due:
            if room > 0:
                chosen.append(task_id)
                room -= size or 0
        if not chosen:
            return True
        ids, requests, words = dumps(chosen).decode(), [], []
        for task_id, origin, body in await self._database.read("get_requests", ids=ids):
            title, text, is_sent = _describe(origin, body or b"[]")
            requests.append((task_id, title, int(is_sent)))
            words += [(task_id, word_key(self._agent, word)) for word in words_of(text)]
        await self._database.write(
            ("mark_indexed", {"ids": ids}),
            ("add_requests", {"rows": dumps(requests).decode()}),
            ("add_words", {"rows": dumps(words).decode()}),
        )
        return len(chosen) == len(due) < _BATCH


def _describe(origin: bytes, body: bytes) -> tuple[str, str, bool]:
    """Return a request's title, the text to index, and whether an agent sent it one way."""
    try:
        spec = msgspec.json.decode(origin, type=_Origin)
        events = msgspec.json.decode(body, type=list[_Event])
    except msgspec.DecodeError:  # One damaged task must not keep the others out of the index.
        return "", "", False
    task = events[0].task if events else None
    message = task.history[0] if task and task.history else _Message()
    parts = message.parts[:MOST_WORDS]
    text = "\n".join(part.text[:_LONGEST_TEXT] for part in parts if part.text is not None)
    labels = [message.metadata.get("skill"), *(part.filename for part in parts)]
    names = ", ".join(name for name in labels if name and isinstance(name, str))
    data = [str(memoryview(part.data)[:_LONGEST_TEXT], "utf-8", "ignore") for part in parts]
    title = (text or names)[:TITLE_LENGTH].replace("\0", " ")  # PostgreSQL's text cannot hold it.
    return title, " ".join([text, names, *data]), spec.is_sent
