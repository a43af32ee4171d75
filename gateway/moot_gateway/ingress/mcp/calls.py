"""Runs an MCP host's tool calls as A2A operations, under the same tokens, policy and limits."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any

from mcp import types as mcp
from mcp.server.context import ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from moot.client.reply import Reply
from moot.mesh.registry_client import Query
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import check_depth, convert, invalid
from moot.protocol.errors import InvalidAgentResponse, Retryable, UnsupportedOperation
from moot.protocol.extensions import QUESTION, SCHEMAS
from moot.protocol.lifecycle import SETTLED, apply, is_held
from moot.server.agent_service import worth_waiting
from moot.server.errors import presentable
from moot.server.service import CallContext, Pipeline
from moot.settings import unknown_name
from moot_gateway.ingress.mcp import tools
from moot_gateway.registry.search import Hit, Search

Progress = Callable[[str], Awaitable[None]]

_MOST_SKILLS = 20  # of one agent, so that a search does not fill a model's context


def manager(pipeline: Pipeline, search: Search) -> StreamableHTTPSessionManager:
    """It keeps no session, so any replica can take any request."""
    server = tools.server(_Calls(pipeline, search).call_tool)
    return StreamableHTTPSessionManager(
        server, stateless=True, max_request_body_size=pipeline.settings.max_body
    )


class _Calls:
    def __init__(self, pipeline: Pipeline, search: Search) -> None:
        self._pipeline, self._search = pipeline, search

    async def call_tool(
        self, context: ServerRequestContext[Any], params: mcp.CallToolRequestParams
    ) -> mcp.CallToolResult:
        if params.name not in tools.ARGUMENTS:
            return tools.refusal(unknown_name("tool", params.name[:100], tools.ARGUMENTS))
        assert context.request is not None
        steps = count(1)

        async def progress(text: str) -> None:
            await context.session.report_progress(next(steps), None, text)

        try:
            # Models write null for what they mean to leave out.
            given = {k: v for k, v in (params.arguments or {}).items() if v is not None}
            check_depth(given, self._pipeline.settings.max_nesting)
            asked = convert(given, tools.ARGUMENTS[params.name])
            call = copy.copy(context.request.scope["moot.call"])
            call.headers = {**call.headers, **tools.trace_of(params)}
            return await self._run(call, asked, progress)
        except Exception as error:
            return tools.refusal(str(presentable(error)))

    async def _run(self, call: CallContext, asked: Any, progress: Progress) -> mcp.CallToolResult:
        match asked:
            case tools.FindAgents():
                query = Query(asked.query, tag=asked.tag, limit=asked.limit)
                hits = await self._search.find(call.caller, query)
                return tools.structured({"agents": [_described(hit) for hit in hits]})
            case tools.SendMessage():
                return tools.result(await self._send(call, asked, progress))
            case tools.GetTask():
                return tools.result(await self._get(call, asked, progress))
        task = await self._pipeline.invoke(call, op.CANCEL, t.CancelRequest(asked.task_id))
        return tools.result(_reply(task), canceling=True)

    async def _send(self, call: CallContext, asked: tools.SendMessage, progress: Progress) -> Reply:
        parts = [t.Part(text=asked.text)] if asked.text else []
        parts += [] if asked.data is None else [t.Part(data=asked.data)]
        if not parts:
            raise invalid("text", "give a text, data or both")
        metadata: dict[str, Any] = {"skill": asked.skill} if asked.skill else {}
        metadata |= {QUESTION: {"id": asked.question_id}} if asked.question_id else {}
        message_id = asked.message_id or t.new_id()
        message = t.Message(
            message_id, t.Role.USER, parts, asked.context_id, asked.task_id, metadata
        )
        call.agent = asked.agent
        stream = await self._pipeline.invoke(call, op.STREAM, t.SendRequest(message))
        return _reply(await _follow(stream, asked.wait, progress), asked.agent)

    async def _get(self, call: CallContext, asked: tools.GetTask, progress: Progress) -> Reply:
        request = t.GetTaskRequest(asked.task_id)
        task = await self._pipeline.invoke(call, op.GET_TASK, request)
        if task.status.state in SETTLED or is_held(task) or not asked.wait:
            return _reply(task)
        try:
            stream = await self._pipeline.invoke(call, op.SUBSCRIBE, t.SubscribeRequest(task.id))
        except UnsupportedOperation:  # It has just ended.
            return _reply(await self._pipeline.invoke(call, op.GET_TASK, request))
        return _reply(await _follow(stream, asked.wait, progress, settled_ends=True))


async def _follow(
    stream: t.Stream, wait: float, progress: Progress, *, settled_ends: bool = False
) -> t.Task | t.Message:
    """The task once it settles, or as it stands when it is no use to wait any longer."""
    async with aclosing(stream):
        (_, first), *frames = await anext(stream)
        if first.message is not None:
            return first.message
        if first.task is None:
            raise InvalidAgentResponse("The agent's stream did not begin with a task")
        task = apply(None, first)
        with suppress(TimeoutError, Retryable, StopAsyncIteration):
            async with asyncio.timeout(wait):
                while True:
                    for _, event in frames:
                        task = apply(task, event)
                    for text in _news(frames):
                        await progress(text)
                    if settled_ends and task.status.state in SETTLED:
                        break
                    if is_held(task):
                        break
                    async with asyncio.timeout(worth_waiting(task, datetime.now(UTC))):
                        frames = await anext(stream)
        return task


def _news(frames: list[t.Frame]) -> list[str]:
    """Each progress note, and what was written, as one piece for each batch."""
    notes, written = [], ""
    for _, event in frames:
        if event.artifact_update is not None:
            written += event.artifact_update.artifact.text
        elif (status := event.status) and status.message and status.state not in SETTLED:
            notes.append(status.message.text)
    return [text[:2000] for text in (*notes, written) if text]


def _reply(answer: t.Task | t.Message, agent: str = "") -> Reply:
    return Reply.of(answer, agent or str(answer.metadata.get("agent", "")))


def _described(hit: Hit) -> dict[str, Any]:
    (agent, match), card = hit, hit.agent.card
    schemas = extension.params if (extension := card.extension(SCHEMAS)) else {}
    skills = sorted(card.skills, key=lambda skill: not (match and skill.id == match.skill))
    described: dict[str, Any] = {
        "agent": agent.name,
        "description": card.description,
        "verified": agent.verified,
        "skills": [
            {"id": skill.id, "description": skill.description, "examples": skill.examples[:2]}
            | ({"input_schema": schemas[skill.id]} if skill.id in schemas else {})
            for skill in skills[:_MOST_SKILLS]
        ],
    }
    if match is not None:
        described.update(skill=match.skill, score=match.score, confident=match.confident)
    return described
