"""What both databases share: named statements, grouped commits and numbered migrations.

The statements live in sql/*.sql and are the same on both, but for the few `{macros}` that each
database spells its own way.
"""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from importlib.resources import files
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from moot._utils import backoff
from moot.protocol.errors import Unavailable, UsageError
from moot.telemetry import log

T = TypeVar("T")
Rows: TypeAlias = Sequence[Sequence[Any]]
Statement: TypeAlias = tuple[str, dict[str, Any]]

# What a write gives when its first statement changed something and has no RETURNING.
CHANGED: Rows = ((),)

_GROUP = 256
_SPACING, _MOST_SPACING = 0.001, 0.004
_PROBE = 0.5
_ENDED = "('COMPLETED', 'FAILED', 'CANCELED', 'REJECTED')"
_MACROS = {
    "ended": _ENDED,
    "suspended": str(2**62),  # the `due_at` of a delivery whose task is parked
    "task": "id, owner, context_id, state, seq, fence, crashes, origin, "
    "version, parked, strikes, undo",
    # A task that has begun is left to a live worker of its own version, if there is one.
    "claimable": """(
        task.version IN ('', :version) OR task.state = 'SUBMITTED' OR NOT EXISTS (
            SELECT 1 FROM moot_workers AS other
            WHERE other.agent = :agent AND other.version = task.version
              AND other.expires_at > {now}
        )
    )""",
    # The `worker` of a task that is taken from its own: the queue, unless it has no work left.
    "requeued": f"CASE WHEN state NOT IN {_ENDED} OR undo = 1 THEN '' END",
    "totals": ", ".join(f"CAST(sum({each}) AS BIGINT)" for each in ("tasks", "tokens", "cost")),
    "add_usage": """ON CONFLICT (agent, user_name, day, model{shard}) DO UPDATE SET
        tasks = moot_usage.tasks + excluded.tasks,
        delegated = moot_usage.delegated + excluded.delegated,
        tokens = moot_usage.tokens + excluded.tokens, cost = moot_usage.cost + excluded.cost""",
    "delivery": "task_id, kind, id, body, position, attempts, error, fence",
    # A list's filters. `|| ''` and `+ 0` leave the choice of index to the statement around it.
    "selected": """(
        :user IN ('', task.user_name) AND :owner IN ('', task.owner)
        AND :states LIKE '%' || task.state || '%' AND task.updated_at + 0 < :until
        AND (:status IN ('', task.parked) OR (
            :status = 'stranded' AND task.parked || '' <> '' AND (task.parked || '' = 'held'
                OR NOT EXISTS (
                    SELECT 1 FROM moot_workers AS other WHERE other.agent = :agent
                      AND other.version = task.version AND other.expires_at > {now}
                )
            )
        ) OR :status = 'undelivered' AND EXISTS (
            SELECT 1 FROM moot_outbox
            WHERE task_id = task.id AND kind = 'message' AND due_at IS NULL
        ))
        AND (:is_sent = 0 OR (SELECT is_sent FROM moot_requests WHERE task_id = task.id) = 1)
        AND (:word_count = 0 OR :word_count = (
            WITH wanted (word) AS ({ids})
            SELECT count(*) FROM moot_requests CROSS JOIN wanted
            WHERE task_id = task.id AND words LIKE '%"' || word || '"%'
        ))
    )""",
    # One state's part of a page of a caller's tasks. The state comes next.
    "owned": """SELECT id, updated_at FROM moot_tasks WHERE agent = :agent AND owner = :owner
        AND (updated_at, id) < (:before, :before_id) AND updated_at >= :since AND state =""",
    "latest": "ORDER BY updated_at DESC, id DESC LIMIT :limit",
    "forwarded": "id, agent, owner, context_id, state, updated_at, route",
}


class Write(Struct):
    """Statements that commit together. If the first changes no row, the others are skipped."""

    statements: Sequence[Statement]
    task_id: str  # the task whose log grows, if any
    done: asyncio.Future[Rows]


