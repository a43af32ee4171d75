"""How a task asks its user for an OAuth grant: a question with a link, which needs no answer."""

from moot.protocol.types import Message, Part, StatusUpdate, Task, TaskState

_KEY = "consent"


def consent_part(server: str, url: str) -> Part:
    """Return the question. It stays the same on its way up a chain of agents."""
    text = f"To let this task act as you at {server}, open this link. It then goes on by itself."
    return Part(text=f"{text}\n\n{url}", metadata={_KEY: {"server": server, "url": url}})


def has_consent_link(parts: list[Part]) -> bool:
    return any(_KEY in part.metadata for part in parts)


def awaits_consent(task: Task | StatusUpdate) -> bool:
    status = task.status
    is_asking = status.state is TaskState.AUTH_REQUIRED
    return is_asking and status.message is not None and has_consent_link(status.message.parts)


def declines(answer: Message) -> bool:
    """Return whether an answer refuses. Any other is only a prompt to look again."""
    return answer.text.strip(" .!\n").lower() in ("no", "decline", "cancel")
