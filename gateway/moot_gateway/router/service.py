"""Serves the agent at the gateway's own card, which passes each message to the agent that fits.

It has no tasks of its own. The choice for a messageId is committed before the message is sent on,
so a retry reaches the same agent, whatever has joined the mesh since.
"""

import asyncio
import copy
from contextlib import aclosing, suppress
from importlib.metadata import version
from typing import NamedTuple

from msgspec.structs import replace

from moot.files.service import Files
from moot.mesh.registry_client import Query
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
    UnsupportedOperation,
)
from moot.protocol.extensions import DEDUPE, QUESTION, RESUME, ROUTE
from moot.protocol.lifecycle import ENDED, WAITING, question_named
from moot.server.checks import check_capabilities
from moot.server.service import CallContext, Service
from moot.settings import Settings
from moot.store.database import Database
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search
from moot_gateway.router import missing
from moot_gateway.router.choice import Chooser, RouterConfig
from moot_gateway.router.memory import (
    Candidate,
    Choice,
    Clarification,
    Conversation,
    Decision,
    Incomplete,
    Memory,
    Turn,
    put_turn,
    said_in,
)
from moot_gateway.router.turn import (
    Deduplicator,
    TurnRecorder,
    labelled,
    labelled_frame,
    with_transcript,
)

_MODES = ["text/plain", "application/json", "*/*"]
_OWN_SKILL = "route"
_REFRESH_TIMEOUT = 2  # seconds that a turn waits to learn how earlier ones ended
_MOST_REFRESHED = 5
_LARGEST_PENDING = 1024 * 1024  # a message that waits for its caller to pick an agent


class _Routed(NamedTuple):
    """A message that is ready to be sent on: to whom, in what form, and what records the reply."""

    service: Service | Deduplicator
    request: t.SendRequest
    recorder: TurnRecorder
    decision: Decision


