"""The A2A 1.0 data model, apart from cards. Encoded as JSON, these are the wire forms.

Every other version and binding is translated to and from these types at the edge.
"""

import builtins
import os
import time
from collections.abc import AsyncGenerator, Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct, field


class WireModel(Struct, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    """Base of the wire types. As in ProtoJSON, an empty value and an absent one are the same."""


class TaskState(StrEnum):
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    REJECTED = "TASK_STATE_REJECTED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"

    @property
    def label(self) -> str:
        """The state as people read it, such as `input-required`."""
        return self.name.lower().replace("_", "-")


class Role(StrEnum):
    USER = "ROLE_USER"
    AGENT = "ROLE_AGENT"


class Part(WireModel):
    """One piece of content: exactly one of `text`, `data`, `bytes` and `url`."""

    text: str | None = None
    data: Any = None
    bytes: builtins.bytes | None = field(default=None, name="raw")
    url: str | None = None
    filename: str = ""
    media_type: str = ""
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if (self.text, self.data, self.bytes, self.url).count(None) != 3:
            raise ValueError("A part needs exactly one of text, data, raw (bytes) and url")


class Message(WireModel):
    """One turn of a conversation."""

    message_id: str
    role: Role
    parts: list[Part]
    context_id: str = ""
    task_id: str = ""
    metadata: dict[str, Any] = {}
    extensions: list[str] = []
    reference_task_ids: list[str] = []

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return "\n".join(part.text for part in self.parts if part.text is not None)

    @property
    def data(self) -> Any:
        """The value of the first data part, or None."""
        return first_data(self.parts)


class Artifact(WireModel):
    artifact_id: str
    parts: list[Part]
    name: str = ""
    description: str = ""
    metadata: dict[str, Any] = {}
    extensions: list[str] = []

    @property
    def text(self) -> str:
        """The text parts run together, since each may be one chunk of a stream."""
        return "".join(part.text for part in self.parts if part.text is not None)


class TaskStatus(WireModel):
    state: TaskState
    message: Message | None = None
    timestamp: datetime | None = None


class Task(WireModel, kw_only=True):
    id: str
    context_id: str = ""
    status: TaskStatus
    artifacts: list[Artifact] = []
    history: list[Message] = []
    metadata: dict[str, Any] = {}


class StatusUpdate(WireModel):
    task_id: str
    context_id: str
    status: TaskStatus
    metadata: dict[str, Any] = {}


class ArtifactUpdate(WireModel):
    task_id: str
    context_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False
    metadata: dict[str, Any] = {}


class Event(WireModel):
    """The specification's StreamResponse, and its SendMessageResponse: exactly one field is set."""

    task: Task | None = None
    message: Message | None = None
    status_update: StatusUpdate | None = None
    artifact_update: ArtifactUpdate | None = None

    @property
    def status(self) -> TaskStatus | None:
        """The status that this event reports, if it reports one."""
        holder = self.status_update or self.task
        return holder.status if holder else None


class Frame(NamedTuple):
    """An event and its opaque place in the task's log; empty where the agent gives none."""

    position: str
    event: Event


# Each item holds the frames that became ready together, so that they cost one write.
Stream: TypeAlias = AsyncGenerator[list[Frame], None]


class PushAuthentication(WireModel):
    scheme: str
    credentials: str = ""


class PushConfig(WireModel):
    url: str
    id: str = ""
    task_id: str = ""
    token: str = ""
    authentication: PushAuthentication | None = None
    tenant: str = ""


class SendConfiguration(WireModel):
    accepted_output_modes: list[str] = []
    task_push_notification_config: PushConfig | None = None
    history_length: int | None = None
    return_immediately: bool = False


class SendRequest(WireModel):
    message: Message
    configuration: SendConfiguration | None = None
    metadata: dict[str, Any] = {}
    tenant: str = ""


class GetTaskRequest(WireModel):
    id: str
    history_length: int | None = None
    tenant: str = ""


class ListTasksRequest(WireModel):
    context_id: str = ""
    status: TaskState = TaskState.UNSPECIFIED
    page_size: int | None = None
    page_token: str = ""
    history_length: int | None = None
    status_timestamp_after: datetime | None = None
    include_artifacts: bool | None = None
    tenant: str = ""


class TaskPage(WireModel, omit_defaults=False):
    tasks: list[Task] = []
    next_page_token: str = ""
    page_size: int = 0
    total_size: int = 0


class CancelRequest(WireModel):
    id: str
    metadata: dict[str, Any] = {}
    tenant: str = ""


class SubscribeRequest(WireModel):
    id: str
    tenant: str = ""


class PushConfigRef(WireModel):
    """Names one push config, to get it or to delete it."""

    task_id: str
    id: str
    tenant: str = ""


class ListPushConfigsRequest(WireModel):
    task_id: str
    page_size: int = 0
    page_token: str = ""
    tenant: str = ""


class PushConfigPage(WireModel, omit_defaults=False):
    configs: list[PushConfig] = []
    next_page_token: str = ""


class ExtendedCardRequest(WireModel):
    tenant: str = ""


class Empty(WireModel):
    pass


def first_data(parts: Iterable[Part]) -> Any:
    return next((part.data for part in parts if part.data is not None), None)


def to_parts(content: Any) -> list[Part]:
    """Turn what a person would hand over (text, bytes, JSON, Parts or a Message) into parts."""
    match content:
        case str():
            return [Part(text=content)]
        case Part():
            return [content]
        case bytes() | bytearray():
            return [Part(bytes=bytes(content), media_type="application/octet-stream")]
        case Message():
            return list(content.parts)
        case list() | tuple() if any(isinstance(item, Part) for item in content):
            return [part for item in content for part in to_parts(item)]
    return [Part(data=content)]


def new_id() -> str:
    """A version 7 UUID. Its time prefix keeps new rows together in the store's indexes."""
    stamp, noise = f"{time.time_ns() // 1_000_000:012x}", os.urandom(9).hex()
    return f"{stamp[:8]}-{stamp[8:]}-7{noise[:3]}-a{noise[3:6]}-{noise[6:]}"
