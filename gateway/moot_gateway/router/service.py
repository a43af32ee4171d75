"""The agent at the gateway's own card: it passes each message to the one agent that fits it.

It has no tasks of its own. The choice for a messageId is committed before the message is sent on,
so a retry reaches the same agent, whatever has joined the mesh since.
"""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from importlib.metadata import version
from typing import NamedTuple

from msgspec.structs import replace

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import Capabilities, Card, Extension, Skill
from moot.protocol.codec import digest, dumps, invalid
from moot.protocol.errors import (
    A2AError,
    ExtendedCardNotConfigured,
    Forbidden,
    InvalidParams,
    PushNotSupported,
    TaskNotFound,
)
from moot.protocol.extensions import DEDUPE, RESUME, ROUTE
from moot.protocol.lifecycle import ENDED
from moot.server.checks import check_capabilities
from moot.server.service import CallContext, Service
from moot_gateway.proxy.forwarder import forwarder
from moot_gateway.proxy.task_list import list_tasks
from moot_gateway.registry.registry import RegisteredAgent
from moot_gateway.registry.search import Query
from moot_gateway.router.choice import Chooser, Config
from moot_gateway.router.memory import (
    Candidate,
    Choice,
    Clarification,
    Conversation,
    Decision,
    Memory,
    Turn,
    put_turn,
    said_in,
)
from moot_gateway.router.turn import Once, Passage, labelled, labelled_frame, with_past
from moot_gateway.state import Gateway

_MODES = ["text/plain", "application/json", "*/*"]
_OWN_SKILL = "route"
_CATCHING_UP = 2  # seconds that a turn waits to learn how earlier ones ended
_MOST_CAUGHT_UP = 5
_LARGEST_HELD = 1024 * 1024  # a message that waits for its caller to pick an agent


class _Leg(NamedTuple):
    service: Service | Once
    request: t.SendRequest
    passage: Passage


