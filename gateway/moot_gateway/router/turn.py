"""Handles one message on its way through the router: what the agent is sent, and what is kept."""

import asyncio
from contextlib import aclosing, suppress
from itertools import takewhile
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.codec import dumps
from moot.protocol.errors import Retryable
from moot.protocol.extensions import ROUTE, TRANSCRIPT
from moot.protocol.lifecycle import SETTLED, apply, settles
from moot.server.service import CallContext, Service
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.router.memory import (
    LONGEST_TRANSCRIPT,
    Choice,
    Conversation,
    Decision,
    Memory,
    Turn,
    carried,
    put_turn,
    said_in,
)

R = TypeVar("R", t.Task, t.Message)

_EARLIER = "Earlier in this conversation:"


def labelled(reply: R, agent: str, choice: Choice | None) -> R:
    """Add to a reply's metadata which agent answered, and why."""
    metadata: dict[str, Any] = {**reply.metadata, "agent": agent}
    if choice is not None:
        metadata[ROUTE] = msgspec.to_builtins(choice)
    return replace(reply, metadata=metadata)


def labelled_frame(frame: t.Frame, agent: str, choice: Choice | None) -> t.Frame:
    """Label a frame that holds a task, since each snapshot replaces the task's metadata."""
    task = frame.event.task
    return frame._replace(event=t.Event(labelled(task, agent, choice))) if task else frame


def with_transcript(
    request: t.SendRequest, agent: RegisteredAgent, conversation: Conversation, most: int
) -> t.SendRequest:
    """Add the last `most` turns: in the metadata or, for an agent that would not look there, as a
    leading text."""
    message = request.message
    # A retry is told what its first try was.
    turns = list(takewhile(lambda turn: not _holds(turn, message), conversation.turns))
    as_text = agent.is_external and not agent.card.extension(TRANSCRIPT)
    told = [n for n, turn in enumerate(turns, 1) if as_text and turn.agent == agent.name]
    said = [each for turn in turns[max(0, len(turns) - most, *told) :] for each in turn.said]
    if not said:
        return request
    if not as_text:
        transcript = msgspec.to_builtins({"messages": said})
        return replace(request, metadata={**request.metadata, TRANSCRIPT: transcript})
    lines = [f"{each.metadata.get('agent', 'user')}: {each.text}" for each in said if each.text]
    lead = t.Part(text="\n".join([_EARLIER, *lines, "", "Now:"]))
    return replace(request, message=replace(message, parts=[lead, *message.parts]))


def request_in(message: t.Message) -> str:
    """Return the text that a message was routed by, without any transcript put before it."""
    has_lead = len(message.parts) > 1 and (message.parts[0].text or "").startswith(_EARLIER)
    return replace(message, parts=message.parts[1:]).text if has_lead else message.text


def _holds(turn: Turn, message: t.Message) -> bool:
    return any(each.message_id == message.message_id for each in turn.said)


