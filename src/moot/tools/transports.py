"""A transport reaches an MCP server. It lasts for one connection, and knows why that ended.

The library's stdio transport is not used: it cannot tell of an idle server's death, bound a
message, or end a server whose parent was killed.
"""

import asyncio
import logging
import os
import re
from abc import ABC, abstractmethod
from asyncio.subprocess import Process
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types as mcp
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter
from pydantic import ValidationError

from moot.client.blanking import blank
from moot.client.transports.pool import configured_tls
from moot.protocol.codec import dumps, loads, repair_json
from moot.protocol.errors import MootError, ParseError
from moot.settings import Settings
from moot.tools.config import Server
from moot.tools.process import run_child

_ALSO_INHERITED = ("LANG", "LC_ALL", "TMPDIR", "TZ")
_LONGEST_REMARK = 2000
UNREADABLE = "its reply is not valid JSON-RPC"
_AFTER_LOG_LINE = 0.25  # seconds for the true reply to follow a log line that only quotes it
_ENVELOPE = re.compile(r"""["']jsonrpc["']\s*:""")
_METHOD = re.compile(r"""["']method["']\s*:""")
_OPENING = re.compile(
    r'\s*\{\s*(?:"(?:jsonrpc|id)"\s*:[^,{]*,\s*)*"(?:result"\s*:|error"\s*:\s*\{)'
)
_ID = re.compile(r"""["']id["']\s*:\s*["']?([\w-]+)""")

# The library logs each request's URL, which may hold a key.
logging.getLogger("httpx2").setLevel(logging.WARNING)


@dataclass
class HttpStatus:
    code: int = 0


# Calls share a transport. The library sends each request in the context of its call.
call_status: ContextVar[HttpStatus | None] = ContextVar("call_status", default=None)


class McpTransport(ABC):
    def __init__(self, server: Server, settings: Settings) -> None:
        self.server = server
        self.settings = settings
        self.was_up = False
        self.renewed = False  # We ended it, and nothing is wrong.
        self.ended = asyncio.Event()

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Any]:
        """The transport, in the form that the library's client takes."""

    @abstractmethod
    def failure_reason(self) -> str:
        """What the transport saw go wrong, if anything."""

    def unreadable(self, error: ValidationError) -> None:  # noqa: B027
        """Learn of a message that the library could not read."""


