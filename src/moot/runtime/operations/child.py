"""A task that one of ours started at another agent."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import msgspec

from moot._utils import backoff
from moot.client.remote import Remote
from moot.client.retry import never_ran
from moot.mesh.peers import Peers
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.errors import (
    InvalidAgentResponse,
    Retryable,
    TaskNotCancelable,
    TaskNotFound,
    Unavailable,
    Unreachable,
    UnsupportedOperation,
)
from moot.protocol.extensions import BUDGET, PARENT
from moot.protocol.lifecycle import ENDED, SETTLED, apply, pause_of
from moot.runtime.budget import Budget
from moot.telemetry import current_task, trace_headers

T = TypeVar("T")


class Target(msgspec.Struct, omit_defaults=True):
    """Stored before anything is sent, so that a rerun or a cancel finds the same task."""

    agent: str
    store: str
    skill: str
    message_id: str
    context_id: str
    user: str
    dedupes: bool
    task_id: str = ""


class NotRunning(Unreachable):
    """No instance of the agent is registered."""

    default_message = "No instance of the agent is registered"


class Child:
    def __init__(self, peers: Peers, target: Target, retry_for: float, new: bool = False) -> None:
        self.target = target
        self._new = new  # No earlier run can have reached the agent.
        self.may_have_arrived = not new  # The agent may have the message, without having said so.
        self._peers, self._retry_for = peers, retry_for
        self._heard = False
        self._tried: Counter[str] = Counter()

    def request(
        self, parts: list[t.Part], metadata: dict[str, Any], budget: Budget
    ) -> t.SendRequest:
        """The opening message. The budget rides beside it, since a repeat may carry less."""
        target = self.target
        chosen = {**metadata, "skill": target.skill} if target.skill else metadata
        message = t.Message(target.message_id, t.Role.USER, parts, target.context_id, "", chosen)
        return t.SendRequest(message, metadata={BUDGET: budget, PARENT: current_task.get()})

    async def send(
        self, request: Callable[[], t.SendRequest], on_task: Callable[[t.Task], Awaitable[None]]
    ) -> t.Task | t.Message:
        """Send a message, and follow the task until it settles or pauses.

        Each attempt makes its request anew, since links to files expire.
        """
        opened = False

        async def note(task: t.Task) -> None:
            nonlocal opened
            opened = True
            await on_task(task)

        async def attempt(remote: Remote) -> t.Task | t.Message:
            if opened:
                return await self._attach(remote)
            try:
                stream = remote.stream(op.STREAM, request(), headers=_headers())
                return await self._read(stream, note)
            except InvalidAgentResponse:
                self.may_have_arrived = True
                raise
            except Retryable as error:
                self.may_have_arrived |= not never_ran(error)
                if opened or self.target.dedupes or never_ran(error):
                    raise
                raise InvalidAgentResponse(f"{error}, so the outcome is unknown") from error

        return await self._persist(attempt)

    async def post(self, request: t.SendRequest) -> None:
        """Send a message, once, without waiting for its task."""
        request.configuration = t.SendConfiguration(return_immediately=True)
        remote = await self._connect(True)
        answer: t.Event = await remote.call(op.SEND, request, headers=_headers())
        self.target.task_id = answer.task.id if answer.task else ""
        self._peers.traffic.add(self.target.agent, calls=1)

    async def attach(self) -> t.Task | t.Message:
        """Follow the task until it settles or pauses."""
        return await self._persist(self._attach)

    async def look(self) -> t.Task:
        """Return the task as it stands."""
        request = t.GetTaskRequest(self.target.task_id, 0)
        task: t.Task = await self._persist(
            lambda remote: remote.call(op.GET_TASK, request, headers=_headers())
        )
        return task

    def is_paused(self, task: t.Task) -> bool:
        """Return whether one of Moot's own tasks is suspended or held."""
        is_moot = bool(self.target.store)
        return is_moot and task.status.state not in SETTLED and bool(pause_of(task.metadata))

    async def cancel(self) -> t.Task | None:
        """Cancel the task, once. Gives it as it ended, or None if there is none."""
        remote, headers = await self._connect(True), _headers()
        own = self.target.message_id
        with suppress(TaskNotFound):
            if task_id := self.target.task_id or await self._identify(remote, [own]):
                try:
                    task: t.Task = await remote.call(
                        op.CANCEL, t.CancelRequest(task_id), headers=headers
                    )
                except (TaskNotCancelable, UnsupportedOperation):
                    task = await remote.call(
                        op.GET_TASK, t.GetTaskRequest(task_id), headers=headers
                    )
                return task
        return None

    async def opened_by(self, message_ids: list[str]) -> str:
        """Return the id of a task that one of these earlier messages opened, if any did."""
        return await self._persist(lambda remote: self._identify(remote, message_ids))

    async def _identify(self, remote: Remote, message_ids: list[str]) -> str:
        """Find a task whose id never came back, by its context and its first message."""
        request = t.ListTasksRequest(self.target.context_id, page_size=100)
        while request.context_id:
            page: t.TaskPage = await remote.call(op.LIST_TASKS, request, headers=_headers())
            for task in page.tasks:
                if task.history and task.history[0].message_id in message_ids:
                    return task.id
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        return ""

    async def _attach(self, remote: Remote) -> t.Task | t.Message:
        task_id, headers = self.target.task_id, _headers()
        with suppress(UnsupportedOperation):  # An ended task takes no subscribers.
            stream = remote.stream(op.SUBSCRIBE, t.SubscribeRequest(task_id), headers=headers)
            return await self._read(stream, None)
        task: t.Task = await remote.call(op.GET_TASK, t.GetTaskRequest(task_id), headers=headers)
        if task.status.state not in ENDED:
            raise Unavailable("its task cannot be followed")
        return task

    async def _read(
        self, stream: t.Stream, on_task: Callable[[t.Task], Awaitable[None]] | None
    ) -> t.Task | t.Message:
        task = None
        async with aclosing(stream):
            async for frames in stream:
                self._heard = True
                for _, event in frames:
                    if task is None and event.message is not None:
                        return event.message
                    first, task = task is None, apply(task, event)
                    if first and on_task is not None:
                        await on_task(task)
                # A follow-up's stream may open with the task still waiting, but never ends so.
                if on_task is None and task is not None and task.status.state in SETTLED:
                    return task
                if task is not None and self.is_paused(task):
                    return task
        if task is None or task.status.state not in SETTLED:
            raise Unavailable("its stream ended early")
        return task

    async def _connect(self, anew: bool) -> Remote:
        listing = await self._peers.named(self.target.agent, anew=anew)
        store, user = self.target.store, self.target.user
        remote = self._peers.connect(listing, store, user, self._tried) if listing else None
        if remote is None:
            raise NotRunning("it is not running")
        return remote

    async def _persist(self, attempt: Callable[[Remote], Awaitable[T]]) -> T:
        """Retry through a restart of the callee, on whichever instance can serve the task."""
        give_up, failures = None, 0
        while True:
            self._heard = False
            try:
                return await attempt(await self._connect(failures > 0))
            except Retryable as error:
                if give_up is None or self._heard:
                    give_up = time.monotonic() + self._retry_for
                self._new &= isinstance(error, Unreachable) and not self.target.task_id
                # With nothing at stake there, an agent that has left is not worth waiting for.
                if self._new and isinstance(error, NotRunning):
                    raise
                # One that has taken the task is, for as long as the deadline allows.
                if time.monotonic() > give_up and not self.target.task_id:
                    raise
                await asyncio.sleep(backoff.delay(failures, 0.1, 1))
                failures += 1


def _headers() -> dict[str, str]:
    return {"a2a-extensions": BUDGET, **trace_headers()}
