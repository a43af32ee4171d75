"""Makes the large bodies of every HTTP route wait for room, and keep moving once they have it."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moot.client.transports.in_flight import SMALL, InFlight, Transfer, current_transfer
from moot.protocol.errors import Busy, InvalidRequest
from moot.server.bindings.http import error_response
from moot.settings import Limits
from moot.telemetry import log

_PIECE = 256 * 1024
_SLOWEST = 64 * 1024  # A large body must average this many bytes a second, after `stall_timeout`.


class FlowControl:
    """Runs each request of an ASGI application with a `Transfer` of its own."""

    def __init__(self, app: ASGIApp, in_flight: InFlight, settings: Limits) -> None:
        self._app, self._in_flight, self._settings = app, in_flight, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transfer = Transfer(self._in_flight)
        exchange = _Exchange(scope, receive, send, transfer, self._settings)
        token = current_transfer.set(transfer)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except (Busy, InvalidRequest) as error:  # A library's route does not know these.
            await error_response(error)(scope, receive, send)
        except _Unread:
            log.warning("Dropped a large response that its caller read too slowly")
        finally:
            transfer.close()
            current_transfer.reset(token)


class _Unread(Exception):
    """The caller is not taking its response."""


class _Exchange:
    _received = 0
    _began = 0.0  # This is when a large upload was given room. It is 0 again once that is over.

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, transfer: Transfer, settings: Limits
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._transfer, self._settings = transfer, settings

    async def receive(self) -> Message:
        message = await (self._receive_in_time() if self._began else self._receive())
        if body := message.get("body"):
            self._received += len(body)
            if self._received > SMALL and not self._transfer.is_large:
                # The server stops reading the socket while this waits.
                declared = Headers(scope=self._scope).get("content-length")
                size = int(declared) if declared else self._settings.max_body
                await self._transfer.reserve_request(size, self._settings.stall_timeout / 2)
                self._began = asyncio.get_running_loop().time()
        if self._began and not message.get("more_body"):
            self._began = 0
        return message

    async def _receive_in_time(self) -> Message:
        try:
            async with self._pace(self._began, self._received):
                return await self._receive()
        except TimeoutError:
            raise InvalidRequest("The request's body arrived too slowly (stall_timeout)") from None

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= SMALL or message.get("more_body"):  # A stream has its own time-out.
            return await self._send(message)
        # The server buffers whatever it is given, and waits only before it takes more.
        self._transfer.responding(len(body))
        began = asyncio.get_running_loop().time()
        try:
            for sent in range(0, len(body), _PIECE):
                async with self._pace(began, sent):
                    piece = body[sent : sent + _PIECE]
                    await self._send({**message, "body": piece, "more_body": True})
            async with self._pace(began, len(body)):
                return await self._send({**message, "body": b""})
        except TimeoutError:
            raise _Unread from None

    def _pace(self, began: float, moved: int) -> asyncio.Timeout:
        now = asyncio.get_running_loop().time()
        return asyncio.timeout_at(min(now, began + moved / _SLOWEST) + self._settings.stall_timeout)
