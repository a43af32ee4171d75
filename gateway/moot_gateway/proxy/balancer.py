"""Shares requests among the instances of an agent.

A request goes to the instance with the fewest in flight. It moves on to another only where it
cannot run twice: it never left, it only reads, or both instances have the store that would
recognise it.

A *place* says where a task can be served: its store and the agent's version. Callers keep it and
hand it back; None stands for anywhere.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any, TypeVar

import httpx
from msgspec.structs import replace

from moot._utils import backoff
from moot.client.remote import Remote
from moot.client.retry import never_ran
from moot.mesh.peers import at
from moot.protocol import types as t
from moot.protocol.errors import Busy, Retryable, TaskNotFound, TimedOut, Unavailable, Unreachable
from moot.protocol.extensions import DEDUPE
from moot.protocol.operations import CREATE_PUSH, SUBSCRIBE, Operation
from moot.settings import Settings
from moot.store.database import Database
from moot.telemetry import log
from moot_gateway.proxy.affinity import Affinity, place_of, split_place
from moot_gateway.registry.registry import AgentInstance, RegisteredAgent

T = TypeVar("T")
Headers = Callable[[], Mapping[str, str]]
Attempt = Callable[[AgentInstance], Awaitable[T]]

_FIRST_EJECTION, _LONGEST_EJECTION = 2, 30


class Balancer:
    """`owner` is the caller's, and keeps its conversations and messageIds each to one store."""

    def __init__(self, http: httpx.AsyncClient, settings: Settings, database: Database) -> None:
        self._http, self._settings = http, settings
        # A cut stream is taken up here, where it can move to another instance.
        self._impatient = replace(settings, reconnect_timeout=0)
        self._places = Affinity(database, settings)
        self._turns = count(1)

    async def call(
        self,
        entry: RegisteredAgent,
        place: str | None,
        operation: Operation,
        request: Any,
        headers: Headers,
        *,
        owner: str = "",
    ) -> tuple[Any, str]:
        """The response, and the place of the instance that gave it."""

        def attempt(member: AgentInstance) -> Awaitable[Any]:
            return self._remote(member).call(operation, request, headers=headers())

        response, member = await self._serve(entry, place, operation, request, attempt, owner)
        return response, place_of(member)

    async def open(
        self,
        entry: RegisteredAgent,
        place: str | None,
        operation: Operation,
        request: Any,
        headers: Headers,
        *,
        owner: str = "",
    ) -> tuple[list[t.Frame], t.Stream, str]:
        """A stream's first frames, the rest of it, and the place that serves it."""

        async def attempt(member: AgentInstance) -> tuple[list[t.Frame], t.Stream]:
            stream = self._stream(member, operation, request, headers())
            return await anext(stream), stream

        (first, rest), member = await self._serve(entry, place, operation, request, attempt, owner)
        return first, rest, place_of(member)

    async def resume(
        self, entry: RegisteredAgent, place: str, task_id: str, position: str, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream]:
        """What follows `position`, from any instance that can serve the task."""
        give_up = time.monotonic() + self._settings.reconnect_timeout
        waits = backoff.delays(0.05, 1)
        while True:
            try:
                frames, rest, _ = await self.open(
                    entry,
                    place,
                    SUBSCRIBE,
                    t.SubscribeRequest(task_id),
                    lambda: {**headers(), "last-event-id": position},
                )
                return frames[1:], rest
            except Retryable:
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(next(waits))

    async def _serve(
        self,
        entry: RegisteredAgent,
        place: str | None,
        operation: Operation,
        request: Any,
        attempt: Attempt[T],
        owner: str,
    ) -> tuple[T, AgentInstance]:
        serve = partial(self._fail_over, entry, operation, request, attempt)
        message = request.message if isinstance(request, t.SendRequest) else None
        if place is not None:
            return await serve(_at_place(entry, place, runs=message is not None))
        if message is not None and not message.task_id:
            return await self._begin(entry, owner, message, serve)
        return await _at_any_store(entry, serve)

    async def _begin(
        self,
        entry: RegisteredAgent,
        owner: str,
        message: t.Message,
        serve: Callable[[list[AgentInstance]], Awaitable[T]],
    ) -> T:
        """A message that opens a task: its store is settled before it is sent."""
        members = _for_message(entry, message)
        refusal = _not_running(entry)
        while members:
            first = members[0]
            first.in_flight += 1  # Or a burst would all choose it while this one waits.
            try:
                claim = await self._places.claim(entry, owner, message, first.presence.store)
            finally:
                first.in_flight -= 1
            try:
                return await serve([m for m in members if m.presence.store == claim.store])
            except (Unreachable, Busy) as error:
                if not await self._places.release(claim):
                    raise
                refusal = error
                members = [m for m in members if m.presence.store != claim.store]
        raise refusal

    async def _fail_over(
        self,
        entry: RegisteredAgent,
        operation: Operation,
        request: Any,
        attempt: Attempt[T],
        members: list[AgentInstance],
    ) -> tuple[T, AgentInstance]:
        """Try instances that have one store, in order."""
        refusal, may_have_run = _not_running(entry), False
        for member in members:
            member.turn = next(self._turns)
            if member.failures:  # This request is its trial; others wait for the result.
                member.ejected_until = time.monotonic() + _FIRST_EJECTION
            counts = not operation.streams  # A stream counts itself, for as long as it is open.
            member.in_flight += counts
            try:
                result = await attempt(member)
            except Retryable as error:
                _eject(entry, member, error)
                if not may_have_run:  # A later "nothing was sent" would no longer be true.
                    refusal = _without_address(entry, error)
                may_have_run |= not never_ran(error)
                if may_have_run and not _repeatable(member, operation, request, error):
                    break
            except Exception:
                member.failures, member.ejected_until = 0, 0  # A refusal is an answer too.
                raise
            else:
                member.failures, member.ejected_until = 0, 0
                return result, member
            finally:
                member.in_flight -= counts
        raise refusal

    async def _stream(
        self, member: AgentInstance, operation: Operation, request: Any, headers: Mapping[str, str]
    ) -> t.Stream:
        member.in_flight += 1
        try:
            stream = self._remote(member).stream(operation, request, headers=headers)
            async with aclosing(stream):
                async for frames in stream:
                    yield frames
        finally:
            member.in_flight -= 1

    def _remote(self, member: AgentInstance) -> Remote:
        if member.remote is None:
            card = at(member.card, member.presence.url)
            member.remote = Remote(card, self._http, self._impatient, retry=False, exact=True)
        return member.remote


