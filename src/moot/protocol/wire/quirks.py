"""Repairs what other vendors' agents really send. The repairs apply to responses only.

By the time a response arrives the work is done, so refusing it over a missing id or a bad
timestamp would only lose the result.
"""

from datetime import datetime
from typing import Any

from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.wire.reading import Json, Repairs, fields, rename

_CONTENTS = ("text", "data", "raw", "url")
_PAYLOADS = ("task", "statusUpdate", "artifactUpdate", "message")
_KINDS = {
    "task": "task",
    "message": "message",
    "status-update": "statusUpdate",
    "artifact-update": "artifactUpdate",
}
_STATES = frozenset(t.TaskState)


def _event(event: Json) -> Json:
    """1.0 wraps an event in an object that names it; 0.3 sends it bare, and may forget `kind`."""
    if key := _KINDS.get(str(event.get("kind"))) or _bare(event):
        return {key: event}
    rename(event, msg="message", taskStatusUpdate="statusUpdate")
    rename(event, taskArtifactUpdate="artifactUpdate")
    if key := next((key for key in _PAYLOADS if key in event), ""):
        return {key: event[key]}
    if "artifactId" in event:
        return {"artifactUpdate": {"artifact": event}}
    return {"message": event} if "parts" in event or "content" in event else {}


def _bare(event: Json) -> str:
    if "artifact" in event:
        return "artifactUpdate"
    if "status" not in event or "task" in event:
        return ""
    is_update = "final" in event or ("taskId" in event and "id" not in event)
    return "statusUpdate" if is_update and "artifacts" not in event else "task"


def _task(task: Json) -> Json:
    if "status" not in task and "task" in task:
        task = fields(task["task"])
    rename(task, taskId="id", sessionId="contextId")
    return _with_status({"id": "", **task})


def _update(update: Json) -> Json:
    return _with_status({"taskId": "", "contextId": "", **rename(update, id="taskId")})


def _with_status(holder: Json) -> Json:
    if isinstance(holder.get("status"), str):
        holder["status"] = {"state": holder["status"]}
    return holder


def _artifact_update(update: Json) -> Json:
    if not isinstance(update.get("artifact"), dict):
        return update
    artifact = update["artifact"] = rename(fields(update["artifact"]), id="artifactId")
    # Before 0.2, these flags were on the artifact, which an index named.
    for flag in ("append", "lastChunk"):
        update.setdefault(flag, artifact.get(flag, False))
    if not artifact.get("artifactId") and (update["append"] or "index" in artifact):
        artifact["artifactId"] = f"artifact-{artifact.get('index', 0)}"
    return _update(update)


def _artifact(artifact: Json) -> Json:
    return _with_id({"parts": [], **artifact}, "artifactId")


def _message(message: Json) -> Json:
    if isinstance(message.get("content"), str):
        message["content"] = [message["content"]]
    return _with_id({"role": t.Role.AGENT, "parts": [], **rename(message, content="parts")})


def _with_id(holder: Json, key: str = "messageId") -> Json:
    # Made from the content, so that polling a task gives the same ids each time.
    if not rename(holder, id=key).get(key):
        holder[key] = digest(holder)
    return holder


def _part(part: Json) -> Json:
    present = [key for key in _CONTENTS if key in part]
    if len(present) > 1:  # Some encoders write every field, the unset ones as empty.
        chosen = next((key for key in present if part[key] not in ("", {})), present[0])
        return {key: item for key, item in part.items() if key == chosen or key not in present}
    return part


def _parts(parts: Any) -> Any:
    if not isinstance(parts, list):
        return parts
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return [part for part in parts if isinstance(part, dict) and part.keys() & _CONTENTS]


def _state(state: Any) -> Any:
    return state if isinstance(state, str) and state in _STATES else t.TaskState.UNSPECIFIED


REPAIRS: Repairs = {
    t.Event: _event,
    t.Task: _task,
    t.StatusUpdate: _update,
    t.ArtifactUpdate: _artifact_update,
    t.TaskStatus: lambda status: {"state": t.TaskState.UNSPECIFIED, **status},
    t.Artifact: _artifact,
    t.Message: _message,
    t.Part: _part,
    t.PushAuthentication: lambda authentication: {"scheme": "", **authentication},
    t.TaskState: _state,
    t.Role: lambda role: role if role == t.Role.USER else t.Role.AGENT,
    list[t.Part]: _parts,
    dict[str, Any]: lambda metadata: metadata if isinstance(metadata, dict) else {},
    datetime: lambda moment: moment if isinstance(moment, datetime) else None,
    str: lambda text: str(text) if type(text) is int else text,
}


def as_task(event: t.Event) -> t.Event:
    """A send must give a task or a message. Some agents give their last update instead."""
    if status := event.status_update:
        task = t.Task(id=status.task_id, context_id=status.context_id, status=status.status)
    elif update := event.artifact_update:
        task = t.Task(
            id=update.task_id,
            context_id=update.context_id,
            status=t.TaskStatus(t.TaskState.COMPLETED),
            artifacts=[update.artifact],
        )
    else:
        return event
    return t.Event(task=task)
