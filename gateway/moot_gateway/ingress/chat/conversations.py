"""Finds the conversation that a request continues, since chat clients send no id for it.

Each reply is stored under a hash of the caller, the model and all turns up to and including that
reply. So a client reaches a conversation only by repeating what was really said in it, and an
assistant turn that has no entry is not the agent's. No words are stored here.
"""

from msgspec import Struct
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.callers import Caller
from moot_gateway.ingress.chat.request import ChatRequest, ChatTurn

_LONGEST_KEPT = 30 * 86400
_MOST_ALIKE = 16  # chats of one caller that have had the same words so far


class Position(Struct, frozen=True, omit_defaults=True):
    """Where a conversation stands after one reply."""

    context_id: str
    agent: str = ""
    is_branch: bool = False  # The context lacks some of the chat's turns.
    has_note: bool = False  # Some of the reply's words are the gateway's.
    continued_by: str = ""  # The hash of the turn that came next.
    # The rest are set only if the reply left its task unfinished.
    task_id: str = ""
    question: str = ""  # The hash of the question that the client saw.
    question_id: str = ""
    shown: list[str] = []  # The hashes of the artifacts that the client has.
    tokens: int = 0  # What earlier replies have reported of the task's use.


class Conversation:
    """The chat that one request holds, checked against the replies that its caller was given."""

    def __init__(
        self, database: Database, settings: Settings, caller: Caller, request: ChatRequest
    ) -> None:
        self._positions = Documents(database, "chat-positions", list[Position])
        self._ttl = min(settings.retention or _LONGEST_KEPT, _LONGEST_KEPT)
        self._most_turns = 2 * settings.max_history
        self._user, self._turns = caller.user, request.turns
        # Instructions are left out, as front ends put the time and search results in them.
        key, self._keys = digest([caller.owner, request.model, request.end_user]), []
        for turn in request.turns:
            self._keys.append(key := _next_key(key, turn))

    @property
    def key(self) -> str:
        """The hash of the caller, the model and every turn."""
        return self._keys[-1]

    async def claim(self) -> Position:
        """Return the position that the last turn goes on from.

        A context is continued once from each reply. A turn that is edited or regenerated gets a
        new one, so that the agent does not remember what the user took back.
        """
        replies = [index for index, turn in enumerate(self._turns) if not turn.is_user]
        branch = Position(t.new_id(), is_branch=len(self._turns) > 1)
        while replies and (found := await self._positions.get(self._keys[replies[-1]])):
            alike = found.value
            # An answer that is sent again must not also answer another chat's question.
            repeated = [each for each in alike if each.task_id and each.continued_by == self.key]
            unused = [each for each in alike if not each.continued_by]
            if repeated or not unused:
                last = (repeated or alike)[-1]
                return last if last.task_id else branch
            chosen = unused[-1]
            alike[alike.index(chosen)] = replace(chosen, continued_by=self.key)
            if await self._put(found.key, alike, found.version):
                has_gap = replies[-1] < len(self._turns) - 2
                return replace(chosen, is_branch=chosen.is_branch or has_gap)
        return branch

    async def add_reply(self, text: str, position: Position) -> None:
        """Store where the conversation stands for a client that was given `text`."""
        key = _next_key(self.key, ChatTurn(False, [t.Part(text=text)]))
        while True:
            found = await self._positions.get(key)
            alike, version = (found.value, found.version) if found else ([], 0)
            others = [each for each in alike if each.context_id != position.context_id]
            if await self._put(key, [*others, position][-_MOST_ALIKE:], version):
                return

    async def history(self) -> list[t.Message]:
        """Return the latest turns before the last. Only the agent's own words have its role."""
        messages = []
        for index in range(max(len(self._turns) - 1 - self._most_turns, 0), len(self._turns) - 1):
            turn, key = self._turns[index], self._keys[index]
            if turn.is_user:
                messages.append(t.Message(key, t.Role.USER, turn.parts))
            elif (found := await self._positions.get(key)) and not found.value[-1].has_note:
                by = {"agent": found.value[-1].agent}
                messages.append(t.Message(key, t.Role.AGENT, [t.Part(text=turn.text)], metadata=by))
            else:
                text = f"My chat client shows this reply, which may not be yours:\n{turn.text}"
                messages.append(t.Message(key, t.Role.USER, [t.Part(text=text)]))
        return [each for each in messages if each.parts]

    async def _put(self, key: str, alike: list[Position], version: int) -> int | None:
        return await self._positions.put(
            key, alike, version=version, ttl=self._ttl, user=self._user
        )


def _next_key(key: str, turn: ChatTurn) -> str:
    """Front ends trim a turn's text, and send it either as a string or as a list of parts."""
    files = [part for part in turn.parts if part.text is None]
    return digest([key, turn.is_user, turn.text.strip(), files])
