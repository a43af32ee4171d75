"""One run of a task: its turns, the questions between them, and a cancel."""

import asyncio
import contextvars
from typing import Any

from a2a.auth.user import User
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import Event, EventQueue
from a2a.types import CancelTaskRequest, Message, SendMessageRequest, Task, TaskState
from a2a.utils.errors import A2AError
from google.protobuf.json_format import ParseDict

import moot
from moot.kit import dumps, is_cancelled, loads, log, log_failure, request_details
from moot_agents.adapters.executor.links import give_links, take_links
from moot_agents.adapters.executor.turn import Turn, after_turn, parts_of
from moot_agents.parts import FileLinks

_MOST_QUEUED = 1024


class _Queue(EventQueue):
    """Takes an executor's events, from any asyncio task. Once closed, it drops them."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[Event | None] = asyncio.Queue(_MOST_QUEUED)
        self._is_closed = False

    async def enqueue_event(self, event: Event) -> None:
        if not self._is_closed:
            await self.events.put(_copy(event))

    async def end(self) -> None:
        if not self._is_closed:
            await self.events.put(None)

    def close(self) -> None:
        self._is_closed = True
        while not self.events.empty():
            self.events.get_nowait()


class _Caller(User):
    def __init__(self, ctx: moot.Context) -> None:
        self._caller = ctx.caller

    @property
    def is_authenticated(self) -> bool:
        return bool(self._caller.issuer)

    @property
    def user_name(self) -> str:
        return self._caller.user if self.is_authenticated else ""


class ExecutorRun:
    """Keeps the task as the SDK would have stored it, from the records of the turns that ended."""

    def __init__(self, executor: AgentExecutor, ctx: moot.Context) -> None:
        self._executor, self._ctx, self._links = executor, ctx, FileLinks(ctx)
        self._task: Task | None = None
        self._message = self._as_sdk(ctx.message)
        self._is_asking = False

    async def run(self) -> None:
        ctx, question = self._ctx, [moot.Part(text="The agent needs an answer to go on.")]
        # An undo also runs for a task that waits in the store, and outlasts a crash.
        await ctx.undo("cancel", self._cancel)
        while (changes := await ctx.step("turn", self._turn)) is not None:
            self._task = task = after_turn(self._task or self._blank_task(), changes)
            question, self._is_asking = parts_of(task.status.message) or question, True
            is_auth = task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED
            self._message = self._as_sdk(await ctx.ask(question, auth=is_auth))
            self._is_asking = False

    async def _turn(self) -> dict[str, Any] | None:
        """Return what changed in the task if it asks a question, or None if it has completed."""
        queue, turn = _Queue(), Turn(self._ctx, self._task, self._message)
        details = await request_details(self._ctx, self._message.message_id)
        extensions = details.pop("extensions", ())
        sent = ParseDict(details, SendMessageRequest(message=self._message))
        give_links(sent.message, self._links)
        request = self._request(sent, self._task)
        request.call_context.requested_extensions.update(extensions)

        async def execute() -> BaseException | None:
            try:
                await self._executor.execute(request, queue)
            except (Exception, SystemExit) as error:
                return error
            finally:
                await queue.end()
            return None

        # In a context of its own, what the executor starts is no branch of this task, and lives on.
        producer = asyncio.Task(execute(), context=contextvars.Context())
        try:
            while (event := await queue.events.get()) is not None:
                await take_links(event, self._links)
                await turn.apply(event)
            await asyncio.wait([producer])
        finally:
            queue.close()
            producer.cancel()
        error = RuntimeError("execute was cancelled") if producer.cancelled() else producer.result()
        if error is not None and turn.has_ended:
            log_failure("the executor raised an error after it had ended its task", error)
        elif isinstance(error, A2AError):  # The SDK shows these to the caller too.
            raise moot.Failed(error.message) from error
        elif error is not None:
            raise error
        return await turn.finish()

    async def _cancel(self) -> None:
        if not is_cancelled(self._ctx):
            return
        task, queue = _copy(self._task or self._blank_task()), _Queue()
        if not self._is_asking:
            task.history.append(self._message)
            task.status.Clear()
            task.status.state = TaskState.TASK_STATE_WORKING
        queue.close()
        try:
            await self._executor.cancel(self._request(CancelTaskRequest(id=task.id), task), queue)
        except Exception as error:  # Many executors say in this way that they cannot cancel.
            log.warning("the task is cancelled, but the executor's cancel raised %r", error)

    def _request(
        self, request: SendMessageRequest | CancelTaskRequest, task: Task | None
    ) -> RequestContext:
        ctx, current = self._ctx, None if task is None else _copy(task)
        if current is not None:
            give_links(current, self._links)
        call = ServerCallContext(user=_Caller(ctx))
        return RequestContext(call, request, ctx.task_id, ctx.context_id, current)

    def _blank_task(self) -> Task:
        return Task(id=self._ctx.task_id, context_id=self._ctx.context_id)

    def _as_sdk(self, message: moot.Message) -> Message:
        ids = {"taskId": self._ctx.task_id, "contextId": self._ctx.context_id}
        return ParseDict(loads(dumps(message)) | ids, Message(), ignore_unknown_fields=True)


def _copy(value: Any) -> Any:
    copied = type(value)()
    copied.CopyFrom(value)
    return copied
