"""Keeps the audit trail: who did what, for whom, and how it ended.

A call only adds an entry to a list. The list is stored as one row, with some other write's sync
if one comes in time, so a crash can lose the last second's calls. A change to keys or to the
registry is stored before it is acknowledged.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta

from moot._utils.periodic import PeriodicTask, background
from moot.protocol.errors import A2AError, Unavailable
from moot.store.database import Database, Statement
from moot.store.documents import Trail, commit_queued
from moot.telemetry import encodable, log
from moot.trust.callers import Caller

OK = "ok"
BATCH = 1000

_LONGEST = 400
_PERIOD = 0.5
_LAST_TRIES = 2  # A stop waits this many seconds for a store that is failing.
_MOST_WAITING = 100_000
# Of each kind of refusal, this many are kept singly at once, then one each so many seconds.
_BURST, _REFILL = 1000, 5
_SUMMARY_PERIOD = 60
_PRUNED_AT_ONCE, _PRUNE_PAGE = 5000, 20  # rows in one commit, and in one read

Text = Annotated[str, Meta(max_length=_LONGEST)]


class AuditEntry(msgspec.Struct, omit_defaults=True, gc=False):
    """One request or change in the audit trail."""

    time: Annotated[float, Meta(ge=0, le=1e11)]
    service: Text  # where it happened
    event: Text  # an A2A operation, a route, or a change such as "revoke"
    outcome: Text  # "ok", or the reason of an error
    caller: Text = ""
    user: Text = ""  # whom the caller acted for
    agent: Text = ""
    task: Text = ""
    trace: Text = ""
    credential: Text = ""  # the id that `moot keys revoke` takes
    peer: Text = ""
    detail: Text = ""
    count: int = 1  # more where reads were repeated, or refusals were too many to keep singly


Deliver = Callable[[list[AuditEntry]], Awaitable[None]]


class Spool(Protocol):
    """Keeps entries in an agent's store until its gateway has them."""

    def statement(self, entry: AuditEntry) -> Statement: ...

    async def committed(self) -> None: ...


def clip(text: str) -> str:
    """Cut and clean a caller's text, so that it can be stored."""
    return text[:_LONGEST] if text.isascii() else encodable(text[:_LONGEST])