class Database(ABC):
    """Any failure of the database itself is raised as Unavailable, and heals by itself."""

    def __init__(self) -> None:
        # Told of tasks that another process appended to, where the database can say so.
        self.on_append: Callable[[list[str]], None] | None = None
        self.healthy = True
        self.format = 0  # It is set where the store is opened for reading only.
        self._pending: list[Write] = []
        self._urgent = False  # Something in `_pending` is being waited for.
        self._timer: asyncio.TimerHandle | None = None
        self._committer: asyncio.Task[None] | None = None
        self._prober: asyncio.Task[None] | None = None
        self._closing = False
        self._not_before = 0.0

    @abstractmethod
    async def open(self) -> None:
        """Connect and migrate, or raise UsageError."""

    @abstractmethod
    async def read(self, name: str, **arguments: Any) -> Rows: ...

    @abstractmethod
    async def fingerprint(self) -> str:
        """Return a value that belongs to where the data lies, so that a copy has another."""

    @abstractmethod
    async def _commit(self, group: list[Write]) -> list[Rows]:
        """Run the writes in one transaction, and return once it is synced."""

    @abstractmethod
    async def _disconnect(self) -> None: ...

    async def purge(self) -> None:  # noqa: B027
        """Clear what was deleted out of the store's files, where the database lets a client."""

    def write(
        self, *statements: Statement, task_id: str = "", linger: float = 0
    ) -> asyncio.Future[Rows]:
        """Queue a write. The future gives the first statement's rows once all is on disk.

        With `linger`, it waits that long for another write's commit before starting one.
        """
        loop = asyncio.get_running_loop()
        done: asyncio.Future[Rows] = loop.create_future()
        self._pending.append(Write(statements, task_id, done))
        if not linger:
            self._urgent = True
            self._start_commit()
        elif self._timer is None:
            self._timer = loop.call_later(linger, self._stop_lingering)
        return done

    def _stop_lingering(self) -> None:
        self._timer, self._urgent = None, True
        self._start_commit()

    def _start_commit(self) -> None:
        if self._committer is None and self._pending:
            self._committer = asyncio.create_task(self._commit_pending(), context=Context())

    async def aclose(self) -> None:
        self._closing = True
        if self._prober is not None:
            self._prober.cancel()
        self._stop_lingering()
        if self._committer is not None:
            await self._committer
        await self._disconnect()

    async def _commit_pending(self) -> None:
        # Whatever arrives during one commit shares the next, and so its sync.
        try:
            while self._pending and self._urgent:
                if (wait := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                group, self._pending = self._pending[:_GROUP], self._pending[_GROUP:]
                self._urgent = bool(self._pending)
                # The more writes met in this commit, the longer the next waits to gather more. A
                # lone caller never waits, and neither does a backlog.
                spacing = min(_SPACING * (len(group) - 1), _MOST_SPACING)
                self._not_before = 0 if self._urgent else time.monotonic() + spacing
                await self._settle(group)
        finally:
            self._committer = None

    async def _settle(self, group: list[Write]) -> None:
        try:
            results = await self._commit(group)
        except Exception as error:
            if len(group) > 1 and not isinstance(error, Unavailable):
                for write in group:  # One faulty write must not fail its neighbours.
                    await self._settle([write])
                return
            for write in group:
                if not write.done.done():
                    write.done.set_exception(error)
            return
        for write, rows in zip(group, results, strict=True):
            if not write.done.done():
                write.done.set_result(rows)

    def _failed(self, cause: BaseException) -> Unavailable:
        if self.healthy:
            log.error("the store is unavailable: %s", str(cause) or type(cause).__name__)
        self.healthy = False
        if not self._closing and (self._prober is None or self._prober.done()):
            self._prober = asyncio.create_task(self._probe(), context=Context())
        return Unavailable("The store is unavailable for now; try again")

    async def _probe(self) -> None:
        """A service that is not ready is sent no requests, so none would show that it healed."""
        values = {"space": "store", "key": "probe", "body": b"0", "replace": True, "ttl": 0}
        while not self.healthy:
            await asyncio.sleep(_PROBE)
            with suppress(Exception):
                await self.write(("put_document", values))

    def _worked(self) -> None:
        if not self.healthy:
            log.info("the store is available again")
        self.healthy = True


async def retry_unavailable(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat something that is safe to repeat, until the store is back."""
    failures = 0
    while True:
        try:
            return await attempt()
        except Unavailable:
            await asyncio.sleep(retry_delay(failures))
            failures += 1


def retry_delay(failures: int) -> float:
    return backoff.delay(failures, 0.05, 1)


def read_statements(macros: Mapping[str, str]) -> dict[str, str]:
    statements = {}
    for file in (files("moot.store") / "sql").iterdir():
        for block in file.read_text("utf-8").split("-- name: ")[1:]:
            name, _, text = block.partition("\n")
            expanded = re.sub(r"--.*", "", text).strip().format(**_MACROS, **macros)
            statements[name] = expanded.format(**macros)  # One macro may use another.
    return statements


def migrations_after(version: int, dialect: str, where: str) -> list[tuple[int, str]]:
    """The scripts that bring a store of format `version` up to date, with their numbers."""
    folder = files("moot.store") / "migrations" / dialect
    texts: dict[int, str] = {}
    for file in sorted(folder.iterdir(), key=lambda file: file.name):  # A format may have several.
        number = int(file.name[:4])
        texts[number] = texts.get(number, "") + file.read_text("utf-8")
    scripts = list(texts.items())
    latest = scripts[-1][0]
    if version > latest:
        raise UsageError(
            f"the store {where} has had migration {version}, and this Moot knows {latest}; "
            "upgrade Moot"
        )
    return scripts[version:]
