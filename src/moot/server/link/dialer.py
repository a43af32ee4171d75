"""Opens an agent's WebSocket to its gateway, through the environment's proxy if there is one."""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, ProxyError, WebSocketException
from websockets.typing import Subprotocol

from moot.client.transports.pool import proxy_for
from moot.protocol.wire import error_mapping
from moot.server.link.connection import MAX_MESSAGE, SUBPROTOCOL, Exchange, Link, LinkLost
from moot.settings import Settings

_CLOSING = 0.5


@asynccontextmanager
async def dial(
    url: str,
    authorization: str,
    settings: Settings,
    tls: ssl.SSLContext | None,
    on_request: Callable[[Exchange], None],
) -> AsyncIterator[Link]:
    """Yield the agent's end of a new link, which the caller is to run. Raise LinkLost."""
    try:
        socket = await _Connect(
            "ws" + url.removeprefix("http"),
            subprotocols=[Subprotocol(SUBPROTOCOL)],
            additional_headers={"authorization": authorization},
            user_agent_header="moot",
            proxy=proxy_for(httpx.URL(url)),
            ssl=(tls or True) if url.startswith("https:") else None,
            compression=None,
            open_timeout=settings.connect_timeout,
            close_timeout=_CLOSING,
            ping_interval=None,  # The link has its own, which any traffic answers.
            max_size=MAX_MESSAGE,
            create_connection=_Connection,
        )
    except (OSError, ValueError, WebSocketException) as error:
        raise LinkLost(_explain(error)) from error
    try:
        yield _link_over(socket, settings, on_request)
    finally:
        socket.transport.abort()  # A dead link would never finish a closing handshake.


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Follow no redirect, since whoever answers there would be taken for the gateway."""
        return exc


class _Connection(ClientConnection):
    def connection_lost(self, exc: Exception | None) -> None:
        """Where TLS fails behind a proxy, the library is told of a connection that it never had."""
        if hasattr(self, "transport"):
            super().connection_lost(exc)


def _link_over(
    socket: ClientConnection, settings: Settings, on_request: Callable[[Exchange], None]
) -> Link:
    async def send(message: bytes) -> None:
        try:
            await socket.send(message)
        except ConnectionClosed:
            raise LinkLost("the connection was closed") from None

    async def receive() -> bytes:
        try:
            return await socket.recv(decode=False)
        except ConnectionClosed:
            raise LinkLost("the connection was closed") from None

    return Link(send, receive, settings.keep_alive, on_request)


def _explain(error: Exception) -> str:
    if isinstance(error, InvalidStatus):
        status, body = error.response.status_code, bytes(error.response.body)
        if status in (401, 403, 429, 503):
            return str(error_mapping.from_http(status, {}, body))
        return f"it answered HTTP {status}; every proxy on the way must pass WebSockets on"
    if isinstance(error, ProxyError):
        return f"the proxy must allow CONNECT to the gateway's port ({error})"
    if isinstance(error, WebSocketException) and not error.__cause__:
        return f"the handshake failed ({type(error).__name__})"  # Its text may quote a password.
    return str(error) or "it did not answer within connect_timeout"
