"""Runs a handler's operations, or gives it their records.

A handler runs again from the top after a crash, a wait or an answer. Each operation first claims
its record (records.py). If that has an ending, the operation returns it when its turn comes
(scheduler.py). If not, the operation runs, and its ending is stored before the handler sees it.

An operation that the handler itself cancels, by a time-out or a lost race, is recorded as
*abandoned*. A rerun does not run it, but brings about the same cancel.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from itertools import takewhile
from typing import Any, NoReturn, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from moot.runtime import keys
from moot.runtime.budget import Account
from moot.runtime.failures import Failed
from moot.runtime.journal import Journal, halt
from moot.runtime.output import Output, as_json
from moot.runtime.replay.effects import Effects
from moot.runtime.replay.recorded_errors import record_error
from moot.runtime.replay.records import Claim, Conflict, Record, Records
from moot.runtime.replay.scheduler import Scheduler, SchedulerHost
from moot.runtime.replay.scopes import Scope, ScopeTree, current_scope
from moot.runtime.replay.signatures import Signature, captures_of
from moot.runtime.replay.tickets import Wait
from moot.runtime.replay.values import Unrecordable, ValueCodec

T = TypeVar("T")
Perform = Callable[[str], Awaitable[Any]]  # It is given the operation's key.

_WITH_CODE = ("step", "attempt", "compensate")  # the kinds that run the author's code


class ReplayHost(SchedulerHost, Protocol):
    async def perform(self, claim: Claim, work: Callable[[], Awaitable[Any]]) -> Any:
        """Do the work of an operation that has no ending on record, if this run may."""

    async def before_new_work(self) -> None:
        """Return only if the task is still this run's own."""

    def progressed(self) -> None:
        """An operation has ended for the first time."""