class Audit:
    """Collects one service's audit entries and stores them in batches.

    Args:
        service: The service's name, which also names its trail.
        database: The store that holds the trail.
        deliver: Takes each batch in place of the trail. An agent in a mesh uses it to send
            its entries to the gateway.
    """

    def __init__(self, service: str, database: Database, deliver: Deliver | None = None) -> None:
        self.service, self._database = service, database
        self.trail: Trail[list[AuditEntry]] = Trail(database, f"audit/{service}", list[AuditEntry])
        self._deliver = deliver
        self.spool: Spool | None = None  # An agent in a mesh has one.
        self._waiting: list[AuditEntry] = []
        self._reads: dict[tuple[str, ...], AuditEntry] = {}
        self._allowances: dict[tuple[str, bool], tuple[float, float]] = {}
        self._summaries: dict[str, AuditEntry] = {}
        self._flushing = asyncio.Lock()

    def add(self, entry: AuditEntry, *, is_read: bool = False) -> None:
        if len(self._waiting) >= _MOST_WAITING or (
            entry.outcome != OK and not self._take_allowance(entry)
        ):
            self._summarise(entry)
        elif not is_read:
            self._waiting.append(entry)
        else:
            key = entry.event, entry.outcome, entry.caller, entry.user, entry.agent, entry.task
            first = self._reads.setdefault(key, entry)
            if first is entry:
                self._waiting.append(entry)
            else:
                first.count += 1

    async def change(
        self, caller: Caller, event: str, *, agent: str = "", detail: str = ""
    ) -> None:
        """Record something that was done to the mesh, and wait until it is stored.

        Raises:
            Unavailable: The store failed. The entry waits in memory for its return.
        """
        entry = AuditEntry(time.time(), self.service, event, OK)
        entry.caller, entry.user = clip(caller.name), clip(caller.on_behalf_of)
        entry.agent, entry.detail = clip(agent), clip(detail)
        self._waiting.append(entry)
        try:
            await self.flush()
        except A2AError as error:
            raise Unavailable("The change is not yet in the audit trail; try again") from error

    def statement(self, entry: AuditEntry) -> Statement:
        """Return what stores an entry in the commit of the very change that it records."""
        return self.spool.statement(entry) if self.spool else self.trail.statement([entry])

    async def committed(self) -> None:
        """Pass on what `statement` stored, if the trail is elsewhere and can be reached."""
        if self.spool:
            await self.spool.committed()

    async def flush(self, linger: float = 0) -> None:
        batches = [self._waiting[at : at + BATCH] for at in range(0, len(self._waiting), BATCH)]
        self._waiting, self._reads = [], {}
        outcomes = await asyncio.gather(
            *(self._store(batch, linger) for batch in batches), return_exceptions=True
        )
        for batch, outcome in zip(batches, outcomes, strict=True):
            if outcome is not None:
                self._waiting += batch
        if failure := next(filter(None, outcomes), None):
            raise failure

    async def settle(self) -> None:
        """Store every entry so far, those that are waiting for another write's sync included."""
        if self._flushing.locked() and self._deliver is None:
            await commit_queued(self._database)
        async with self._flushing:
            await self.flush()

    async def prune(self, retention: float) -> None:
        """Remove the oldest entries, up to the first that is within `retention`, and say so."""
        cutoff = time.time() - retention
        while expired := await self._expired(cutoff):
            until = datetime.fromtimestamp(cutoff, UTC).isoformat(timespec="seconds")
            detail = f"entries removed: {sum(expired.values())}, all from before {until}"
            record = AuditEntry(time.time(), self.service, "prune", OK, detail=detail)
            await self.trail.prune(min(expired), max(expired), [record])

    async def _expired(self, cutoff: float) -> dict[int, int]:
        """The number and size of each batch at the trail's start that is wholly before `cutoff`."""
        sizes: dict[int, int] = {}
        last = 0
        while len(sizes) < _PRUNED_AT_ONCE and (rows := await self.trail.after(last, _PRUNE_PAGE)):
            for number, batch in rows:
                if any(entry.time >= cutoff for entry in batch):
                    return sizes
                sizes[number], last = len(batch), number
        return sizes

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background(PeriodicTask(self._tick, _PERIOD)()):
                yield
        finally:
            await self._finish()

    async def _finish(self) -> None:
        give_up = time.monotonic() + _LAST_TRIES
        while True:
            self._close_summaries(0)
            try:
                await self.settle()
            except A2AError as error:
                if time.monotonic() > give_up:
                    log.error("%d audit entries are lost: %s", len(self._waiting), error)
                    return
                await asyncio.sleep(0.1)
            if not (self._waiting or self._summaries):  # More may have come during the write.
                return

    async def _tick(self) -> None:
        self._close_summaries(_SUMMARY_PERIOD)
        if self._waiting:
            await asyncio.shield(self._flush_lingering())  # A stop must not drop a batch.

    async def _flush_lingering(self) -> None:
        async with self._flushing:
            with suppress(A2AError):  # The store has logged it.
                await self.flush(_PERIOD)

    async def _store(self, batch: list[AuditEntry], linger: float) -> None:
        if self._deliver is None:
            await self.trail.append(batch, linger=linger)
        else:
            await self._deliver(batch)

    def _take_allowance(self, entry: AuditEntry) -> bool:
        """Strangers have their own allowance, so their flood hides no known caller's refusal."""
        kind, now = (entry.outcome, bool(entry.caller)), time.monotonic()
        level, then = self._allowances.get(kind, (_BURST, now))
        level = min(level + (now - then) / _REFILL, _BURST)
        self._allowances[kind] = level - (level >= 1), now
        return level >= 1

    def _summarise(self, entry: AuditEntry) -> None:
        if summary := self._summaries.get(entry.outcome):
            summary.count += 1
        else:
            self._summaries[entry.outcome] = AuditEntry(
                entry.time, self.service, "flood", entry.outcome
            )

    def _close_summaries(self, age: float) -> None:
        for outcome, summary in list(self._summaries.items()):
            if not age or (summary.time + age < time.time() and len(self._waiting) < _MOST_WAITING):
                self._waiting.append(self._summaries.pop(outcome))
