"""Posts small bodies over kept HTTP/1.1 connections, at a fraction of the cost of the usual pool.

It follows no redirect, uses no proxy and inflates nothing. httptools reads the responses.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from functools import cache
from time import monotonic
from typing import NamedTuple, cast

import httptools

from moot.client.credentials import UrlOrigin
from moot.client.retry import ConnectionLost
from moot.client.transports.in_flight import SMALL
from moot.client.transports.pool import KEEP_CONNECTION, os_reason
from moot.protocol.errors import InvalidAgentResponse, TimedOut, Unreachable, Untrusted

_MAX_HEADERS = 64 * 1024


class Answer(NamedTuple):
    """A whole response. Its body is None if it was over the limit."""

    status: int
    headers: dict[str, str]
    body: bytes | None


_IDLE = Answer(0, {}, None)


class Connections:
    """Keeps the idle connections to each origin. `tls` says which CAs to trust."""

    def __init__(self, tls: ssl.SSLContext | None, connect_timeout: float) -> None:
        self._tls, self._connect_timeout = tls, connect_timeout
        self._idle: dict[UrlOrigin, deque[_Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def exchange(
        self,
        origin: UrlOrigin,
        request: bytes,
        limit: int,
        idle_timeout: float | None,
        wait_for_room: Callable[[int], Awaitable[None]],
    ) -> Answer:
        """Send a request, and return its response.

        Args:
            origin: Where to connect to.
            request: The request line, the headers and the body.
            limit: The most bytes that the response's body may have.
            idle_timeout: How long the server may be silent, in seconds.
            wait_for_room: Is given a large body's size, and awaited before the body is read.

        Raises:
            A2AError: It is Unreachable only if nothing was sent.
        """
        connection = self._take(origin) or await self._connect(origin)
        try:
            answer = await connection.send(request, limit, idle_timeout)
            if isinstance(answer, int):
                await wait_for_room(answer)
                answer = cast(Answer, await connection.read_on())
        except BaseException:
            connection.transport.abort()
            raise
        if connection.is_reusable and not self._is_closed:
            self._keep(origin, connection)
        else:
            connection.transport.abort()
        return answer

    def close(self) -> None:
        self._is_closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        self._close_idle()

    def _take(self, origin: UrlOrigin) -> "_Connection | None":
        idle, now = self._idle.get(origin), monotonic()
        while idle:
            connection = idle.pop()
            if connection.expires > now and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    def _keep(self, origin: UrlOrigin, connection: "_Connection") -> None:
        connection.rest()
        if (idle := self._idle.get(origin)) is None:
            idle = self._idle[origin] = deque()
        idle.append(connection)
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(KEEP_CONNECTION, self._close_idle)

    def _close_idle(self) -> None:
        now, self._sweep = monotonic(), None
        for origin, idle in list(self._idle.items()):
            while idle and (self._is_closed or idle[0].expires <= now):
                idle.popleft().transport.abort()
            if not idle:
                del self._idle[origin]
        if self._idle:
            self._sweep = asyncio.get_running_loop().call_later(KEEP_CONNECTION, self._close_idle)

    async def _connect(self, origin: UrlOrigin) -> "_Connection":
        where, tls = origin.address, (self._tls or _system_tls()) if origin.secure else None
        try:
            async with asyncio.timeout(self._connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(where), origin.host, origin.port, ssl=tls
                )
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message.rstrip(".")
            raise Untrusted(f"cannot trust the certificate of {where}: {why}") from error
        except OSError as error:
            why = (
                "the TLS handshake failed" if isinstance(error, ssl.SSLError) else os_reason(error)
            )
            why = "no answer within connect_timeout" if isinstance(error, TimeoutError) else why
            raise Unreachable(f"cannot connect to {where}: {why}") from error
        return connection


@cache
def _system_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Connection(asyncio.Protocol):
    """Has one request under way at most. The methods named `on_…` are the parser's callbacks."""

    transport: asyncio.Transport
    expires = 0.0
    is_reusable = False
    _answered: "asyncio.Future[Answer | int] | None" = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, where: str) -> None:
        self._where, self._loop = where, asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._outcome: Answer | Exception | None = _IDLE  # It is None while a response is awaited.

    def send(
        self, request: bytes, limit: int, idle_timeout: float | None
    ) -> "asyncio.Future[Answer | int]":
        """Give the answer or, if its body is large, that body's size. Then call `read_on`."""
        self._room, self._idle_timeout = limit, idle_timeout
        self._headers: dict[str, str] = {}
        self._body: list[bytes] = []
        self._head_size = self._status = 0
        self._outcome, self.is_reusable = None, False
        if self.transport.is_closing():
            raise Unreachable(f"cannot connect to {self._where}: it hung up")
        self.transport.write(request)
        return self._wait()

    async def read_on(self) -> Answer | int:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self.transport.is_closing() and self._outcome:
            return self._outcome
        self.transport.resume_reading()
        return self._outcome or await self._wait()

    def rest(self) -> None:
        self.expires, self._outcome = monotonic() + KEEP_CONNECTION, _IDLE

    def _wait(self) -> "asyncio.Future[Answer | int]":
        self._answered = self._loop.create_future()
        self._restart_timer()
        return self._answered

    def _restart_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._idle_timeout and self._answered is not None:
            self._timer = self._loop.call_later(self._idle_timeout, self._time_out)

    def _time_out(self) -> None:
        self._end(TimedOut(f"{self._where} was silent for longer than idle_timeout"))

    def _end(self, outcome: Answer | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._wake(outcome)

    def _wake(self, result: Answer | Exception | int) -> None:
        answered, self._answered = self._answered, None
        if self._timer is not None:
            self._restart_timer()
        if answered is not None and not answered.done():
            if isinstance(result, Exception):
                answered.set_exception(result)
            else:
                answered.set_result(result)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reusable = False
        if self._outcome is None:
            is_framed = "content-length" in self._headers or "transfer-encoding" in self._headers
            if self._status and not (is_framed or error):
                self._end(Answer(self._status, self._headers, b"".join(self._body)))
            self._end(ConnectionLost(f"the connection to {self._where} was cut"))
        del self._parser  # It refers back to this object.

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse()
        if self._outcome is None:
            self._head_size += 0 if self._status else len(data)
            if self._head_size > _MAX_HEADERS:
                self._refuse()
            elif self._timer is not None:
                self._restart_timer()

    def _refuse(self) -> None:
        self.is_reusable = False
        self._end(InvalidAgentResponse(f"{self._where} did not answer in HTTP/1.1"))
        self.transport.abort()

    def on_message_begin(self) -> None:
        if self._outcome is not None:  # It would be taken for the answer to the next request.
            raise ValueError("nothing was asked")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return
        self._status, size = status, int(self._headers.get("content-length", 0))
        if size > self._room:
            self._end(Answer(status, self._headers, None))
        elif size > SMALL:
            self.transport.pause_reading()
            self._wake(size)

    def on_body(self, piece: bytes) -> None:
        self._room -= len(piece)
        if self._room < 0:
            self._end(Answer(self._status, self._headers, None))
        elif self._outcome is None:
            self._body.append(piece)

    def on_message_complete(self) -> None:
        if self._status and self._outcome is None:
            self.is_reusable = self._parser.should_keep_alive()
            self._end(Answer(self._status, self._headers, b"".join(self._body)))
            self._body.clear()