class Replay:
    """Make it in the task that will call the handler. `began` is when the task first started."""

    def __init__(
        self,
        host: ReplayHost,
        journal: Journal,
        account: Account,
        records: Records,
        output: Output,
        began: int,
    ) -> None:
        self._host, self._journal, self.records = host, journal, records
        self.tree = ScopeTree()
        self._began = began
        self.effects = Effects(journal, account, records, self.tree, output)
        self.noted, self.emit, self.idle = records.noted, self.effects.emit, self.tree.idle
        self._started = time.monotonic()
        self._rerun_at = host.now() if journal.row.fence > 1 else 0
        self._last_abandoned = 0
        self._wakes = 0
        self._places: set[str] = set()
        self._stopped = False

    @cached_property
    def scheduler(self) -> Scheduler:
        """It is made on first use, since many handlers have no operation."""
        scheduler = Scheduler(self._host, self._journal, self.records, self.tree, self._began)
        if self._stopped:
            scheduler.stop()
        return scheduler

    def branches_at_work(self) -> int:
        """Return how many operations are under way that are not calls, and contain no other."""
        innermost = self.tree.active - {scope.parent for scope in self.tree.active}
        return sum(keys.kind_of(scope.key) != "call" and not scope.idle for scope in innermost)

    async def claim(self, kind: str, name: str, arguments: Any, function: Any = None) -> Claim:
        """Find the key and the record of an operation that the handler has reached."""
        signature = self._signature(kind, name, arguments, function)
        try:
            return await self.scheduler.claim(signature)
        except asyncio.CancelledError:
            await self._pass_late(self.records.closest([signature]).get(signature))
            raise

    async def register_undo(
        self, name: str, arguments: Any, function: Any, on_key: Callable[[str], None]
    ) -> None:
        """Record an undo. Once it is reached it counts, even if its branch is then cancelled."""

        def keep(claim: Claim) -> None:
            if claim.record is None:  # It may run from now on, and a retry must know of that.
                self._journal.record(claim.key, self._open(claim).record, counted=False)
            on_key(claim.key)

        signature = self._signature("undo", name, arguments, function)
        try:
            claim = await self.scheduler.claim(signature)
        except asyncio.CancelledError:
            if not (self._stopped or self._journal.closed):
                late = self.records.closest([signature]).get(signature)
                keep(late or self.records.new(signature))
                await self._pass_late(late)
            raise
        keep(claim)
        await self.run(claim, _nothing)

    def _signature(self, kind: str, name: str, arguments: Any, function: Any) -> Signature:
        scope, task = self.tree.current, asyncio.current_task()
        signature = Signature.of(scope.key, kind, name, arguments)
        if scope.branches or task is not scope.task:
            signature.branch = scope.branches.get(task, "") if task else ""
            signature.captures = captures_of(function)
        return signature

    async def _pass_late(self, claim: Claim | None) -> None:
        """Pass the record of an operation that lost a race before its record was settled."""
        if claim is not None and claim.record is not None and not claim.record.is_open:
            await self._pass_cancelled(claim.key, claim.record)

    async def run(self, claim: Claim, perform: Perform, result: type[T] | None = None) -> T:
        """Return an operation's result or raise its error, performing it first if need be.

        Without a `result` type, the value may be of any type that values.py can store.
        """
        key, record = claim.key, claim.record
        if record is not None and not record.is_open:
            try:
                await self.scheduler.complete(key, record, is_replayed=True)
            except asyncio.CancelledError:
                await self._pass_cancelled(key, record)
                raise
            if not record.unfinished:
                return await self._replayed(key, record, result)
            self.records.pending.pop(key, None)  # No cancel came, so it runs after all.
        return await self._performed(claim, perform, result)

    async def _pass_cancelled(self, key: str, record: Record) -> None:
        """Its clean-up once took time, and what other branches finished meanwhile goes first."""
        pending = self.records.pending
        earlier = takewhile(lambda each: each.order < record.order, pending.values())
        is_ahead = record.abandoned and any(not each.abandoned for each in earlier)
        try:
            if is_ahead and not (self._stopped or self._journal.closed):
                await self.scheduler.complete(key, replace(record, abandoned=0), is_replayed=False)
        finally:
            self._retrace(key, record)

    def _retrace(self, key: str, record: Record) -> None:
        if not self._stopped:
            self.records.retire(key)
            self.effects.retrace(record)
            self.scheduler.notice()

    async def _replayed(self, key: str, record: Record, result: type[T] | None) -> T:
        if record.failure is not None:
            self._retrace(key, record)
            raise record.failure.rebuild()
        try:
            value = _decode(record, result, ValueCodec())
        except Exception as error:
            await self.hold(Conflict(key, f"its recorded value no longer fits ({error})"))
        self._retrace(key, record)
        return value

    async def hold(self, conflict: Conflict) -> NoReturn:
        """Hold the task, once the other operations under way have ended."""
        self.scheduler.conflict = conflict
        while True:
            await self.scheduler.wait(Wait(kind="held", text=""))

    async def _performed(self, claim: Claim, perform: Perform, result: type[T] | None) -> T:
        if claim.record is not None:
            await self.scheduler.start(claim)
        scope = self._open(claim)
        try:
            outcome, error = await self._execute(claim, scope, perform, result)
            if not self.tree.is_sequential:
                await self.scheduler.complete(scope.key, scope.record, is_replayed=False)
        except asyncio.CancelledError:
            if not (self._journal.closed or self._stopped):  # Otherwise it was merely cut off.
                scope.record.abandoned = time.monotonic() - self._started or 1
                self._store_ending(scope)
                self._last_abandoned = scope.record.ended
            raise
        finally:
            if scope.parent is not None and scope.parent.parent is not None:
                scope.parent.effects += scope.effects
        if scope.record.ended < self._last_abandoned:  # The handler learnt of that cancel first.
            self._store_ending(scope)
        if error is not None:
            raise error
        value: T = outcome
        return value

    def _open(self, claim: Claim) -> Scope:
        signature, earlier = claim.signature, claim.record
        is_resumed = earlier is not None and self.records.has_work(claim.key)
        record = Record(
            unfinished=True,
            began=(is_resumed and earlier and earlier.began) or self._host.now(),
            rerun_at=self._rerun_at,
            waited=bool(earlier and earlier.waited),
            arguments=signature.arguments,
            branch=signature.branch,
            captures=signature.captures,
        )
        has_code = keys.kind_of(claim.key) in _WITH_CODE
        scope = Scope(
            self.tree, claim.key, self.tree.current, record, asyncio.current_task(), has_code
        )
        scope.is_stored, scope.is_new = bool(earlier and earlier.is_open), not is_resumed
        return scope

    async def _execute(
        self, claim: Claim, scope: Scope, perform: Perform, result: type[T] | None
    ) -> tuple[Any, Exception | None]:
        record, codec = scope.record, ValueCodec()
        outcome, error = None, None
        self.tree.active.add(scope)
        self.tree.occupy(scope.task)
        token = current_scope.set(scope)
        try:
            try:
                value = await self._host.perform(claim, lambda: self._begin(scope, perform))
                _encode(scope.key, record, value, result, codec)
                outcome = _decode(record, result, codec)
            except Exception as raised:
                record.value, record.typed = msgspec.Raw(b"null"), False
                record.failure, error = record_error(raised)
            if self._stopped:
                await halt()
            record.unfinished = False
            self._store_ending(scope)
            self._host.progressed()
            await self._journal.sync()
        finally:
            current_scope.reset(token)
            self.tree.vacate(scope.task)
            self.tree.close(scope)
            self.scheduler.notice()
        return outcome, error

    async def _begin(self, scope: Scope, perform: Perform) -> Any:
        # A rerun must be able to tell a parallel operation from its neighbours even if it is cut
        # off. One that runs alone is stored only when something is stored inside it.
        if scope.record.captures is not None and not scope.is_stored:
            self.store_beginnings(scope)
            await self._journal.sync()
        elif scope.parent is not None:
            self.store_beginnings(scope.parent)
        await self._host.before_new_work()  # It comes last, since any wait may outlast the lease.
        return await perform(scope.key)

    def store_beginnings(self, innermost: Scope) -> None:
        for scope in innermost.chain():
            if not scope.is_stored:
                scope.is_stored = True
                self._journal.record(scope.key, scope.record)

    def mark(self, key: str, value: Any) -> None:
        """Store a mark of the current operation with the next commit."""
        self.store_beginnings(self.tree.current)
        self._journal.record(key, value)

    async def keep_place(self, kind: keys.Mark) -> None:
        """Have a rerun get here no sooner than the first run did, the first time in each branch.

        This is for an error that has no record, and that may cancel the other branches.
        """
        root, task = self.tree.root, asyncio.current_task()
        if task is None or self.tree.is_sequential or self.tree.current is not root:
            return
        if (key := keys.mark("", kind, root.branches.get(task, ""))) in self._places:
            return
        self._places.add(key)
        if place := self.records.noted(key, Record):
            await self.scheduler.complete(key, place, is_replayed=False)
        else:
            place = Record(turn=self.effects.output.turn, ended=self.records.latest)
            self._journal.record(key, place, counted=False)

    def _store_ending(self, scope: Scope) -> None:
        record = scope.record
        is_first = not (record.ended or record.abandoned)
        # A call whose answer was passed on before a crash ends without meeting its question again.
        for unused in self.records.retire(scope.key):
            self.effects.passed(unused)
        if self.effects.is_muted and not self.records.pending:
            self.effects.unmute()
        self.records.latest = record.ended = max(self._host.now(), self.records.latest + 1)
        record.effects, record.turn = scope.effects, self.effects.output.turn
        record.rerun_at, record.reached = self._rerun_at, self.scheduler.timeline.reached()
        if (asked := self.records.open_question) and f"{asked}/".startswith(f"{scope.key}/"):
            self.records.open_question = ""
            self._journal.resume()
        self.effects.account_for(scope)
        self.effects.repeats.passed(record)
        self.effects.repeats.forget(scope.key)
        self._journal.record(scope.key, record, counted=is_first)

    async def wait(
        self, wait: Wait, check: Callable[[], Awaitable[T | None]] | None = None
    ) -> T | None:
        """Wait inside an operation, until `check` finds something or the wait's time has come.

        `check` is called at once, and again whenever the task is woken. The task may be suspended
        meanwhile, and then the operation runs again. Returns None if the time has come.
        """
        while True:
            wakes = self._wakes
            if check is not None and (found := await check()) is not None:
                return found
            for scope in self.tree.current.chain():
                scope.is_stored &= scope.record.waited
                scope.record.waited = True
            self.store_beginnings(self.tree.current)
            if wakes == self._wakes and not await self.scheduler.wait(wait):
                return None
            await self._journal.sync()  # A wake that comes from now on is not missed.

    def wake(self) -> None:
        self._wakes += 1
        self.scheduler.wake()

    def stop(self) -> None:
        """End the handler's branches, and record nothing more of them."""
        self._stopped = True
        if "scheduler" in vars(self):
            self.scheduler.stop()
        self.tree.cancel()


async def _nothing(key: str) -> None:
    pass


def _encode(key: str, record: Record, value: Any, result: Any, codec: ValueCodec) -> None:
    if result is not None:
        record.value = msgspec.Raw(as_json(value))
        return
    try:
        record.value, record.typed = msgspec.Raw(as_json(codec.encode(value))), codec.has_tags
    except (Unrecordable, RecursionError) as error:
        what = error if isinstance(error, Unrecordable) else "a value that contains itself"
        raise Failed(
            f"The {keys.describe(key)} returned {what}, which cannot be recorded; "
            "return JSON, bytes, a dataclass or a Pydantic model"
        ) from None


def _decode(record: Record, result: type[T] | None, codec: ValueCodec) -> T:
    if result is not None:
        return msgspec.json.decode(record.value, type=result)
    stored = msgspec.json.decode(record.value)
    value: T = codec.decode(stored) if record.typed else stored
    return value
