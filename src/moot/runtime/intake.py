"""Takes messages and cancels in, and stores them before anything else happens."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moot._utils.clock import micros
from moot.protocol import types as t
from moot.protocol.codec import convert, digest, dumps, invalid
from moot.protocol.errors import (
    Busy,
    Forbidden,
    QuotaExceeded,
    Retryable,
    TaskNotCancelable,
    TaskNotFound,
    TooLarge,
    UnsupportedOperation,
)
from moot.protocol.extensions import PARENT, QUESTION, TRANSCRIPT
from moot.protocol.files import has_urls
from moot.protocol.lifecycle import ENDED, WAITING, Move, after, fold, question_of
from moot.runtime.bidding import negotiate
from moot.runtime.budget import grant
from moot.runtime.execution.conversation import history_loader
from moot.runtime.execution.task_log import TaskLog
from moot.runtime.failures import Failed, Rejected
from moot.runtime.journal import status_event
from moot.runtime.lineage import RETRY_OF, retry_key
from moot.runtime.operations import request_details
from moot.runtime.operations.ask import fitting_value
from moot.runtime.outbox.webhook_client import AllowedTargets
from moot.runtime.output import frozen_parts
from moot.runtime.retries.opening import retry_for_call
from moot.runtime.skill_selection import check_media, choose
from moot.runtime.skills import Handler, run_any
from moot.runtime.state import TaskSpec, read_spec
from moot.runtime.worker import Worker
from moot.store.database import Statement
from moot.store.outbox import WAKE, Webhook
from moot.store.tasks import Status, TaskRow
from moot.telemetry import trace_headers
from moot.trust.callers import Caller


class Snapshot(NamedTuple):
    """A task as of a position in its log."""

    task: t.Task
    position: int


class Subscriber(NamedTuple):
    """What a webhook or a task may keep of a request's headers."""

    version: str
    credential: str
    extensions: Sequence[str] = ()
    proof: str = ""


