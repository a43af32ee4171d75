"""Serves the eleven operations for an agent behind the gateway, by passing them to its instances.

Before it replies, the gateway stores which caller owns which task, and it checks that on every
operation. A caller's token goes no further. One of Moot's agents is told who called in a token that
the gateway signs, and an external agent sees only the gateway.
"""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from moot._utils import backoff
from moot._utils.clock import micros
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.errors import (
    InvalidAgentResponse,
    Retryable,
    TaskNotFound,
    TooLarge,
)
from moot.protocol.lifecycle import FAILURES, SETTLED, pause_of, settles
from moot.server.service import CALLER_VERSION, CallContext
from moot.server.tasks.models import reason_of
from moot.store.forwarded import Forwarded, Route
from moot.telemetry import current_span, trace_headers
from moot_gateway.proxy.affinity import location_of
from moot_gateway.proxy.dispatcher import Dispatcher, Headers
from moot_gateway.proxy.large_messages import allow_dropping, explain_size
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import marked

_BLOCKING = t.SendConfiguration()


# A stream's first frames, the rest of it, and the location that serves it.
Opened = tuple[list[t.Frame], t.Stream, str]


class Forwarder:
    """Implements `Service` for one of Moot's own agents."""

    def __init__(self, parts: ProxyParts, agent: RegisteredAgent) -> None:
        self._parts, self._agent = parts, agent
        self._forwarded, self._dispatcher = parts.forwarded, Dispatcher(parts, agent)

    @property
    def card(self) -> Card:
        return self._agent.card

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        location = await self._message_location(call, request.message)
        pending, ticket = self._parts.pending, object()
        pending[ticket] = call.caller.owner, self._agent.name, request.message.message_id
        allow_dropping(call, self._agent, request)
        try:
            event, location = await self._call(call, location, op.SEND, request)
        except TooLarge as error:
            raise explain_size(error, self._agent) from None
        finally:
            del pending[ticket]
        if event.task is not None:
            await self._record(call, event.task, location)
            how = request.configuration or _BLOCKING
            if not (how.return_immediately or settles(event) or self._agent.is_external):
                return t.Event(await self._wait_until_settled(call, event.task, how.history_length))
        return cast(t.Event, event)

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
            raise explain_size(error, self._agent) from None

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream:
        location = await self._task_location(call, request.id)
        return await _started(self._relay(call, location, op.SUBSCRIBE, request))

    async def _relay(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> t.Stream:
        headers = self._headers(call)
        transfer = allow_dropping(call, self._agent, request) if operation is op.STREAM else None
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
                    frames, rest = await self._dispatcher.resume(
                        location, record.id, position, headers
                    )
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
        headers, owner = self._headers(call, request), call.caller.owner
        response, instance = await self._dispatcher.forward(
            location, operation, request, headers, owner
        )
        return response, location_of(instance)

    async def _open(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> Opened:
        call.reached = self._agent.name
        headers, owner = self._headers(call, request), call.caller.owner
        (first, rest), instance = await self._dispatcher.forward(
            location, operation, request, headers, owner
        )
        return first, rest, location_of(instance)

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
        if state in FAILURES:  # Its route is about to be replaced, and must keep its first trace.
            record = await self._forwarded.owned(owner, self._agent.name, task.id) or record
        if not await self._forwarded.put(_seen(record, task.status)):
            raise InvalidAgentResponse(f"{self._agent.name} answered with another caller's task")
        return record

    def _headers(self, call: CallContext, request: Any = None) -> Headers:
        """Return a function that makes the headers anew, since a stream can outlive a token."""
        return partial(
            self._make_headers, call, trace_headers(), isinstance(request, t.SendRequest)
        )

    def _make_headers(
        self, call: CallContext, trace: dict[str, str], is_message: bool
    ) -> dict[str, str]:
        passed = {
            **trace,
            "a2a-extensions": ",".join(call.extensions),
            "last-event-id": call.headers.get("last-event-id", ""),
            **self._identity(call, is_message),
        }
        return {name: value for name, value in passed.items() if value and value.isascii()}

    def _identity(self, call: CallContext, is_message: bool) -> dict[str, str]:
        """Return the headers that tell the agent who is calling."""
        signer, name = self._parts.signer, self._agent.name
        if is_message:
            token = signer.forwarded_message(name, call.caller, call.proof)
        else:
            token = signer.header(name, caller=call.caller, credential=call.proof.credential)
        return {"authorization": token, CALLER_VERSION: call.version}


def _title(message: t.Message) -> str:
    """A form or a file has no text to be listed by."""
    if message.text:
        return message.text
    names = [message.metadata.get("skill"), *(part.filename for part in message.parts)]
    return ", ".join(name for name in names if name and isinstance(name, str))


def _seen(known: Forwarded, status: t.TaskStatus) -> Forwarded:
    stamp = micros(status.timestamp or datetime.now(UTC))
    route = known.route
    if status.state in FAILURES:
        route = replace(route, problem=reason_of(status))
    return known._replace(state=status.state, updated_at=max(stamp, 0), route=route)


async def _started(stream: t.Stream) -> t.Stream:
    """Run a stream up to its empty first batch, so that a refusal is raised before it is given."""
    await anext(stream)
    return stream