class Router:
    def __init__(self, gateway: Gateway, config: Config) -> None:
        self._gateway, self._config = gateway, config
        self._chooser = Chooser(gateway, config)
        self._memory = Memory(gateway.database, gateway.settings)
        self._cards = {dedupes: _card(dedupes=dedupes) for dedupes in (False, True)}
        self._repeating = {e.name for e in gateway.registry.entries.values() if _repeats(e)}
        gateway.registry.watchers.append(self._watch)

    @property
    def card(self) -> Card:
        """It promises that a send is safe to repeat only while every agent does."""
        return self._cards[not self._repeating]

    async def _watch(self, entry: RegisteredAgent) -> None:
        (self._repeating.add if _repeats(entry) else self._repeating.discard)(entry.name)

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        leg = await self._route(call, request)
        if isinstance(leg, t.Message):
            return t.Event(message=leg)
        with _naming(call, leg.request):
            event = await leg.service.send(call, leg.request)
        return await leg.passage.reply(event)

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        leg = await self._route(call, request)
        if isinstance(leg, t.Message):
            return _only(leg)
        with _naming(call, leg.request):
            stream = leg.passage.relay(await leg.service.stream(call, leg.request))
        await anext(stream)
        return stream

    async def _route(self, call: CallContext, request: t.SendRequest) -> _Leg | t.Message:
        """Where the message goes; or the router's own question."""
        message, owner = request.message, call.caller.owner
        if self._names_own_skill(call, message):
            others = {key: value for key, value in message.metadata.items() if key != "skill"}
            message = replace(message, metadata=others)
        if message.task_id:
            name = await self._agent_of(call, message.task_id)
            first = await self._memory.choice(owner, name, message.task_id)
            decision = Decision(Choice(name, "answer", first.skill if first else "", previous=name))
            return self._leg(call, replace(request, message=message), decision, Conversation())
        talk = await self._caught_up(call, message.context_id)
        decided = await self._decide(call, message, talk)
        if isinstance(decided, list):
            return await self._ask(owner, message, decided)
        return self._leg(call, replace(request, message=message), decided, talk)

    def _names_own_skill(self, call: CallContext, message: t.Message) -> bool:
        """A client may name the one skill on the router's card, which asks for nothing."""
        return message.metadata.get("skill") == _OWN_SKILL and not any(
            self._gateway.search.listed(call.caller, Query(skill=_OWN_SKILL), failing=True)
        )

    async def _decide(
        self, call: CallContext, message: t.Message, talk: Conversation
    ) -> Decision | list[Candidate]:
        owner, content = call.caller.owner, digest(replace(message, extensions=[]))
        while True:
            known = await self._memory.decision(owner, message.message_id)
            entry = known and self._gateway.registry.entries.get(known.choice.agent)
            if known and entry and known.content == content:
                return known
            if entry and entry.card.extension(DEDUPE):
                problem = "it was used before, for a message with other content"
                raise invalid("message.messageId", problem)
            decision = await self._chooser.choose(call.caller, message, talk)
            if isinstance(decision, list):
                return decision
            decision.content = content
            if await self._memory.decide(owner, message.message_id, decision, anew=bool(known)):
                return decision

    def _leg(
        self, call: CallContext, request: t.SendRequest, decision: Decision, talk: Conversation
    ) -> _Leg:
        choice, message = decision.choice, request.message
        entry = self._gateway.registry.entries.get(choice.agent)
        if not (entry and self._gateway.keys.guard.allows(call.caller, entry.name, choice.skill)):
            raise Forbidden(f"The agent {choice.agent} is no longer open to {call.caller}")
        call.reached = entry.name
        if held := decision.request:
            message = replace(held, message_id=message.message_id, context_id=message.context_id)
        message = replace(message, task_id=message.task_id or decision.task_id)
        if choice.skill and not message.task_id:
            message = replace(message, metadata={**message.metadata, "skill": choice.skill})
        request = replace(request, message=message)
        # Another vendor learns what was said to others only if the operator allows it.
        if not message.task_id and (not entry.is_foreign or entry.name in self._config.share_with):
            request = with_past(request, entry, talk, self._gateway.settings.max_history)
        service = forwarder(self._gateway, entry)
        check_capabilities(call, op.SEND, request, service.card)
        passage = Passage(
            self._memory, call.caller.owner, message, choice, talk, announce=self._config.announce
        )
        if entry.is_foreign and decision.content and not entry.card.extension(DEDUPE):
            return _Leg(Once(service, self._memory, decision), request, passage)
        return _Leg(service, request, passage)

    async def _ask(self, owner: str, message: t.Message, options: list[Candidate]) -> t.Message:
        context_id, text = message.context_id or t.new_id(), self._chooser.wording(options)
        if len(dumps(message)) > _LARGEST_HELD:
            text = text.rpartition("\n")[0] + "\nSend it to one of them, or say what you need."
        else:
            question = Clarification(message, options)
            await self._memory.change(
                owner, context_id, lambda talk: setattr(talk, "question", question)
            )
        choice = Choice("", "unmatched", runners_up=options, method=self._gateway.search.method)
        reply = t.Message(t.new_id(), t.Role.AGENT, [t.Part(text=text)], context_id)
        return labelled(reply, "router", choice)

    async def _caught_up(self, call: CallContext, context_id: str) -> Conversation:
        """A task goes on when its caller stops watching, and can be answered past the router."""
        owner = call.caller.owner
        talk = await self._memory.conversation(owner, context_id)
        stale = [turn for turn in talk.turns if turn.state not in ENDED][-_MOST_CAUGHT_UP:]
        looked = await asyncio.gather(*(self._look(copy.copy(call), turn) for turn in stale))
        if changed := [new for old, new in zip(stale, looked, strict=True) if new != old]:

            def update(talk: Conversation) -> None:
                for turn in changed:
                    put_turn(talk, turn)

            update(talk)
            await self._memory.change(owner, context_id, update)
        return talk

    async def _look(self, call: CallContext, turn: Turn) -> Turn:
        with suppress(A2AError, TimeoutError):
            try:
                async with asyncio.timeout(_CATCHING_UP):
                    service = await self._of_task(call, turn.id)
                    task = await service.get_task(call, t.GetTaskRequest(turn.id))
            except TaskNotFound:
                return replace(turn, state=t.TaskState.CANCELED)
            return replace(turn, state=task.status.state, said=said_in(task, turn.agent, turn.said))
        return turn

    async def _agent_of(self, call: CallContext, task_id: str) -> str:
        known = await self._gateway.ledger.owned(call.caller.owner, "", task_id)
        if known is None or known.agent not in self._gateway.registry.entries:
            raise TaskNotFound
        if not self._gateway.keys.guard.allows(call.caller, known.agent):
            raise TaskNotFound
        call.reached = known.agent
        return known.agent

    def _service(self, name: str) -> Service:
        if entry := self._gateway.registry.entries.get(name):
            return forwarder(self._gateway, entry)
        raise TaskNotFound

    async def _of_task(self, call: CallContext, task_id: str) -> Service:
        return self._service(await self._agent_of(call, task_id))

    async def _labelled(self, call: CallContext, name: str, task: t.Task) -> t.Task:
        return labelled(task, name, await self._memory.choice(call.caller.owner, name, task.id))

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task:
        name = await self._agent_of(call, request.id)
        return await self._labelled(call, name, await self._service(name).get_task(call, request))

    async def cancel(self, call: CallContext, request: t.CancelRequest) -> t.Task:
        name = await self._agent_of(call, request.id)
        return await self._labelled(call, name, await self._service(name).cancel(call, request))

    async def list_tasks(self, call: CallContext, request: t.ListTasksRequest) -> t.TaskPage:
        page = await list_tasks(self._gateway, forwarder, call, "", request)
        tasks = (self._labelled(call, task.metadata["agent"], task) for task in page.tasks)
        return replace(page, tasks=list(await asyncio.gather(*tasks)))

    async def subscribe(self, call: CallContext, request: t.SubscribeRequest) -> t.Stream:
        name = await self._agent_of(call, request.id)
        choice = await self._memory.choice(call.caller.owner, name, request.id)
        stream = _following(await self._service(name).subscribe(call, request), name, choice)
        await anext(stream)
        return stream

    async def create_push(self, call: CallContext, request: t.PushConfig) -> t.PushConfig:
        return await (await self._pushing(call, request.task_id)).create_push(call, request)

    async def get_push(self, call: CallContext, request: t.PushConfigRef) -> t.PushConfig:
        return await (await self._pushing(call, request.task_id)).get_push(call, request)

    async def list_push(
        self, call: CallContext, request: t.ListPushConfigsRequest
    ) -> t.PushConfigPage:
        return await (await self._pushing(call, request.task_id)).list_push(call, request)

    async def delete_push(self, call: CallContext, request: t.PushConfigRef) -> t.Empty:
        return await (await self._pushing(call, request.task_id)).delete_push(call, request)

    async def _pushing(self, call: CallContext, task_id: str) -> Service:
        service = await self._of_task(call, task_id)
        if not service.card.capabilities.push_notifications:
            raise PushNotSupported
        return service

    async def extended_card(self, call: CallContext, request: t.ExtendedCardRequest) -> Card:
        raise ExtendedCardNotConfigured