class Intake:
    def __init__(self, worker: Worker) -> None:
        self._agent, self._worker = worker.runtime.agent, worker
        self._runtime = runtime = worker.runtime
        self._tasks, self._settings = runtime.tasks, runtime.settings
        self._targets = AllowedTargets(runtime.settings.webhook_allow)

    async def row(self, caller: Caller, task_id: str) -> TaskRow:
        """Another caller's task is not found, just like one that does not exist."""
        row = await self._tasks.get(task_id)
        if row is None or not (row.owner == caller.owner or await self._has_asked(row, caller)):
            raise TaskNotFound
        return row

    async def _has_asked(self, row: TaskRow, caller: Caller) -> bool:
        """No parent answers a task that an agent sent one way, so its questions are the user's."""
        spec = read_spec(row.origin)
        is_user = not (caller.is_agent or caller.on_behalf_of) and caller.name == spec.caller.user
        if not (is_user and spec.is_sent):
            return False
        return any(e.status and e.status.state in WAITING for e in await self.log(row.id))

    async def log(self, task_id: str) -> list[t.Event]:
        if log := await self._tasks.log(task_id):
            return log
        raise TaskNotFound

    async def snapshot(self, task_id: str) -> Snapshot:
        log = await self.log(task_id)
        return Snapshot(fold(log), len(log))

    async def accept(
        self, caller: Caller, request: t.SendRequest, subscriber: Subscriber
    ) -> Snapshot | t.Message:
        """Store a message, and give its task as it then was; or the agent's bare reply.

        If the caller hangs up during the commit, the task is stored but not started, and is taken
        up as after a crash. A skill that cannot resume would fail, hence the shields.
        """
        if request.message.task_id:
            return await asyncio.shield(self._answer(caller, request, subscriber))
        handler = choose(self._runtime, caller, request.message)
        self._check_media(request.message, handler)
        if has_urls(request.message):
            request = await self._runtime.files.adopted(request, caller.user)
        if act := await negotiate(self._worker, caller, request.message, handler):
            return act
        carried = _transcript(request)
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
            digest=_content(request.message) if self._agent.dedupe else "",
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
            return await self.snapshot(task.id)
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
        row = TaskRow(
            id=task_id,
            owner=owner,
            context_id=context_id,
            state=state,
            seq=len(log),
            fence=1,
            crashes=0,
            origin=dumps(spec),
            version=spec.version,
        )
        status = Status(state, micros(now), worker.id if starts else "")
        webhook = await self._webhook(request, subscriber, task_id, 0)
        also = [*webhook, *(self._tasks.record(task_id, *each) for each in records.items())]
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
        history = await history_loader(self._runtime, spec.earlier, spec.transcript)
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
            raise _reused()
        return await self.snapshot(row.id)

    async def _answer(
        self, caller: Caller, request: t.SendRequest, subscriber: Subscriber
    ) -> Snapshot:
        worker, row = self._worker, await self.row(caller, request.message.task_id)
        if request.message.context_id not in ("", row.context_id):
            raise invalid("message.contextId", "it is not the context of this task")
        message, spec = (
            replace(request.message, context_id=row.context_id),
            read_spec(row.origin),
        )
        message = await self._runtime.files.adopted(message, spec.caller.user)
        give_up = time.monotonic() + self._settings.reconnect_timeout
        for tries in count():
            log = await self.log(row.id)
            task = fold(log)
            if self._agent.dedupe and _is_repeat(message, log):
                return Snapshot(task, len(log))
            await self._check_answer(caller, spec, task, message)
            worker.check_room_for_answer()
            # A task of another version goes to the queue, for a replica that has that version.
            is_ours = (row.version or spec.version) == self._agent.version
            pause = None if is_ours else {"waiting": {"kind": "replica"}}
            working, stamp = status_event(row, t.TaskState.WORKING, None, pause)
            events = [t.Event(message=message), working]
            also = await self._webhook(request, subscriber, row.id, len(log))
            if subscriber.proof:  # An answer is a request of the user's too, and a later one.
                also.append(
                    self._tasks.set_origin(row.id, dumps(replace(spec, proof=subscriber.proof)))
                )
            if self._agent.keeps_requests:
                also += request_details.keep(row.id, request, subscriber.extensions)
            with worker.arriving(row.id):
                status = Status(t.TaskState.WORKING, stamp, worker.id if is_ours else "")
                fence = await self._tasks.answer(row.id, len(log), events, status, also)
            if fence is not None:
                break
            # Either the task has moved on, or a branch beside the question is still running.
            if tries and time.monotonic() > give_up:
                raise Busy("The task is still busy with other work; send the answer again")
            if tries % 50 == 0:
                await worker.wake(row.id)
            await asyncio.sleep(0.02)
            row = await self.row(caller, row.id)
        assert fence is not None
        log += events
        if is_ours:
            row = row._replace(state=t.TaskState.WORKING, seq=len(log), fence=fence, crashes=0)
            worker.run(row, spec, log)
        else:
            worker.enqueued()
        self._runtime.feeds.publish(row.id, len(log), events)
        worker.dispatcher.wake()
        return Snapshot(fold(log), len(log))

    async def _check_answer(
        self, caller: Caller, spec: TaskSpec, task: t.Task, message: t.Message
    ) -> None:
        named = message.metadata.get(QUESTION)
        answers = named.get("id") if isinstance(named, dict) else None
        if after(task.status.state, Move.ANSWER) is None:
            late = (
                "The answer is too late. "
                if any(m.role is t.Role.AGENT for m in task.history)
                else ""
            )
            raise UnsupportedOperation(
                f"{late}The task is {task.status.state.label}, and is not waiting for a message"
            )
        if not self._runtime.authorizer.permits(caller, spec.skill):
            raise Forbidden(f"{caller} may no longer use this skill")
        terms, asked = question_of(task), task.status.message
        if answers and terms and answers != terms["id"]:
            raise UnsupportedOperation(
                "That answers an earlier question. The task now asks, as question "
                f"{terms['id']}: {asked.text[:500] if asked else ''}"
            )
        if (
            "until" in terms
            and micros(datetime.fromisoformat(terms["until"])) < self._runtime.now()
        ):
            raise UnsupportedOperation("The answer is too late: the question has timed out")
        if "schema" in terms and (problem := fitting_value(message, terms["schema"])[1]):
            raise invalid("message.parts", f"the answer does not fit its schema: {problem}")
        self._check_media(message, self._agent.handlers.get(spec.skill))
        limit = self._settings.max_task_size
        if await self._tasks.size(task.id) + len(dumps(message)) > limit:
            raise TooLarge(
                f"With this answer, the task would be over max_task_size ({limit} bytes)"
            )

    async def cancel(self, caller: Caller, task_id: str) -> t.Task:
        row = await self.row(caller, task_id)
        if row.state not in ENDED and await self.cancel_row(row):
            return (await self.snapshot(task_id)).task
        state = (await self.row(caller, task_id)).state
        raise TaskNotCancelable(f"The task has already ended as {state.label}")

    async def cancel_row(self, row: TaskRow) -> bool:
        """End a task, whoever owns or runs it. Return False if it had ended already."""
        worker, spec, past = self._worker, read_spec(row.origin), TaskLog(await self.log(row.id))
        run = worker.runs.get(row.id)
        metadata = {**dict.fromkeys(past.pause), **(run.usage if run else {})}
        event, stamp = status_event(row, t.TaskState.CANCELED, None, metadata)
        parent = [spec.caller.subject, spec.parent]
        waking = self._runtime.outbox.enqueue(row.id, WAKE, "parent", parent)
        also = [waking] if spec.parent and (past.was_paused or row.parked) else []
        if not (seq := await self._tasks.cancel(row.id, event, stamp, also)):
            return False
        self._runtime.feeds.publish(row.id, seq, [event])
        self._runtime.metrics.settled(spec.skill, t.TaskState.CANCELED)
        if (run := worker.runs.get(row.id)) and run.row.state not in ENDED:
            run.journal.abandon()
        worker.dispatcher.wake()
        worker.enqueued()  # It is queued if it has undos.
        return True

    async def check_webhook(self, config: t.PushConfig, subscriber: Subscriber) -> Webhook:
        self._targets.check(config)
        config = replace(config, id=config.id or t.new_id(), tenant="")
        others = [
            c for c in await self._runtime.outbox.configs(config.task_id) if c.id != config.id
        ]
        if len(others) >= self._settings.max_push_configs:
            raise invalid("id", f"a task may have {len(others)} push configs (max_push_configs)")
        return Webhook(config, subscriber.version, subscriber.credential)

    async def _webhook(
        self, request: t.SendRequest, subscriber: Subscriber, task_id: str, position: int
    ) -> list[Statement]:
        config = request.configuration and request.configuration.task_push_notification_config
        if not config:
            return []
        # Clients repeat their config with each turn; without an id it would be added each time.
        config = replace(config, task_id=task_id, id=config.id or task_id)
        return self._runtime.outbox.subscribe(
            await self.check_webhook(config, subscriber), position
        )

    def _check_media(self, message: t.Message, handler: Handler | None) -> None:
        check_media(message, (handler and handler.skill.input_modes) or self._agent.input_modes)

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


def _content(message: t.Message) -> str:
    # A client that repeats an answer may have seen the next question meanwhile.
    metadata = {name: value for name, value in message.metadata.items() if name != QUESTION}
    return digest([message.parts, message.context_id, metadata, message.reference_task_ids])


def _is_repeat(message: t.Message, log: list[t.Event]) -> bool:
    for event in log:
        if event.message is not None and event.message.message_id == message.message_id:
            if _content(event.message) != _content(message):
                raise _reused()
            return True
    return False


def _reused() -> Exception:
    return invalid("message.messageId", "it was used before, for a message with other content")
