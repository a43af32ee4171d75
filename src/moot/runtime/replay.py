"""Recorded operations, and what a rerun does with them.

A handler runs again from the top after a crash or an answer. Each `step`, `call`, `tool` and `ask`
has a key: its kind, its name, a hash of its arguments and its occurrence, under the key of the step
that contains it. Keys do not depend on timing, so results stay in place under `asyncio.gather`.

A *turn* is the stretch between two answers. Output is muted while a rerun retraces earlier turns,
that is until it meets a record made in this turn, or work that it has not done before.

An operation that the handler itself cancels (a time-out, a lost race) is recorded as *abandoned*.
A rerun does not run it, but waits for the same cancel, and so takes the same path.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from moot._utils.clock import micros_now
from moot.protocol.codec import digest
from moot.protocol.types import Message, Part
from moot.runtime import keys
from moot.runtime.budget import Account, Usage
from moot.runtime.failures import Exhausted, Failure
from moot.runtime.journal import Journal, halt
from moot.runtime.output import Output, as_json

T = TypeVar("T")
_EARLIER = -1
_SLACK = 1.0  # seconds by which a rerun may be slower to abandon an operation


class Effect(msgspec.Struct, omit_defaults=True):
    """Something that an operation did besides giving its result."""

    kind: Literal["write", "artifact", "progress", "draft", "closing", "charge", "exhausted"]
    texts: list[str] = []
    parts: list[Part] = []
    name: str = ""
    usage: Usage | None = None
    turn: int = 0


class Record(msgspec.Struct, omit_defaults=True):
    value: msgspec.Raw = msgspec.Raw(b"null")
    failure: Failure | None = None
    effects: list[Effect] = []
    turn: int = 0
    began: int = 0  # in microseconds
    ended: int = 0
    abandoned: float = 0  # after how many seconds of its run, if it was
    unfinished: bool = False  # It has neither value nor failure.


class Question(msgspec.Struct, omit_defaults=True):
    turn: int  # The answer is the task's follow-up message of this index.
    shown_aside: dict[str, int] = {}


class Host(Protocol):
    """What a replay needs of its run."""

    async def before_new_work(self) -> None: ...

    def park(self, parts: list[Part], auth: bool) -> None: ...

    def leave(self) -> None: ...


class Scope:
    """An operation under way, or the handler itself."""

    def __init__(self, key: str = "", parent: "Scope | None" = None) -> None:
        self.key, self.parent = key, parent
        self.task = asyncio.current_task()
        self.began = micros_now()
        self.occurrences: dict[str, int] = {}
        self.effects: list[Effect] = []
        self.idle = 0  # how many things inside it wait for what only a later turn can bring


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Replay:
    def __init__(
        self,
        host: Host,
        journal: Journal,
        account: Account,
        records: dict[str, bytes],
        answers: list[Message],
    ) -> None:
        self._host, self._journal, self._account = host, journal, account
        self._records, self._answers = records, answers
        self._turn = len(answers)
        self._muted = bool(answers)
        self._root = Scope()
        self._started = time.monotonic()
        self._active: set[Scope] = set()
        self._asking = asyncio.Lock()
        self._changed = asyncio.Event()
        self.output = Output(journal, self._turn)
        self.exhausted: Exhausted | None = None  # It fails the task even if it was caught.
        self.leaving = False  # Start no new operation: the task is about to be handed over.
        # A side branch of a `gather` has no order against the question, so its output is matched
        # by content instead.
        self._shown_aside: dict[str, int] = {}
        self._to_skip: Counter[str] = Counter()
        for key in records:
            if _is_ask(key) and (question := self.noted(key, Question)):
                self._to_skip.update(question.shown_aside)

    @property
    def scope(self) -> Scope:
        return _current.get() or self._root

    @property
    def retracing(self) -> bool:
        """Whether the handler is still going over what it did before the latest answer."""
        return self._muted

    @property
    def under_way(self) -> list[Scope]:
        return list(self._active)

    def branches_at_work(self) -> int:
        """How many operations are under way that are not calls, and contain no other."""
        innermost = self._active - {scope.parent for scope in self._active}
        return sum(keys.kind_of(scope.key) != "call" for scope in innermost)

    def key(self, kind: str, name: str, arguments: Any) -> str:
        scope = self.scope
        hashed = _hashable([name, arguments])
        base = keys.base(scope.key, kind, name, digest(hashed))
        scope.occurrences[base] = occurrence = scope.occurrences.get(base, 0) + 1
        return f"{base}:{occurrence}"

    def noted(self, key: str, kind: type[T]) -> T | None:
        """What an earlier run stored under `key`."""
        body = self._records.get(key)
        return None if body is None else msgspec.json.decode(body, type=kind)

    async def run(self, key: str, perform: Callable[[], Awaitable[Any]], kind: type[T]) -> T:
        """Give the record under `key`, making it first if there is none."""
        record = self.noted(key, Record)
        if record is not None and record.abandoned:
            await self._expect_cancel(key, record)
        if record is None or record.unfinished:
            record = await self._perform(key, perform)
        else:
            self._retrace(record)
            if record.failure is not None:
                raise record.failure.rebuild()
        return msgspec.json.decode(record.value, type=kind)

    def _retrace(self, record: Record) -> None:
        self._muted &= record.turn != self._turn
        for effect in record.effects:
            self._apply(effect)

    async def _expect_cancel(self, key: str, record: Record) -> None:
        """Returns only if the handler outwaits any timer that its earlier run can have set."""
        self._active.add(scope := Scope(key))
        try:
            await asyncio.sleep(record.abandoned + _SLACK)
        except asyncio.CancelledError:
            self._retrace(record)
            raise
        finally:
            self._active.discard(scope)
            self._changed.set()

    async def _perform(self, key: str, perform: Callable[[], Awaitable[Any]]) -> Record:
        parent = self.scope
        if parent is self._root:
            await self._wait_for_go()
        await self._host.before_new_work()
        if self._muted:
            self._muted = any(_is_ask(known) and known.startswith(key) for known in self._records)
        scope = Scope(key, parent)
        self._active.add(scope)
        token = _current.set(scope)
        record = None
        try:
            try:
                record = Record(msgspec.Raw(as_json(await perform())))
            except Exception as error:
                self._store(scope, record := Record(failure=Failure.of(error)))
                await self._journal.sync()
                raise
            self._store(scope, record)
            await self._journal.sync()
            return record
        except asyncio.CancelledError:
            if not self._journal.closed:  # Otherwise the run is over, and it was merely cut off.
                record = record or Record(unfinished=True)
                record.abandoned = time.monotonic() - self._started or _SLACK
                self._store(scope, record)
            raise
        finally:
            _current.reset(token)
            if parent is not self._root:
                parent.effects += scope.effects
            self._active.discard(scope)
            self._changed.set()

    def _store(self, scope: Scope, record: Record) -> None:
        # A call whose answer was passed on before a crash ends without meeting its question again.
        self._muted = False
        record.effects, record.turn = scope.effects, self._turn
        record.began, record.ended = scope.began, micros_now()
        self._journal.record(scope.key, record)

    async def _wait_for_go(self) -> None:
        while self._asking.locked():
            async with self._asking:
                pass
        if self.leaving:
            await self._until_quiet()
            self._host.leave()
            await halt()

    async def ask(self, key: str, parts: list[Part], auth: bool) -> Message:
        """Give the answer if it has come; else park the task, and never return."""
        question = self.noted(key, Question)
        if question is not None:
            self._muted &= question.turn + 1 != self._turn
            return self._answers[question.turn]
        with self.idle():
            async with self._asking:
                await self._until_quiet()
                self._journal.record(key, Question(self._turn, self._shown_aside))
                self._host.park(parts, auth)
        return await halt()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """While inside, the current operation does not keep a question from being put."""
        chain = []
        scope: Scope | None = self.scope
        while scope is not None:
            chain.append(scope)
            scope.idle += 1
            scope = scope.parent
        self._changed.set()
        try:
            yield
        finally:
            for scope in chain:
                scope.idle -= 1

    async def _until_quiet(self) -> None:
        while any(not scope.idle for scope in self._active):
            self._changed.clear()
            await self._changed.wait()

    def emit(self, effect: Effect) -> None:
        """Do something now, and remember it as part of the current operation."""
        scope = self.scope
        repeated = self._muted
        is_aside = scope is self._root and asyncio.current_task() is not scope.task
        if is_aside and effect.kind in ("write", "artifact", "progress"):
            repeated = self._repeats_aside(digest(effect))
        effect.turn = _EARLIER if repeated else self._turn
        self._apply(effect)

    def _repeats_aside(self, content: str) -> bool:
        if self._to_skip[content] > 0:
            self._to_skip[content] -= 1
            return True
        if not self._muted:
            self._shown_aside[content] = self._shown_aside.get(content, 0) + 1
        return self._muted

    def _apply(self, effect: Effect) -> None:
        if effect.usage is not None:
            self._account.charge(effect.usage)
        elif effect.kind == "exhausted":
            self.exhausted = Exhausted(effect.name)
        elif effect.kind == "closing":
            self.output.closing = effect.parts
        elif effect.kind == "draft":
            self.output.drafts[effect.name] = effect.parts
        elif effect.turn == self._turn:
            self._show(effect)
        scope = self.scope
        if scope is self._root or effect.kind == "progress":
            return
        last = scope.effects[-1] if scope.effects else None
        if last and last.kind == effect.kind == "write" and last.turn == effect.turn:
            last.texts += effect.texts
        else:
            if effect.kind == "draft":  # A step that drafts often must not record them all.
                same = ("draft", effect.name)
                scope.effects = [each for each in scope.effects if (each.kind, each.name) != same]
            scope.effects.append(effect)

    def _show(self, effect: Effect) -> None:
        if effect.kind == "write":
            for text in effect.texts:
                self.output.write(text)
        elif effect.kind == "artifact":
            self.output.artifact(effect.parts, effect.name)
        else:
            self.output.progress(effect.parts)

    def cancel_operations(self) -> None:
        """Stop what the handler started and left running."""
        for scope in self._active:
            if scope.task is not None and scope.task is not self._root.task:
                scope.task.cancel()


def _is_ask(key: str) -> bool:
    return keys.kind_of(key) == "ask"


def _hashable(value: Any, depth: int = 0) -> Any:
    try:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=_stand_in, order="deterministic")
    except (TypeError, RecursionError):  # It holds keys that JSON cannot have or sort, or itself.
        if depth > 5 or not isinstance(value, list | tuple | dict | set | frozenset):
            return type(value).__qualname__
        items = value.items() if isinstance(value, dict) else value
        hashes = [digest(_hashable(item, depth + 1)) for item in items]
        return hashes if isinstance(value, list | tuple) else sorted(hashes)


def _stand_in(value: Any) -> Any:
    """An argument that is not JSON counts by its type alone."""
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return type(value).__qualname__
