"""Takes a task of an external agent through its user's consent.

With no grant the agent cannot be asked anything. So the gateway *defers* the message: it keeps it,
and shows an AUTH_REQUIRED task of its own. Each look at that task moves it on, so the poller of
external tasks finishes whatever a crash has cut off.
"""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from moot._utils.clock import moment_of
from moot.client.retry import never_ran
from moot.mesh.grants import Access, host_of
from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.consent import consent_part
from moot.protocol.errors import A2AError, Busy, Retryable, TaskNotCancelable
from moot.protocol.extensions import OUTCOME_UNKNOWN, QUESTION
from moot.protocol.lifecycle import ENDED
from moot.trust.callers import Caller
from moot_gateway.grants.deferred import Deferred, DeferredTasks
from moot_gateway.grants.grants import Grants
from moot_gateway.grants.models import Target, Waiter
from moot_gateway.proxy.user_dispatcher import NoGrant

Send = Callable[[Deferred], Awaitable[t.Event]]

_SEND_WAIT = 2  # seconds for which a look at a task waits for its message to be sent
_UNKNOWN = "The message was cut off on its way to the agent, so its outcome is unknown"


class Deferral:
    """Acts on one caller's tasks at one agent. `send` gives the agent a deferred message."""

    def __init__(
        self,
        tasks: DeferredTasks,
        grants: Grants,
        target: Target,
        caller: Caller,
        send: Send,
        *,
        dedupes: bool,
    ) -> None:
        self._tasks, self._grants, self._target, self._caller = tasks, grants, target, caller
        self._send, self._dedupes = send, dedupes

    async def stored(self, task_id: str) -> Deferred | None:
        return await self._tasks.get(self._key(task_id))

    async def keep(self, deferred: Deferred, *, is_new: bool = False) -> None:
        key = self._key(deferred.task.id)
        await self._tasks.put(key, deferred, self._caller.user, is_new=is_new)

    async def begin(self, deferred: Deferred) -> Deferred:
        """Ask for consent, unless another request has just done so for this task."""
        async with self._tasks.locked(self._key(deferred.task.id)) as is_ours:
            if not is_ours:
                raise Busy("The task is busy with another request; try again")
            if (known := await self.stored(deferred.task.id)) and known.consent:
                return known
            await self._ask(deferred)
        return deferred

    async def look(self, task_id: str, *, declines: bool = False) -> Deferred | None:
        """Return a task as it stands, once it has been moved on as far as it can be."""
        deferred = await self.stored(task_id)
        if deferred is None or not deferred.consent:
            return deferred
        if (await self._access(deferred, declines)).consent == deferred.consent:
            return deferred
        await self._tasks.start(partial(self._go_on, task_id), _SEND_WAIT)
        found = await self.stored(task_id) or deferred
        if found.consent == deferred.consent:
            found.task.status = t.TaskStatus(t.TaskState.WORKING)
        return found

    async def ask_again(self, deferred: Deferred) -> Deferred:
        """Make the question a new one, or a parent would give its recorded answer again."""
        async with self._tasks.locked(self._key(deferred.task.id)) as is_ours:
            known = await self.stored(deferred.task.id) or deferred
            if is_ours and known.consent and (asked := known.task.status.message):
                _set_status(known.task, t.TaskState.AUTH_REQUIRED, asked.parts, asked.metadata)
                await self.keep(known)
        return known

    async def cancel(self, deferred: Deferred) -> Deferred:
        """End a task that the agent cannot be told about."""
        async with self._tasks.locked(self._key(deferred.task.id)) as is_ours:
            known = await self.stored(deferred.task.id) or deferred
            if not is_ours or known.consent != deferred.consent:
                raise Busy("The task is just going on after its user's consent; try again")
            if known.task.status.state in ENDED:
                raise TaskNotCancelable(
                    f"The task has already ended as {known.task.status.state.label}"
                )
            untold = "The agent was not told, since there is no grant to call it with"
            await self._end(known, t.TaskState.CANCELED, untold if known.agent_task else "")
        return known

    async def _go_on(self, task_id: str) -> None:
        async with self._tasks.locked(self._key(task_id)) as is_ours:
            deferred = await self.stored(task_id)
            if not (is_ours and deferred and deferred.consent):
                return
            access = await self._access(deferred, False)
            if access.refusal:
                await self._end(deferred, t.TaskState.FAILED, access.refusal)
            elif deferred.is_sent and not self._dedupes:
                deferred.task.metadata[OUTCOME_UNKNOWN] = True
                await self._end(deferred, t.TaskState.FAILED, _UNKNOWN)
            elif access.token:
                await self._deliver(deferred)
            elif not access.consent:  # The grant has been revoked already.
                await self._ask(deferred)

    async def _deliver(self, deferred: Deferred) -> None:
        if deferred.request is not None:
            await self.keep(replace(deferred, is_sent=True))
            try:
                event = await self._send(deferred)
            except NoGrant:
                return await self._ask(deferred)
            except Retryable as error:
                if never_ran(error):
                    await self.keep(deferred)
                raise
            except A2AError as error:
                return await self._end(deferred, t.TaskState.FAILED, str(error))
            if event.task is not None:
                deferred.agent_task, deferred.agent_context = event.task.id, event.task.context_id
            elif event.message is not None and not deferred.agent_task:
                return await self._end(deferred, t.TaskState.COMPLETED, event.message.parts)
        deferred.consent, deferred.request, deferred.is_sent = "", None, False
        deferred.task.status, deferred.task.history = t.TaskStatus(t.TaskState.WORKING), []
        return await self.keep(deferred)

    async def _ask(self, deferred: Deferred) -> None:
        waiters = [Waiter(self._target.agent, deferred.task.id, self._caller.owner)]
        waiters += [Waiter(self._caller.subject, deferred.parent)] if deferred.parent else []
        access = await self._grants.ask(self._target, waiters)
        deferred.consent, deferred.is_sent = access.consent, False
        terms = {"id": access.consent, "until": moment_of(access.until).isoformat()}
        parts = [consent_part(host_of(self._target.server), access.url)]
        _set_status(deferred.task, t.TaskState.AUTH_REQUIRED, parts, {QUESTION: terms})
        await self.keep(deferred)

    async def _end(self, deferred: Deferred, state: t.TaskState, words: str | list[t.Part]) -> None:
        _set_status(deferred.task, state, t.to_parts(words) if words else [], {})
        deferred.consent, deferred.request = "", None
        await self.keep(deferred)
        if deferred.parent:
            await self._grants.wakes.add([Waiter(self._caller.subject, deferred.parent)])

    async def _access(self, deferred: Deferred, declines: bool) -> Access:
        return await self._grants.access(self._target, consent=deferred.consent, declines=declines)

    def _key(self, task_id: str) -> str:
        return digest([self._target.agent, self._caller.owner, task_id])


def _set_status(
    task: t.Task, state: t.TaskState, parts: list[t.Part], metadata: dict[str, object]
) -> None:
    message = t.Message(t.new_id(), t.Role.AGENT, parts, task.context_id, task.id, metadata)
    task.status = t.TaskStatus(state, message if parts else None, datetime.now(UTC))
