"""Gets one request to an instance of an agent that will answer it.

A request moves on to another instance only where it cannot run twice: it never left, it only reads,
or both instances have the store that would recognise it.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

import httpx

from moot._utils import backoff
from moot.client.remote import Remote
from moot.client.retry import ConnectionLost, never_ran
from moot.client.transports.lean import LeanTransport
from moot.client.transports.pool import proxy_for
from moot.mesh.peers import at
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.errors import (
    Busy,
    Retryable,
    TaskNotCancelable,
    TaskNotFound,
    TimedOut,
    Unavailable,
    Unreachable,
)
from moot.protocol.extensions import DEDUPE
from moot_gateway.proxy.affinity import location_of
from moot_gateway.proxy.large_messages import is_dropped
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.registry.models import AgentInstance, RegisteredAgent

Headers = Callable[[], Mapping[str, str]]

_SEND_AGAIN = "did not answer this large message; try again, with the same messageId"
_OUTBOUND = "open its port, or serve it with --outbound"
_UNTIL_MENDED = 60  # seconds; longer than clients go on trying, since a person has to act
_MOST_PAUSES = 100  # A request must not go round for ever if it is what breaks the link.


class Dispatcher:
    """Tries an agent's instances in the balancer's order."""

    def __init__(self, parts: ProxyParts, agent: RegisteredAgent) -> None:
        self._parts, self._agent, self._balancer = parts, agent, parts.balancer

    async def resume(
        self, location: str, task_id: str, position: str, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream]:
        """Reopen a stream after `position`, at any instance that can serve the task."""
        give_up = time.monotonic() + self._parts.settings.reconnect_timeout
        waits, request = backoff.delays(0.05, 1), t.SubscribeRequest(task_id)

        def resuming() -> dict[str, str]:
            return {**headers(), "last-event-id": position}

        while True:
            try:
                (frames, rest), _ = await self.forward(location, op.SUBSCRIBE, request, resuming)
                return frames[1:], rest
            except Retryable:
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(next(waits))

    async def forward(
        self,
        location: str | None,
        operation: op.Operation,
        request: Any,
        headers: Headers,
        owner: str = "",
    ) -> tuple[Any, AgentInstance]:
        """Return the response and the instance that gave it. No `location` means any."""
        is_send = isinstance(request, t.SendRequest)
        if location is not None:
            instances = self._balancer.for_location(self._agent, location, runs=is_send)
            return await self._try_in_order(instances, operation, request, headers)
        if is_send and not request.message.task_id:
            return await self._forward_new_task(operation, request, headers, owner)
        return await self._try_each_store(operation, request, headers)

    async def _forward_new_task(
        self, operation: op.Operation, request: t.SendRequest, headers: Headers, owner: str
    ) -> tuple[Any, AgentInstance]:
        """Send a message that opens a task. Its store is settled before it is sent."""
        instances = self._balancer.for_new_task(self._agent, request.message)
        refusal = None
        while instances:
            claim = await self._balancer.claim_store(
                self._agent, owner, request.message, instances[0]
            )
            at_store = [each for each in instances if each.presence.store == claim.store]
            try:
                return await self._try_in_order(at_store, operation, request, headers)
            except (Unreachable, Busy) as error:
                if not await self._balancer.release_store(claim):
                    raise
                refusal = error
                instances = [each for each in instances if each.presence.store != claim.store]
        raise refusal or _not_running(self._agent)

    async def _try_each_store(
        self, operation: op.Operation, request: Any, headers: Headers
    ) -> tuple[Any, AgentInstance]:
        """Look for a task that did not begin at this gateway, and whose store is unknown."""
        groups = self._balancer.by_store(self._agent)
        down: Retryable | None = None if groups else _not_running(self._agent)
        missing = TaskNotFound()
        for instances in groups:
            try:
                return await self._try_in_order(instances, operation, request, headers)
            except TaskNotFound as error:
                missing = error
            except Retryable as error:
                down = error if down is None or never_ran(down) else down
        raise down or missing

    async def _try_in_order(
        self,
        instances: list[AgentInstance],
        operation: op.Operation,
        request: Any,
        headers: Headers,
    ) -> tuple[Any, AgentInstance]:
        """Try instances of one store until one answers.

        A link that is cut is soon opened again, so a request that it was carrying waits for that.
        The response of an operation that streams is its first frames and the rest of the stream.
        """
        refusal, may_have_run = None, False
        is_send, pauses, give_up = isinstance(request, t.SendRequest), 0, 0.0
        while True:
            for instance in instances:
                if is_send and is_dropped():
                    raise Unavailable(f"{self._agent.name} {_SEND_AGAIN}")
                try:
                    return await self._attempt(instance, operation, request, headers), instance
                except TaskNotCancelable:
                    # It may be the earlier attempt that ended the task.
                    if may_have_run and (task := await self._canceled(instance, request, headers)):
                        return task, instance
                    raise
                except Retryable as error:
                    if not may_have_run:  # After that, "nothing was sent" would be untrue.
                        refusal = _without_address(self._agent, instance, error)
                    may_have_run |= not never_ran(error)
                    if may_have_run and not _repeatable(instance, operation, request, error):
                        raise refusal or error from None
                    if instance.presence.is_linked and isinstance(error, ConnectionLost):
                        give_up = time.monotonic() + self._parts.settings.reconnect_timeout
            if time.monotonic() > give_up or pauses > _MOST_PAUSES:
                raise refusal or _not_running(self._agent)
            await asyncio.sleep(backoff.delay(pauses, 0.05, 1))
            pauses += 1
            instances = self._balancer.for_location(
                self._agent, location_of(instance), runs=is_send
            )

    async def _canceled(
        self, instance: AgentInstance, request: t.CancelRequest, headers: Headers
    ) -> t.Task | None:
        """Return the task, if it has been canceled."""
        look = t.GetTaskRequest(request.id)
        (task, _) = await self.forward(location_of(instance), op.GET_TASK, look, headers)
        return task if task.status.state is t.TaskState.CANCELED else None

    async def _attempt(
        self, instance: AgentInstance, operation: op.Operation, request: Any, headers: Headers
    ) -> Any:
        """Send the request to one instance, and tell the balancer how that went."""
        # To try would take `connect_timeout`, whereas a missing link is known at once.
        if instance.is_unreachable and not instance.presence.is_linked:
            raise Unreachable
        counts = not operation.streams  # A stream counts itself, for as long as it is open.
        self._balancer.attempting(instance)
        instance.in_flight += counts
        try:
            if operation.streams:
                stream = self._stream_from(instance, operation, request, headers())
                response: Any = await anext(stream), stream
            else:
                response = await self._remote(instance).call(operation, request, headers=headers())
        except Retryable as error:
            self._balancer.failed(self._agent, instance, error)
            raise
        except Exception:
            instance.answered()
            raise
        finally:
            instance.in_flight -= counts
        instance.answered()
        return response

    async def _stream_from(
        self,
        instance: AgentInstance,
        operation: op.Operation,
        request: Any,
        headers: Mapping[str, str],
    ) -> t.Stream:
        instance.in_flight += 1
        try:
            stream = self._remote(instance).stream(operation, request, headers=headers)
            async with aclosing(stream):
                async for frames in stream:
                    yield frames
        finally:
            instance.in_flight -= 1

    def _remote(self, instance: AgentInstance) -> Remote:
        if instance.remote is None:
            card, parts = at(instance.card, instance.presence.url), self._parts
            interface, settings, lean = card.supported_interfaces[0], parts.instance_settings, None
            if not (instance.presence.is_linked or proxy_for(httpx.URL(interface.url))):
                lean = LeanTransport(interface, parts.http, settings, parts.connections)
            instance.remote = Remote(
                card, parts.http, settings, retry=False, exact=True, transport=lean
            )
        return instance.remote


def _repeatable(
    instance: AgentInstance, operation: op.Operation, request: Any, error: Retryable
) -> bool:
    """Whether another instance with the same store may be sent what this one may have run."""
    if isinstance(request, t.SendRequest):
        dedupes = bool(instance.presence.store) and instance.card.extension(DEDUPE) is not None
        # A send that timed out has used up its caller's time.
        return dedupes and not isinstance(error, TimedOut)
    return operation is not op.CREATE_PUSH or bool(request.id)


def _not_running(agent: RegisteredAgent) -> Retryable:
    if agent.is_live:
        return Unreachable(f"The instance of {agent.name} that has this task is not running")
    return Unreachable(f"The agent {agent.name} is not running")


def _without_address(
    agent: RegisteredAgent, instance: AgentInstance, error: Retryable
) -> Retryable:
    """An instance's address is not the caller's to know."""
    if isinstance(error, Busy):
        return error
    if isinstance(error, Unreachable) and instance.is_unreachable:
        advice = "its link is down" if instance.presence.is_linked else _OUTBOUND
        return Unreachable(
            f"The agent {agent.name} is running, but the gateway cannot reach it; {advice}",
            retry_after=_UNTIL_MENDED,
        )
    if isinstance(error, Unreachable):
        return Unreachable(f"The agent {agent.name} does not answer")
    if isinstance(error, TimedOut):
        return TimedOut(f"The agent {agent.name} did not answer in time")
    return Unavailable(f"The agent {agent.name} is unavailable", retry_after=error.retry_after)