class Deduplicator:
    """Keeps a repeated message from an external agent that would run it again."""

    def __init__(self, service: Service, memory: Memory, decision: Decision) -> None:
        self._service, self._memory, self._decision = service, memory, decision

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        if not self._decision.opened:
            event = await self._service.send(call, request)
            await self._note(call, request, event)
            return event
        task, how = await self._opened(call), request.configuration or t.SendConfiguration()
        if task.status.state not in SETTLED and not how.return_immediately:
            async with aclosing(await self.stream(call, request)) as stream:
                async for _ in stream:
                    pass
            task = await self._opened(call)
        return t.Event(task)

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        """Nothing is sent until the stream is read."""
        return self._frames(call, request)

    async def _frames(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        if not self._decision.opened:
            stream = await self._service.stream(call, request)
        elif (task := await self._opened(call)).status.state in SETTLED:
            yield [t.Frame("", t.Event(task))]
            return
        else:
            stream = await self._service.subscribe(call, t.SubscribeRequest(task.id))
        async with aclosing(stream):
            async for frames in stream:
                await self._note(call, request, frames[0].event)
                yield frames

    async def _opened(self, call: CallContext) -> t.Task:
        return await self._service.get_task(call, t.GetTaskRequest(self._decision.opened))

    async def _note(self, call: CallContext, request: t.SendRequest, event: t.Event) -> None:
        if event.task and not self._decision.opened:
            self._decision.opened, message_id = event.task.id, request.message.message_id
            await self._memory.decide(call.caller.owner, message_id, self._decision, anew=True)


class TurnRecorder:
    """Labels the replies to one message, and adds them to the conversation before they are seen."""

    def __init__(
        self,
        memory: Memory,
        owner: str,
        message: t.Message,
        choice: Choice,
        conversation: Conversation,
        *,
        announce: bool,
    ) -> None:
        self._memory, self._owner, self._choice, self._conversation = (
            memory,
            owner,
            choice,
            conversation,
        )
        self._asked, self._context_id = carried(message, ""), message.context_id
        self._is_answer = bool(message.task_id)
        self._announces = announce and not self._is_answer and choice.agent != choice.previous

    async def reply(self, event: t.Event) -> t.Event:
        """Record and label the reply to a send, or the first event of a stream."""
        choice = self._choice
        if task := event.task:
            await asyncio.gather(self._keep_task(task), self._keep_choice(task))
            return t.Event(labelled(self._announced(task), choice.agent, choice))
        if message := event.message:
            # Some agents give a bare reply no context, and the conversation needs one.
            context_id = message.context_id or self._context_id or t.new_id()
            message = replace(message, context_id=context_id)
            await self._keep(context_id, self._asked.message_id, message)
            if self._announces:
                message = replace(message, parts=[self._notice(), *message.parts])
            return t.Event(message=labelled(message, choice.agent, choice))
        return event

    async def relay(self, stream: t.Stream) -> t.Stream:
        """Its first batch is empty, and comes once the turn is stored."""
        async with aclosing(stream):
            (position, first), *rest = await anext(stream)
            opening = t.Frame(position, await self.reply(first))
            yield []
            task = apply(None, first) if first.task and not settles(first) else None
            room = LONGEST_TRANSCRIPT
            frames, head = rest, [opening]
            while True:
                for _, event in frames:
                    room -= _size(event)
                    # A large result is not held here; the next turn asks the agent for it.
                    task = apply(task, event) if task and room > 0 else None
                    if task and settles(event):
                        await self._keep_task(task)
                yield head + [labelled_frame(f, self._choice.agent, self._choice) for f in frames]
                if (batch := await anext(stream, None)) is None:
                    return
                frames, head = batch, []

    async def _keep_choice(self, task: t.Task) -> None:
        if not self._is_answer:
            with suppress(Retryable):
                await self._memory.keep_choice(self._owner, task.id, self._choice)

    async def _keep_task(self, task: t.Task) -> None:
        await self._keep(task.context_id, task.id, task)

    async def _keep(self, context_id: str, turn_id: str, reply: t.Task | t.Message) -> None:
        agent, skill = self._choice.agent, self._choice.skill

        def add(conversation: Conversation) -> None:
            conversation.question = conversation.incomplete = None
            conversation.turns = conversation.turns or list(self._conversation.turns)
            if isinstance(reply, t.Message):
                state, said = t.TaskState.COMPLETED, [self._asked, carried(reply, agent)]
            else:
                known = [m for turn in conversation.turns if turn.id == turn_id for m in turn.said]
                state, said = reply.status.state, said_in(reply, agent, [*known, self._asked])
            put_turn(conversation, Turn(turn_id, agent, skill, state, said))

        # If the agent changed the context, its caller may go on with either.
        for each in {context_id, self._context_id} - {""}:
            with suppress(Retryable):  # The work is done: its result matters more than this note.
                await self._memory.change(self._owner, each, add)

    def _announced(self, task: t.Task) -> t.Task:
        """The notice goes in the status, so that the result stays the agent's own."""
        if not self._announces:
            return task
        words = task.status.message
        if words is None and not task.artifacts and task.history:
            words = task.history[-1] if task.history[-1].role is t.Role.AGENT else None
        words = words or t.Message(t.new_id(), t.Role.AGENT, [], task.context_id, task.id)
        words = replace(words, parts=[self._notice(), *words.parts])
        return replace(task, status=replace(task.status, message=words))

    def _notice(self) -> t.Part:
        return t.Part(text=f"Handing over to {self._choice.agent}.\n")


def _size(event: t.Event) -> int:
    if event.artifact_update is None:
        return 0
    parts = event.artifact_update.artifact.parts
    return sum(len(part.text or part.bytes or dumps(part)) for part in parts)
