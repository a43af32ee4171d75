"""Loads `ctx.history`. A long one is loaded only if the handler reads it."""

from collections.abc import Callable

import msgspec

from moot.client.reply import Reply
from moot.protocol.codec import dumps
from moot.protocol.lifecycle import fold
from moot.protocol.types import Message, Role, TaskState
from moot.runtime import keys
from moot.runtime.state import Runtime, TaskSpec
from moot.store.database import Statement, retry_unavailable
from moot.store.tasks import Tasks

_SHORT = 256 * 1024  # bytes of log
_TRANSCRIPT = keys.mark("", keys.Mark.REQUEST, "transcript")


def as_stored(task_id: str, spec: TaskSpec) -> tuple[TaskSpec, list[Statement]]:
    """Move a transcript that has files to a record, which stores each file once and keeps it."""
    if not (spec.transcript and any(each.files for each in spec.transcript)):
        return spec, []
    record = Tasks.record(task_id, _TRANSCRIPT, dumps(spec.transcript))
    return msgspec.structs.replace(spec, transcript=[], has_transcript_record=True), [record]


async def task_history(
    runtime: Runtime, task_id: str, spec: TaskSpec
) -> Callable[[], list[Message]]:
    """Return what `history_loader` does, for a stored task."""
    transcript = spec.transcript
    if spec.has_transcript_record:
        body = await retry_unavailable(lambda: runtime.tasks.get_record(task_id, _TRANSCRIPT))
        transcript = msgspec.json.decode(body or b"[]", type=list[Message])
    return await history_loader(runtime, spec.earlier, transcript)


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
