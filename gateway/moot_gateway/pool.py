"""Reaches the instances of an agent."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

import httpx
from msgspec.structs import replace

from moot import backoff
from moot.client.peers import at
from moot.client.remote import Remote
from moot.protocol import types as t
from moot.protocol.errors import Busy, Retryable, Unreachable
from moot.protocol.operations import SUBSCRIBE, Operation
from moot.settings import Settings
from moot_gateway.registry import Entry, Member

Headers = Callable[[], Mapping[str, str]]


class Pools:
    """Each method takes the store that must serve the request, or None if any may."""

    def __init__(self, http: httpx.AsyncClient, settings: Settings) -> None:
        self._http, self._settings = http, settings
        # A cut stream is taken up here, where it can move to another instance.
        self._impatient = replace(settings, reconnect_timeout=0)

    async def call(
        self, entry: Entry, store: str | None, operation: Operation, request: Any, headers: Headers
    ) -> tuple[Any, str]:
        """The response, and the store of the instance that gave it."""
        refusal = _not_running(entry)
        for member in _in_order(entry, store):
            member.in_flight += 1
            try:
                response = await self._remote(member).call(operation, request, headers=headers())
                return response, member.presence.store
            except (Unreachable, Busy) as error:  # It did not run, so another may have it.
                refusal = _without_address(entry, error)
            finally:
                member.in_flight -= 1
        raise refusal

    async def open(
        self, entry: Entry, store: str | None, operation: Operation, request: Any, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream, str]:
        """A stream's first frames, the rest of it, and the store that serves it."""
        refusal = _not_running(entry)
        for member in _in_order(entry, store):
            stream = self._stream(member, operation, request, headers())
            try:
                return await anext(stream), stream, member.presence.store
            except (Unreachable, Busy) as error:
                refusal = _without_address(entry, error)
        raise refusal

    async def resume(
        self, entry: Entry, store: str, task_id: str, position: str, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream]:
        """What follows `position`, from any instance that can serve the task."""
        give_up = time.monotonic() + self._settings.reconnect_timeout
        waits = backoff.delays(0.05, 1)
        while True:
            try:
                frames, rest, _ = await self.open(
                    entry,
                    store,
                    SUBSCRIBE,
                    t.SubscribeRequest(task_id),
                    lambda: {**headers(), "last-event-id": position},
                )
                return frames[1:], rest
            except Retryable:
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(next(waits))

    async def _stream(
        self, member: Member, operation: Operation, request: Any, headers: Mapping[str, str]
    ) -> t.Stream:
        member.in_flight += 1
        try:
            stream = self._remote(member).stream(operation, request, headers=headers)
            async with aclosing(stream):
                async for frames in stream:
                    yield frames
        finally:
            member.in_flight -= 1

    def _remote(self, member: Member) -> Remote:
        if member.remote is None:
            card = at(member.card, member.presence.url)
            member.remote = Remote(card, self._http, self._impatient, patient=False)
        return member.remote


def _in_order(entry: Entry, store: str | None) -> list[Member]:
    able = [each for each in entry.members.values() if store in (None, each.presence.store)]
    return sorted(able, key=lambda member: member.in_flight)


def _not_running(entry: Entry) -> Retryable:
    return Unreachable(f"The agent {entry.name} is not running")


def _without_address(entry: Entry, error: Retryable) -> Retryable:
    return (
        error if isinstance(error, Busy) else Unreachable(f"The agent {entry.name} does not answer")
    )
