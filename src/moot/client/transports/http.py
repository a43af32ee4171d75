"""Calls an agent over JSON-RPC or REST, which differ in how requests and results are wrapped."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from itertools import count
from typing import Any
from urllib.parse import urlencode

import httpx

from moot.client.credentials import UrlOrigin
from moot.client.transports.base import (
    bad_header,
    method_name,
    oversized_response,
    response_limit,
    too_large,
)
from moot.client.transports.in_flight import SMALL, Transfer, current_transfer
from moot.client.transports.pool import HTTP_ERRORS, failure, pieces, read_body, refusal, shown
from moot.client.transports.sse import Sse, SseReader
from moot.protocol import codec
from moot.protocol.cards.model import REST, Interface
from moot.protocol.errors import (
    A2AError,
    InvalidAgentResponse,
    NotFound,
    ParseError,
    TaskNotFound,
    Unreachable,
)
from moot.protocol.operations import CANCEL, GET_TASK, SEND, SUBSCRIBE, Operation
from moot.protocol.types import Frame, Stream
from moot.protocol.wire import error_mapping, rest
from moot.protocol.wire.dialects import dialect, exact_dialect
from moot.settings import Limits

_UNARY = {"user-agent": "moot", "accept": "application/json", "accept-encoding": "gzip"}
# A proxy that compresses a stream holds its events back.
_STREAMING = _UNARY | {
    "accept": "text/event-stream, application/json",
    "accept-encoding": "identity",
}
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_UPLOAD_PIECE = 256 * 1024
_MAX_REFUSAL = 64 * 1024
# A part lies deeper in a response than it did in the request that brought it.
_WRAPPING = 8


class _HttpTransport(ABC):
    def __init__(
        self, interface: Interface, http: httpx.AsyncClient, settings: Limits, exact: bool = False
    ) -> None:
        try:
            self._url = httpx.URL(interface.url).copy_with(username=None, password=None)
        except (httpx.InvalidURL, ValueError):
            raise Unreachable("the card's URL is not a valid HTTP address") from None
        self._where = shown(self._url)
        self._http = http
        self._by_path = interface.protocol_binding == REST
        self._version = interface.protocol_version
        self._dialect = (
            exact_dialect() if exact else dialect(interface.protocol_binding, self._version)
        )
        self._limit = response_limit(settings, interface)
        self._event_limit = response_limit(settings, interface, streams=True)
        self._depth = settings.max_nesting + _WRAPPING
        connect = {"connect": settings.connect_timeout}
        self._prompt = {"timeout": connect | {"read": settings.idle_timeout}}
        self._blocking = {"timeout": connect}

    @abstractmethod
    def _write(self, operation: Operation, request: Any) -> tuple[str, httpx.URL, bytes | None]: ...

    @abstractmethod
    def _unwrap(self, document: Any) -> Any: ...

    async def call(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> Any:
        try:
            async with aclosing(await self._open(operation, request, headers)) as response:
                await self._wait_for_room(response)
                body = await read_body(response, self._limit)
        except HTTP_ERRORS as error:
            raise failure(error, self._where) from error
        if body is None:
            return oversized_response(operation, request, self._limit)
        return self._read(operation, self._decode(body) if body else None, response.headers)

    async def stream(
        self, operation: Operation, request: Any, headers: Mapping[str, str]
    ) -> Stream:
        try:
            async with (
                aclosing(await self._open(operation, request, headers)) as response,
                aclosing(pieces(response)) as body,
                aclosing(self._events(body)) as batches,
            ):
                async for events in batches:
                    frames: list[Frame] = []
                    try:
                        events.reverse()
                        while events:  # An idle stream should not hold its last events' bytes.
                            frames += self._frames(operation, events.pop(), response.headers)
                    except A2AError:
                        if frames:
                            yield frames
                        raise
                    if frames:
                        yield frames
        except HTTP_ERRORS as error:
            raise failure(error, self._where) from error

    async def aclose(self) -> None:  # noqa: B027 (the pool belongs to whoever opened it)
        pass

    async def _wait_for_room(self, response: httpx.Response) -> None:
        """At a gateway, leave a large response in the socket until there is memory for it."""
        declared = response.headers.get("content-length", "")
        size = int(declared[:30]) if declared.isdecimal() else 0
        if SMALL < size <= self._limit and (transfer := current_transfer.get()):
            await transfer.reserve_response(size)

    async def _open(
        self, operation: Operation, request: Any, given: Mapping[str, str]
    ) -> httpx.Response:
        """Send the request. Gives a successful response, its body unread, or raises."""
        body: bytes | AsyncIterator[bytes] | None
        try:
            verb, url, body = self._write(operation, request)
        except UnicodeError:
            raise codec.invalid("params", "the text is not valid Unicode") from None
        headers = {**(_STREAMING if operation.streams else _UNARY), **given}
        timeouts = self._blocking if operation is SEND else self._prompt
        if (
            isinstance(body, bytes)
            and (transfer := current_transfer.get())
            and transfer.drop_message
        ):
            headers["content-length"] = str(len(body))
            body = _upload(body, None if operation.streams else transfer)
        for _ in range(2):
            if body is not None:
                headers["content-type"] = "application/json"
            try:
                sent = httpx.Request(verb, url, headers=headers, content=body, extensions=timeouts)
                response = await self._http.send(sent, stream=True)
            except ValueError:
                raise bad_header() from None
            if response.is_success:
                return response
            async with aclosing(response):
                refused = await read_body(response, _MAX_REFUSAL)
            if isinstance(body, bytes | None) and (moved := _moved(url, response)):
                url = moved
            elif response.status_code == 405 and operation is SUBSCRIBE and self._by_path:
                # The specification names both verbs for this, and many agents serve only one.
                verb, body = ("GET", None) if verb == "POST" else ("POST", b"{}")
            else:
                break
        error = refusal(response, refused or b"", self._where)
        names_task = self._by_path and operation in (GET_TASK, CANCEL, SUBSCRIBE)
        if (
            isinstance(error, NotFound)
            and names_task
            and b"a2a-protocol.org" not in (refused or b"")
        ):
            raise TaskNotFound()  # A 404 that gives no reason of its own.
        raise error

    async def _events(self, body: AsyncIterator[bytes]) -> AsyncGenerator[list[Sse], None]:
        """A body's events. Its first byte tells SSE from JSON better than its headers do."""
        reader = SseReader(self._event_limit)
        opening, has_ids = b"", False
        async for piece in body:
            opening = opening or piece.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]
            if opening in (b"{", b"[", b"<"):
                yield [Sse(b"", "", await self._whole(piece, body))]
                return
            if events := list(reader.feed(piece)):
                has_ids = has_ids or bool(events[0].id)
                yield events
        # Some agents leave out the last blank line. Where there are ids, that one may be missing.
        if (last := reader.leftover()) and not has_ids and _is_json(last.data, self._depth):
            yield [last]

    async def _whole(self, first: bytes, others: AsyncIterator[bytes]) -> bytes:
        whole = bytearray(first)
        while len(whole) <= self._limit:
            if (piece := await anext(others, None)) is None:
                return bytes(whole)
            whole += piece
        raise too_large(self._limit)

    def _frames(self, operation: Operation, event: Sse, headers: Mapping[str, str]) -> list[Frame]:
        if event.name in _KEEP_ALIVES or event.data.strip() in (b"", b"[DONE]"):
            return []
        if event.name == b"error":
            raise error_mapping.from_http(200, headers, event.data)
        document = self._decode(event.data)
        # Behind a gRPC transcoder, a stream is one JSON array.
        documents = document if isinstance(document, list) else [document]
        return [Frame(event.id, self._read(operation, each, headers)) for each in documents]

    def _read(self, operation: Operation, document: Any, headers: Mapping[str, str]) -> Any:
        if isinstance(document, dict) and document.get("error") and "status" not in document:
            raise error_mapping.from_http(200, headers, document)
        return self._dialect.read_response(operation, self._unwrap(document))

    def _decode(self, raw: bytes) -> Any:
        try:
            return codec.loads(raw, self._depth, repair=True)
        except ParseError as error:
            raise InvalidAgentResponse(f"{self._where} did not answer in A2A. {error}") from None


