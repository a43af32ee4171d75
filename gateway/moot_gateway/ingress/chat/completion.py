"""Runs one chat request as A2A operations, under the same tokens, policy and limits."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any, Protocol

from msgspec.structs import replace

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import digest
from moot.protocol.consent import awaits_consent
from moot.protocol.errors import A2AError, InvalidAgentResponse, Retryable, UnsupportedOperation
from moot.protocol.extensions import BUDGET, QUESTION
from moot.protocol.lifecycle import ENDED, SETTLED, WAITING, apply, is_held, pause_of, question_of
from moot.runtime.budget import Usage, ran_out
from moot.server.agent_service import worth_waiting
from moot.server.service import CallContext, Pipeline
from moot.store.database import Database
from moot_gateway.ingress.chat.attempts import Attempt, Attempts, Pulse
from moot_gateway.ingress.chat.conversations import Conversation, Position
from moot_gateway.ingress.chat.reply_text import ReplyText, as_text, mark
from moot_gateway.ingress.chat.request import ChatRequest


class HistoryCarrier(Protocol):
    """Gives an agent the turns that its context lacks. The router's `OutsideHistory` is one."""

    async def add(
        self,
        call: CallContext,
        request: t.SendRequest,
        instructions: str,
        history: list[t.Message],
        *,
        is_new_context: bool,
    ) -> t.SendRequest: ...


class TaskFailed(A2AError):
    """The task ended without a result. Clients would run it again after a status of 500."""

    reason, http_status = "TASK_FAILED", 422


