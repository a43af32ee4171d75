"""Opens a task for a new message, unless the agent answers it with a bare reply."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from moot._utils.clock import micros
from moot.protocol import types as t
from moot.protocol.codec import convert, digest, dumps, invalid
from moot.protocol.errors import QuotaExceeded, Retryable, UnsupportedOperation
from moot.protocol.extensions import PARENT, TRANSCRIPT
from moot.protocol.files import has_urls
from moot.runtime.budget import grant
from moot.runtime.execution.conversation import as_stored, history_loader, task_history
from moot.runtime.failures import Failed, Rejected
from moot.runtime.intake import duplicates, lookup
from moot.runtime.intake.bidding import negotiate
from moot.runtime.intake.lookup import Snapshot
from moot.runtime.intake.skill_selection import check_media, choose
from moot.runtime.intake.webhooks import Subscriber, Webhooks
from moot.runtime.lineage import RETRY_OF, retry_key
from moot.runtime.operations import request_details
from moot.runtime.output import frozen_parts
from moot.runtime.retries.opening import retry_for_call
from moot.runtime.skills import Handler, run_any
from moot.runtime.state import TaskSpec, read_spec
from moot.runtime.worker import Worker
from moot.store.tasks import Status, TaskRow
from moot.telemetry import trace_headers
from moot.trust.callers import Caller


class Opener:
    def __init__(self, worker: Worker) -> None:
        self._agent, self._worker = worker.runtime.agent, worker
        self._runtime = runtime = worker.runtime
        self._tasks, self._settings = runtime.tasks, runtime.settings
        self._webhooks = Webhooks(runtime)

    async def accept(
        self, caller: Caller, request: t.SendRequest, subscriber: Subscriber
    ) -> Snapshot | t.Message:
        """Store a message, and give its task as it then was; or the agent's bare reply.

        If the caller hangs up during the commit, the task is stored but not started, and is taken
        up as after a crash. A skill that cannot resume would fail, hence the shields.
        """
        handler = choose(self._runtime, caller, request.message)
        check_media(self._runtime, request.message, handler)
        if has_urls(request.message):
            request = await self._runtime.files.adopted(request, caller.user)
        if act := await negotiate(self._worker, caller, request.message, handler):
            return act
        if carried := _transcript(request):
            carried = await self._runtime.files.adopted(carried, caller.user, sender="")
        earlier = [] if carried else await self._earlier(caller, request.message.context_id)
        if self._agent.reply is not None:
            history = await history_loader(self._runtime, earlier, carried)
            reply = await self._reply(caller, request.message, handler, history)
            if reply is not None:
                return reply
        if handler is None:
            raise UnsupportedOperation("This agent has no answer to that, and opens no tasks")
        handler.arguments(request.message)
        spec = TaskSpec(
            caller=caller,
            skill=handler.skill.id,
            version=self._agent.version,
            budget=grant(request.metadata, self._settings),
            digest=duplicates.content(request.message) if self._agent.dedupe else "",
            trace=trace_headers(),
            earlier=earlier,
            transcript=carried,
            parent=_parent(caller, request),
            is_sent=caller.is_agent and _is_unwatched(request),
            proof=subscriber.proof,
        )
        if RETRY_OF in request.metadata and (
            task := await retry_for_call(self._runtime, self.open_retry, request, spec)
        ):
            return await lookup.snapshot(self._tasks, task.id)
        is_limited = self._runtime.quotas.covers(caller.user)
        opening = (self._open_within_quotas if is_limited else self._open)(
            request, spec, subscriber
        )
        return await (opening if handler.resume else asyncio.shield(opening))

    async def _open_within_quotas(
        self, request: t.SendRequest, spec: TaskSpec, subscriber: Subscriber
    ) -> Snapshot:
        try:
            async with self._runtime.quotas.admitting(spec.caller):
                return await self._open(request, spec, subscriber)
        except QuotaExceeded:
            if repeated := await self._repeated(self._message_key(request.message, spec), spec):
                return repeated
            raise

    def _message_key(self, message: t.Message, spec: TaskSpec) -> str | None:
        name, owner = self._runtime.name, spec.caller.owner
        return digest([name, owner, message.message_id]) if spec.digest else None

    async def open_retry(
        self, message: t.Message, spec: TaskSpec, records: dict[str, bytes]
    ) -> t.Task:
        opening = self._open(t.SendRequest(message), spec, Subscriber("", ""), records)
        return (await asyncio.shield(opening)).task

    async def _open(
        self,
        request: t.SendRequest,
        spec: TaskSpec,
        subscriber: Subscriber,
        records: Mapping[str, bytes] = {},
    ) -> Snapshot:
        worker, message, owner = self._worker, request.message, spec.caller.owner
        key = self._message_key(message, spec)
        turn_key, starts = await self._turn_key(message, spec), False
        key = retry_key(spec.retry.of) if spec.retry else key
        try:
            if turn_key is None:
                starts = worker.has_room(owner, is_delegated=bool(spec.parent))
            else:
                await worker.check_room_for_turn(owner, spec.skill, turn_key)
        except Retryable:
            if repeated := await self._repeated(key, spec):
                return repeated
            raise
        task_id, context_id, now = t.new_id(), message.context_id or t.new_id(), datetime.now(UTC)
        task = t.Task(
            id=task_id,
            context_id=context_id,
            status=t.TaskStatus(t.TaskState.SUBMITTED, None, now),
            history=[replace(message, task_id=task_id, context_id=context_id)],
            metadata={} if turn_key is None else {"waiting": {"kind": "turn"}},
        )
        if spec.retry:
            task.metadata[RETRY_OF] = spec.retry.of
        log, state = [t.Event(task)], t.TaskState.WORKING if starts else t.TaskState.SUBMITTED
        if starts:  # WORKING shares the first commit.
            update = t.StatusUpdate(task_id, context_id, t.TaskStatus(state, None, now))
            log.append(t.Event(status_update=update))
        stored_spec, transcript = as_stored(task_id, spec)
        row = TaskRow(
            id=task_id,
            owner=owner,
            context_id=context_id,
            state=state,
            seq=len(log),
            fence=1,
            crashes=0,
            origin=dumps(stored_spec),
            version=spec.version,
        )
        status = Status(state, micros(now), worker.id if starts else "")
        webhook = await self._webhooks.statements(request, subscriber, task_id, 0)
        also = [*webhook, *(self._tasks.record(task_id, *each) for each in records.items())]
        also += transcript
        if self._agent.keeps_requests and not spec.retry:  # A retry has the old task's copy.
            also += request_details.keep(task_id, request, subscriber.extensions)
        if turn_key is not None:
            also.append(worker.admission.turns.wait(task_id, spec.skill, turn_key, micros(now)))
            worker.queue.awaiting_turn[owner] += 1
        elif not starts:
            worker.queue.add(owner)
        body = dumps(log)
        with worker.arriving(task_id):
            created = await self._tasks.create(
                row,
                key,
                status,
                body,
                also,
                spec.caller.user,
                is_delegated=spec.caller.is_delegated,
            )
        if not created:
            return await self._repeated(key, spec) or await self._open(
                request, spec, subscriber, records
            )
        if starts:
            worker.run(row, spec, log, len(body)).feed.publish(row.seq, log)
        elif turn_key is not None:
            worker.enqueued()
        else:
            worker.queued()
        if webhook:
            worker.dispatcher.wake()
        return Snapshot(task, 1)

    async def _turn_key(self, message: t.Message, spec: TaskSpec) -> str | None:
        """Return the hash of a new task's key, or None if its skill's tasks take no turns."""
        if (rules := self._worker.admission.rules.get(spec.skill)) is None:
            return None
        history = await task_history(self._runtime, spec.retry.of if spec.retry else "", spec)
        context = self._agent.context(message, spec.caller, spec.skill, history, None)
        async with self._worker.replying():
            try:
                return await rules.hashed_key(context)
            except (Failed, Rejected) as error:
                cause = error.reason
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
        raise invalid("message", f"the skill {spec.skill} found no key in it ({cause[:300]})")

    async def _repeated(self, key: str | None, spec: TaskSpec) -> Snapshot | None:
        row = await self._tasks.get_by_message(key) if key else None
        if row is None:
            return None
        if read_spec(row.origin).digest != spec.digest:
            raise duplicates.reused()
        return await lookup.snapshot(self._tasks, row.id)

    async def _earlier(self, caller: Caller, context_id: str) -> list[str]:
        if not context_id:
            return []
        return await self._tasks.ended_in_context(
            caller.owner, context_id, self._settings.max_history
        )

    async def _reply(
        self,
        caller: Caller,
        message: t.Message,
        handler: Handler | None,
        history: Callable[[], list[t.Message]],
    ) -> t.Message | None:
        function = self._agent.reply
        assert function is not None
        context = self._agent.context(
            message, caller, handler.skill.id if handler else "", history, None
        )
        (parameter, *_) = inspect.signature(function).parameters.values()
        wants_message = (
            parameter.annotation in (t.Message, "Message") or parameter.name == "message"
        )
        try:
            async with self._worker.replying():
                content = await run_any(function, message if wants_message else context)
        except (Failed, Rejected) as error:
            raise UnsupportedOperation(error.reason) from None
        if content is None:
            return None
        metadata = content.metadata if isinstance(content, t.Message) else {}
        context_id = message.context_id or t.new_id()
        return t.Message(t.new_id(), t.Role.AGENT, frozen_parts(content), context_id, "", metadata)


class _Transcript(msgspec.Struct):
    messages: list[t.Message]


def _transcript(request: t.SendRequest) -> list[t.Message]:
    """A conversation that began with other agents, as a router carries it."""
    carried = request.metadata.get(TRANSCRIPT)
    return [] if carried is None else convert(carried, _Transcript).messages


def _parent(caller: Caller, request: t.SendRequest) -> str:
    named = request.metadata.get(PARENT)
    return named[:64] if caller.is_agent and isinstance(named, str) else ""


def _is_unwatched(request: t.SendRequest) -> bool:
    return bool(request.configuration and request.configuration.return_immediately)
