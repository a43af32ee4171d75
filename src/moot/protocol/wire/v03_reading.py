"""Turns A2A 0.3 objects into 1.0 ones.

0.3 has two JSON forms: its schema's, on JSON-RPC, and that of its .proto file, on REST and gRPC.
Peers mix them up, so wherever the two can be told apart, both are read.
"""

import base64
from typing import Any

from moot.protocol import types as t
from moot.protocol.wire.reading import Json, Repair, Repairs, fields, from_base64, rename

# 0.3 data must be an object. Like the official SDK, Moot wraps any other value and sets this flag.
WRAPPED = "data_part_compat"
CONFIGS = "/pushNotificationConfigs/"


def _spellings(names: dict[str, Any]) -> Repair:
    def read(value: Any) -> Any:
        return names.get(value.lower(), value) if isinstance(value, str) else value

    return read


_STATES = {
    spelling: state
    for state in t.TaskState
    for spelling in (state.label, state.name.lower(), state.lower())
} | {
    "unknown": t.TaskState.UNSPECIFIED,
    "cancelled": t.TaskState.CANCELED,
    "task_state_cancelled": t.TaskState.CANCELED,
}


def _part(part: Json) -> Json:
    if "file" in part:
        file = rename(fields(part["file"]), bytes="raw", uri="url")
        if "fileWithBytes" in file:
            file["raw"] = _file_bytes(from_base64(file["fileWithBytes"]))
        rename(file, fileWithUri="url", name="filename", mimeType="mediaType")
        part |= {key: file[key] for key in ("raw", "url", "filename", "mediaType") if key in file}
    if "metadata" in part and isinstance(part["metadata"], dict):
        data = part.get("data")
        is_flagged = part["metadata"].get(WRAPPED) is True
        if is_flagged and isinstance(data, dict) and data.keys() == {"value"}:
            part["metadata"] = {k: v for k, v in part["metadata"].items() if k != WRAPPED}
            part["data"] = data["value"]
            return fields(part)
    return part


def _file_bytes(content: Any) -> Any:
    """The Python, Java and Go SDKs put a file's base64 text in this field; others, its bytes."""
    try:
        decoded = base64.b64decode(content, validate=True)
    except (ValueError, TypeError):
        return content
    return decoded if base64.b64encode(decoded) == content else content


def _proto_part(part: Json) -> Json:
    data = part.get("data")
    if isinstance(data, dict) and data.keys() <= {"data"} and not part.keys() & {"kind", "type"}:
        part["data"] = data.get("data", {})
    return _part(part)


def _known_kind(part: Json) -> Json:
    return part if part.get("kind", "text") in ("text", "file", "data") else {}


def _configuration(configuration: Json) -> Json:
    blocking = configuration.get("blocking", True)
    configuration["returnImmediately"] = not blocking if isinstance(blocking, bool) else [blocking]
    return rename(
        configuration,
        pushNotification="taskPushNotificationConfig",
        pushNotificationConfig="taskPushNotificationConfig",
    )


def _named(value: Json) -> Json:
    """The ids in a resource name, tasks/TASK or tasks/TASK/pushNotificationConfigs/ID."""
    name = value.get("parent") or value.get("name")
    if not isinstance(name, str):
        return {}
    task, _, config = name.removeprefix("tasks/").partition(CONFIGS)
    return {"taskId": task.removesuffix(CONFIGS[:-1])} | ({"id": config} if config else {})


def _task_request(request: Json) -> Json:
    return request | {"id": ids["taskId"]} if (ids := _named(request)) else request


def _push_config(outer: Json) -> Json:
    middle = fields(outer["config"]) if "config" in outer else outer
    config = fields(middle.get("pushNotificationConfig", middle))
    ids = _named(middle) | _named(outer)
    if task_id := ids.get("taskId") or outer.get("taskId") or config.get("taskId"):
        config["taskId"] = task_id
    # A config with no id of its own is the task's default one, which goes by the task's id.
    if config_id := config.get("id") or outer.get("configId") or ids.get("id") or task_id:
        config["id"] = config_id
    authentication = fields(config.get("authentication"))
    if not authentication.get("schemes") and not authentication.keys() & {"scheme", "credentials"}:
        config.pop("authentication", None)
    return config


def _authentication(authentication: Json) -> Json:
    schemes = authentication.get("schemes") or [""]
    return {"scheme": schemes[0] if isinstance(schemes, list) else schemes, **authentication}


def _push_ref(request: Json) -> Json:
    ids = _named(request) or rename(request, id="taskId", pushNotificationConfigId="id")
    return {"id": ids["taskId"], **ids} if "taskId" in ids else {}


REPAIRS: Repairs = {
    t.TaskState: _spellings(_STATES),
    t.Role: _spellings({"user": t.Role.USER, "agent": t.Role.AGENT}),
    t.Part: _part,
    t.Message: lambda message: rename(message, content="parts"),
    t.TaskStatus: lambda status: rename(status, update="message"),
    t.SendRequest: lambda request: rename(request, request="message"),
    t.SendConfiguration: _configuration,
    t.GetTaskRequest: _task_request,
    t.CancelRequest: _task_request,
    t.SubscribeRequest: _task_request,
    t.PushConfig: _push_config,
    t.PushAuthentication: _authentication,
    t.PushConfigRef: _push_ref,
    t.ListPushConfigsRequest: lambda request: rename(request, id="taskId") | _named(request),
}
PROTO_REPAIRS: Repairs = {
    **REPAIRS,
    t.Part: _proto_part,
    # Protobuf leaves out a false flag, so here a configuration without `blocking` does not block.
    t.SendConfiguration: lambda given: _configuration({"blocking": False, **given}),
}
REQUEST_CHECKS: Repairs = {t.Part: _known_kind}