async def _at_any_store(
    entry: RegisteredAgent, serve: Callable[[list[AgentInstance]], Awaitable[T]]
) -> T:
    """For a task that did not begin at this gateway, whose store has to be found."""
    members = _in_order(list(entry.members.values()))
    down: Retryable | None = None if members else _not_running(entry)
    missing = TaskNotFound()
    for store in dict.fromkeys(member.presence.store for member in members):
        try:
            return await serve([each for each in members if each.presence.store == store])
        except TaskNotFound as error:
            missing = error
        except Retryable as error:
            down = error if down is None or never_ran(down) else down
    raise down or missing


def _at_place(entry: RegisteredAgent, place: str, *, runs: bool) -> list[AgentInstance]:
    store, version = split_place(place)
    members = [m for m in (entry.whole or entry).members.values() if m.presence.store == store]
    if runs:  # Under another version, the task would fail.
        members = [each for each in members if each.card.version == version] or members
    return _in_order(members)


def _for_message(entry: RegisteredAgent, message: t.Message) -> list[AgentInstance]:
    """Those that keep the promise of the agent's card come first: older ones only stand in."""
    members = list(entry.members.values())
    if len(members) < 2:
        return members
    wanted, version, now = message.metadata.get("skill"), entry.card.version, time.monotonic()

    def rank(member: AgentInstance) -> tuple[bool, bool, bool]:
        lacks = wanted is not None and all(skill.id != wanted for skill in member.card.skills)
        return lacks, member.ejected_until > now, member.card.version != version

    return sorted(_in_order(members), key=rank)


def _in_order(members: list[AgentInstance]) -> list[AgentInstance]:
    """An ejected instance is still tried when no other answers. Equals take turns."""
    if len(members) > 1:
        now = time.monotonic()
        members.sort(key=lambda each: (each.ejected_until > now, each.in_flight, each.turn))
    return members


def _repeatable(
    member: AgentInstance, operation: Operation, request: Any, error: Retryable
) -> bool:
    """Whether another instance with the same store may be sent what this one may have run."""
    if isinstance(request, t.SendRequest):
        dedupes = bool(member.presence.store) and member.card.extension(DEDUPE) is not None
        # A send that timed out has used up its caller's time.
        return dedupes and not isinstance(error, TimedOut)
    return operation is not CREATE_PUSH or bool(request.id)


def _eject(entry: RegisteredAgent, member: AgentInstance, error: Retryable) -> None:
    if isinstance(error, Busy):
        member.failures, member.ejected_until = 0, 0
        return
    if not member.failures:
        log.warning("%s at %s is failing: %s", entry.name, member.presence.url, error)
    pause = backoff.delay(member.failures, _FIRST_EJECTION, _LONGEST_EJECTION)
    member.failures, member.ejected_until = member.failures + 1, time.monotonic() + pause


def _not_running(entry: RegisteredAgent) -> Retryable:
    if entry.is_live:
        return Unreachable(f"The instance of {entry.name} that has this task is not running")
    return Unreachable(f"The agent {entry.name} is not running")


def _without_address(entry: RegisteredAgent, error: Retryable) -> Retryable:
    """An instance's address is not the caller's to know."""
    if isinstance(error, Busy):
        return error
    if isinstance(error, Unreachable):
        return Unreachable(f"The agent {entry.name} does not answer")
    if isinstance(error, TimedOut):
        return TimedOut(f"The agent {entry.name} did not answer in time")
    return Unavailable(f"The agent {entry.name} is unavailable", retry_after=error.retry_after)
