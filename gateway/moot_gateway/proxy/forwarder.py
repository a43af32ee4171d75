"""Serves the eleven operations for an agent behind the gateway, by passing them to its instances.

A request moves on to another instance only where it cannot run twice: it never left, it only reads,
or both instances have the store that would recognise it.

Before it replies, the gateway stores which caller owns which task, and it checks that on every
operation. A caller's token goes no further. One of Moot's agents is told who called in a token that
the gateway signs, and an external agent sees only the gateway.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

import httpx
from msgspec.structs import replace

from moot._utils import backoff
from moot._utils.clock import micros
from moot.client.remote import Remote
from moot.client.retry import never_ran
from moot.client.transports.in_flight import Transfer, current_transfer
from moot.mesh.peers import at
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST, Card
from moot.protocol.errors import (
    Busy,
    InvalidAgentResponse,
    Retryable,
    TaskNotFound,
    TimedOut,
    TooLarge,
    Unavailable,
    Unreachable,
)
from moot.protocol.extensions import DEDUPE
from moot.protocol.lifecycle import SETTLED, pause_of, settles
from moot.server.cards import Cards
from moot.server.service import CALLER_VERSION, CallContext
from moot.settings import Settings
from moot.store.forwarded import Forwarded, ForwardedTasks, Route
from moot.telemetry import current_span, trace_headers
from moot.trust.tokens import Signer
from moot_gateway.proxy.affinity import location_of
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.proxy.task_list import PendingSends, TaskList
from moot_gateway.registry.registry import AgentInstance, RegisteredAgent, marked

_BLOCKING = t.SendConfiguration()
_SEND_AGAIN = "did not answer this large message; try again, with the same messageId"

# A stream's first frames, the rest of it, and the location that serves it.
Opened = tuple[list[t.Frame], t.Stream, str]


Headers = Callable[[], Mapping[str, str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyParts:
    """What the forwarders of one gateway share. A forwarder itself lasts for one request."""

    settings: Settings
    instance_settings: Settings  # These are for the connections to instances.
    http: httpx.AsyncClient
    signer: Signer
    cards: Cards
    forwarded: ForwardedTasks
    balancer: Balancer
    pending: PendingSends
    task_list: TaskList


class Forwarder:
    """Implements `Service` for one of Moot's own agents."""

    def __init__(self, parts: ProxyParts, agent: RegisteredAgent) -> None:
        self._parts, self._agent = parts, agent
        self._forwarded, self._balancer = parts.forwarded, parts.balancer

    @property
    def card(self) -> Card:
        return self._agent.card

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        location = await self._message_location(call, request.message)
        pending, ticket = self._parts.pending, object()
        pending[ticket] = call.caller.owner, self._agent.name, request.message.message_id
        self._allow_dropping(call, request)
        try:
            event, location = await self._call(call, location, op.SEND, request)
        except TooLarge as error:
            raise _explain_size(error, self._agent) from None
        finally:
            del pending[ticket]
        if event.task is not None:
            await self._record(call, event.task, location)
            how = request.configuration or _BLOCKING
            if not (how.return_immediately or settles(event) or self._agent.is_external):
                return t.Event(await self._wait_until_settled(call, event.task, how.history_length))
        return cast(t.Event, event)

    def _allow_dropping(self, call: CallContext, request: t.SendRequest) -> Transfer | None:
        """Let a large message be dropped once it is sent, if its memory is needed.

        A long task then holds up no other request, at the price that the gateway cannot send the
        message again. The router, /mcp and the clients of external agents keep what they are given.
        """
        transfer = current_transfer.get()
        if transfer is None or not transfer.is_large or self._agent.is_external:
            return None
        if transfer.is_batch or not call.agent or call.binding not in (JSONRPC, REST, GRPC):
            return None
        transfer.drop_message = partial(_empty, request)
        return transfer

    async def _wait_until_settled(
        self, call: CallContext, task: t.Task, history: int | None
    ) -> t.Task:
        """Follow a task that a stopping agent returned unfinished, to whoever takes it up.

        If nobody does, the caller at least gets its id.
        """
        settings, waits = self._parts.settings, backoff.delays(0.05, 1)
        heard = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.total_timeout):
                while not (task.status.state in SETTLED or pause_of(task.metadata)):
                    await asyncio.sleep(next(waits))
                    try:
                        task = await self.get_task(call, t.GetTaskRequest(task.id, history))
                        heard = time.monotonic()
                    except Retryable:
                        if time.monotonic() > heard + settings.reconnect_timeout:
                            break
        return task

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        location = await self._message_location(call, request.message)
        try:
            return await _started(self._relay(call, location, op.STREAM, request))
        except TooLarge as error:
            raise _explain_size(error, self._agent) from None

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream:
        location = await self._task_location(call, request.id)
        return await _started(self._relay(call, location, op.SUBSCRIBE, request))

    async def _relay(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> t.Stream:
        headers = self._headers(call)
        transfer = self._allow_dropping(call, request) if operation is op.STREAM else None
        frames, rest, location = await self._open(call, location, operation, request)
        try:
            task = self._shown(call, frames[:1])[0].event.task
            record = None if task is None else await self._record(call, task, location)
            yield []
            position = ""
            while True:
                if frames:
                    position, last = frames[-1]
                    if record and last.status_update is not None and settles(last):
                        with suppress(Retryable):  # The next look at the task will catch up.
                            await self._forwarded.put(_seen(record, last.status_update.status))
                    yield self._shown(call, frames)
                if transfer and task:  # The snapshot that has just gone out repeats the message.
                    task.history.clear()
                    transfer.passed_on()
                    transfer = None
                try:
                    frames = await anext(rest)
                except StopAsyncIteration:
                    return
                except Retryable:
                    if record is None or not position:
                        raise
                    frames, rest = await self._resume(location, record.id, position, headers)
        finally:
            await rest.aclose()

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task:
        return await self._call_and_update(call, op.GET_TASK, request)

    async def cancel(self, call: CallContext, request: t.CancelRequest) -> t.Task:
        return await self._call_and_update(call, op.CANCEL, request)

    async def _call_and_update(
        self, call: CallContext, operation: op.Operation, request: Any
    ) -> t.Task:
        known = await self._record_of(call, request.id)
        location = known.route.store if known else None
        try:
            task, _ = await self._call(call, location, operation, request)
        except TaskNotFound:
            if known is not None:  # The agent's retention has removed it.
                await self._forwarded.forget(known)
            raise
        if known is not None and known.state != task.status.state:
            with suppress(Retryable):
                await self._forwarded.put(_seen(known, task.status))
        return cast(t.Task, task)

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage:
        return await self._parts.task_list.page(call, self._agent.name, request)

    async def create_push(self, call: CallContext, request: t.PushConfig) -> t.PushConfig:
        config: t.PushConfig = await self._about_task(call, op.CREATE_PUSH, request)
        return config

    async def get_push(self, call: CallContext, request: t.PushConfigRef) -> t.PushConfig:
        request = replace(request, id=request.id or request.task_id)  # as 0.3 allows
        config: t.PushConfig = await self._about_task(call, op.GET_PUSH, request)
        return config

    async def list_push(
        self, call: CallContext, request: t.ListPushConfigsRequest
    ) -> t.PushConfigPage:
        page: t.PushConfigPage = await self._about_task(call, op.LIST_PUSH, request)
        return page

    async def delete_push(self, call: CallContext, request: t.PushConfigRef) -> t.Empty:
        await self._about_task(call, op.DELETE_PUSH, request)
        return t.Empty()

    async def _about_task(self, call: CallContext, operation: op.Operation, request: Any) -> Any:
        location = await self._task_location(call, request.task_id)
        return (await self._call(call, location, operation, request))[0]

    async def extended_card(self, call: CallContext, request: t.ExtendedCardRequest) -> Card:
        card, _ = await self._call(call, None, op.EXTENDED_CARD, request)
        card = marked(card, verified=self._agent.verified)
        return self._parts.cards.signed(card, self._agent.name, caller=call.caller)

    async def _call(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> tuple[Any, str]:
        call.reached = self._agent.name
        headers, owner = self._headers(call), call.caller.owner
        response, instance = await self._forward(location, operation, request, headers, owner)
        return response, location_of(instance)

    async def _open(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> Opened:
        call.reached = self._agent.name
        headers, owner = self._headers(call), call.caller.owner
        (first, rest), instance = await self._forward(location, operation, request, headers, owner)
        return first, rest, location_of(instance)

    async def _resume(
        self, location: str, task_id: str, position: str, headers: Headers
    ) -> tuple[list[t.Frame], t.Stream]:
        """Reopen a stream after `position`, at any instance that can serve the task."""
        give_up = time.monotonic() + self._parts.settings.reconnect_timeout
        waits, request = backoff.delays(0.05, 1), t.SubscribeRequest(task_id)

        def resuming() -> dict[str, str]:
            return {**headers(), "last-event-id": position}

        while True:
            try:
                (frames, rest), _ = await self._forward(location, op.SUBSCRIBE, request, resuming)
                return frames[1:], rest
            except Retryable:
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(next(waits))

    async def _forward(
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
        refusal = _not_running(self._agent)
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
        raise refusal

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

        The response of an operation that streams is its first frames and the rest of the stream.
        """
        refusal, may_have_run = _not_running(self._agent), False
        counts = not operation.streams  # A stream counts itself, for as long as it is open.
        response: Any
        for instance in instances:
            if isinstance(request, t.SendRequest) and _is_dropped():
                raise Unavailable(f"{self._agent.name} {_SEND_AGAIN}")
            self._balancer.attempting(instance)
            instance.in_flight += counts
            try:
                if operation.streams:
                    stream = self._stream_from(instance, operation, request, headers())
                    response = await anext(stream), stream
                else:
                    remote = self._remote(instance)
                    response = await remote.call(operation, request, headers=headers())
            except Retryable as error:
                self._balancer.failed(self._agent, instance, error)
                if not may_have_run:  # After that, "nothing was sent" would be untrue.
                    refusal = _without_address(self._agent, error)
                may_have_run |= not never_ran(error)
                if may_have_run and not _repeatable(instance, operation, request, error):
                    break
            except Exception:
                self._balancer.answered(instance)
                raise
            else:
                self._balancer.answered(instance)
                return response, instance
            finally:
                instance.in_flight -= counts
        raise refusal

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
            instance.remote = Remote(
                card, parts.http, parts.instance_settings, retry=False, exact=True
            )
        return instance.remote

    def _shown(self, call: CallContext, frames: list[t.Frame]) -> list[t.Frame]:
        """Return a stream's frames as the caller is to see them."""
        return frames

    async def _record_of(self, call: CallContext, task_id: str) -> Forwarded | None:
        """Return the caller's record of a task.

        Moot's own agents check owners too, so a task that was begun there directly needs none.
        """
        return await self._forwarded.owned(call.caller.owner, self._agent.name, task_id)

    async def _task_location(self, call: CallContext, task_id: str) -> str | None:
        known = await self._record_of(call, task_id)
        return known.route.store if known else None

    async def _message_location(self, call: CallContext, message: t.Message) -> str | None:
        for task_id in message.reference_task_ids:
            await self._check_reference(call, task_id)
        return await self._task_location(call, message.task_id) if message.task_id else None

    async def _check_reference(self, call: CallContext, task_id: str) -> None:
        """A task that is unknown here may have been begun directly."""
        owners = {each.owner for each in await self._forwarded.get(task_id)}
        if owners and call.caller.owner not in owners:
            raise TaskNotFound("A task in referenceTaskIds was not found")

    async def _record(self, call: CallContext, task: t.Task, location: str) -> Forwarded:
        longest = self._parts.settings.max_id_length
        if not all(
            len(each) <= longest and each.isprintable() for each in (task.id, task.context_id)
        ):
            raise InvalidAgentResponse(f"{self._agent.name} gave a task an id that cannot be used")
        span = current_span.get()
        title = _title(task.history[0])[:120] if task.history else ""
        route = Route(location, span.trace_id if span else "", title)
        owner, state = call.caller.owner, task.status.state
        record = Forwarded(task.id, self._agent.name, owner, task.context_id, state, 0, route)
        if not await self._forwarded.put(_seen(record, task.status)):
            raise InvalidAgentResponse(f"{self._agent.name} answered with another caller's task")
        return record

    def _headers(self, call: CallContext) -> Headers:
        """Return a function that makes the headers anew, since a stream can outlive a token."""
        return partial(self._make_headers, call, trace_headers())

    def _make_headers(self, call: CallContext, trace: dict[str, str]) -> dict[str, str]:
        passed = {
            **trace,
            "a2a-extensions": ",".join(call.extensions),
            "last-event-id": call.headers.get("last-event-id", ""),
            **self._identity(call),
        }
        return {name: value for name, value in passed.items() if value and value.isascii()}

    def _identity(self, call: CallContext) -> dict[str, str]:
        """Return the headers that tell the agent who is calling."""
        token = self._parts.signer.header(
            self._agent.name, caller=call.caller, credential=call.proof.credential
        )
        return {"authorization": token, CALLER_VERSION: call.version}


def _empty(request: t.SendRequest) -> None:
    """Free a request's content in place, since every frame up to the binding refers to it."""
    request.message.parts.clear()
    request.message.metadata.clear()
    request.metadata.clear()


def _is_dropped() -> bool:
    transfer = current_transfer.get()
    return transfer is not None and transfer.is_dropped


def _explain_size(error: TooLarge, agent: RegisteredAgent) -> TooLarge:
    """The gateway has just accepted the same request, so the bare refusal would puzzle."""
    return TooLarge(
        f"{error}, as {agent.name} is sent it: in JSON, with bytes in base64 and any transcript"
    )


def _title(message: t.Message) -> str:
    """A form or a file has no text to be listed by."""
    if message.text:
        return message.text
    names = [message.metadata.get("skill"), *(part.filename for part in message.parts)]
    return ", ".join(name for name in names if name and isinstance(name, str))


def _seen(known: Forwarded, status: t.TaskStatus) -> Forwarded:
    stamp = micros(status.timestamp or datetime.now(UTC))
    return known._replace(state=status.state, updated_at=max(stamp, 0))


async def _started(stream: t.Stream) -> t.Stream:
    """Run a stream up to its empty first batch, so that a refusal is raised before it is given."""
    await anext(stream)
    return stream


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


def _without_address(agent: RegisteredAgent, error: Retryable) -> Retryable:
    """An instance's address is not the caller's to know."""
    if isinstance(error, Busy):
        return error
    if isinstance(error, Unreachable):
        return Unreachable(f"The agent {agent.name} does not answer")
    if isinstance(error, TimedOut):
        return TimedOut(f"The agent {agent.name} did not answer in time")
    return Unavailable(f"The agent {agent.name} is unavailable", retry_after=error.retry_after)
