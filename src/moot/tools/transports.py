"""A transport reaches an MCP server. It lasts for one connection, and knows why that ended.

The library's stdio transport is not used: it cannot tell of an idle server's death, bound a
message, or end a server whose parent was killed.
"""

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from asyncio.subprocess import Process
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from moot.client.credentials import Credentials
from moot.settings import Settings
from moot.tools.config import Server
from moot.tools.process import run_child

_ALSO_INHERITED = ("LANG", "LC_ALL", "TMPDIR", "TZ")
_LONGEST_REMARK = 2000

# The library logs each request's URL, which may hold a key.
logging.getLogger("httpx2").setLevel(logging.WARNING)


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


class StdioTransport(McpTransport):
    """A child process. `remark` is given each line that it prints and that is not a message."""

    def __init__(self, server: Server, settings: Settings, remark: Callable[[str], str]) -> None:
        super().__init__(server, settings)
        self._remark = remark
        self._last_words: deque[str] = deque(maxlen=3)
        self._fate = ""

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
                    for task in (remarks, *pumps):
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
                if message := self._parse(line.decode(errors="replace")):
                    await received.send(message)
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
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        except ValueError:
            self._note(line)
            return None

    async def _write(
        self, child: Process, unsent: MemoryObjectReceiveStream[SessionMessage]
    ) -> None:
        assert child.stdin
        async for item in unsent:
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


def _fate(code: int | None) -> str:
    if code is None:
        return "it closed its output"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"


class StreamableHttpTransport(McpTransport):
    """Streamable HTTP, or the older HTTP+SSE transport."""

    def __init__(self, server: Server, settings: Settings, credentials: Credentials | None) -> None:
        super().__init__(server, settings)
        self.status = 0
        self._credentials = credentials

    def failure_reason(self) -> str:
        key = "credentials" if self._credentials else "headers"
        advice = {401: key, 403: key, 404: "url", 405: "url"}.get(self.status)
        answer = f"it answered HTTP {self.status}" if self.status >= 300 else ""
        return f"{answer}; check its `{advice}`" if advice else answer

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
        return httpx2.AsyncClient(
            headers=self.server.headers,
            # Each call has a time limit of its own, and the server's event stream may idle.
            timeout=httpx2.Timeout(self.settings.connect_timeout, read=None, write=None),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
            event_hooks={"request": [self._authorize], "response": [self._observe]},
        )

    async def _authorize(self, request: httpx2.Request) -> None:
        own, asked = httpx2.URL(self.server.url), request.url
        if self._credentials and (asked.scheme, asked.netloc) == (own.scheme, own.netloc):
            request.headers.update(await self._credentials())

    async def _observe(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" or self.server.type == "sse":
            self.status = response.status_code
        is_events = response.headers.get("content-type", "").startswith("text/event-stream")
        if not is_events and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _Bounded(response.stream, self.settings.max_body)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > self._limit:
                raise httpx2.ReadError(f"it sent more than max_body ({self._limit} bytes) at once")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