class StdioTransport(McpTransport):
    """A child process. `remark` is given each line that it prints and that is not a message."""

    def __init__(self, server: Server, settings: Settings, remark: Callable[[str], str]) -> None:
        super().__init__(server, settings)
        self._remark = remark
        self._last_words: deque[str] = deque(maxlen=3)
        self._fate = ""
        self._waiting: set[int | str] = set()  # the ids of the requests that have no reply yet
        self._failing: set[asyncio.Task[None]] = set()

    def failure_reason(self) -> str:
        words = " | ".join(self._last_words)
        return f"{self._fate}: {words}" if self._fate and words else self._fate

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        server = self.server
        inherited = {name: os.environ[name] for name in _ALSO_INHERITED if name in os.environ}
        env = {**get_default_environment(), **inherited, **server.env}
        received, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
        command, limit = [server.command, *server.args], self.settings.max_body
        with received, incoming, outgoing, unsent:
            async with run_child(command, env=env, cwd=server.cwd, max_line=limit) as child:
                remarks = asyncio.create_task(self._read_remarks(child))
                pumps = [
                    asyncio.create_task(self._read(child, received, remarks)),
                    asyncio.create_task(self._write(child, unsent)),
                ]
                try:
                    yield incoming, outgoing
                finally:
                    for task in (remarks, *pumps, *self._failing):
                        task.cancel()

    async def _read(
        self,
        child: Process,
        received: MemoryObjectSendStream[SessionMessage],
        remarks: asyncio.Task[None],
    ) -> None:
        assert child.stdout
        try:
            while line := await child.stdout.readline():
                text = repair_json(line).decode().removeprefix("\ufeff")
                if message := self._parse(text):
                    await received.send(message)
                elif _is_reply(text):
                    failing = asyncio.create_task(self._fail(self._addressed(text), received))
                    self._failing.add(failing)
                    failing.add_done_callback(self._failing.discard)
            # Waiting calls fail once the stream closes, so learn the reason first.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await child.wait()
                    await remarks
            self._fate = _fate(child.returncode)
        except ValueError:
            self._fate = f"it sent more than max_body ({self.settings.max_body} bytes) at once"
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        finally:
            received.close()
            self.ended.set()

    def _parse(self, line: str) -> SessionMessage | None:
        try:
            message = jsonrpc_message_adapter.validate_json(line, by_name=False)
        except ValueError:
            self._note(line)
            return None
        if isinstance(message, mcp.JSONRPCResponse | mcp.JSONRPCError):
            self._waiting -= {message.id}
        return SessionMessage(message)

    def _addressed(self, reply: str) -> set[int | str]:
        """Return the requests that an unreadable reply may be for. One cut short has no id."""
        if named := set(_ID.findall(reply)):
            return {each for each in self._waiting if str(each) in named}
        with suppress(ParseError):
            loads(reply)
            return set()
        return set(self._waiting) if _OPENING.match(reply) else set()

    async def _fail(
        self, requests: set[int | str], received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        await asyncio.sleep(_AFTER_LOG_LINE)
        error = mcp.ErrorData(code=mcp.PARSE_ERROR, message=UNREADABLE)
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            for each in requests & self._waiting:
                self._waiting.discard(each)
                failure = mcp.JSONRPCError(jsonrpc="2.0", id=each, error=error)
                await received.send(SessionMessage(failure))

    async def _write(
        self, child: Process, unsent: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        assert child.stdin
        async for item in unsent:
            match item.message:
                case mcp.JSONRPCRequest(id=request):
                    self._waiting.add(request)
                case mcp.JSONRPCNotification(method="notifications/cancelled", params=dict(params)):
                    self._waiting -= {params.get("requestId")}
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
            # A closed pipe means a dead server, which the reader reports.
            with suppress(OSError, RuntimeError):
                child.stdin.write(line.encode())
                await child.stdin.drain()

    async def _read_remarks(self, child: Process) -> None:
        assert child.stderr
        while not child.stderr.at_eof():
            with suppress(ValueError):  # A line over the limit is dropped.
                self._note((await child.stderr.readline()).decode(errors="replace"))

    def _note(self, line: str) -> None:
        if not line.strip():
            return
        shown = self._remark(line)[:_LONGEST_REMARK]
        # Indented lines are stack frames and the like, which follow or lead up to the cause.
        if line.startswith("Traceback"):
            self._last_words.clear()
        elif not line[0].isspace():
            self._last_words.append(shown)


def _is_reply(line: str) -> bool:
    """Tell whether a line that is no valid message was meant as a reply, rather than for a log."""
    has_envelope = _ENVELOPE.search(line) and not _METHOD.search(line)
    return bool(has_envelope or _OPENING.match(line))


def _fate(code: int | None) -> str:
    if code is None:
        return "it closed its output"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"


class StreamableHttpTransport(McpTransport):
    """Streamable HTTP, or the older HTTP+SSE transport.

    A user's `tokens` are blanked before the library reads a response, since it logs some.
    """

    def __init__(
        self, server: Server, settings: Settings, auth: httpx2.Auth | None, tokens: Collection[str]
    ) -> None:
        super().__init__(server, settings)
        self.status = 0
        self._auth, self._tokens = auth, tokens
        self._fault = ""

    def unreadable(self, error: ValidationError) -> None:
        # Streamable HTTP fails the request itself. Over HTTP+SSE its call would wait in vain.
        said = [each["input"] for each in error.errors() if each["type"] != "literal_error"]
        texts = [each if isinstance(each, str) else dumps(each).decode() for each in said]
        if self.server.type == "sse" and any(map(_is_reply, texts)):
            self._fault = UNREADABLE
            self.ended.set()

    def failure_reason(self) -> str:
        key = "credentials" if self.server.credentials else "headers"
        own = call_status.get()
        status = self.status if own is None else own.code
        advice = {401: key, 403: key, 404: "url", 405: "url"}.get(status)
        answer = f"it answered HTTP {status}" if status >= 300 else ""
        return f"{answer}; check its `{advice}`" if advice else answer or self._fault

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        if self.server.type == "sse":
            async with sse_client(self.server.url, httpx_client_factory=self._http) as streams:
                yield streams
            return
        async with (
            self._http() as http,
            streamable_http_client(
                self.server.url,
                http_client=http,
                max_sse_event_size=self.settings.max_body,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _http(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        kind = partial(_SseClient, self.ended) if self.server.type == "sse" else httpx2.AsyncClient
        return kind(
            headers=self.server.headers,
            # Each call has a time limit of its own, and the server's event stream may idle.
            timeout=httpx2.Timeout(self.settings.connect_timeout, read=None, write=None),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
            auth=self._auth,
            verify=configured_tls(self.settings) or True,
            event_hooks={"response": [self._observe]},
        )

    async def _observe(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" or self.server.type == "sse":
            self.status = response.status_code
            if own := call_status.get():
                own.code = response.status_code
        raw = httpx2.Response(200, headers=response.headers, stream=response.stream)
        response.headers.pop("content-encoding", None)
        response.stream = _Repaired(raw, self.settings.max_body, self._tokens)


class _SseClient(httpx2.AsyncClient):
    """Fails a request that cannot be posted, which the library would leave waiting."""

    def __init__(self, ended: asyncio.Event, **options: Any) -> None:
        super().__init__(**options)
        self._ended = ended

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
        except PerRequestError:
            raise
        except MootError as error:  # There is no token to send.
            raise PerRequestError(str(error)) from None
        except httpx2.RequestError:
            self._ended.set()
            raise
        if response.is_error:
            await response.aclose()
            if response.status_code == 404:  # The server has forgotten the session.
                self._ended.set()
            raise PerRequestError(f"it answered HTTP {response.status_code}")
        return response


class _Repaired(httpx2.AsyncByteStream):
    """Gives a response's body decompressed, bounded, and with no broken character."""

    def __init__(self, raw: httpx2.Response, limit: int, tokens: Collection[str]) -> None:
        self._raw, self._limit, self._tokens = raw, limit, tokens

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_events = self._raw.headers.get("content-type", "").startswith("text/event-stream")
        held = bytearray()
        async for chunk in self._raw.aiter_bytes():
            held += chunk
            # No character spans two lines, so events go on as soon as their lines are whole.
            if is_events and (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1):
                end += len(held) - len(chunk)
                yield blank(repair_json(bytes(held[:end])), self._tokens)
                del held[:end]
            if len(held) > self._limit:
                problem = f"it sent more than max_body ({self._limit} bytes) at once"
                raise httpx2.SSEError(problem) if is_events else httpx2.ReadError(problem)
        yield blank(repair_json(bytes(held)), self._tokens)

    async def aclose(self) -> None:
        await self._raw.aclose()
