"""Passes one HTTP request on and its response back, piece by piece, holding neither."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from moot._utils.periodic import until_first
from moot.client.transports.in_flight import SMALL, current_transfer
from moot.client.transports.pool import HTTP_ERRORS
from moot.protocol.codec import invalid
from moot.server.bindings.http import error_response
from moot.server.link.connection import Headers
from moot.settings import Limits
from moot_gateway.links.exchange import end_to_end

_NOT_RETURNED = (b"date", b"set-cookie")
# The response comes from the gateway's origin, where an agent's page must not run.
_INERT = [(b"content-security-policy", b"sandbox"), (b"x-content-type-options", b"nosniff")]


class Relay(Response):
    """Answers a request with whatever `url` answers to it.

    Args:
        url: Where the request goes. Its query is added.
        headers: The headers to send.
        forward: Sends the request, and returns the response with its body unread.
        on_failure: Gives the response for one of `HTTP_ERRORS` that `forward` raised.
        settings: Has the time-outs.
    """

    def __init__(
        self,
        url: str,
        headers: Headers,
        forward: Callable[[httpx.Request], Awaitable[httpx.Response]],
        on_failure: Callable[[BaseException], Response],
        settings: Limits,
    ) -> None:
        self._url, self._passed, self._settings = url, end_to_end(headers), settings
        self._forward, self._on_failure = forward, on_failure
        self._uploaded = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if transfer := current_transfer.get():
            transfer.window = SMALL
        await until_first(self._pass_on(scope, receive, send), self._caller_gone(receive))

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._forward(self._request(Request(scope, receive)))
        except ClientDisconnect:
            return
        except HTTP_ERRORS as error:
            await self._on_failure(error)(scope, receive, send)
        except (ValueError, httpx.InvalidURL):
            refusal = invalid("request", "its path or its headers cannot be passed on")
            await error_response(refusal)(scope, receive, send)
        else:
            # Returning early drops the connection, so the caller cannot take a cut for the end.
            with suppress(*HTTP_ERRORS):
                async with aclosing(response):
                    await self._return(response, send)

    def _request(self, request: Request) -> httpx.Request:
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        if not has_body:
            self._uploaded.set()
        query = request.scope["query_string"].decode("latin-1")
        return httpx.Request(
            request.method,
            f"{self._url}?{query}" if query else self._url,
            headers=self._passed,
            content=self._upload(request) if has_body else None,
            extensions={"timeout": {"connect": self._settings.connect_timeout}},
        )

    async def _upload(self, request: Request) -> AsyncIterator[bytes]:
        pieces = request.stream()
        while True:
            async with asyncio.timeout(self._settings.stall_timeout):
                piece = await anext(pieces, None)
            if piece is None:
                self._uploaded.set()
                return
            if piece:
                yield piece

    async def _return(self, response: httpx.Response, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._settings.stall_timeout):
                await send(message)

        kept = [each for each in end_to_end(response.headers.raw) if each[0] not in _NOT_RETURNED]
        start = {"type": "http.response.start", "status": response.status_code}
        await send_in_time({**start, "headers": kept + _INERT})
        assert isinstance(response.stream, httpx.AsyncByteStream)
        async for piece in response.stream:
            await send_in_time({"type": "http.response.body", "body": piece, "more_body": True})
        await send_in_time({"type": "http.response.body"})

    async def _caller_gone(self, receive: Receive) -> None:
        await self._uploaded.wait()
        while (await receive())["type"] != "http.disconnect":
            pass
