"""What tasks wait for that the outside can resolve: questions to other users, and callbacks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.json import Decoder

from moot.protocol.codec import dumps
from moot.store.database import Database, Statement
from moot.store.parking import Parking


class Terms(Struct, frozen=True):
    """What decides who may answer a question."""

    to: tuple[str, ...]
    user: str  # at the top of the task's chain of calls
    caller: str  # the task's direct caller
    skill: str


read_terms = Decoder(Terms).decode


class WaitRow(NamedTuple):
    id: str
    task_id: str
    opener: str
    terms: bytes | None  # A callback has none.
    question: bytes | None
    opened_at: int
    expires_at: int | None
    closed_at: int | None
    resolution: bytes | None
    has_ended: bool  # of its task

    def why_closed(self, now: int) -> str:
        """Return why it takes no resolution, as a clause, or "" if it is open."""
        if self.resolution is not None:
            return "it has been answered"
        if self.expires_at is not None and self.expires_at <= (self.closed_at or now):
            return "it has timed out"
        if self.has_ended:
            return "its task has ended"
        return "" if self.closed_at is None else "its task has stopped waiting for it"


class Waits:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent

    def open(
        self,
        wait_id: str,
        task_id: str,
        opener: str,
        now: int,
        expires_at: int | None = None,
        terms: Terms | None = None,
        question: bytes | None = None,
    ) -> Statement:
        where = {"id": wait_id, "task_id": task_id, "agent": self._agent, "opener": opener}
        asked = {"audience": terms and dumps(terms.to).decode(), "terms": terms and dumps(terms)}
        times = {"now": now, "expires_at": expires_at}
        return "open_wait", {**where, **asked, **times, "question": question}

    @staticmethod
    def close(wait_id: str, opener: str, now: int) -> Statement:
        return "close_wait", {"id": wait_id, "opener": opener, "now": now}

    async def resolve(self, row: WaitRow, resolution: bytes, now: int, *also: Statement) -> bool:
        """Store a resolution and wake its task, in one commit. Return False if it is too late."""
        values = {"id": row.id, "task_id": row.task_id, "resolution": resolution, "now": now}
        waking = Parking(self._database, self._agent).wake_statement(row.task_id)
        statements = ("resolve_wait", values), waking, *also
        return bool(await self._database.write(*statements, task_id=row.task_id))

    async def get(self, wait_id: str) -> WaitRow | None:
        rows = await self._database.read("get_wait", id=wait_id, agent=self._agent)
        return WaitRow(*rows[0]) if rows else None

    async def questions_of(self, task_id: str) -> list[tuple[str, Terms]]:
        """Return the id and the terms of each question that a task has put to others."""
        rows = await self._database.read("list_task_questions", task_id=task_id, agent=self._agent)
        return [(wait_id, read_terms(terms)) for wait_id, terms in rows]

    async def audiences(self) -> list[str]:
        """Return each `to` that an open question has, as JSON."""
        return [row[0] for row in await self._database.read("list_audiences", agent=self._agent)]

    async def open_questions(
        self, audiences: Sequence[str], since: int, now: int
    ) -> list[tuple[int, str, Terms]]:
        """Return the time, the id and the terms of each open question to these audiences."""
        values = {"agent": self._agent, "ids": dumps(audiences).decode(), "since": since}
        rows = await self._database.read("list_open_questions", **values, now=now)
        return [(opened_at, wait_id, read_terms(terms)) for opened_at, wait_id, terms in rows]
