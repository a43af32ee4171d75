"""Stands in for a model's endpoint."""

import asyncio
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError

_USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}


class FakeModel:
    """Serves scripted replies over OpenAI's chat completions API, on a free loopback port.

        async with FakeModel({"tool": "weather", "arguments": {"city": "Oslo"}}, "Rain.") as model:
            ...  # Give `model.url` to the agent, or to any library that speaks that API.

    Args:
        *replies: One reply for each request, in order. It is text, or a call of a tool in the form
            above. A request for which none is left is refused. Each counts as 20 tokens.

    Attributes:
        url: The endpoint's base URL, once the block is entered.
        requests: The JSON body of each request so far.
    """

    def __init__(self, *replies: str | Mapping[str, Any]) -> None:
        self.url = ""
        self.requests: list[dict[str, Any]] = []
        self._messages = [_message(number, each) for number, each in enumerate(replies)]

    async def __aenter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        app = Router([Route("/v1/chat/completions", self._complete, methods=["POST"])])
        self._server = _Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        self._serving = asyncio.create_task(self._server.serve([listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.should_exit = True
        await self._serving

    async def _complete(self, request: Request) -> Response:
        self.requests.append(body := await request.json())
        if not self._messages:
            problem = f"The fake model has no reply left for request {len(self.requests)}"
            return JSONResponse({"error": {"message": problem}}, 400)
        message = self._messages.pop(0)
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        reply = {"id": "fake", "created": 1, "model": body.get("model", ""), "usage": _USAGE}
        if not body.get("stream"):
            choices = [{**choice, "message": message}]
            return JSONResponse({**reply, "object": "chat.completion", "choices": choices})
        reply |= {"object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
        events = b"data: %b\n\ndata: [DONE]\n\n" % dumps(reply)
        return Response(events, media_type="text/event-stream")


def _message(number: int, reply: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(reply, str):
        return {"role": "assistant", "content": reply}
    if not (isinstance(reply, Mapping) and "tool" in reply):
        raise UsageError(
            f"The fake model's reply {number + 1} is neither text nor a call with a `tool`; "
            "give an answer in JSON as text, with json.dumps"
        )
    function = {"name": reply["tool"], "arguments": dumps(reply.get("arguments", {})).decode()}
    call = {"index": 0, "id": f"call-{number}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the test runner."""
        yield
