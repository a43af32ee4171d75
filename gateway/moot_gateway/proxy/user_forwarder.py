"""Forwards to an external agent that is called with each user's own OAuth grant.

A task that began by waiting for consent has an id of the gateway's making, so this translates
between that id and the agent's.
"""

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Any

from msgspec.structs import replace

from moot._utils.backoff import delays
from moot.client.streams.diff import difference
from moot.client.streams.follower import FIRST_POLL, SLOWEST_POLL
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.consent import declines
from moot.protocol.errors import Unauthenticated, Unavailable, UnsupportedOperation
from moot.protocol.extensions import DEDUPE, PARENT, QUESTION
from moot.protocol.lifecycle import ENDED, SETTLED, question_of, with_history
from moot.server.service import CallContext
from moot.store.documents import Documents
from moot.store.forwarded import Forwarded
from moot.trust.callers import NO_PROOF
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.grants.deferred import Deferred, DeferredTasks
from moot_gateway.grants.grants import Grants
from moot_gateway.grants.models import Target
from moot_gateway.proxy.deferral import Deferral
from moot_gateway.proxy.external_forwarder import ExternalForwarder, with_ids
from moot_gateway.proxy.forwarder import Opened
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.proxy.user_dispatcher import NoGrant, UserDispatcher
from moot_gateway.registry.models import RegisteredAgent