def _card(*, dedupes: bool) -> Card:
    extensions = [
        Extension(RESUME, "A stream can be resumed from an event's position."),
        Extension(ROUTE, "A reply's metadata says which agent answered, and why."),
    ]
    if dedupes:
        extensions.append(Extension(DEDUPE, "A repeated messageId gets the same task."))
    return Card(
        "router",
        "Passes each message to the agent in this mesh that fits it best.",
        version("moot"),
        [],
        Capabilities(True, True, extensions),
        _MODES,
        _MODES,
        [Skill(_OWN_SKILL, "Route", "Say what you need; the right agent answers.", ["router"])],
    )


@contextmanager
def _naming(call: CallContext, request: t.SendRequest) -> Iterator[None]:
    """The caller named no agent, so a complaint about its input must say whose that is."""
    try:
        yield
    except InvalidParams as error:
        skill = request.message.metadata.get("skill")
        chosen = f"{call.reached}'s skill {skill}" if skill else call.reached
        raise InvalidParams(f"{error} (sent to {chosen})", field=error.field) from None


def _repeats(entry: RegisteredAgent) -> bool:
    return entry.is_live and entry.card.extension(DEDUPE) is None


async def _only(message: t.Message) -> t.Stream:
    yield [t.Frame("", t.Event(message=message))]


async def _following(stream: t.Stream, agent: str, choice: Choice | None) -> t.Stream:
    async with aclosing(stream):
        yield []  # Only a generator that has begun cleans up when it is closed.
        async for frames in stream:
            yield [labelled_frame(frame, agent, choice) for frame in frames]
