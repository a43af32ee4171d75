"""Runs an ASGI application for one exchange of a link, as a server does for a socket's request."""

from contextlib import suppress
from urllib.parse import unquote

from starlette.types import ASGIApp, Message, Scope

from moot.server.link.connection import Exchange, LinkLost
from moot.telemetry import log_failure


async def serve_exchange(app: ASGIApp, exchange: Exchange, certificate: bytes | None) -> None:
    """Answer the exchange's request. `certificate` stands for the gateway's, under mutual TLS."""
    cycle = _Cycle(exchange)
    try:
        await app(_scope(exchange, certificate), cycle.receive, cycle.send)
    except Exception as error:
        log_failure("a request over the link failed", error)
    finally:
        if not cycle.has_started:
            with suppress(LinkLost):
                exchange.write_headers([(b":status", b"500")], end=True)
        exchange.close()


class _Cycle:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.has_started = self._is_read = False

    async def receive(self) -> Message:
        exchange = self._exchange
        if not (self._is_read or exchange.is_closed):
            with suppress(LinkLost):
                body = await exchange.read()
                self._is_read = exchange.is_read
                return {"type": "http.request", "body": body, "more_body": not self._is_read}
        await exchange.wait_closed()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        with suppress(LinkLost):  # The application learns of it from `receive`.
            if message["type"] == "http.response.start":
                status = b":status", b"%d" % message["status"]
                self._exchange.write_headers([status, *message.get("headers", ())])
                self.has_started = True
                return
            is_last = not message.get("more_body")
            await self._exchange.write(message.get("body", b""), end=is_last)
            if is_last:
                self._exchange.close()


def _scope(exchange: Exchange, certificate: bytes | None) -> Scope:
    headers = exchange.headers or []
    named = dict(headers)
    path, _, query = named[b":path"].partition(b"?")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "2",
        "scheme": "http",
        "server": ("localhost", None),
        "client": None,
        "method": named[b":method"].decode(),
        "root_path": "",
        "path": unquote(path.decode("latin-1")),
        "raw_path": path,
        "query_string": query,
        "headers": [each for each in headers if not each[0].startswith(b":")],
        # A certificate alone could name a caller, so it counts only beside a token.
        "state": {"certificate": certificate if b"authorization" in named else None},
    }
