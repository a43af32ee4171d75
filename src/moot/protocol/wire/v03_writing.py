"""Writes the data model in the two JSON forms of A2A 0.3.

0.3 has no tenants, and a file name and media type only on file parts. Its .proto form also lacks
`referenceTaskIds` and a cancel request's metadata. Those are left out.
"""

import base64
from typing import Any

from moot.protocol import types as t
from moot.protocol.lifecycle import SETTLED
from moot.protocol.wire.reading import Json
from moot.protocol.wire.v03_reading import CONFIGS, WRAPPED


def _given(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value}


def _history_length(length: int | None) -> Json:
    return {} if length is None else {"historyLength": length}


def _data(part: t.Part) -> tuple[Json, Json]:
    """A data part's object, and its metadata."""
    if not isinstance(part.data, dict):
        return {"value": part.data}, part.metadata | {WRAPPED: True}
    if WRAPPED in part.metadata:  # A reader would take the object for a wrapper.
        return part.data, {key: each for key, each in part.metadata.items() if key != WRAPPED}
    return part.data, part.metadata


def _webhook(config: t.PushConfig) -> Json:
    written = {"url": config.url} | _given(id=config.id, token=config.token)
    if auth := config.authentication:
        schemes = [auth.scheme] if auth.scheme else []
        written["authentication"] = {"schemes": schemes} | _given(credentials=auth.credentials)
    return written


class SchemaForm:
    """The form of the 0.3 JSON Schema, used on JSON-RPC and in webhooks."""

    states = {state: state.label for state in t.TaskState} | {t.TaskState.UNSPECIFIED: "unknown"}
    webhook_key = "pushNotificationConfig"

    def request(self, request: Any) -> Json:
        match request:
            case t.SendRequest():
                return self.send(request)
            case t.GetTaskRequest():
                return {"id": request.id} | _history_length(request.history_length)
            case t.CancelRequest():
                return {"id": request.id} | _given(metadata=request.metadata)
            case t.SubscribeRequest():
                return {"id": request.id}
            case t.PushConfig():
                return self.push_config(request)
            case t.PushConfigRef():
                return {"id": request.task_id, "pushNotificationConfigId": request.id}
            case t.ListPushConfigsRequest():
                return {"id": request.task_id}
        return {}

    def response(self, response: Any) -> Any:
        match response:
            case t.Event():
                return self.event(response)
            case t.Task():
                return self.task(response)
            case t.PushConfig():
                return self.push_config(response)
            case t.PushConfigPage():
                return [self.push_config(config) for config in response.configs]
        return None

    def send(self, request: t.SendRequest) -> Json:
        # Always spelled out: agents disagree on the default of `blocking`, and 0.2 requires modes.
        given = request.configuration or t.SendConfiguration()
        configuration = {
            "acceptedOutputModes": given.accepted_output_modes,
            "blocking": not given.return_immediately,
            **_history_length(given.history_length),
        }
        if given.task_push_notification_config:
            configuration[self.webhook_key] = _webhook(given.task_push_notification_config)
        written = {"message": self.message(request.message), "configuration": configuration}
        return written | _given(metadata=request.metadata)

    def push_config(self, config: t.PushConfig) -> Json:
        return {"taskId": config.task_id, "pushNotificationConfig": _webhook(config)}

    def event(self, event: t.Event) -> Json:
        if event.task:
            return self.task(event.task)
        if event.message:
            return self.message(event.message)
        if event.status_update:
            return {"kind": "status-update", **self.status_update(event.status_update)}
        assert event.artifact_update
        return {"kind": "artifact-update", **self.artifact_update(event.artifact_update)}

    def task(self, task: t.Task) -> Json:
        return {"kind": "task", **self.task_fields(task)}

    def task_fields(self, task: t.Task) -> Json:
        written = {"id": task.id, "contextId": task.context_id, "status": self.status(task.status)}
        return written | _given(
            artifacts=[self.artifact(artifact) for artifact in task.artifacts],
            history=[self.message(message) for message in task.history],
            metadata=task.metadata,
        )

    def status(self, status: t.TaskStatus) -> Json:
        message = status.message and self.message(status.message)
        return _given(state=self.states[status.state], message=message, timestamp=status.timestamp)

    def status_update(self, update: t.StatusUpdate) -> Json:
        return {
            "taskId": update.task_id,
            "contextId": update.context_id,
            "status": self.status(update.status),
            "final": update.status.state in SETTLED,
        } | _given(metadata=update.metadata)

    def artifact_update(self, update: t.ArtifactUpdate) -> Json:
        return {
            "taskId": update.task_id,
            "contextId": update.context_id,
            "artifact": self.artifact(update.artifact),
            "append": update.append,
            "lastChunk": update.last_chunk,
        } | _given(metadata=update.metadata)

    def artifact(self, artifact: t.Artifact) -> Json:
        parts = [self.part(part) for part in artifact.parts]
        return {"artifactId": artifact.artifact_id, "parts": parts} | _given(
            name=artifact.name,
            description=artifact.description,
            metadata=artifact.metadata,
            extensions=artifact.extensions,
        )

    def message(self, message: t.Message) -> Json:
        return {
            "kind": "message",
            "role": message.role.name.lower(),
            "parts": [self.part(part) for part in message.parts],
            **self.message_fields(message),
        } | _given(referenceTaskIds=message.reference_task_ids)

    def message_fields(self, message: t.Message) -> Json:
        return {"messageId": message.message_id} | _given(
            contextId=message.context_id,
            taskId=message.task_id,
            metadata=message.metadata,
            extensions=message.extensions,
        )

    def part(self, part: t.Part) -> Json:
        if part.text is not None:
            return {"kind": "text", "text": part.text} | _given(metadata=part.metadata)
        if part.data is not None:
            data, metadata = _data(part)
            return {"kind": "data", "data": data} | _given(metadata=metadata)
        file: Json = {"bytes": part.bytes} if part.url is None else {"uri": part.url}
        file |= _given(name=part.filename, mimeType=part.media_type)
        return {"kind": "file", "file": file} | _given(metadata=part.metadata)


