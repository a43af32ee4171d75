"""Forwards to an external agent, which takes all of the gateway's callers for one.

So the gateway keeps them apart. Each messageId gets its caller's mark on the way there, and so
does each contextId but those that the agent gave to that caller. Marks come off on the way back.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.errors import (
    Forbidden,
    InvalidAgentResponse,
    TaskNotFound,
    Unauthenticated,
    Unavailable,
)
from moot.protocol.extensions import PARENT
from moot.protocol.operations import Operation
from moot.server.service import CallContext
from moot.store.documents import Documents
from moot.store.forwarded import Forwarded
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.proxy.forwarder import Forwarder, Opened
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.registry.models import RegisteredAgent

_WAIT = 30 * 86_400  # Retention counts from a task's end, and a task may wait long for an answer.
_WITH_IDS = (t.Event, t.Task, t.TaskStatus, t.Message, t.StatusUpdate, t.ArtifactUpdate)
_HOLDERS = {"task", "message", "status_update", "artifact_update", "status", "history"}


class ExternalForwarder(Forwarder):
    """Implements `Service` for an external agent.

    `contexts` remembers the context ids that the agent made, and for which caller.
    """

    def __init__(
        self,
        parts: ProxyParts,
        agent: RegisteredAgent,
        external: ExternalAgents,
        contexts: Documents[bool],
    ) -> None:
        super().__init__(parts, agent)
        self._external, self._contexts = external, contexts

    async def _call(
        self, call: CallContext, location: str | None, operation: Operation, request: Any
    ) -> tuple[Any, str]:
        async with self._exchange(call, request) as (outgoing, mark):
            response, location = await super()._call(call, location, operation, outgoing)
        if isinstance(response, t.Event):
            await self._note_context(response, mark)
        return _unmarked(response, mark), location

    async def _open(
        self, call: CallContext, location: str | None, operation: Operation, request: Any
    ) -> Opened:
        async with self._exchange(call, request) as (outgoing, mark):
            frames, rest, location = await super()._open(call, location, operation, outgoing)
        try:
            await self._note_context(frames[0].event, mark)
        except BaseException:
            await rest.aclose()
            raise
        return frames, rest, location

    def _shown(self, call: CallContext, frames: list[t.Frame]) -> list[t.Frame]:
        mark = self._mark(call)
        return [t.Frame(position, _unmarked(event, mark)) for position, event in frames]

    @asynccontextmanager
    async def _exchange(self, call: CallContext, request: Any) -> AsyncIterator[tuple[Any, str]]:
        """Gives the request as the agent is to see it, and the caller's mark."""
        upstream, mark = await self._external.reach(self._agent), self._mark(call)
        if isinstance(request, t.SendRequest):
            message = await self._marked(call, request.message, mark)
            metadata = {key: value for key, value in request.metadata.items() if key != PARENT}
            request = replace(request, message=message, metadata=metadata)
        try:
            yield request, mark
        except (Unauthenticated, Forbidden):  # The caller would take it to be about its own token.
            raise InvalidAgentResponse(
                f"{self._agent.name} refused the gateway's credentials; tell the operator"
            ) from None
        except Unavailable:
            upstream.suspect = True
            raise

    async def _marked(self, call: CallContext, message: t.Message, mark: str) -> t.Message:
        context = message.context_id
        if context and not await self._contexts.get(self._key(context, mark)):
            context += mark
        references = [
            each for each in message.reference_task_ids if await self._is_here(call, each)
        ]
        return replace(
            message,
            message_id=message.message_id + mark,
            context_id=context,
            reference_task_ids=references,
        )

    async def _is_here(self, call: CallContext, task_id: str) -> bool:
        """The id of a caller's task at another agent could be someone else's at this one."""
        owner = call.caller.owner
        agents = [each.agent for each in await self._forwarded.get(task_id) if each.owner == owner]
        if not agents:
            raise TaskNotFound("A task in referenceTaskIds was not found")
        return self._agent.name in agents

    async def _note_context(self, event: t.Event, mark: str) -> None:
        """Store that the agent gave this caller a context of its own making."""
        answer = event.task or event.message
        if answer is not None and answer.context_id and not answer.context_id.endswith(mark):
            key, retention = self._key(answer.context_id, mark), self._parts.settings.retention
            await self._contexts.put(key, True, ttl=retention + _WAIT if retention else None)

    async def _record_of(self, call: CallContext, task_id: str) -> Forwarded:
        known = await super()._record_of(call, task_id)
        if known is None:
            raise TaskNotFound
        return known

    def _identity(self, call: CallContext, is_message: bool) -> dict[str, str]:
        """The agent sees only the gateway's own credentials, which its `Remote` adds."""
        return {}

    def _mark(self, call: CallContext) -> str:
        return "." + digest([self._external.salt, self._agent.name, call.caller.owner])[:20]

    def _key(self, context_id: str, mark: str) -> str:
        return digest([mark, context_id])


def _unmarked(value: Any, mark: str) -> Any:
    """A copy of a response with the ids that the caller knows."""
    return with_ids(value, ("message_id", "context_id"), lambda each: each.removesuffix(mark))


def with_ids(value: Any, fields: tuple[str, ...], change: Callable[[str], str]) -> Any:
    """Return a copy of a response in which the ids in these fields are changed."""
    if isinstance(value, list):
        return [with_ids(each, fields, change) for each in value]
    if not isinstance(value, _WITH_IDS):
        return value
    changes: dict[str, Any] = {}
    for field in value.__struct_fields__:
        if field in fields:
            changes[field] = change(getattr(value, field))
        elif field in _HOLDERS:
            changes[field] = with_ids(getattr(value, field), fields, change)
    return replace(value, **changes)
