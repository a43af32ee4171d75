"""Gives an agent the history of a conversation that its context does not hold."""

from moot.protocol import types as t
from moot.protocol.extensions import TRANSCRIPT
from moot.server.service import CallContext
from moot.settings import Settings
from moot.store.database import Database
from moot_gateway.registry.registry import Registry
from moot_gateway.router.memory import Conversation, Memory, Turn, carried
from moot_gateway.router.turn import with_transcript

_INSTRUCTIONS = "instructions"


class OutsideHistory:
    """Carries the turns that an edge of the gateway has checked, as the router carries its own."""

    def __init__(self, registry: Registry, database: Database, settings: Settings) -> None:
        self._registry, self._memory = registry, Memory(database, settings)
        self._most = settings.max_history

    async def add(
        self,
        call: CallContext,
        request: t.SendRequest,
        instructions: str,
        history: list[t.Message],
        *,
        is_new_context: bool,
    ) -> t.SendRequest:
        """Return the request to send, so that its agent learns what came before it.

        Args:
            call: The call that will carry the request. It is marked if it gains a transcript.
            request: The user's message, which names its context.
            instructions: What the user asks of the whole conversation, if anything.
            history: The earlier turns. Only what an agent really said may have its role.
            is_new_context: Whether this is the context's first message.
        """
        lead = t.Part(text=f"My instructions for this conversation:\n{instructions}")
        first = [t.Message(_INSTRUCTIONS, t.Role.USER, [lead])] if instructions else []
        if not call.agent:
            # The router decides what each agent may learn, so the history goes to its memory.
            def edit(conversation: Conversation) -> None:
                known = [turn for turn in conversation.turns if turn.id != _INSTRUCTIONS]
                conversation.turns = [*_turns(first), *(known or _turns(history))]

            await self._memory.change(call.caller.owner, request.message.context_id, edit)
            return request
        if (agent := self._registry.named(call.agent)) is None:
            return request
        # An agent that gets its history as text was given it with the context's first message.
        if agent.is_external and not agent.card.extension(TRANSCRIPT) and not is_new_context:
            return request
        call.has_checked_transcript = True
        whole = Turn("", "", "", t.TaskState.COMPLETED, [*first, *history])
        return with_transcript(request, agent, Conversation([whole]), self._most)


def _turns(messages: list[t.Message]) -> list[Turn]:
    """Each turn names the agent that spoke last, which is the one that a follow-up goes to."""
    turns, agent = [], ""
    for message in messages:
        speaker = message.metadata.get("agent", "")
        agent, said = speaker or agent, [carried(message, speaker)]
        turns.append(Turn(message.message_id, agent, "", t.TaskState.COMPLETED, said))
    return turns
