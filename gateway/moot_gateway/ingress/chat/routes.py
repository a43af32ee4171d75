"""Serves /v1/models and /v1/chat/completions, with replies and errors in OpenAI's form."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.mesh.registry_client import Query
from moot.protocol.codec import loads
from moot.protocol.errors import A2AError, Forbidden, NotFound, QuotaExceeded, Retryable
from moot.protocol.types import Stream
from moot.protocol.wire.error_mapping import http_headers
from moot.server.bindings.http import http_call, json_response, read_body, require_json
from moot.server.bindings.sse import EventStream, data_event
from moot.server.errors import presentable
from moot.server.service import CallContext, Pipeline
from moot.store.database import Database
from moot_gateway.ingress.chat.attempts import Pulse
from moot_gateway.ingress.chat.completion import Completion, HistoryCarrier
from moot_gateway.ingress.chat.request import ChatRequest, read_request
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search

_BINDING = "CHAT"
_ROUTER = "router"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

_Handler = Callable[[Request, CallContext], Awaitable[Response]]


class ChatApi:
    """Shows the router, and each agent that a caller may use, as a model."""

    def __init__(
        self,
        pipeline: Pipeline,
        registry: Registry,
        search: Search,
        database: Database,
        carrier: HistoryCarrier,
        pulse: Pulse,
    ) -> None:
        self._pipeline, self._registry = pipeline, registry
        self._search, self._database, self._carrier = search, database, carrier
        self._pulse = pulse

    def routes(self) -> list[Route]:
        return [
            Route("/v1/models", self._admitted(self._list)),
            Route("/v1/models/{model}", self._admitted(self._show)),
            Route("/v1/chat/completions", self._admitted(self._complete), methods=["POST"]),
        ]

    def _admitted(self, handler: _Handler) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            call = http_call(request, _BINDING)
            call.headers = {k: v for k, v in call.headers.items() if k != "last-event-id"}
            try:
                await self._pipeline.admit(call)
                return await handler(request, call)
            except Exception as caught:
                error = presentable(caught)
                # OpenAI's packages would otherwise retry every 429 and 500.
                retry = {"x-should-retry": "true" if isinstance(error, Retryable) else "false"}
                return json_response(_error(error), error.http_status, http_headers(error) | retry)

        return endpoint

    def _models(self, call: CallContext) -> dict[str, dict[str, Any]]:
        names = [_ROUTER, *(agent.name for agent in self._search.listed(call.caller, Query()))]
        return {n: {"id": n, "object": "model", "created": 0, "owned_by": "moot"} for n in names}

    async def _list(self, request: Request, call: CallContext) -> Response:
        return json_response({"object": "list", "data": list(self._models(call).values())})

    async def _show(self, request: Request, call: CallContext) -> Response:
        name = request.path_params["model"]
        if model := self._models(call).get(name):
            return json_response(model)
        raise _unknown_model(name)

    async def _complete(self, request: Request, call: CallContext) -> Response:
        settings = self._pipeline.settings
        require_json(call)
        asked = read_request(
            loads(await read_body(request, settings.max_body), settings.max_nesting)
        )
        agent = self._registry.named(asked.model)
        call.agent = "" if asked.model == _ROUTER and agent is None else asked.model
        completion = Completion(
            call,
            asked,
            pipeline=self._pipeline,
            carrier=self._carrier,
            database=self._database,
            pulse=self._pulse,
        )
        pieces = completion.pieces()
        try:
            first = await anext(pieces)
        except (NotFound, Forbidden):
            # An agent that is hidden from the caller looks like one that does not exist.
            if call.agent and not (agent and self._search.visible(call.caller, agent)):
                raise _unknown_model(asked.model) from None
            raise
        if asked.stream:
            # The response closes `pieces` however it ends, but sends chunks in place of events.
            response = EventStream(cast(Stream, pieces), str, data_event, settings, {})
            response.body_iterator = _chunks(completion, asked, first, pieces)
            return response
        if (rest := await _while_connected(request, pieces)) is None:
            return Response(status_code=499)
        message = {"role": "assistant", "content": first + rest, "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
        head = _head(completion, asked, "chat.completion")
        return json_response({**head, "choices": [choice], "usage": _usage(completion)})


async def _while_connected(request: Request, pieces: AsyncGenerator[str, None]) -> str | None:
    """Return the whole text, or None if the client goes away first. The task goes on."""

    async def whole() -> str:
        return "".join([piece async for piece in pieces])

    async with aclosing(pieces):
        reading, leaving = asyncio.create_task(whole()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([reading, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            reading.cancel()
            await asyncio.wait([reading, leaving])
    return None if reading.cancelled() else reading.result()


async def _chunks(
    completion: Completion, asked: ChatRequest, first: str, pieces: AsyncIterator[str]
) -> AsyncIterator[bytes]:
    head = _head(completion, asked, "chat.completion.chunk")

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return data_event({**head, "choices": [choice]})

    yield chunk({"role": "assistant", "content": first})
    try:
        async for piece in pieces:
            if piece:
                yield chunk({"content": piece})
    except Exception as error:
        yield data_event(_error(presentable(error)))
        return
    yield chunk({}, completion.finish_reason)
    if asked.include_usage:
        yield data_event({**head, "choices": [], "usage": _usage(completion)})
    yield b"data: [DONE]\n\n"


def _head(completion: Completion, asked: ChatRequest, kind: str) -> dict[str, Any]:
    created = int(time.time())
    return {"id": completion.id, "object": kind, "created": created, "model": asked.model}


def _usage(completion: Completion) -> dict[str, int]:
    """Agents charge one number of tokens, for both what they read and what they write."""
    tokens = completion.tokens
    return {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens}


def _unknown_model(name: str) -> NotFound:
    problem = f"The model {name[:100]!r} does not exist, or you may not use it; see /v1/models"
    return NotFound(problem, field="model")


def _error(error: A2AError) -> dict[str, Any]:
    status, code = error.http_status, error.reason.lower()
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    if isinstance(error, QuotaExceeded):
        kind = code = "insufficient_quota"
    elif isinstance(error, NotFound) and error.field == "model":
        code = "model_not_found"
    described = {"message": str(error), "type": kind, "param": error.field or None, "code": code}
    return {"error": described}
