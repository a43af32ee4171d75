"""A stand-in for an OpenAI-compatible endpoint, on loopback, in the test's own event loop.

    async with ModelServer(Calls(("add", {"a": 1, "b": 2})), "It is 3.") as server:
        entry = {"model": server.entry()}

Each request takes the next reply of the script. A reply is a text, a dict (said as JSON), one of
the classes below, or a function of the request's body, plain or async, that gives one of those.
Once the script is used up, `otherwise` answers; without it, the request gets HTTP 400.
"""

import asyncio
import inspect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class Says:
    """`cut` drops the connection after that many words; `hold` waits for an event after `held`."""

    text: str = ""
    finish: str = "stop"
    tokens: int | None = 10  # None: report no usage
    cut: int | None = None
    hold: asyncio.Event | None = None
    held: int = 0
    calls: tuple = ()
    fields: dict = field(default_factory=dict)  # further fields of the message, such as reasoning


class Calls(Says):
    """Tool calls, each `(name, arguments)`; arguments given as text are sent as they are."""

    def __init__(self, *calls, **options):
        super().__init__(finish="tool_calls", calls=calls, **options)


@dataclass
class Refuses:
    status: int
    message: str = "refused"
    code: str | None = None
    headers: dict = field(default_factory=dict)


@dataclass
class Chunks:
    """A stream of exactly these events, for an endpoint's own habits."""

    events: list


class ModelServer:
    def __init__(self, *script, otherwise=None, tls=None):
        self.script, self.otherwise = list(script), otherwise
        self._tls = tls
        self.requests = []  # the body of each request so far
        self.headers = []
        self.paths = []
        self.fields = {}  # further fields of every chunk and reply
        self.abandoned = 0  # how many requests the client gave up on
        self.url = ""

    def entry(self, **options):
        """The value for an entry's `model` key."""
        return {"name": "stand-in", "url": self.url, **options}

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        self.route(app.router)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        scheme = "https" if self._tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def route(self, router):
        router.add_post("/v1/chat/completions", self._answer)

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    async def _answer(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.paths.append(request.path)
        number = len(self.requests)
        try:
            reply = await self._next(body)
            if isinstance(reply, Refuses):
                error = {"error": {"message": reply.message, "code": reply.code}}
                return web.json_response(error, status=reply.status, headers=reply.headers)
            if body.get("stream"):
                return await _stream(request, reply, number, self.fields)
            if reply.hold:
                await reply.hold.wait()
            return web.json_response(_whole(reply, number) | self.fields)
        except asyncio.CancelledError:
            self.abandoned += 1
            raise

    async def _next(self, body):
        if problem := _fault(body["messages"]) or schema_fault(
            tool["function"].get("parameters", {}) for tool in body.get("tools") or ()
        ):
            return Refuses(400, problem)
        return await self.scripted(body)

    async def scripted(self, body):
        reply = self.script.pop(0) if self.script else self.otherwise
        if callable(reply):
            reply = reply(body)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, dict | list):
            reply = json.dumps(reply)
        if reply is None:
            return Refuses(400, "the stand-in's script is used up")
        return Says(reply) if isinstance(reply, str) else reply


def results(body):
    """What the tools gave, in the order of a request's messages."""
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def _fault(messages):
    """Like a real endpoint, insist that each tool call is followed by its result."""
    due = []
    for message in messages:
        if message["role"] == "tool" and message["tool_call_id"] in due:
            due.remove(message["tool_call_id"])
        elif message["role"] == "tool" or due:
            return "tool calls and their results do not match"
        else:
            due = [call["id"] for call in message.get("tool_calls") or ()]
    return "a tool call has no result" if due else ""


def schema_fault(schemas):
    """Like OpenAI, refuse a tool whose schema is no plain object or has an array without items."""

    def bare_array(value):
        if isinstance(value, dict):
            bare = value.get("type") == "array" and "items" not in value
            return bare or bare_array([*value.values()])
        return isinstance(value, list) and any(map(bare_array, value))

    for schema in schemas:
        if schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}:
            return "schema must not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level"
        if bare_array(schema):
            return "array schema missing items"
    return ""


def _calls(reply, number):
    return [
        {
            "id": f"call-{number}-{index}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": given if isinstance(given, str) else json.dumps(given),
            },
        }
        for index, (name, given) in enumerate(reply.calls)
    ]


def _envelope(kind, choices, tokens=None):
    envelope = {"id": "reply", "object": kind, "created": 0, "model": "stand-in"}
    if tokens is not None:
        counts = {"prompt_tokens": tokens - 1, "completion_tokens": 1, "total_tokens": tokens}
        envelope["usage"] = counts
    return {**envelope, "choices": choices}


def _whole(reply, number):
    message = {"role": "assistant", "content": reply.text or None, **reply.fields}
    if reply.calls:
        message["tool_calls"] = _calls(reply, number)
    choice = {"index": 0, "message": message, "finish_reason": reply.finish}
    return _envelope("chat.completion", [choice], reply.tokens)


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return _envelope("chat.completion.chunk", [choice])


def _events(reply, number):
    yield chunk(role="assistant", content="", **reply.fields)
    for word in re.findall(r"\s*\S+|\s+", reply.text):
        yield chunk(content=word)
    calls = _calls(reply, number)
    for index, call in enumerate(calls):
        opening = {"name": call["function"]["name"], "arguments": ""}
        yield chunk(tool_calls=[{**call, "index": index, "function": opening}])
    # The arguments of parallel calls come in pieces, and interleaved.
    for half in (slice(None, 5), slice(5, None)):
        for index, call in enumerate(calls):
            piece = {"arguments": call["function"]["arguments"][half]}
            yield chunk(tool_calls=[{"index": index, "function": piece}])
    yield chunk(reply.finish)
    if reply.tokens is not None:
        yield _envelope("chat.completion.chunk", [], reply.tokens)


async def _stream(request, reply, number, fields):
    events = reply.events if isinstance(reply, Chunks) else _events(reply, number)
    reply = reply if isinstance(reply, Says) else Says()
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        for sent, event in enumerate(events):
            await response.write(f"data: {json.dumps(event | fields)}\n\n".encode())
            if reply.hold and sent == reply.held:
                await reply.hold.wait()
            if sent == reply.cut:
                request.transport.close()
                return response
        await response.write(b"data: [DONE]\n\n")
    return response
