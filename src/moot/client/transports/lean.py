"""Makes a gateway's small calls to Moot's own agents, which are most of its work, without httpx."""

from collections.abc import Mapping
from typing import Any

import httpx

from moot.client.credentials import UrlOrigin
from moot.client.transports.base import bad_header, oversized_response
from moot.client.transports.http import JsonRpcTransport
from moot.client.transports.in_flight import current_transfer
from moot.client.transports.lean_http import Connections
from moot.client.transports.pool import read_body, refusal
from moot.protocol import codec
from moot.protocol.cards.model import Interface
from moot.protocol.operations import SEND, Operation
from moot.settings import Limits


class LeanTransport(JsonRpcTransport):
    """Calls over `connections`. Streams, large requests and redirects go through `http`."""

    def __init__(
        self,
        interface: Interface,
        http: httpx.AsyncClient,
        settings: Limits,
        connections: Connections,
    ) -> None:
        super().__init__(interface, http, settings, exact=True)
        self._connections, self._origin = connections, UrlOrigin.of(str(self._url))
        self._idle_timeout = settings.idle_timeout
        self._head = (
            f"POST {self._url.raw_path.decode()} HTTP/1.1\r\nhost: {self._url.netloc.decode()}\r\n"
            "user-agent: moot\r\ncontent-type: application/json\r\n"
        )

    async def call(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> Any:
        if (transfer := current_transfer.get()) and transfer.is_large:
            return await super().call(operation, request, headers)
        status, answered, body = await self._connections.exchange(
            self._origin,
            self._request(operation, request, headers),
            self._limit,
            None if operation is SEND else self._idle_timeout,
            _wait_for_room,
        )
        if status in (307, 308):  # The request has not run.
            return await super().call(operation, request, headers)
        if status >= 300 or "content-encoding" in answered:
            raw = [(name.encode(), value.encode("latin-1")) for name, value in answered.items()]
            response = httpx.Response(status, headers=raw, stream=httpx.ByteStream(body or b""))
            body = body and await read_body(response, self._limit)
            if status >= 300:
                raise refusal(response, body or b"", self._where)
        if body is None:
            return oversized_response(operation, request, self._limit)
        return self._read(operation, self._decode(body) if body else None, answered)

    def _request(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> bytes:
        try:
            body = self._write(operation, request)[2] or b""
        except UnicodeError:
            raise codec.invalid("params", "the text is not valid Unicode") from None
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        count = len(headers)
        if lines.count("\n") != count or lines.count("\r") != count or "\0" in lines:
            raise bad_header()
        return f"{self._head}{lines}content-length: {len(body)}\r\n\r\n".encode() + body


async def _wait_for_room(size: int) -> None:
    if transfer := current_transfer.get():
        await transfer.reserve_response(size)
