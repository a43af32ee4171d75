"""Adds to uvicorn's HTTP connection: the client's certificate, and one write for each response."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_LONGEST_JOINED = 64 * 1024


class Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """Puts the client's certificate, which the handshake verified, in each request's state."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self.transport = _JoiningTransport(transport)
        if secured := transport.get_extra_info("ssl_object"):
            state: dict[str, object] = self.app_state
            self.app_state: dict[str, object] = {**state, "certificate": secured.getpeercert(True)}


class _JoiningTransport:
    """Sends a response's head with the start of its body, if that follows at once.

    Sent by itself, the head would cost both ends a packet and a system call.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self.is_closing = transport.is_closing
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        self._flush()  # It may be `close`.
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head and len(data) <= _LONGEST_JOINED:
            head, self._head = self._head, b""
            self._transport.write(head + data)
        elif not self._head and data[:12] == b"HTTP/1.1 200":
            self._head = bytes(data)
            self._loop.call_soon(self._flush)
        else:
            self._flush()
            self._transport.write(data)

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self._transport.write(self._head)
        self._head = b""
