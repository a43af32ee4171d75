"""Stores what the router remembers, separately for each caller."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from moot.client.reply import Reply
from moot.protocol import types as t
from moot.protocol.codec import digest, dumps
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.callers import owner_as_caller

LONGEST_TRANSCRIPT = 128 * 1024  # bytes of JSON
_LONGEST_TEXT = 8000  # characters of one message that are carried on
_MOST_TURNS = 100


class Candidate(t.WireModel):
    """An agent and skill that might take a message."""

    agent: str
    skill: str = ""
    score: float = 0.0


class Choice(t.WireModel, omit_defaults=False):
    """Who was given a message, and why. This is what a reply's metadata shows."""

    agent: str
    reason: str
    skill: str = ""
    score: float = 0.0
    runners_up: list[Candidate] = []
    previous: str = ""  # the agent of the turn before
    method: str = ""  # of ranking


class Decision(Struct, omit_defaults=True):
    """What was done with one messageId, so that a retry is treated alike."""

    choice: Choice
    content: str = ""  # the message's digest
    task_id: str = ""  # the waiting task that it answers
    request: t.Message | None = None  # the earlier message that it picked an agent for
    opened: str = ""  # its task, where the agent would not know the message again


class Turn(Struct, omit_defaults=True):
    """One task, or one bare reply."""

    id: str
    agent: str
    skill: str
    state: t.TaskState
    said: list[t.Message]


class Clarification(Struct):
    """The question that the router asks when nothing matches."""

    request: t.Message
    options: list[Candidate]


class Incomplete(Struct):
    """A request that waits for the inputs that its skill requires."""

    id: str  # of the question that asks for them
    request: t.Message
    choice: Choice
    schema: dict[str, Any]
    values: dict[str, Any]
    problem: str = ""  # with the last answer


class Conversation(Struct, omit_defaults=True):
    """The latest turns of one context, and the router's open question if it has one."""

    turns: list[Turn] = []
    question: Clarification | None = None
    incomplete: Incomplete | None = None


class Memory:
    """Reads and writes conversations, decisions and choices."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._ttl = settings.retention or None
        self._conversations = Documents(database, "conversations", Conversation)
        self._decisions = Documents(database, "decisions", Decision)
        self._choices = Documents(database, "choices", Choice)

    async def conversation(self, owner: str, context_id: str) -> Conversation:
        found = await self._conversations.get(digest([owner, context_id])) if context_id else None
        return found.value if found else Conversation()

    async def change(
        self, owner: str, context_id: str, edit: Callable[[Conversation], None]
    ) -> None:
        """Edit a conversation. `edit` runs again if another turn was stored meanwhile."""
        key = digest([owner, context_id])
        while True:
            found = await self._conversations.get(key)
            conversation, version = (found.value, found.version) if found else (Conversation(), 0)
            edit(conversation)
            _trim(conversation)
            if await self._conversations.put(
                key, conversation, version=version, ttl=self._ttl, user=owner_as_caller(owner).user
            ):
                return

    async def forget(self, owner: str, context_id: str) -> None:
        await self._conversations.delete(digest([owner, context_id]))

    async def decision(self, owner: str, message_id: str) -> Decision | None:
        found = await self._decisions.get(digest([owner, message_id]))
        return found.value if found else None

    async def decide(
        self, owner: str, message_id: str, decision: Decision, *, anew: bool = False
    ) -> bool:
        """Store a decision. Return False if a copy of the message was decided first."""
        key, version = digest([owner, message_id]), None if anew else 0
        return bool(
            await self._decisions.put(
                key, decision, version=version, ttl=self._ttl, user=owner_as_caller(owner).user
            )
        )

    async def choice(self, owner: str, agent: str, task_id: str) -> Choice | None:
        found = await self._choices.get(digest([owner, agent, task_id]))
        return found.value if found else None

    async def keep_choice(self, owner: str, task_id: str, choice: Choice) -> None:
        key = digest([owner, choice.agent, task_id])
        await self._choices.put(
            key, choice, version=0, ttl=self._ttl, user=owner_as_caller(owner).user
        )


def put_turn(conversation: Conversation, turn: Turn) -> None:
    for index, known in enumerate(conversation.turns):
        if (known.id, known.agent) == (turn.id, turn.agent):
            conversation.turns[index] = replace(turn, skill=known.skill)
            return
    conversation.turns.append(turn)


def said_in(task: t.Task, agent: str, earlier: list[t.Message]) -> list[t.Message]:
    """Return a task's messages. `earlier` makes up for an agent that keeps no history."""
    said = {each.message_id: each for each in earlier}
    ending = [task.status.message] if task.status.message and _is_settled(task) else []
    for message in (*task.history, *ending):
        said.setdefault(message.message_id, carried(message, agent))
    if task.artifacts and task.status.state is t.TaskState.COMPLETED:
        result = t.Message(task.id, t.Role.AGENT, Reply.of(task, agent).parts)
        said[task.id] = carried(result, agent)
    return list(said.values())


def _is_settled(task: t.Task) -> bool:
    return task.status.state not in (t.TaskState.SUBMITTED, t.TaskState.WORKING)


def carried(message: t.Message, agent: str) -> t.Message:
    """Return a message as a transcript holds it: long texts are cut, and files are only named."""
    parts, room = [], _LONGEST_TEXT
    for part in message.parts:
        if room <= 0:
            break
        if part.text is not None:
            part = t.Part(text=part.text if len(part.text) <= room else f"{part.text[:room]}…")
        elif part.size is not None or len(dumps(part)) > room:
            part = t.Part(text=f"[{(part.filename or part.media_type or 'data')[:200]}, left out]")
        parts.append(part)
        room -= len(part.text or dumps(part))
    who = {"agent": agent} if message.role is t.Role.AGENT else {}
    return t.Message(message.message_id[:256], message.role, parts, metadata=who)


def _trim(conversation: Conversation) -> None:
    """Drop the oldest words. The last turn stays, since it says who has the conversation."""
    del conversation.turns[:-_MOST_TURNS]
    excess = len(dumps(conversation.turns)) - LONGEST_TRANSCRIPT
    while excess > 0 and (len(conversation.turns) > 1 or conversation.turns[0].said):
        oldest = (
            conversation.turns.pop(0)
            if len(conversation.turns) > 1
            else conversation.turns[0].said.pop(0)
        )
        excess -= len(dumps(oldest))
