"""How a question looks to those who are asked: as a task that holds nothing else."""

import re
from datetime import datetime
from typing import Any

from msgspec import Struct, field

from moot.protocol.codec import digest
from moot.protocol.lifecycle import question_of
from moot.protocol.types import Part, Task, TaskState

_ID = re.compile(r"q-[0-9a-f]{32}")


def new_question_id(agent: str, unique: str) -> str:
    """Return an id by which a gateway can find the agent, and which does not spell its name."""
    return f"{_hint(agent)}{unique[:24]}"


def is_question_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def is_from_agent(question_id: str, agent: str) -> bool:
    return question_id.startswith(_hint(agent))


def _hint(agent: str) -> str:
    return f"q-{digest(agent)[:8]}"


class InboxEntry(Struct, omit_defaults=True):
    """One question that waits for a user."""

    id: str  # An answer is sent to this, as its `taskId`.
    question: str
    parts: list[Part]
    asked: datetime | None
    to: list[str] = []  # This is empty where a task asks its own caller.
    user: str = field(default="", name="from")
    agent: str = ""
    schema: dict[str, Any] | None = None
    until: str = ""
    question_id: str = field(default="", name="questionId")  # where `id` is that of a task
    secret: bool = False  # The answer is a credential.

    @classmethod
    def of(cls, task: Task) -> "InboxEntry":
        message, terms = task.status.message, question_of(task)
        text, parts = (message.text, message.parts) if message else ("", [])
        entry = cls(task.id, text, parts, task.status.timestamp)
        entry.agent = task.metadata.get("agent", "")
        entry.schema, entry.until = terms.get("schema"), terms.get("until", "")
        if terms.get("id") == task.id and is_question_id(task.id):
            entry.to, entry.user = terms.get("to", []), terms.get("from", "")
        else:
            entry.question_id = terms.get("id", "")
        entry.secret = task.status.state is TaskState.AUTH_REQUIRED
        return entry


class Inbox(Struct):
    """The questions that wait for a user, latest first."""

    questions: list[InboxEntry]
    total: int  # It is more than are listed where the limit cut the list off.
    incomplete: bool  # Some agent did not answer, and may have further questions.
