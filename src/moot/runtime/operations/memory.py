"""`ctx.memory`: what an agent remembers about the task's user.

A change goes into the commit that stores its record. The record of a search holds only ids, so a
memory's text is in one place, and forgetting it leaves no copy behind in the tasks that read it.
"""

import asyncio
import builtins
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec

from moot._utils.clock import micros, moment_of
from moot.memory.cache import IndexedSet
from moot.protocol.codec import well_formed
from moot.runtime.failures import Failed
from moot.runtime.journal import halt
from moot.runtime.operations.recorded import recorded
from moot.runtime.operations.step import idempotency_key
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.store.memories import Memory
from moot.trust.callers import ANONYMOUS

_ID_LENGTH = 20
_MOST_IMPORTANT = 10
_MOST_CITED = 1000
_NO_USER = (
    "Memory belongs to a user, and this request names none. Others can reach this agent, so "
    "anonymous callers would share their memories. Send a token, which `moot token NAME` makes"
)
_PUBLIC = "A user's memories cannot be used here, since other people will see the answer"


class Memories:
    """The memories of the task's user at this agent. Every method is a recorded operation.

    A caller with no token has memories only where no other machine can reach the mesh. Elsewhere,
    each method raises `Failed` for such a caller. So it does in a task that `is_public`.
    """

    def __init__(
        self, run: RunState, name: str = "", *, is_public: Callable[[], bool] = lambda: False
    ) -> None:
        self._is_public = is_public
        self._run, self._name, self._cache = run, name, run.runtime.memories
        self._stored = self._cache.stored(user="" if name else run.spec.caller.user, name=name)

    def shared(self, name: str) -> "Memories":
        """Return memories that belong to the agent, and that the tasks of all its users can read.

        Args:
            name: Tells them from the agent's other shared memories.

        Raises:
            Failed: The name is empty, too long or not printable.
        """
        most = self._run.runtime.settings.max_id_length
        if not (isinstance(name, str) and 0 < len(name) <= most and name.isprintable()):
            raise Failed(f"A shared memory's name must be 1 to {most} printable characters")
        return Memories(self._run, name)

    async def add(
        self,
        text: str,
        *,
        when: datetime | float | None = None,
        source: str | None = None,
        importance: float | None = None,
        cites: Iterable[str] = (),
        supersedes: Iterable[str] = (),
    ) -> str:
        """Remember a text.

        Args:
            text: What to remember.
            when: When it happened, as a datetime or in seconds since 1970. By default it is now.
                A datetime with no time zone is taken as UTC.
            source: Groups memories that belong together. By default it is the conversation's id.
            importance: From 0 to 10. The default is 1, which is an ordinary remark.
            cites: The ids of the memories that this one was derived from. Forgetting any of them
                also forgets this one.
            supersedes: The ids of the memories that this one makes out of date. They are left out
                of `search` and `list` for as long as this one is remembered.

        Returns:
            The memory's id.

        Raises:
            Failed: An argument is not valid, the text is over `max_memory_size`, there are
                `max_memories` already, or a cited memory is forgotten. Nothing was stored.
        """
        run, settings = self._run, self._run.runtime.settings
        text, moment = _text(text, "A memory"), _moment(when)
        if not text.strip():
            raise Failed("A memory must have some text")
        if len(text.encode()) > (most := settings.max_memory_size):
            raise Failed(f"A memory may hold at most {most} bytes (max_memory_size); split it")
        source = run.row.context_id if source is None else _text(source, "A memory's source")
        if len(source) > settings.max_id_length:
            raise Failed(f"A memory's source may have at most {settings.max_id_length} characters")
        weight = _importance(importance)
        cited, older = _ids(cites, "cites"), _ids(supersedes, "supersedes")
        memory_id = ""

        async def perform(key: str) -> str:
            nonlocal memory_id
            memory_id = idempotency_key(run, key)[:_ID_LENGTH]
            self._check_user()
            embedding = asyncio.ensure_future(indexed.embedding.embed(text))
            async with indexed.adding:
                identity, vector = await embedding or ("", None)
                await retry_unavailable(indexed.follow)
                self._check_room(indexed, memory_id, cited)
                at, replaced = moment or moment_of(run.runtime.now()), _replaced(indexed, older)
                memory = Memory(memory_id, text, at, source, weight, run.row.id, cited, replaced)
                indexed.uncommitted.add(memory_id)
                for statement in self._stored.add(memory, identity, vector):
                    run.journal.also(statement)
            return memory_id

        arguments: dict[str, object] = {"text": text, "when": moment, "source": source}
        arguments |= {
            "importance": weight,
            "cites": cited,
            "supersedes": older,
            "shared": self._name,
        }
        with self._indexed() as indexed:
            try:
                return await recorded(run, "memory", "add", arguments, perform, str)
            finally:
                indexed.uncommitted.discard(memory_id)

    async def search(self, text: str, limit: int = 10) -> builtins.list[Memory]:
        """Recall the memories that bear most on a text, by relevance, recency and importance.

        Args:
            text: What to look for. Only its first `max_query` characters are read.
            limit: How many memories to return at most.

        Returns:
            The memories, best first. Where few are relevant, recent and important ones follow.

        Raises:
            Failed: An argument is not valid.
        """
        runtime = self._run.runtime
        text = _text(text, "What memory is searched for")[: runtime.settings.max_query]
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
            raise Failed(f"A search's limit must be a whole number from 0 up, not {limit!r:.60}")

        async def find(indexed: IndexedSet) -> builtins.list[str]:
            return await indexed.search(text, limit, runtime.now() / 1e6)

        return await self._read("search", {"text": text, "limit": limit}, find)

    async def list(self) -> builtins.list[Memory]:
        """Return all the memories that are not superseded, oldest first."""

        async def find(indexed: IndexedSet) -> builtins.list[str]:
            await indexed.follow()
            return indexed.index.current()

        return await self._read("list", {}, find)

    async def forget(self, id: str) -> bool:
        """Forget a memory, and every memory that was derived from it.

        Args:
            id: The memory's id.

        Returns:
            Whether there was such a memory.

        Raises:
            Failed: The id is not text.
        """
        run, id = self._run, _text(id, "A memory's id")

        async def perform(key: str) -> bool:
            self._check_user()
            with self._indexed() as indexed:
                await retry_unavailable(indexed.follow)
            if is_known := id in indexed.index.rows:
                for statement in self._stored.forget(id):
                    run.journal.also(statement)
            return is_known

        return await recorded(run, "memory", "forget", [id, self._name], perform, bool)

    async def _read(
        self,
        verb: str,
        arguments: dict[str, object],
        find: Callable[[IndexedSet], Awaitable[builtins.list[str]]],
    ) -> builtins.list[Memory]:
        run, reader = self._run, self._stored.add_reader(self._run.row.id)

        async def perform(key: str) -> builtins.list[str]:
            self._check_user()
            with self._indexed() as indexed:
                found = await retry_unavailable(lambda: find(indexed))
            run.journal.also(reader)
            return found

        if run.spec.retry:  # It may have been given the record with nothing to perform.
            run.journal.also(reader)
        arguments = {**arguments, "shared": self._name}
        ids = await recorded(run, "memory", verb, arguments, perform, builtins.list[str])
        rows = await retry_unavailable(lambda: self._stored.get(ids))
        if len(rows) < len(ids) and run.journal.is_dry:
            # The task has ended, and some of what it read is gone. The rest cannot be judged.
            run.replay.records.pending.clear()
            run.journal.closed = True
            await halt()
        return [row.memory for row in rows if row.memory]

    @contextmanager
    def _indexed(self) -> Iterator[IndexedSet]:
        indexed = self._cache.get(self._stored)
        try:
            yield indexed
        finally:
            self._cache.keep(indexed)

    def _check_user(self) -> None:
        if self._name:
            return
        if self._is_public():
            raise Failed(_PUBLIC)
        is_anonymous = self._run.spec.caller.user == ANONYMOUS.subject
        if is_anonymous and not self._run.runtime.authorizer.is_local():
            raise Failed(_NO_USER)

    def _check_room(self, indexed: IndexedSet, memory_id: str, cited: tuple[str, ...]) -> None:
        rows, most = indexed.index.rows, self._run.runtime.settings.max_memories
        if missing := [each for each in cited if each not in rows]:
            raise Failed(f"There is no memory {missing[0]!r:.60} to cite; it may be forgotten")
        count = len(rows) + sum(each not in rows for each in indexed.uncommitted)
        if count >= most and memory_id not in rows:
            raise Failed(f"The memory is full, with {most} memories (max_memories); forget some")


