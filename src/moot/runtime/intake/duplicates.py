"""Tells a message that is sent again from a new one that reuses its id."""

from moot.protocol import types as t
from moot.protocol.codec import digest, invalid
from moot.protocol.extensions import QUESTION


def content(message: t.Message) -> str:
    # A client that repeats an answer may have seen the next question meanwhile.
    metadata = {name: value for name, value in message.metadata.items() if name != QUESTION}
    return digest([message.parts, message.context_id, metadata, message.reference_task_ids])


def is_repeat(message: t.Message, log: list[t.Event]) -> bool:
    for event in log:
        if event.message is not None and event.message.message_id == message.message_id:
            if content(event.message) != content(message):
                raise reused()
            return True
    return False


def reused() -> Exception:
    return invalid("message.messageId", "it was used before, for a message with other content")
