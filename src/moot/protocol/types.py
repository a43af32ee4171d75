"""Defines the A2A 1.0 data model, apart from cards. As JSON, these types are the wire forms.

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

from moot.protocol.extensions import FILE


class WireModel(Struct, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    """The base of the wire types. As in ProtoJSON, an empty value equals an absent one."""


class TaskState(StrEnum):
    """The state of a task. Each value is the state's name on the wire.

    Attributes:
        UNSPECIFIED: The agent gave no state.
        SUBMITTED: The task was accepted and has not started.
        WORKING: The agent is working on the task.
        COMPLETED: The task ended with a result.
        FAILED: The task ended with an error.
        CANCELED: The task was canceled before it could finish.
        INPUT_REQUIRED: The task waits for the answer to a question.
        REJECTED: The agent declined to do the task.
        AUTH_REQUIRED: The task waits for the caller to authorize something.
    """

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
    """A message comes either from the caller (USER) or from the agent (AGENT)."""

    USER = "ROLE_USER"
    AGENT = "ROLE_AGENT"


class Part(WireModel):
    """One piece of content. It holds exactly one of `text`, `data`, `bytes` and `url`.

    Args:
        text: The content as text.
        data: The content as a JSON value other than null.
        bytes: The content of a file. On the wire, this field is named `raw`.
        url: The address of a file.
        filename: The name of the file, if the part is one.
        media_type: The media type of the content, such as "image/png".
        metadata: Further values that travel with the part.

    Raises:
        ValueError: None of `text`, `data`, `bytes` and `url` is given, or more than one is.
    """

    text: str | None = None
    data: Any = None
    bytes: builtins.bytes | None = field(default=None, name="raw")
    url: str | None = None
    filename: str = ""
    media_type: str = ""
    metadata: dict[str, Any] = {}

    @property
    def size(self) -> int | None:
        """The number of bytes in a file. It is None for other parts and for outside URLs."""
        if self.bytes is not None:
            return len(self.bytes)
        about = self.metadata.get(FILE)
        size = about.get("size") if isinstance(about, dict) else None
        return int(size) if isinstance(size, int | float) and 0 <= size < 2**63 else None

    def __post_init__(self) -> None:
        if (self.text, self.data, self.bytes, self.url).count(None) != 3:
            raise ValueError("A part needs exactly one of text, data, raw (bytes) and url")


class Message(WireModel):
    """One turn of a conversation, from the caller or from the agent.

    Args:
        message_id: An id that the sender chose for this message.
        role: Whether the caller or the agent sent it.
        parts: The content of the message.
        context_id: The id of the conversation that it belongs to.
        task_id: The id of the task that it belongs to.
        metadata: Further values, such as the id of the wanted skill under "skill".
        extensions: The URIs of the A2A extensions that it uses.
        reference_task_ids: The ids of other tasks that it refers to.
    """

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
        """The text of all text parts, joined by newlines. It is empty if there are none."""
        return "\n".join(part.text for part in self.parts if part.text is not None)

    @property
    def data(self) -> Any:
        """The value of the first data part, or None if there is no data part."""
        return first_data(self.parts)

    @property
    def files(self) -> list[Part]:
        """The parts that are files, whether they hold their bytes or a URL."""
        return files_among(self.parts)


class Artifact(WireModel):
    """One output of a task. A stream may deliver its parts in several chunks."""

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
    """A task's state, with the time and the agent's message that go with it."""

    state: TaskState
    message: Message | None = None
    timestamp: datetime | None = None


class Task(WireModel, kw_only=True):
    """One unit of work at an agent, with its status, its outputs and its messages."""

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


async def stream_of(event: Event, position: str = "") -> Stream:
    """Yield one event."""
    yield [Frame(position, event)]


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


def files_among(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if part.bytes is not None or part.url is not None]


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


# Asking the system for each id would give up the interpreter lock each time.
_noise: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_noise.clear)


def new_id() -> str:
    """Return a version 7 UUID. Its time prefix keeps new rows together in the store's indexes."""
    try:
        noise = _noise.pop()
    except IndexError:
        noise, *spare = os.urandom(9 * 128).hex(" ", 9).split()
        _noise.extend(spare)
    stamp = (time.time_ns() // 1_000_000).to_bytes(6).hex("-", -4)
    return f"{stamp}-7{noise[:3]}-a{noise[3:6]}-{noise[6:]}"
