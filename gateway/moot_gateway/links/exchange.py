"""Sends an httpx request over a link, and gives its response as it arrives."""

import asyncio
from collections.abc import AsyncIterator

import httpx

from moot.server.link.connection import Exchange, Headers, Link, LinkLost

# These describe one connection, or are a word between gateways, so they are never passed on.
HOP_HEADERS = frozenset(
    b"connection expect host keep-alive moot-link proxy-authorization proxy-connection te "
    b"trailer transfer-encoding upgrade".split()
)


class NoLink(httpx.ConnectError):
    """The agent has no link, so nothing was sent."""

    def __init__(self, reason: str = "its link to the gateway is down") -> None:
        super().__init__(reason)


def end_to_end(headers: Headers) -> Headers:
    """Return the headers that a proxy passes on, with their names in lower case."""
    lowered = ((name.lower(), value) for name, value in headers)
    return [each for each in lowered if each[0] not in HOP_HEADERS and each[0][:1] != b":"]


async def send_over(link: Link, request: httpx.Request) -> httpx.Response:
    """Return the response, with its body unread. Raise NoLink, LinkLost or TimeoutError."""
    head = [(b":method", request.method.encode()), (b":path", request.url.raw_path)]
    try:
        exchange = link.request(head + end_to_end(request.headers.raw), end=False)
    except LinkLost:
        raise NoLink from None
    body = _Body(exchange, request)
    try:
        headers = await body.headers()
        status = dict(headers).get(b":status", b"")
        if not (len(status) == 3 and status.isdigit()):
            raise LinkLost("the response has no status")
        return httpx.Response(int(status), headers=end_to_end(headers), stream=body)
    except BaseException:
        await body.aclose()
        raise


class _Body(httpx.AsyncByteStream):
    """Uploads the request's body while the response is read, since that may begin earlier."""

    def __init__(self, exchange: Exchange, request: httpx.Request) -> None:
        self._exchange = exchange
        self._timeout: float | None = request.extensions.get("timeout", {}).get("read")
        self._waiting: asyncio.Timeout | None = None
        self._error: Exception | None = None
        self._upload = asyncio.create_task(self._send(request))

    async def headers(self) -> Headers:
        try:
            async with asyncio.timeout(self._timeout) as self._waiting:
                return await self._exchange.read_headers()
        except LinkLost as lost:
            raise self._error or lost from None
        finally:
            self._waiting = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._exchange.is_read:
            async with asyncio.timeout(self._timeout):
                piece = await self._exchange.read()
            if piece:
                yield piece

    async def aclose(self) -> None:
        self._upload.cancel()
        self._exchange.close()

    async def _send(self, request: httpx.Request) -> None:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        try:
            async for piece in request.stream:
                await self._exchange.write(piece)
                self._progressed()
            await self._exchange.write(b"", end=True)
        except Exception as error:  # What the agent has answered by now can still be read.
            self._error = error
            self._exchange.close()

    def _progressed(self) -> None:
        """An agent that takes the upload is not silent."""
        if self._timeout and self._waiting and not self._waiting.expired():
            self._waiting.reschedule(asyncio.get_running_loop().time() + self._timeout)
