"""Loads `ctx.history`. A long one is loaded only if the handler reads it."""

from collections.abc import Callable

from moot.client.reply import Reply
from moot.protocol.lifecycle import fold
from moot.protocol.types import Message, Role, TaskState
from moot.runtime.state import Runtime
from moot.store.database import retry_unavailable
from moot.store.tasks import Tasks

_SHORT = 256 * 1024  # bytes of log


async def history_loader(
    runtime: Runtime, earlier: list[str], transcript: list[Message]
) -> Callable[[], list[Message]]:
    """Return a function that gives what was said in the earlier tasks, or else the transcript."""
    if not earlier:
        return lambda: list(transcript)
    thread = runtime.store_thread
    if thread is None or await retry_unavailable(lambda: runtime.tasks.log_size(earlier)) <= _SHORT:
        messages = await retry_unavailable(lambda: _read(runtime.tasks, earlier))
        return lambda: messages

    def load() -> list[Message]:
        # `ctx.history` is an attribute and cannot be awaited, so the event loop waits for this.
        return thread.submit(
            lambda database: retry_unavailable(
                lambda: _read(Tasks(database, runtime.name), earlier)
            )
        ).result(runtime.settings.reconnect_timeout or None)

    return load


async def _read(tasks: Tasks, task_ids: list[str]) -> list[Message]:
    """Each task's result counts as a message from the agent."""
    messages: list[Message] = []
    async for log in tasks.logs(task_ids, artifacts=True):
        task = fold(log)
        messages += task.history
        if task.artifacts and task.status.state is TaskState.COMPLETED:
            parts = Reply.of(task, "").parts
            messages.append(Message(task.id, Role.AGENT, parts, task.context_id, task.id))
    return messages
