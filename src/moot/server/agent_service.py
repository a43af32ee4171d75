"""The eleven operations, for one of Moot's own agents."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from datetime import datetime

from moot._utils.clock import moment_of
from moot.protocol import types as t
from moot.protocol.cards.model import Card
from moot.protocol.codec import invalid
from moot.protocol.errors import TaskNotFound, Unavailable, UnsupportedOperation
from moot.protocol.lifecycle import (
    ENDED,
    SETTLED,
    apply,
    fold,
    is_held,
    pause_of,
    settles,
    with_history,
)
from moot.runtime.intake import lookup
from moot.runtime.intake.answers import Answers
from moot.runtime.intake.cancel import cancel
from moot.runtime.intake.lookup import Snapshot
from moot.runtime.intake.opening import Opener
from moot.runtime.intake.webhooks import Subscriber, Webhooks
from moot.runtime.repair import hold_of
from moot.runtime.worker import Worker
from moot.server.cards import Cards
from moot.server.service import CallContext
from moot.store.paging import page_size


class AgentService:
    def __init__(self, worker: Worker, cards: Cards) -> None:
        self.card = worker.runtime.agent.card
        self._extended = worker.runtime.agent.extended_card
        self._cards, self._worker = cards, worker
        self._runtime, self._tasks = worker.runtime, worker.runtime.tasks
        self._opener, self._answers = Opener(worker), Answers(worker)
        self._webhooks = Webhooks(worker.runtime)

    def _accept(self, call: CallContext, request: t.SendRequest) -> Awaitable[Snapshot | t.Message]:
        intake = self._answers if request.message.task_id else self._opener
        return intake.accept(call.caller, request, _subscriber(call))

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        accepted = await self._accept(call, request)
        if isinstance(accepted, t.Message):
            return t.Event(message=accepted)
        configuration = request.configuration or _BLOCKING
        task = accepted.task if configuration.return_immediately else await self._settled(accepted)
        return t.Event(with_history(task, configuration.history_length))

    async def _settled(self, accepted: Snapshot) -> t.Task:
        task = apply(None, t.Event(accepted.task))
        if task.status.state in SETTLED or is_held(task):
            return task
        # If this process must stop waiting, the task as it stands at least gives the caller its id.
        with suppress(Unavailable, TimeoutError):
            following = self._runtime.feeds.follow(task.id, accepted.position)
            async with aclosing(following) as batches:
                while True:
                    if "waiting" in task.metadata:
                        seconds = worth_waiting(task, moment_of(self._runtime.now()))
                        events = await asyncio.wait_for(anext(batches), seconds)
                    else:
                        events = await anext(batches)
                    for event in events:
                        if apply(task, event).status.state in SETTLED:
                            return task
                    if task.metadata and is_held(task):
                        break
        return task

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        accepted = await self._accept(call, request)
        if isinstance(accepted, t.Message):
            return t.stream_of(t.Event(message=accepted))
        task = with_history(accepted.task, (request.configuration or _BLOCKING).history_length)
        first = t.Frame(str(accepted.position), t.Event(task))
        if task.status.state in SETTLED:
            return t.stream_of(first.event, first.position)
        return self._frames(first, task.id, 0)

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream:
        await lookup.row(self._tasks, call.caller, request.id)
        log = await lookup.log(self._tasks, request.id)
        resumed = call.headers.get("last-event-id", "").strip()
        valid = resumed.isascii() and resumed.isdigit() and len(resumed) < 19
        if resumed and not (valid and 1 <= int(resumed) <= len(log)):
            raise invalid("Last-Event-ID", "this is not a position that the task's stream gave")
        position = int(resumed or len(log))
        task = fold(log[:position])
        first = t.Frame(str(position), t.Event(task))
        if task.status.state not in ENDED:
            return self._frames(first, task.id, len(log))
        if not resumed:
            raise UnsupportedOperation(f"The task has ended as {task.status.state.label}")
        return t.stream_of(first.event, first.position)

    async def _frames(self, first: t.Frame, task_id: str, head: int) -> t.Stream:
        """The snapshot, then each event until one at or beyond `head` settles the task."""
        position = int(first.position)
        batches = self._runtime.feeds.follow(task_id, position)
        yield [first]
        del first  # An idle stream should not keep a large task in memory.
        async with aclosing(batches):
            async for events in batches:
                frames = []
                for event in events:
                    position += 1
                    if event.message is None:  # The caller's answers are only in the history.
                        frames.append(t.Frame(str(position), event))
                    if position >= head and settles(event):
                        yield frames
                        return
                yield frames

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task:
        row = await lookup.row(self._tasks, call.caller, request.id)
        task = fold(await lookup.log(self._tasks, request.id))
        if row.state in ENDED and (hold := await hold_of(self._runtime, row)):
            task.metadata.update(hold.metadata)  # An undo keeps failing, and its log is closed.
        if given_up := await self._runtime.outbox.given_up(task.id):
            task.metadata["undelivered"] = [delivery.summary() for delivery in given_up]
        return with_history(task, request.history_length)

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage:
        store = self._runtime.tasks
        listed = await store.page(call.caller.owner, request)
        logs = store.logs(listed.ids, artifacts=bool(request.include_artifacts))
        tasks = [with_history(fold(log), request.history_length) async for log in logs]
        return t.TaskPage(tasks, listed.next_page_token, page_size(request), listed.total)

    async def cancel(self, call: CallContext, request: t.CancelRequest) -> t.Task:
        return await cancel(self._worker, call.caller, request.id)

    async def create_push(self, call: CallContext, request: t.PushConfig) -> t.PushConfig:
        row = await lookup.row(self._tasks, call.caller, request.task_id)
        webhook = await self._webhooks.check(request, _subscriber(call))
        if not await self._runtime.outbox.add_config(webhook, row.seq):
            raise TaskNotFound
        self._worker.dispatcher.wake()
        return webhook.config

    async def get_push(self, call: CallContext, request: t.PushConfigRef) -> t.PushConfig:
        await lookup.row(self._tasks, call.caller, request.task_id)
        for config in await self._runtime.outbox.configs(request.task_id):
            # A 0.3 client may name no config, or name it by its task.
            if request.id == config.id or (
                call.first_version == "0.3" and request.id in ("", config.task_id)
            ):
                return config
        raise TaskNotFound("The task has no such push config")

    async def list_push(
        self, call: CallContext, request: t.ListPushConfigsRequest
    ) -> t.PushConfigPage:
        await lookup.row(self._tasks, call.caller, request.task_id)
        configs = await self._runtime.outbox.configs(request.task_id)
        rest = [config for config in configs if config.id > request.page_token]
        page = rest[: request.page_size] if request.page_size > 0 else rest
        return t.PushConfigPage(page, page[-1].id if len(page) < len(rest) else "")

    async def delete_push(self, call: CallContext, request: t.PushConfigRef) -> t.Empty:
        await lookup.row(self._tasks, call.caller, request.task_id)
        await self._runtime.outbox.delete_config(request.task_id, request.id)
        return t.Empty()

    async def extended_card(self, call: CallContext, request: t.ExtendedCardRequest) -> Card:
        return self._cards.signed(self._extended, caller=call.caller)


_BLOCKING = t.SendConfiguration()
_LONGEST_SUSPENSION = 10.0


def worth_waiting(task: t.Task, now: datetime) -> float | None:
    """Return for how many seconds a blocking send stays with a task that is suspended."""
    if (waiting := pause_of(task.metadata).get("waiting")) is None:
        return None
    if waiting.get("kind") == "approval":  # A person takes longer than a connection should wait.
        return 0
    if waiting.get("kind") == "sleep":
        with suppress(KeyError, TypeError, ValueError):  # A gateway also sees others' metadata.
            left = datetime.fromisoformat(waiting["until"]) - now
            return 0 if left.total_seconds() > _LONGEST_SUSPENSION else _LONGEST_SUSPENSION + 1
    return _LONGEST_SUSPENSION


def _subscriber(call: CallContext) -> Subscriber:
    return Subscriber(call.first_version, call.proof.credential, call.extensions, call.proof.chain)
