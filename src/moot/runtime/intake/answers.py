"""Gives a waiting task its caller's answer."""

import asyncio
import time
from datetime import datetime
from itertools import count

from msgspec.structs import replace

from moot._utils.clock import micros
from moot.protocol import types as t
from moot.protocol.codec import dumps, invalid
from moot.protocol.errors import Busy, Forbidden, TooLarge, UnsupportedOperation
from moot.protocol.lifecycle import Move, after, fold, question_named, question_of
from moot.runtime.intake import duplicates, lookup
from moot.runtime.intake.lookup import Snapshot
from moot.runtime.intake.skill_selection import check_media
from moot.runtime.intake.webhooks import Subscriber, Webhooks
from moot.runtime.journal import status_event
from moot.runtime.operations import request_details
from moot.runtime.operations.ask import fitting_value
from moot.runtime.state import TaskSpec, read_spec
from moot.runtime.worker import Worker
from moot.store.tasks import Status
from moot.trust.callers import Caller


class Answers:
    def __init__(self, worker: Worker) -> None:
        self._agent, self._worker = worker.runtime.agent, worker
        self._runtime = runtime = worker.runtime
        self._tasks, self._settings = runtime.tasks, runtime.settings
        self._webhooks = Webhooks(runtime)

    async def accept(
        self, caller: Caller, request: t.SendRequest, subscriber: Subscriber
    ) -> Snapshot:
        """Store an answer and start its task, even if the caller hangs up during the commit."""
        return await asyncio.shield(self._answer(caller, request, subscriber))

    async def _answer(
        self, caller: Caller, request: t.SendRequest, subscriber: Subscriber
    ) -> Snapshot:
        worker, row = self._worker, await lookup.row(self._tasks, caller, request.message.task_id)
        if request.message.context_id not in ("", row.context_id):
            raise invalid("message.contextId", "it is not the context of this task")
        message, spec = (
            replace(request.message, context_id=row.context_id),
            read_spec(row.origin),
        )
        message = await self._runtime.files.adopted(message, spec.caller.user, row.id)
        give_up = time.monotonic() + self._settings.reconnect_timeout
        for tries in count():
            log = await lookup.log(self._tasks, row.id)
            task = fold(log)
            if self._agent.dedupe and duplicates.is_repeat(message, log):
                return Snapshot(task, len(log))
            await self._check_answer(caller, spec, task, message)
            worker.check_room_for_answer()
            # A task of another version goes to the queue, for a replica that has that version.
            is_ours = (row.version or spec.version) == self._agent.version
            pause = None if is_ours else {"waiting": {"kind": "replica"}}
            working, stamp = status_event(row, t.TaskState.WORKING, None, pause)
            events = [t.Event(message=message), working]
            also = await self._webhooks.statements(request, subscriber, row.id, len(log))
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
            row = await lookup.row(self._tasks, caller, row.id)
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
        answers = question_named(message)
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
        check_media(self._runtime, message, self._agent.handlers.get(spec.skill))
        limit = self._settings.max_task_size
        if await self._runtime.size_of(task.id) + len(dumps(message)) > limit:
            raise TooLarge(
                f"With this answer, the task would be over max_task_size ({limit} bytes)"
            )
