"""Applies one turn's events, both to the SDK's view of the task and to Moot's task."""

from typing import Any

import msgspec
from a2a.server.events import Event
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import (
    Artifact,
    Message,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from a2a.utils.errors import InvalidAgentResponseError
from google.protobuf.json_format import MessageToDict, ParseDict

import moot
from moot.kit import dumps, write_chunk

_REASONS = {
    TaskState.TASK_STATE_FAILED: "The agent failed the task",
    TaskState.TASK_STATE_REJECTED: "The agent declined the task",
    TaskState.TASK_STATE_CANCELED: "The agent gave the task up",
}


class Turn:
    """Follows one call of `execute`. `before` is the task as earlier turns left it."""

    def __init__(self, ctx: moot.Context, before: Task | None, message: Message) -> None:
        self._ctx, self._is_new = ctx, before is None
        self._task = task = Task(id=ctx.task_id, context_id=ctx.context_id)
        if before is not None:
            task.CopyFrom(before)
        self._known_messages = len(task.history)
        self._written: set[str] = set()  # the ids of this turn's artifacts
        self._retire_status_message()
        task.history.append(message)

    @property
    def has_ended(self) -> bool:
        return self._task.status.state in TERMINAL_TASK_STATES

    async def apply(self, event: Event) -> None:
        if self.has_ended:
            return
        is_first, self._is_new = self._is_new, False
        if isinstance(event, Message):
            result = Artifact(artifact_id="result", name="result", parts=event.parts)
            result.metadata.MergeFrom(event.metadata)
            await self._add(TaskArtifactUpdateEvent(artifact=result, last_chunk=True))
            await self._move(TaskStatus(state=TaskState.TASK_STATE_COMPLETED))
            return
        if (event.id if isinstance(event, Task) else event.task_id) != self._task.id:
            raise moot.Failed("The executor sent an event for another task than context.task_id")
        if isinstance(event, TaskArtifactUpdateEvent):
            await self._add(event)
        elif isinstance(event, TaskStatusUpdateEvent):
            self._task.metadata.MergeFrom(event.metadata)
            await self._move(event.status)
        elif is_first:  # The SDK, too, ignores a Task once one exists.
            self._task.metadata.MergeFrom(event.metadata)
            if event.history:
                del self._task.history[:]
                self._task.history.extend(event.history)
            for artifact in event.artifacts:
                await self._add(TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True))
            await self._move(event.status)

    async def finish(self) -> dict[str, Any] | None:
        """Return what changed in the task if it asks a question, or None if it has completed."""
        task, state = self._task, self._task.status.state
        if state in INTERRUPTED_TASK_STATES:
            changes = Task(
                status=task.status,
                metadata=task.metadata,
                history=task.history[self._known_messages :],
                artifacts=[each for each in task.artifacts if each.artifact_id in self._written],
            )
            return MessageToDict(changes)
        parts = parts_of(task.status.message)
        if state == TaskState.TASK_STATE_COMPLETED:
            if parts:
                await self._ctx.status(parts, final=True)
            return None
        if state not in _REASONS:
            raise moot.Failed("The executor returned without ending its task or asking a question")
        said = "\n".join(part.text or part.url or _as_json(part.data) for part in parts).strip()
        kind = moot.Rejected if state == TaskState.TASK_STATE_REJECTED else moot.Failed
        raise kind(said or _REASONS[state])

    async def _add(self, event: TaskArtifactUpdateEvent) -> None:
        try:
            append_artifact_to_task(self._task, event)
        except InvalidAgentResponseError as error:
            raise moot.Failed(error.message) from error
        artifact, append, name = event.artifact, event.append, event.artifact.artifact_id
        if append and name not in self._written:
            # An earlier turn's artifact is sent whole, so that a rerun cannot append to it twice.
            artifact = next(each for each in self._task.artifacts if each.artifact_id == name)
            append = False
        self._written.add(name)
        whole = {"artifactId": name or "artifact", "parts": [], **MessageToDict(artifact)}
        await write_chunk(self._ctx, whole, append, event.last_chunk)

    async def _move(self, status: TaskStatus) -> None:
        self._retire_status_message()
        self._task.status.CopyFrom(status)
        # An executor may ask its caller to sign in and go on waiting, so that is shown at once.
        is_last = self.has_ended or status.state == TaskState.TASK_STATE_INPUT_REQUIRED
        if not is_last and (parts := parts_of(status.message)):
            await self._ctx.status(parts)

    def _retire_status_message(self) -> None:
        if self._task.status.HasField("message"):
            self._task.history.append(self._task.status.message)
            self._task.status.ClearField("message")


def after_turn(task: Task, recorded: dict[str, Any]) -> Task:
    """Apply to a task, in place, the changes that `Turn.finish` returned."""
    changes = ParseDict(recorded, Task())
    task.status.CopyFrom(changes.status)
    task.metadata.CopyFrom(changes.metadata)
    task.history.extend(changes.history)
    for artifact in changes.artifacts:
        append_artifact_to_task(task, TaskArtifactUpdateEvent(artifact=artifact))
    return task


def parts_of(message: Message) -> list[moot.Part]:
    return msgspec.convert([MessageToDict(part) for part in message.parts], list[moot.Part])


def _as_json(data: Any) -> str:
    return "" if data is None else dumps(data).decode()