class ProtoForm(SchemaForm):
    """The form of the 0.3 .proto file, used on REST and gRPC."""

    states = {state: state.value for state in t.TaskState} | {
        t.TaskState.CANCELED: "TASK_STATE_CANCELLED"
    }
    webhook_key = "pushNotification"

    def request(self, request: Any) -> Json:
        match request:
            case t.GetTaskRequest():
                return {"name": f"tasks/{request.id}"} | _history_length(request.history_length)
            case t.CancelRequest() | t.SubscribeRequest():
                return {"name": f"tasks/{request.id}"}
            case t.PushConfig():
                parent, config = f"tasks/{request.task_id}", self.push_config(request)
                return {"parent": parent, "configId": request.id, "config": config}
            case t.PushConfigRef():
                return {"name": f"tasks/{request.task_id}{CONFIGS}{request.id}"}
            case t.ListPushConfigsRequest():
                paging = _given(pageSize=request.page_size, pageToken=request.page_token)
                return {"parent": f"tasks/{request.task_id}"} | paging
        return super().request(request)

    def response(self, response: Any) -> Any:
        if isinstance(response, t.PushConfigPage):
            token = _given(nextPageToken=response.next_page_token)
            return {"configs": super().response(response)} | token
        if isinstance(response, t.TaskPage):
            # A bare array has no room for a cursor, so Moot serves this but never relies on it.
            return [self.task(task) for task in response.tasks]
        return super().response(response) or {}

    def push_config(self, config: t.PushConfig) -> Json:
        name = f"tasks/{config.task_id}{CONFIGS}{config.id or config.task_id}"
        return {"name": name, "pushNotificationConfig": _webhook(config)}

    def event(self, event: t.Event) -> Json:
        if event.task:
            return {"task": self.task(event.task)}
        if event.message:
            return {"message": self.message(event.message)}
        if event.status_update:
            return {"statusUpdate": self.status_update(event.status_update)}
        assert event.artifact_update
        return {"artifactUpdate": self.artifact_update(event.artifact_update)}

    def task(self, task: t.Task) -> Json:
        return self.task_fields(task)

    def message(self, message: t.Message) -> Json:
        content = [self.part(part) for part in message.parts]
        return {"role": message.role.value, "content": content, **self.message_fields(message)}

    def part(self, part: t.Part) -> Json:
        if part.text is not None:
            return {"text": part.text} | _given(metadata=part.metadata)
        if part.data is not None:
            data, metadata = _data(part)
            return {"data": {"data": data}} | _given(metadata=metadata)
        file: Json = {"fileWithUri": part.url}
        if part.bytes is not None:
            # Encoded once more than the .proto says: most 0.3 SDKs can read nothing else.
            file = {"fileWithBytes": base64.b64encode(part.bytes)}
        file |= _given(name=part.filename, mimeType=part.media_type)
        return {"file": file} | _given(metadata=part.metadata)
