"""Selects one agent's tasks by filter, whoever owns them."""

from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from moot._utils.clock import micros
from moot.protocol.codec import dumps, invalid
from moot.protocol.lifecycle import ENDED, FAILURES, WAITING
from moot.protocol.types import TaskState
from moot.store.database import Database
from moot.store.paging import LATEST, read_token
from moot.store.request_index import PERIOD, RequestIndex, words_of

StatusFilter = Literal[
    "",
    "submitted",
    "working",
    "input-required",
    "auth-required",
    "completed",
    "failed",
    "canceled",
    "rejected",
    "held",
    "suspended",
    "unfinished",
    "stranded",  # It is held, or no running replica has its version.
    "undelivered",  # A message that it sent or published was given up.
]
Text = Annotated[str, Meta(max_length=2000, pattern="^[^\0]*$")]  # PostgreSQL refuses a NUL.
Moment = Annotated[datetime, Meta(tz=True)]
Position = tuple[int, str]  # A list is in falling order of a time and the task's id.

MOST_COUNTED = 1000  # where a total cannot be read from a count that is kept
MOST_TALLIED = 20_000
_STATES: list[TaskState] = [state for state in TaskState if state is not TaskState.UNSPECIFIED]
_PARKED = {
    "held": ["held"],
    "suspended": ["suspended"],
    "stranded": ["held", "suspended", "asking"],
}


class TaskQuery(Struct, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """Filters, all of which a task must pass, and the page that is wanted."""

    id: Text = ""
    context: Text = ""  # With `id` too, a task may have either.
    agent: Text = ""
    status: StatusFilter = ""
    user: Text = ""
    owner: Text = ""  # as `Caller.owner` gives it
    sent_for: Text = ""  # With `owner`, this adds the sent tasks that ask this user a question.
    words: Text = ""
    since: Moment | None = None  # These two are about the task's latest change of status.
    until: Moment | None = None
    cursor: Text = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 50
    count: bool = False

    @property
    def states(self) -> list[TaskState]:
        """The A2A states that a task can be in and pass."""
        if self.status == "unfinished":
            return [state for state in _STATES if state not in ENDED]
        return [state for state in _STATES if state.label == self.status] or _STATES

    @property
    def needs_store(self) -> bool:
        """Whether the status is one that a task's A2A state does not show."""
        return self.status in (*_PARKED, "undelivered")

    def start(self) -> Position:
        """Return the position that the page begins below."""
        end = (micros(self.until) if self.until else LATEST, "")
        return min(end, read_token(self.cursor, "cursor")) if self.cursor else end

    def searched_words(self) -> list[str]:
        words = words_of(self.words)
        if self.words and not words:
            raise invalid("words", "it holds no letter or digit")
        return words


class ListedRow(NamedTuple):
    id: str
    owner: str
    user: str
    context_id: str
    state: str
    updated_at: int
    version: str
    parked: str | None
    title: str


class OwnerTally(NamedTuple):
    """How many tasks one caller has had at an agent lately, and how many of them failed."""

    owner: str
    tasks: int
    failed: int


class Listing:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent
        self.requests = RequestIndex(database, agent)

    async def select(self, query: TaskQuery, limit: int) -> list[Position]:
        """Return the positions of the first `limit` tasks that pass, after the query's cursor."""
        found = await self._walk(query, query.states, limit)
        return sorted({*found, *await self._sent(query, limit)}, reverse=True)[:limit]

    async def rows(self, task_ids: list[str]) -> dict[str, ListedRow]:
        rows = await self._database.read("get_listed", ids=dumps(task_ids).decode())
        return {row[0]: ListedRow(*row) for row in rows}

    async def total(self, query: TaskQuery) -> int:
        """Count the tasks that pass. With a filter that has no count, it stops at MOST_COUNTED."""
        query = replace(query, cursor="")
        others = query.id, query.user, query.words, query.until, query.needs_store
        if any(others) or (not query.owner and (query.since or query.context)):
            return len(await self.select(query, MOST_COUNTED))
        name = "count_tasks" if query.owner else "count_states"
        name += "_in_context" if query.context else "_since" if query.since else ""
        since = micros(query.since) if query.since else 0
        counts = await self._database.read(
            name, agent=self._agent, owner=query.owner, since=since, context_id=query.context
        )
        own = sum(count for state, count in counts if TaskState[state] in query.states)
        return int(own) + len(await self._sent(query, MOST_COUNTED))

    async def count_states(self) -> dict[TaskState, int]:
        counts = dict.fromkeys(_STATES, 0)
        for state, count in await self._database.read("count_states", agent=self._agent):
            counts[TaskState[state]] += count
        return counts

    async def tally(self, owner: str, since: int) -> list[OwnerTally]:
        """Count the tasks that changed since a time, up to MOST_TALLIED in each state."""
        name, totals = "tally_state_of_owner" if owner else "tally_state", dict[str, OwnerTally]()
        values = {"agent": self._agent, "owner": owner, "since": since, "limit": MOST_TALLIED}
        for state in _STATES:
            has_failed = state in FAILURES
            for key, count in await self._database.read(name, state=state.name, **values):
                _, tasks, failed = totals.get(key, (key, 0, 0))
                totals[key] = OwnerTally(key, tasks + count, failed + count * has_failed)
        return list(totals.values())

    async def _sent(self, query: TaskQuery, limit: int) -> list[Position]:
        asking = [state for state in query.states if state in WAITING]
        if not (query.sent_for and asking and query.user in ("", query.sent_for)):
            return []
        theirs = replace(query, owner="", user=query.sent_for)
        return await self._walk(theirs, asking, limit, is_sent=True)

    async def _walk(
        self, query: TaskQuery, states: list[TaskState], limit: int, *, is_sent: bool = False
    ) -> list[Position]:
        words = query.searched_words()
        name, walks = await self._plan(query, states, words)
        before, before_id = query.start()
        values = {
            "agent": self._agent,
            "id": query.id,
            "context": query.context,
            "user": query.user,
            "owner": query.owner,
            "states": " ".join(state.name for state in states),
            "status": query.status if query.needs_store else "",
            "is_sent": int(is_sent),
            "ids": dumps(words).decode(),
            "word_count": len(words),
            "since": micros(query.since) if query.since else 0,
            "until": micros(query.until) if query.until else LATEST,
            "before": before,
            "period": before // PERIOD,
            "before_id": before_id,
            "limit": limit,
        }
        found = [row for walk in walks for row in await self._database.read(name, **values, **walk)]
        return [(time, task_id) for time, task_id in found]

    async def _plan(
        self, query: TaskQuery, states: list[TaskState], words: list[str]
    ) -> tuple[str, list[dict[str, Any]]]:
        """Choose the narrowest index, and the ranges of it to walk."""
        if query.id or query.context:
            return "select_by_id", [{}]
        if query.status == "undelivered":
            return "select_undelivered", [{}]
        if query.status in _PARKED:
            return "select_by_parked", [{"parked": each} for each in _PARKED[query.status]]
        if words:
            count = partial(self._database.read, "count_word", agent=self._agent)
            counts = {word: tuple((await count(word=word))[0]) for word in words}
            return "select_by_word", [{"word": min(words, key=counts.__getitem__)}]
        index = "owner" if query.owner else "user" if query.user else "state"
        return f"select_by_{index}", [{"state": state.name} for state in states]