class UserForwarder(ExternalForwarder):
    """Implements `Service` for an external agent that has `oauth`."""

    _deferral: Deferral  # These two are set when the caller is known.
    _target: Target

    def __init__(
        self,
        parts: ProxyParts,
        agent: RegisteredAgent,
        external: ExternalAgents,
        contexts: Documents[bool],
        grants: Grants,
        deferred: DeferredTasks,
    ) -> None:
        super().__init__(parts, agent, external, contexts)
        self._grants, self._deferred = grants, deferred
        self._ids: dict[str, str] = {}  # For each id at the agent, the one that the caller knows.
        self._parent = ""

    async def _call(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> tuple[Any, str]:
        if not await self._has_oauth():
            return await super()._call(call, location, operation, request)
        deferred = await self._prepare(call, operation, request)
        if not _is_here(deferred):
            try:
                response, location = await super()._call(
                    call, location, operation, self._for_agent(request, deferred)
                )
                return self._for_caller(response), location
            except NoGrant:
                deferred = await self._defer(call, operation, request, deferred)
        assert deferred is not None
        if operation is op.CANCEL:
            return (await self._deferral.cancel(deferred)).task, ""
        if operation is op.SEND:
            return t.Event(deferred.task), ""
        return with_history(deferred.task, request.history_length), ""

    async def _open(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> Opened:
        if not await self._has_oauth():
            return await super()._open(call, location, operation, request)
        deferred = await self._prepare(call, operation, request)
        if not _is_here(deferred):
            try:
                return await super()._open(
                    call, location, operation, self._for_agent(request, deferred)
                )
            except NoGrant:
                deferred = await self._defer(call, operation, request, deferred)
        assert deferred is not None
        task, is_subscribing = deferred.task, operation is op.SUBSCRIBE
        if is_subscribing and task.status.state in ENDED:
            raise UnsupportedOperation(f"The task has ended as {task.status.state.label}")
        return [t.Frame("", t.Event(task))], self._changes(call, task, is_subscribing), ""

    async def _changes(self, call: CallContext, seen: t.Task, is_subscribing: bool) -> t.Stream:
        """Follow a deferred task by polling. A subscriber stays through its wait for consent."""
        pauses = delays(FIRST_POLL, SLOWEST_POLL)
        while is_subscribing or seen.status.state not in SETTLED:
            await asyncio.sleep(next(pauses))
            now, _ = await self._call(call, None, op.GET_TASK, t.GetTaskRequest(seen.id))
            untimed = replace(seen.status, timestamp=None)  # The agent has another clock.
            if events := difference(replace(seen, status=untimed), now):
                is_subscribing = False
                yield [t.Frame("", event) for event in events]
            seen = now

    async def _relay(
        self, call: CallContext, location: str | None, operation: op.Operation, request: Any
    ) -> t.Stream:
        try:
            async with aclosing(super()._relay(call, location, operation, request)) as stream:
                async for frames in stream:
                    yield frames
        except (NoGrant, Unauthenticated):  # A caller that subscribes again is asked for consent.
            raise Unavailable(f"{self._agent.name} stopped accepting the user's grant") from None

    def _shown(self, call: CallContext, frames: list[t.Frame]) -> list[t.Frame]:
        return [t.Frame(at, self._for_caller(event)) for at, event in super()._shown(call, frames)]

    async def _record(self, call: CallContext, task: t.Task, location: str) -> Forwarded:
        """Remember a task's parent too, which must be woken if the task comes to need consent."""
        if self._parent and task.status.state not in ENDED:
            await self._deferral.keep(self._begun(task.id, task.context_id), is_new=True)
        return await super()._record(call, task, location)

    async def _marked(self, call: CallContext, message: t.Message, mark: str) -> t.Message:
        marked, references = await super()._marked(call, message, mark), []
        if not await self._has_oauth():
            return marked
        for task_id in marked.reference_task_ids:
            deferred = await self._deferral.stored(task_id)
            references.append(deferred.agent_task if deferred else task_id)
        return replace(marked, reference_task_ids=[each for each in references if each])

    async def _has_oauth(self) -> bool:
        """An agent that another replica has just added is not known until it has been reached."""
        return bool((await self._external.reach(self._agent)).source.oauth)

    async def _prepare(
        self, call: CallContext, operation: op.Operation, request: Any
    ) -> Deferred | None:
        """Get ready to act for the caller, and return what is kept of the request's task."""
        name, caller = self._agent.name, call.caller
        call.reached = name
        if problem := await self._grants.why_refused(
            caller, call.proof, f"The agent {name}", is_new_work=isinstance(request, t.SendRequest)
        ):
            raise UnsupportedOperation(problem)
        upstream = await self._external.reach(self._agent)
        self._target = target = Target(caller.user, name, upstream.resource, upstream.oauth())
        self._dispatcher = UserDispatcher(
            self._parts, self._agent, self._grants, target, upstream.credentials, self._ids
        )
        send, dedupes = partial(self._send_deferred, call), bool(self.card.extension(DEDUPE))
        self._deferral = Deferral(
            self._deferred, self._grants, target, caller, send, dedupes=dedupes
        )
        if operation is op.CANCEL:
            return await self._deferral.stored(request.id)
        if not isinstance(request, t.SendRequest):
            return await self._deferral.look(request.id)
        parent = request.metadata.get(PARENT)
        self._parent = parent[:64] if caller.is_agent and isinstance(parent, str) else ""
        if request.message.task_id:
            return await self._answered(call, request.message)
        repeated = await self._deferral.look(self._id_for(call, request.message))
        return repeated and await self._as_it_stands(call, repeated)

    async def _answered(self, call: CallContext, message: t.Message) -> Deferred | None:
        """An answer to a request for consent is the gateway's, and never reaches the agent."""
        before, named = await self._deferral.stored(message.task_id), message.metadata.get(QUESTION)
        if before is not None and before.task.status.state in ENDED:
            raise UnsupportedOperation(f"The task has ended as {before.task.status.state.label}")
        if before is None or not before.consent:
            if isinstance(named, dict) and str(named.get("id")).startswith(self._target.id):
                raise UnsupportedOperation("The answer is too late: the task has gone on")
            return before
        after = await self._deferral.look(message.task_id, declines=declines(message)) or before
        if question_of(after.task):
            after = await self._deferral.ask_again(after)
        return await self._as_it_stands(call, after)

    async def _as_it_stands(self, call: CallContext, deferred: Deferred) -> Deferred:
        """Return a task that stands in for the agent's, so that no message is sent there."""
        if _is_here(deferred):
            return deferred
        task, _ = await self._call(call, None, op.GET_TASK, t.GetTaskRequest(deferred.task.id))
        return Deferred(task)

    async def _defer(
        self,
        call: CallContext,
        operation: op.Operation,
        request: Any,
        deferred: Deferred | None,
    ) -> Deferred:
        is_send = isinstance(request, t.SendRequest)
        if is_send and not request.message.task_id:
            task_id, context_id = self._id_for(call, request.message), request.message.context_id
            deferred = replace(self._begun(task_id, context_id or t.new_id()), agent_task="")
        else:
            known = await self._record_of(call, request.message.task_id if is_send else request.id)
            is_callers_own = call.proof is not NO_PROOF  # The gateway's polling asks nobody.
            if known.state in ENDED or not (is_callers_own or operation is op.CANCEL):
                raise UnsupportedOperation(
                    f"{self._agent.name} shows this task only with the user's grant, which has "
                    "ended; a new message to it asks for another"
                )
            deferred = deferred or self._begun(known.id, known.context_id)
        if operation is op.CANCEL:
            return deferred
        if is_send:
            await self._deferred.files.held(request, call.caller.user)
            task = deferred.task
            message = replace(request.message, context_id=task.context_id)
            deferred.request = replace(request, message=message)
            deferred.extensions = ",".join(call.extensions)
            task.history = [replace(message, task_id=task.id)]
        return await self._deferral.begin(deferred)

    async def _send_deferred(self, call: CallContext, deferred: Deferred) -> t.Event:
        assert deferred.request is not None
        how = replace(
            deferred.request.configuration or t.SendConfiguration(), return_immediately=True
        )
        request = await self._deferred.files.held(deferred.request, call.caller.user)
        request = self._for_agent(replace(request, configuration=how), deferred)
        own = CallContext("", {"a2a-extensions": deferred.extensions}, caller=call.caller)
        event: t.Event = (await super()._call(own, None, op.SEND, request))[0]
        return event

    def _begun(self, task_id: str, context_id: str) -> Deferred:
        task = t.Task(id=task_id, context_id=context_id, status=t.TaskStatus(t.TaskState.WORKING))
        return Deferred(task, self._parent, agent_task=task_id, agent_context=context_id)

    def _id_for(self, call: CallContext, message: t.Message) -> str:
        """A message that is sent again finds the task that it opened."""
        return digest([self._mark(call), message.message_id, message.parts])

    def _for_agent(self, request: Any, deferred: Deferred | None) -> Any:
        if deferred is None or not deferred.agent_task:
            return request
        self._ids[deferred.agent_task] = deferred.task.id
        if not isinstance(request, t.SendRequest):
            return replace(request, id=deferred.agent_task)
        ids = {"task_id": deferred.agent_task, "context_id": deferred.agent_context}
        return replace(request, message=replace(request.message, **ids))

    def _for_caller(self, response: Any) -> Any:
        return with_ids(response, ("id", "task_id"), lambda each: self._ids.get(each, each))


def _is_here(deferred: Deferred | None) -> bool:
    """Return whether the gateway answers for a task, in place of its agent."""
    return deferred is not None and (
        bool(deferred.consent) or deferred.task.status.state in ENDED or not deferred.agent_task
    )