def _replaced(indexed: IndexedSet, older: tuple[str, ...]) -> tuple[str, ...]:
    """What an older memory superseded stays superseded, even if that memory is forgotten."""
    known = [each for each in older if each in indexed.index.rows]
    inherited = [oldest for each in known for oldest in indexed.index.superseded_by(each)]
    return tuple(dict.fromkeys([*known, *inherited]))


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise Failed(f"{what} must be text, not {type(value).__name__}")
    text: str = well_formed(str.__str__(value))
    return text


def _moment(when: object) -> datetime | None:
    if when is None:
        return None
    try:
        moment = (
            when if isinstance(when, datetime) else msgspec.convert(when, datetime, strict=False)
        )
        return moment_of(micros(moment))
    except (msgspec.ValidationError, OverflowError, ValueError):
        raise Failed(
            f"A memory's `when` must be a datetime or seconds since 1970, not {when!r:.60}"
        ) from None


def _importance(value: object) -> float:
    if value is None:
        return 1.0
    if isinstance(value, int | float) and 0 <= value <= _MOST_IMPORTANT:
        return float(value)
    raise Failed(
        f"A memory's importance must be a number from 0 to {_MOST_IMPORTANT}, not {value!r:.60}"
    )


def _ids(values: object, what: str) -> tuple[str, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Failed(f"`{what}` must be a list of memories' ids")
    ids = tuple(dict.fromkeys(_text(each, f"An id in `{what}`") for each in values))
    if len(ids) > _MOST_CITED:
        raise Failed(f"`{what}` may name at most {_MOST_CITED} memories")
    return ids
