"""Finds what an agent answered, wherever in the task it put the answer."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from moot.protocol.extensions import OUTCOME_UNKNOWN, SEPARATE
from moot.protocol.lifecycle import question_of
from moot.protocol.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskState,
    files_among,
    first_data,
)


class Reply(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """What an agent answered.

    Attributes:
        parts: The result of a completed task. In any other state, they hold the agent's question,
            its reason or its progress.
        agent: The name of the agent that answered.
        task_id: The id of the task. It is empty if the agent answered without opening one.
        context_id: The id of the conversation. Send it with a later message to continue.
        state: The state that the task was in when the agent answered.
        metadata: The metadata of the task, or of the message if there was no task.
        question_id: The id of the question that the task asks, if its agent gives questions ids.
    """

    # Replies are stored as JSON, so these names are part of the stored format.
    parts: list[Part] = []
    agent: str = ""
    task_id: str = ""
    context_id: str = ""
    state: TaskState = TaskState.COMPLETED
    metadata: dict[str, Any] = {}
    question_id: str = ""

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

    @property
    def outcome_unknown(self) -> bool:
        """Whether some of the task's work may have been done unseen, so a repeat is not safe."""
        return self.metadata.get(OUTCOME_UNKNOWN) is True

    @classmethod
    def of(cls, answer: Task | Message, agent: str) -> "Reply":
        """Make a reply from what an agent returned.

        Args:
            answer: The task, or the bare message, that the agent returned.
            agent: The name of the agent.

        Returns:
            A reply with the artifacts of a completed task. If the task has none or is in another
            state, the reply holds the agent's latest message.
        """
        if isinstance(answer, Message):
            parts = list(answer.parts)
            return cls(parts, agent, context_id=answer.context_id, metadata=answer.metadata)
        state = answer.status.state
        results = answer.artifacts if state in (TaskState.COMPLETED, TaskState.UNSPECIFIED) else []
        parts = [part for artifact in results for part in parts_of(artifact)]
        if not parts and (words := last_words(answer)):
            parts = list(words.parts)
        asked = question_of(answer).get("id", "")
        return cls(parts, agent, answer.id, answer.context_id, state, answer.metadata, asked)


def parts_of(artifact: Artifact) -> list[Part]:
    """Return an artifact's parts, with the chunks of a stream joined and other texts apart."""
    return list(artifact.parts) if SEPARATE in artifact.metadata else joined(artifact.parts)


def joined(parts: list[Part]) -> list[Part]:
    """Make one part of each run of texts that could be the chunks of a stream."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _continues(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [
        replace(run[0], text="".join(part.text or "" for part in run)) if run[1:] else run[0]
        for run in runs
    ]


def _continues(first: Part, part: Part) -> bool:
    both_text = first.text is not None and part.text is not None
    same_type = part.media_type in ("", first.media_type or "text/plain")
    return both_text and same_type and part.filename == first.filename


def last_words(task: Task) -> Message | None:
    if task.status.message is not None and task.status.message.parts:
        return task.status.message
    # What the agent said before the caller's last message belongs to an earlier turn.
    if task.history and task.history[-1].role is Role.AGENT:
        return task.history[-1]
    return None
