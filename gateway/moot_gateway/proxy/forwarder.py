"""The eleven operations, for an agent behind the gateway.

Before it replies, the gateway stores which caller owns which task, and it checks that on every
operation. A caller's token goes no further: one of Moot's agents is told who called in a token
that the gateway signs, and another vendor's sees only the gateway.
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
from moot.protocol.errors import InvalidAgentResponse, Retryable, TaskNotFound, TooLarge
from moot.protocol.lifecycle import SETTLED, settles
from moot.server.service import CALLER_VERSION, CallContext
from moot.store.forwarded import Forwarded, Route
from moot.telemetry import current_span, trace_headers
from moot_gateway.proxy.affinity import place_of
from moot_gateway.proxy.task_list import MOST_REFRESHED, list_tasks
from moot_gateway.registry.registry import RegisteredAgent, marked
from moot_gateway.state import Gateway

_BLOCKING = t.SendConfiguration()

# A stream's first frames, the rest of it, and the store that serves it.
Opened = tuple[list[t.Frame], t.Stream, str]


class Forwarder:
    def __init__(self, gateway: Gateway, entry: RegisteredAgent) -> None:
        self._gateway, self._entry = gateway, entry
        self._ledger, self._pools = gateway.ledger, gateway.pools

    @property
    def card(self) -> Card:
        return self._entry.card

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        store = await self._store_for(call, request.message)
        sending, ticket = self._gateway.sending, object()
        sending[ticket] = call.caller.owner, self._entry.name, request.message.message_id
        try:
            event, store = await self._call(call, store, op.SEND, request)
        except TooLarge as error:
            raise _grown(error, self._entry) from None
        finally:
            del sending[ticket]
        if event.task is not None:
            await self._note(call, event.task, store)
            how = request.configuration or _BLOCKING
            if not (how.return_immediately or settles(event) or self._entry.is_foreign):
                return t.Event(await self._outwait_stop(call, event.task, how.history_length))
        return cast(t.Event, event)

    async def _outwait_stop(self, call: CallContext, task: t.Task, history: int | None) -> t.Task:
        """A stopping agent gives a task as it stands. Follow it to whoever takes it up; if nobody
        does, the caller at least gets its id.
        """
        settings, waits = self._gateway.settings, backoff.delays(0.05, 1)
        heard = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.total_timeout):
                while task.status.state not in SETTLED:
                    await asyncio.sleep(next(waits))
                    try:
                        task = await self.get_task(call, t.GetTaskRequest(task.id, history))
                        heard = time.monotonic()
                    except Retryable:
                        if time.monotonic() > heard + settings.reconnect_timeout:
                            break
        return task

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        store = await self._store_for(call, request.message)
        try:
            return await _begun(self._relay(call, store, op.STREAM, request))
        except TooLarge as error:
            raise _grown(error, self._entry) from None

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream:
        store = await self._store_of(call, request.id)
        return await _begun(self._relay(call, store, op.SUBSCRIBE, request))

    async def _relay(
        self, call: CallContext, store: str | None, operation: op.Operation, request: Any
    ) -> t.Stream:
        headers = self._headers(call)
        frames, rest, store = await self._open(call, store, operation, request)
        try:
            task = self._shown(call, frames[:1])[0].event.task
            noted = None if task is None else await self._note(call, task, store)
            yield []
            position = ""
            while True:
                if frames:
                    position, last = frames[-1]
                    if noted and last.status_update is not None and settles(last):
                        with suppress(Retryable):  # The next look at the task will catch up.
                            await self._ledger.put(_seen(noted, last.status_update.status))
                    yield self._shown(call, frames)
                try:
                    frames = await anext(rest)
                except StopAsyncIteration:
                    return
                except Retryable:
                    if noted is None or not position:
                        raise
                    frames, rest = await self._pools.resume(
                        self._entry, store, noted.id, position, headers
                    )
        finally:
            await rest.aclose()

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task:
        return await self._look(call, op.GET_TASK, request)

    async def cancel(self, call: CallContext, request: t.CancelRequest) -> t.Task:
        return await self._look(call, op.CANCEL, request)

    async def _look(self, call: CallContext, operation: op.Operation, request: Any) -> t.Task:
        known = await self._known(call, request.id)
        store = known.route.store if known else None
        try:
            task, _ = await self._call(call, store, operation, request)
        except TaskNotFound:
            if known is not None:  # The agent's retention has removed it.
                await self._ledger.forget(known)
            raise
        if known is not None and known.state != task.status.state:
            with suppress(Retryable):
                await self._ledger.put(_seen(known, task.status))
        return cast(t.Task, task)

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage:
        return await list_tasks(self._gateway, forwarder, call, self._entry.name, request)

    async def note_unanswered(self, call: CallContext, message_ids: set[str]) -> None:
        """A blocking send tells its task's id only at the end. Until then, ask the agent."""
        for place in {place_of(member) for member in self._entry.members.values()}:
            for state in (t.TaskState.SUBMITTED, t.TaskState.WORKING):
                request = t.ListTasksRequest(status=state, page_size=MOST_REFRESHED)
                page, _ = await self._call(call, place, op.LIST_TASKS, request)
                opened = [each for each in page.tasks if each.history[0].message_id in message_ids]
                await asyncio.gather(*(self._note(call, task, place) for task in opened))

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
        store = await self._store_of(call, request.task_id)
        return (await self._call(call, store, operation, request))[0]

    async def extended_card(self, call: CallContext, request: t.ExtendedCardRequest) -> Card:
        card, _ = await self._call(call, None, op.EXTENDED_CARD, request)
        card = marked(card, verified=self._entry.verified)
        return self._gateway.cards.signed(card, self._entry.name, caller=call.caller)

    async def _call(
        self, call: CallContext, store: str | None, operation: op.Operation, request: Any
    ) -> tuple[Any, str]:
        call.reached = self._entry.name
        headers, owner = self._headers(call), call.caller.owner
        return await self._pools.call(self._entry, store, operation, request, headers, owner=owner)

    async def _open(
        self, call: CallContext, store: str | None, operation: op.Operation, request: Any
    ) -> Opened:
        call.reached = self._entry.name
        headers, owner = self._headers(call), call.caller.owner
        return await self._pools.open(self._entry, store, operation, request, headers, owner=owner)

    def _shown(self, call: CallContext, frames: list[t.Frame]) -> list[t.Frame]:
        """A stream's frames as the caller is to see them."""
        return frames

    async def _known(self, call: CallContext, task_id: str) -> Forwarded | None:
        """The caller's record of a task. Moot's own agents check owners too, so a task that was
        begun there directly needs none.
        """
        return await self._ledger.owned(call.caller.owner, self._entry.name, task_id)

    async def _store_of(self, call: CallContext, task_id: str) -> str | None:
        known = await self._known(call, task_id)
        return known.route.store if known else None

    async def _store_for(self, call: CallContext, message: t.Message) -> str | None:
        for task_id in message.reference_task_ids:
            await self._check_reference(call, task_id)
        return await self._store_of(call, message.task_id) if message.task_id else None

    async def _check_reference(self, call: CallContext, task_id: str) -> None:
        """A task that is unknown here may have been begun directly."""
        owners = {each.owner for each in await self._ledger.get(task_id)}
        if owners and call.caller.owner not in owners:
            raise TaskNotFound("A task in referenceTaskIds was not found")

    async def _note(self, call: CallContext, task: t.Task, store: str) -> Forwarded:
        longest = self._gateway.settings.max_id_length
        if not all(
            len(each) <= longest and each.isprintable() for each in (task.id, task.context_id)
        ):
            raise InvalidAgentResponse(f"{self._entry.name} gave a task an id that cannot be used")
        span = current_span.get()
        title = _title(task.history[0])[:120] if task.history else ""
        route = Route(store, span.trace_id if span else "", title)
        owner, state = call.caller.owner, task.status.state
        noted = Forwarded(task.id, self._entry.name, owner, task.context_id, state, 0, route)
        if not await self._ledger.put(_seen(noted, task.status)):
            raise InvalidAgentResponse(f"{self._entry.name} answered with another caller's task")
        return noted

    def _headers(self, call: CallContext) -> "partial[dict[str, str]]":
        """Made anew for each request, since a stream can outlive a token."""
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
        """The headers that tell the agent who is calling."""
        token = self._gateway.signer.header(
            self._entry.name, caller=call.caller, credential=call.proof.credential
        )
        return {"authorization": token, CALLER_VERSION: call.version}


def forwarder(gateway: Gateway, entry: RegisteredAgent) -> Forwarder:
    if entry.is_foreign:
        from moot_gateway.external.forwarder import ForeignForwarder  # It builds on this module.

        return ForeignForwarder(gateway, entry)
    return Forwarder(gateway, entry)


def _grown(error: TooLarge, entry: RegisteredAgent) -> TooLarge:
    """The gateway has just accepted the same request, so the bare refusal would puzzle."""
    return TooLarge(
        f"{error}, as {entry.name} is sent it: in JSON, with bytes in base64 and any transcript"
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


async def _begun(stream: t.Stream) -> t.Stream:
    """Run a stream up to its empty first batch, so that a refusal is raised before it is given."""
    await anext(stream)
    return stream
