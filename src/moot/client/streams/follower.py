"""Follows one task until it settles, over as many connections as that takes.

An agent that declares RESUME is asked for what followed the last position. Any other is
subscribed to again, and polled where that fails or where it cannot stream at all.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from time import monotonic
from typing import Any

from msgspec.structs import replace

from moot._utils.backoff import delays
from moot.client.retry import ConnectionLost, RetryState
from moot.client.streams.tracker import Tracker
from moot.client.transports.base import Transport
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.errors import (
    A2AError,
    MethodNotFound,
    Retryable,
    TimedOut,
    Unreachable,
    UnsupportedOperation,
)
from moot.protocol.extensions import RESUME
from moot.protocol.lifecycle import ENDED, SETTLED
from moot.protocol.operations import GET_TASK, SEND, SUBSCRIBE, Operation
from moot.settings import Limits

FIRST_POLL, SLOWEST_POLL = 0.05, 1.0
_LINGER = 0.05


class Follower:
    def __init__(
        self,
        transport: Transport,
        card: Card,
        settings: Limits,
        operation: Operation,
        request: Any,
        headers: Callable[[], Awaitable[Mapping[str, str]]],
        may_retry: Callable[[Retryable], bool],
        replaying: bool,
    ) -> None:
        self._transport, self._headers, self._may_retry = transport, headers, may_retry
        self._operation, self._request = operation, request
        self._subscribing = operation is SUBSCRIBE
        self._streams = bool(card.capabilities.streaming)
        self._polling = not self._streams
        self._retries = RetryState(settings)
        # A connection that lasts this long has worked, even if the task had nothing to say.
        self._long = min(settings.idle_timeout, settings.reconnect_timeout) / 2
        self._seen = Tracker(
            resumable=card.extension(RESUME) is not None,
            subscribing=self._subscribing,
            replaying=replaying and self._subscribing,
            task_id=request.id if self._subscribing else request.message.task_id,
            limit=settings.max_task_size,
        )
        # Of the current connection: whether it is a later one, and what it has brought.
        self._resumed = self._heard = self._gained = False

    async def frames(self) -> t.Stream:
        seen = self._seen
        while True:
            seen.reconnect()
            self._resumed, self._heard, self._gained = seen.started, False, False
            began = monotonic()
            try:
                async with aclosing(self._poll() if self._polling else self._listen()) as source:
                    async for batch in source:
                        self._heard = True
                        if shown := seen.take(batch):
                            self._gained = True
                            self._retries.progress()
                            yield shown
                        if seen.done:
                            await _linger(source)
                            return
                        if seen.astray:
                            break
                if seen.astray:
                    self._polling = True
                elif seen.ends_on_close():
                    return
                else:
                    raise ConnectionLost("the agent closed the stream before the task had settled")
            except A2AError as error:
                await self._recover(error, monotonic() - began)

    async def _recover(self, error: A2AError, lasted: float) -> None:
        """Prepare for the next connection, or raise."""
        seen = self._seen
        if not seen.started:
            if self._cannot_stream(error):
                self._polling = True
                return
            if not isinstance(error, Retryable) or not self._may_retry(error):
                raise error
        elif not seen.task_id:
            raise error
        elif self._heard and lasted >= self._long and isinstance(error, ConnectionLost):
            self._retries.progress()
        elif not seen.position and not self._polling:
            # Moot's agents promise keep-alives, so their silence means a dead connection.
            if isinstance(error, TimedOut):
                raise error
            self._polling = self._resumed and not (self._gained or isinstance(error, Unreachable))
            refused = not self._heard and not isinstance(error, Retryable)
            if self._polling and refused:
                return
        if not isinstance(error, Retryable):
            raise error
        await self._retries.wait(error)

    def _cannot_stream(self, error: A2AError) -> bool:
        """Whether the card was wrong to promise streams. An ended task is refused the same way."""
        unsupported = isinstance(error, UnsupportedOperation) and not self._seen.task_id
        return not self._polling and (unsupported or isinstance(error, MethodNotFound))

    async def _listen(self) -> t.Stream:
        seen, headers = self._seen, await self._headers()
        operation, request = self._operation, self._request
        if seen.started:
            operation, request = SUBSCRIBE, t.SubscribeRequest(seen.task_id, request.tenant)
        if seen.position:
            headers = {**headers, "last-event-id": seen.position}
        async with aclosing(self._transport.stream(operation, request, headers)) as stream:
            async for batch in stream:
                yield batch

    async def _poll(self) -> t.Stream:
        seen = self._seen
        if not seen.started:
            events = await (self._subscribe() if self._subscribing else self._send())
            yield [t.Frame("", event) for event in events]
        pauses = delays(FIRST_POLL, SLOWEST_POLL)
        while not seen.done and (self._subscribing or not seen.parked):
            await asyncio.sleep(next(pauses))
            event = await self._look()
            self._retries.progress()
            yield [t.Frame("", event)]

    async def _look(self) -> t.Event:
        request = t.GetTaskRequest(self._seen.task_id, tenant=self._request.tenant)
        task = await self._transport.call(GET_TASK, request, await self._headers())
        return t.Event(task=task)

    async def _subscribe(self) -> list[t.Event]:
        """The task as it stands. For an agent with no streams, refuse as one with them would."""
        event = await self._look()
        if not self._streams and event.status and event.status.state in ENDED:
            raise UnsupportedOperation("The task has already ended")
        return [event]

    async def _send(self) -> list[t.Event]:
        """Send without a stream, and give the events that a stream would have begun with."""
        # A follow-up waits, or its reply might still show the question that it answers.
        is_new = not self._seen.task_id
        configuration = self._request.configuration or t.SendConfiguration()
        configuration = replace(configuration, return_immediately=is_new)
        request = replace(self._request, configuration=configuration)
        event: t.Event = await self._transport.call(SEND, request, await self._headers())
        if event.task is None or not is_new:
            return [event]
        status = event.task.status
        status = t.TaskStatus(t.TaskState.SUBMITTED) if status.state in SETTLED else status
        return [t.Event(task=replace(event.task, artifacts=[], status=status)), event]


async def _linger(source: t.Stream) -> None:
    """Give the response a moment to end, so that its connection can be used again."""
    with suppress(A2AError, TimeoutError):
        async with asyncio.timeout(_LINGER):
            await anext(source, None)