class JsonRpcTransport(_HttpTransport):
    _ids = count(1)

    def _write(self, operation: Operation, request: Any) -> tuple[str, httpx.URL, bytes | None]:
        method = method_name(self._dialect, self._version, operation)
        envelope = {"jsonrpc": "2.0", "id": next(self._ids), "method": method}
        if (params := self._dialect.write_request(operation, request)) is not None:
            envelope["params"] = params
        return "POST", self._url, codec.dumps(envelope)

    def _unwrap(self, document: Any) -> Any:
        # Some agents stream bare events.
        return document.get("result", document) if isinstance(document, dict) else document


class RestTransport(_HttpTransport):
    def _write(self, operation: Operation, request: Any) -> tuple[str, httpx.URL, bytes | None]:
        verb, path, query, body = rest.to_http(self._version, operation, request)
        base, _, own_query = self._url.raw_path.decode().partition("?")
        target = base.rstrip("/") + path
        if own_query or query:
            target += "?" + "&".join(filter(None, (own_query, urlencode(query))))
        try:
            return verb, self._url.copy_with(raw_path=target.encode()), body
        except httpx.InvalidURL:
            raise codec.invalid("id", "it is too long for a URL") from None

    def _unwrap(self, document: Any) -> Any:
        return document


async def _upload(body: bytes, transfer: Transfer | None) -> AsyncIterator[bytes]:
    """Yield a body in pieces, so that it is freed once it is sent, and tell `transfer` then."""
    for start in range(0, len(body), _UPLOAD_PIECE):
        yield body[start : start + _UPLOAD_PIECE]
    if transfer:
        transfer.passed_on()


def _moved(url: httpx.URL, response: httpx.Response) -> httpx.URL | None:
    """Where a redirect leads, if it keeps the method and the origin, as one for a slash does."""
    if response.status_code not in (307, 308):
        return None
    try:
        target = url.join(response.headers["location"])
        return target if UrlOrigin.of(str(target)) == UrlOrigin.of(str(url)) else None
    except (KeyError, ValueError, httpx.InvalidURL):
        return None


def _is_json(raw: bytes, depth: int) -> bool:
    try:
        return isinstance(codec.loads(raw, depth, repair=True), dict)
    except ParseError:
        return False