class Router:
    """Implements `Service` for the requests that name no agent."""

    def __init__(
        self,
        config: RouterConfig,
        *,
        settings: Settings,
        guard: Guard,
        registry: Registry,
        search: Search,
        forwarders: ForwarderFactory,
        database: Database,
        files: Files,
    ) -> None:
        self._settings, self._guard, self._registry = settings, guard, registry
        self._search, self._forwarders = search, forwarders
        self._config, self._files = config, files
        self._chooser = Chooser(config, settings, guard, registry, search)
        self._memory = Memory(database, settings)
        self._cards = {dedupes: _card(dedupes=dedupes) for dedupes in (False, True)}
        self._repeating = {each.name for each in registry.agents.values() if _repeats(each)}
        registry.watchers.append(self._watch)

    @property
    def card(self) -> Card:
        """It promises that a send is safe to repeat only while every agent does."""
        return self._cards[not self._repeating]

    async def _watch(self, agent: RegisteredAgent) -> None:
        (self._repeating.add if _repeats(agent) else self._repeating.discard)(agent.name)

    async def send(self, call: CallContext, request: t.SendRequest) -> t.Event:
        routed = await self._route(call, request)
        if isinstance(routed, t.Message):
            return t.Event(message=routed)
        try:
            event = await routed.service.send(call, routed.request)
        except InvalidParams as error:
            return t.Event(message=await self._refused(call, routed, error))
        return await routed.recorder.reply(event)

    async def stream(self, call: CallContext, request: t.SendRequest) -> t.Stream:
        routed = await self._route(call, request)
        if isinstance(routed, t.Message):
            return t.stream_of(t.Event(message=routed))
        try:
            stream = routed.recorder.relay(await routed.service.stream(call, routed.request))
            await anext(stream)
        except InvalidParams as error:
            return t.stream_of(t.Event(message=await self._refused(call, routed, error)))
        return stream

    async def _refused(self, call: CallContext, routed: _Routed, error: InvalidParams) -> t.Message:
        """Ask for the inputs that a refused message lacks, or else raise the refusal."""
        message, choice = routed.request.message, routed.decision.choice
        agent = self._registry.agents.get(choice.agent)
        visible = agent and self._search.visible(call.caller, agent)
        # A caller that names the skill knows its inputs, and a program needs to see the error.
        if visible and not message.task_id and choice.reason != "named-skill":
            answered = routed.decision.request is not None
            pending = missing.from_refusal(visible.card, choice, message, error, answered=answered)
            if (
                pending
                and self._guard.allows(call.caller, choice.agent, pending.choice.skill)
                and len(dumps(pending)) <= _LARGEST_PENDING
            ):
                return await self._ask_for(call.caller, message.context_id, pending)
        # The caller named no agent, so a complaint about its input must say whose that is.
        skill = message.metadata.get("skill")
        chosen = f"{call.reached}'s skill {skill}" if skill else call.reached
        raise InvalidParams(f"{error} (sent to {chosen})", field=error.field) from None

    async def _ask_for(
        self, caller: Caller, context_id: str, pending: Incomplete | None
    ) -> t.Message:
        """Store the request that waits for its inputs, and ask for them. None drops the request."""
        context_id = context_id or t.new_id()

        def keep(conversation: Conversation) -> None:
            conversation.question, conversation.incomplete = None, pending

        if pending:
            await self._files.held(pending.request, caller.user)
        await self._memory.change(caller.owner, context_id, keep)
        if pending:
            return missing.question(pending, context_id)
        words = [t.Part(text="The request was dropped.")]
        return labelled(t.Message(t.new_id(), t.Role.AGENT, words, context_id), "router", None)

    async def _choose(
        self, call: CallContext, message: t.Message, conversation: Conversation
    ) -> Decision | list[Candidate] | t.Message:
        """Take a message as the inputs that the router asked for, or else as a new request."""
        pending, named = conversation.incomplete, question_named(message)
        caller, context_id = call.caller, message.context_id
        if pending and pending.id == missing.question_after(message):
            return missing.question(pending, context_id)
        if pending and (named == pending.id if named else not message.metadata.get("skill")):
            if missing.gives_up(message):
                return await self._ask_for(caller, context_id, None)
            if other := await self._other_request(call, message, pending):
                return other
            pending = missing.with_answer(pending, message)
            if len(dumps(pending)) > _LARGEST_PENDING:
                raise invalid("message.parts", "they are too large to keep; name the skill")
            if pending.problem or missing.lacks(pending):
                return await self._ask_for(caller, context_id, pending)
            return Decision(pending.choice, request=missing.completed(pending))
        if named and not (conversation.turns and conversation.turns[-1].state in WAITING):
            raise UnsupportedOperation("That answers a question that is no longer open")
        return await self._chooser.choose(call.caller, message, conversation)

    async def _other_request(
        self, call: CallContext, message: t.Message, pending: Incomplete
    ) -> Decision | None:
        """A sentence that clearly fits another agent changes the subject. A value does not."""
        if message.data is None and len(message.text.split(maxsplit=3)) > 3:
            with suppress(UnsupportedOperation):
                found = await self._chooser.choose(call.caller, message, Conversation())
                if isinstance(found, Decision) and found.choice.reason == "match":
                    return found if found.choice.agent != pending.choice.agent else None
        return None

    async def _route(self, call: CallContext, request: t.SendRequest) -> _Routed | t.Message:
        """Return the message made ready for its agent, or the router's own question."""
        message, owner = request.message, call.caller.owner
        if self._names_own_skill(call, message):
            others = {key: value for key, value in message.metadata.items() if key != "skill"}
            message = replace(message, metadata=others)
        if message.task_id:
            name = await self._agent_of(call, message.task_id)
            first = await self._memory.choice(owner, name, message.task_id)
            decision = Decision(Choice(name, "answer", first.skill if first else "", previous=name))
            return self._prepare(call, replace(request, message=message), decision, Conversation())
        conversation = await self._refreshed_conversation(call, message.context_id)
        decided = await self._decide(call, message, conversation)
        if isinstance(decided, list):
            return await self._ask(call.caller, message, decided)
        if isinstance(decided, t.Message):
            return decided
        if decided.request:
            earlier = await self._files.held(decided.request, call.caller.user)
            decided = replace(decided, request=earlier)
        return self._prepare(call, replace(request, message=message), decided, conversation)

    def _names_own_skill(self, call: CallContext, message: t.Message) -> bool:
        """A client may name the one skill on the router's card, which asks for nothing."""
        return message.metadata.get("skill") == _OWN_SKILL and not any(
            self._search.listed(call.caller, Query(skill=_OWN_SKILL), failing=True)
        )

    async def _decide(
        self, call: CallContext, message: t.Message, conversation: Conversation
    ) -> Decision | list[Candidate] | t.Message:
        owner, content = call.caller.owner, digest(replace(message, extensions=[]))
        while True:
            known = await self._memory.decision(owner, message.message_id)
            agent = known and self._registry.agents.get(known.choice.agent)
            if known and agent and known.content == content:
                return known
            if agent and agent.card.extension(DEDUPE):
                problem = "it was used before, for a message with other content"
                raise invalid("message.messageId", problem)
            decision = await self._choose(call, message, conversation)
            if not isinstance(decision, Decision):
                return decision
            decision.content = content
            if await self._memory.decide(owner, message.message_id, decision, anew=bool(known)):
                return decision

    def _prepare(
        self,
        call: CallContext,
        request: t.SendRequest,
        decision: Decision,
        conversation: Conversation,
    ) -> _Routed:
        choice, message = decision.choice, request.message
        agent = self._registry.agents.get(choice.agent)
        if not (agent and self._guard.allows(call.caller, agent.name, choice.skill)):
            raise Forbidden(f"The agent for this message is no longer open to {call.caller}")
        call.reached = agent.name
        if earlier := decision.request:
            message = replace(earlier, message_id=message.message_id, context_id=message.context_id)
        message = replace(message, task_id=message.task_id or decision.task_id)
        if choice.skill and not message.task_id:
            message = replace(message, metadata={**message.metadata, "skill": choice.skill})
        request = replace(request, message=message)
        # Another vendor learns what was said to others only if the operator allows it.
        if not message.task_id and (not agent.is_external or agent.name in self._config.share_with):
            request = with_transcript(request, agent, conversation, self._settings.max_history)
        service = self._forwarders.for_agent(agent)
        check_capabilities(call, op.SEND, request, service.card)
        recorder = TurnRecorder(
            self._memory,
            call.caller.owner,
            message,
            choice,
            conversation,
            announce=self._config.announce,
        )
        if agent.is_external and decision.content and not agent.card.extension(DEDUPE):
            once = Deduplicator(service, self._memory, decision)
            return _Routed(once, request, recorder, decision)
        return _Routed(service, request, recorder, decision)

    async def _ask(self, caller: Caller, message: t.Message, options: list[Candidate]) -> t.Message:
        context_id, text = message.context_id or t.new_id(), self._chooser.wording(options)
        if len(dumps(message)) > _LARGEST_PENDING:
            text = text.rpartition("\n")[0] + "\nSend it to one of them, or say what you need."
        else:
            await self._files.held(message, caller.user)
            question = Clarification(message, options)
            await self._memory.change(
                caller.owner,
                context_id,
                lambda conversation: setattr(conversation, "question", question),
            )
        choice = Choice("", "unmatched", runners_up=options, method=self._search.method)
        reply = t.Message(t.new_id(), t.Role.AGENT, [t.Part(text=text)], context_id)
        return labelled(reply, "router", choice)

    async def _refreshed_conversation(self, call: CallContext, context_id: str) -> Conversation:
        """A task goes on when its caller stops watching, and can be answered past the router."""
        owner = call.caller.owner
        conversation = await self._memory.conversation(owner, context_id)
        stale = [turn for turn in conversation.turns if turn.state not in ENDED][-_MOST_REFRESHED:]
        looked = await asyncio.gather(
            *(self._refresh_turn(copy.copy(call), turn) for turn in stale)
        )
        if changed := [new for old, new in zip(stale, looked, strict=True) if new != old]:

            def update(conversation: Conversation) -> None:
                for turn in changed:
                    put_turn(conversation, turn)

            update(conversation)
            await self._memory.change(owner, context_id, update)
        return conversation

    async def _refresh_turn(self, call: CallContext, turn: Turn) -> Turn:
        with suppress(A2AError, TimeoutError):
            try:
                async with asyncio.timeout(_REFRESH_TIMEOUT):
                    service = await self._of_task(call, turn.id)
                    task = await service.get_task(call, t.GetTaskRequest(turn.id))
            except TaskNotFound:
                return replace(turn, state=t.TaskState.CANCELED)
            return replace(turn, state=task.status.state, said=said_in(task, turn.agent, turn.said))
        return turn

    async def _agent_of(self, call: CallContext, task_id: str) -> str:
        name = await self._forwarders.task_list.agent_of(call, task_id)
        if not await self._registry.look_up(name) or not self._guard.allows(call.caller, name):
            raise TaskNotFound
        call.reached = name
        return name

    def _service(self, name: str) -> Service:
        if agent := self._registry.agents.get(name):
            return self._forwarders.for_agent(agent)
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
        page = await self._forwarders.task_list.page(call, "", request)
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
        Extension(QUESTION, "A question has an id, and may have the schema of its answer."),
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


def _repeats(agent: RegisteredAgent) -> bool:
    return agent.is_live and agent.card.extension(DEDUPE) is None


async def _following(stream: t.Stream, agent: str, choice: Choice | None) -> t.Stream:
    async with aclosing(stream):
        yield []  # Only a generator that has begun cleans up when it is closed.
        async for frames in stream:
            yield [labelled_frame(frame, agent, choice) for frame in frames]