class Completion:
    """One reply. Its `tokens` and `finish_reason` are known once `pieces` has ended."""

    def __init__(
        self,
        call: CallContext,
        request: ChatRequest,
        *,
        pipeline: Pipeline,
        carrier: HistoryCarrier,
        database: Database,
        pulse: Pulse,
    ) -> None:
        self._call, self._request = call, request
        self._pipeline, self._carrier = pipeline, carrier
        caller, settings = call.caller, pipeline.settings
        self._conversation = Conversation(database, settings, caller, request)
        self._content = digest([self._conversation.key, request.instructions, request.max_tokens])
        self._attempts = Attempts(
            database, caller.user, caller.owner, self._content, call.headers, pulse
        )
        self.id, self.tokens, self.finish_reason = "", 0, "stop"

    async def pieces(self) -> AsyncGenerator[str, None]:
        """Yield the reply's text. The first piece comes once the agent has taken the message.

        Raises:
            A2AError: The message was refused, or its task ended without a result.
        """
        attempt = await self._attempts.repeated() or await self._begin()
        attempt.began, attempt.ended, attempt.is_cut = time.time(), 0, True
        try:
            async with aclosing(self._reply(attempt)) as pieces:
                async for piece in pieces:
                    yield piece
            attempt.is_cut = False
        except A2AError as error:
            attempt.is_cut = isinstance(error, Retryable)
            raise
        finally:
            attempt.ended = time.time()
            with suppress(Retryable):
                await self._attempts.save(attempt)

    async def _begin(self) -> Attempt:
        start = await self._conversation.claim()
        # An answer that is sent again has the same id, so the task can tell that it has it.
        answer = [start.task_id, start.question, self._conversation.key]
        message_id = digest(answer) if start.task_id else t.new_id()
        return await self._attempts.begin(
            Attempt(self._content, message_id, start, began=time.time())
        )

    async def _reply(self, attempt: Attempt) -> AsyncGenerator[str, None]:
        start, text = attempt.start, ReplyText(attempt.start.shown)
        stream, is_passed_on = await self._open(attempt)
        async with aclosing(stream):
            (_, first), *frames = await anext(stream)
            if message := first.message:
                self.id = message.message_id
                yield text.paragraph(as_text(message.parts))
                context_id = message.context_id or start.context_id
                end = Position(context_id, self._agent(message), start.is_branch)
                await self._conversation.add_reply(text.text, end)
                return
            if first.task is None:
                raise InvalidAgentResponse("The agent's stream did not begin with a task")
            task = apply(None, first)
            self.id = task.id
            if is_passed_on:
                attempt.task_id = task.id
                await self._attempts.save(replace(attempt, is_cut=False))
                yield ""
            else:
                yield text.note("Your message was not passed on. This is how the task stands.")
            # A client that does not stream need not see text that is later withdrawn.
            piece = text.advance(task) if self._request.stream else ""
            while True:
                for _, event in frames:
                    task = apply(task, event)
                    if self._request.stream and event.artifact_update:
                        piece += text.advance(task, event.artifact_update)
                yield piece
                if (batch := await _next_frames(stream, task)) is None:
                    break
                frames, piece = batch, ""
        yield text.finish(task)
        yield self._closing_note(task, text, is_passed_on)
        self.tokens = max(Usage.reported(task.metadata).tokens - start.tokens, 0)
        await self._conversation.add_reply(text.text, self._position(start, task, text))

    async def _open(self, attempt: Attempt) -> tuple[t.Stream, bool]:
        """Return the stream of the reply's task, and whether that task has the user's message."""
        start, request = attempt.start, self._request
        if attempt.task_id:
            return await self._follow(await self._get(attempt.task_id)), True
        message = t.Message(
            attempt.message_id, t.Role.USER, request.turns[-1].parts, start.context_id
        )
        if start.task_id:
            task = await self._get(start.task_id)
            if not start.question or _question(task) != start.question:
                has_it = any(each.message_id == message.message_id for each in task.history)
                return await self._follow(task), has_it
            message.task_id = task.id
            message.metadata = {QUESTION: {"id": start.question_id}} if start.question_id else {}
            send = t.SendRequest(message)
            if awaits_consent(task):
                with suppress(UnsupportedOperation):  # It has just gone on by itself.
                    return await self._pipeline.invoke(self._call, op.STREAM, send), True
                return await self._follow(await self._get(task.id)), False
        else:
            budget = {BUDGET: {"tokens": request.max_tokens}} if request.max_tokens else {}
            send = await self._with_history(t.SendRequest(message, metadata=budget), start)
        return await self._pipeline.invoke(self._call, op.STREAM, send), True

    async def _get(self, task_id: str) -> t.Task:
        task: t.Task = await self._pipeline.invoke(
            self._call, op.GET_TASK, t.GetTaskRequest(task_id)
        )
        return task

    async def _follow(self, task: t.Task) -> t.Stream:
        if task.status.state in SETTLED:
            return t.stream_of(t.Event(task))
        try:
            stream: t.Stream = await self._pipeline.invoke(
                self._call, op.SUBSCRIBE, t.SubscribeRequest(task.id)
            )
        except UnsupportedOperation:  # It has just ended.
            return t.stream_of(t.Event(await self._get(task.id)))
        return stream

    async def _with_history(self, send: t.SendRequest, start: Position) -> t.SendRequest:
        """Add what the context lacks as history, so that the message stays the user's own text."""
        instructions = self._request.instructions
        if not (instructions or start.is_branch):
            return send
        history = await self._conversation.history()
        return await self._carrier.add(
            self._call, send, instructions, history, is_new_context=not start.agent
        )

    def _closing_note(self, task: t.Task, text: ReplyText, is_passed_on: bool) -> str:
        state = task.status.state
        if state is t.TaskState.COMPLETED:
            return ""
        if state in WAITING:
            return "" if text.text else text.note("The agent waits for your next message.")
        if state in ENDED:
            reason = task.status.message.text if task.status.message else "no reason was given"
            if self._request.max_tokens and ran_out(task.metadata):
                self.finish_reason = "length"
                return text.note(f"The task was stopped: {reason}")
            failure = f"The task {task.id} ended as {state.label}: {reason}"
            if is_passed_on:
                raise TaskFailed(failure)
            # A client drops an error from its chat, so each later message would end up here too.
            return text.note(failure)
        return text.note(
            f"The task {task.id} {_pause(task)}. Your next message here only shows how it stands, "
            "so start a new chat for anything else."
        )

    def _position(self, start: Position, task: t.Task, text: ReplyText) -> Position:
        context_id = task.context_id or start.context_id
        end = Position(context_id, self._agent(task), start.is_branch, text.has_note)
        if task.status.state in ENDED:
            return end
        return replace(
            end,
            task_id=task.id,
            question=_question(task),
            question_id=question_of(task).get("id", ""),
            shown=[mark(each) for each in task.artifacts],
            tokens=start.tokens + self.tokens,
        )

    def _agent(self, reply: t.Task | t.Message) -> str:
        return self._call.agent or str(reply.metadata.get("agent", self._call.reached))


async def _next_frames(stream: t.Stream, task: t.Task) -> list[t.Frame] | None:
    """Return the next batch, or None if it is no use to wait for one."""
    if task.status.state in SETTLED:
        return None
    if not is_held(task):
        with suppress(TimeoutError, Retryable):
            async with asyncio.timeout(worth_waiting(task, datetime.now(UTC))):
                return await anext(stream, None)
    return None


def _question(task: t.Task) -> str:
    """Return a hash of the question that a task asks. Other vendors give theirs no id."""
    if task.status.state not in WAITING:
        return ""
    asked = task.status.message
    return digest(question_of(task).get("id") or (asked and [asked.message_id, asked.text]))


def _pause(task: t.Task) -> str:
    waiting: dict[str, Any] | None = pause_of(task.metadata).get("waiting")
    if is_held(task):
        return "is held until an operator resumes it"
    if waiting is None:
        return "has not finished"
    if waiting.get("kind") == "approval":
        return "is waiting for someone's approval"
    return "is waiting, and will go on by itself"
