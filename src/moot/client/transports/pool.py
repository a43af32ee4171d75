"""Pools outbound HTTP connections, bounds bodies, and turns failures into A2A errors."""

import os
import ssl
import zlib
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, suppress
from functools import cache
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from aiohttp.abc import AbstractResolver
from httpx_aiohttp import AiohttpTransport

from moot.client.credentials import LOOPBACK
from moot.client.retry import ConnectionLost
from moot.protocol.errors import (
    A2AError,
    InvalidAgentResponse,
    TimedOut,
    Unreachable,
    Untrusted,
    UsageError,
)
from moot.protocol.wire import error_mapping
from moot.settings import Limits, Settings

# All that a request can raise: the transport lets some of aiohttp's own errors through.
HTTP_ERRORS = (httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# Under the 5 s after which uvicorn and Node close an idle connection. A request that crosses
# such a close fails with no way to tell whether it ran.
KEEP_CONNECTION = 4
_PIECE = 64 * 1024


class _Pool(httpx.AsyncClient):
    """Goes straight to the transport. Cookies, redirects and auth flows only cost time here."""

    # Both are by the scheme that each is for.
    proxies: Mapping[str, httpx.AsyncBaseTransport] = {}
    schemes: Mapping[str, httpx.AsyncBaseTransport] = {}

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if self.is_closed:
            raise RuntimeError("this HTTP client has been closed")
        transport = self.proxies.get(request.url.scheme) if self.proxies else None
        if transport is None or _is_direct(request.url):
            transport = self.schemes.get(request.url.scheme, self._transport)
        response = await transport.handle_async_request(request)
        if not options.get("stream"):
            async with aclosing(response):
                await response.aread()
        return response

    async def aclose(self) -> None:
        await super().aclose()
        for transport in self.proxies.values():
            await transport.aclose()

    async def __aexit__(self, *_: Any) -> None:
        await self.aclose()


def open_http(
    settings: Limits,
    *,
    resolver: AbstractResolver | None = None,
    tls: ssl.SSLContext | None = None,
    direct: bool = False,
    schemes: Mapping[str, httpx.AsyncBaseTransport] | None = None,
) -> httpx.AsyncClient:
    """A pool with no cap on connections, no redirects and no cookies. Close it with `aclose`.

    `resolver` is asked for each new connection to a name. It never sees a literal IP address.
    With one, the environment's proxies are not used, since they would do the resolving.
    Without `tls`, the settings say which CAs to trust and which certificate to show.
    A `direct` pool uses no proxy either. `schemes` has the transports for URLs that are not HTTP.
    """
    tls = tls or configured_tls(settings)

    @cache
    def session() -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=KEEP_CONNECTION,
            resolver=resolver,
            use_dns_cache=resolver is None,
            ssl=tls or True,
        )
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    # The session has its own TLS settings. Given none, the transport would load the roots again.
    unused = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    pool = _Pool(
        transport=AiohttpTransport(verify=unused, client=session),
        timeout=httpx.Timeout(settings.idle_timeout, connect=settings.connect_timeout),
        headers={"user-agent": "moot", "accept-encoding": "gzip"},
        trust_env=False,
    )
    pool.schemes = schemes or {}
    if resolver is None and not direct:
        pool.proxies = {
            scheme: AiohttpTransport(verify=unused, client=session, proxy=httpx.Proxy(url))
            for scheme, url in _proxies()
        }
    return pool


def configured_tls(settings: Limits) -> ssl.SSLContext | None:
    if not (isinstance(settings, Settings) and (settings.tls_ca or settings.tls_cert)):
        return None
    from moot.trust.tls import client_context  # Slow to import, and seldom needed.

    return client_context(settings)


def proxy_for(url: httpx.URL) -> str | None:
    """Return the URL of the proxy that a pool would use for `url`, if it would use one."""
    return None if _is_direct(url) else dict(_proxies()).get(url.scheme)


def _is_direct(url: httpx.URL) -> bool:
    if url.host in LOOPBACK or proxy_bypass(url.host):
        return True
    # NO_PROXY may also hold HOST:PORT, and networks, which urllib does not read.
    port = url.port or (443 if url.scheme == "https" else 80)
    if proxy_bypass(f"[{url.host}]:{port}" if ":" in url.host else f"{url.host}:{port}"):
        return True
    for entry in getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(url.host) in ip_network(entry.strip(), strict=False):
                return True
    return False


def _proxies() -> Iterator[tuple[str, str]]:
    for scheme, address in getproxies().items():
        url = address if "://" in address else f"http://{address}"
        if scheme in ("http", "https") and url.startswith(("http://", "https://")):
            try:
                yield scheme, str(httpx.URL(url))
            except httpx.InvalidURL:
                raise UsageError(f"{scheme.upper()}_PROXY is not a valid URL") from None


def failure(error: BaseException, where: str) -> A2AError:
    """One of HTTP_ERRORS as an A2AError; Unreachable only if it is certain that nothing left."""
    cause = error.__cause__ if isinstance(error, httpx.HTTPError) and error.__cause__ else error
    match cause:
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return Unreachable(f"cannot connect to {where}: the proxy is down or refused")
        case aiohttp.ClientConnectorCertificateError():
            why = getattr(cause.certificate_error, "verify_message", "it does not verify")
            return Untrusted(f"cannot trust the certificate of {where}: {why.rstrip('.')}")
        case aiohttp.ClientSSLError():
            return Unreachable(f"cannot connect to {where}: the TLS handshake failed")
        case aiohttp.ClientConnectorError():
            return Unreachable(f"cannot connect to {where}: {os_reason(cause.os_error)}")
        case aiohttp.ConnectionTimeoutError():
            return Unreachable(f"cannot connect to {where}: no answer within connect_timeout")
        case aiohttp.InvalidURL() | aiohttp.NonHttpUrlClientError():
            return Unreachable(f"cannot connect to {where}: it is not a valid HTTP address")
        case httpx.ConnectError():
            return Unreachable(f"cannot connect to {where}: {cause}")
        case TimeoutError():
            return TimedOut(f"{where} was silent for longer than idle_timeout")
        case aiohttp.ClientResponseError():
            return InvalidAgentResponse(f"{where} did not answer in HTTP/1.1")
    return ConnectionLost(f"the connection to {where} was cut")


def refusal(response: httpx.Response, body: bytes, where: str) -> A2AError:
    """The error that a response other than a success stands for."""
    if 300 <= response.status_code < 400:
        return InvalidAgentResponse(f"{where} redirects elsewhere; its card may be out of date")
    return error_mapping.from_http(response.status_code, response.headers, body)


def shown(url: httpx.URL) -> str:
    """A URL for an error's text, without the parts that may hold a secret."""
    path = url.raw_path.decode().partition("?")[0]
    return f"{url.scheme}://{url.netloc.decode()}{path}"[:200]


def os_reason(error: OSError) -> str:
    known = error.errno is not None and error.errno > 0  # Look-up failures have negative numbers.
    text = os.strerror(error.errno or 0) if known else error.strerror or str(error) or "it failed"
    return text[:1].lower() + text[1:]


async def read_body(response: httpx.Response, limit: int) -> bytes | None:
    """A streamed response's body, or None if it is over `limit` bytes once decompressed."""
    declared = response.headers.get("content-length", "")
    if declared.isascii() and declared.isdigit() and int(declared[:30]) > limit:
        return None
    body: list[bytes] = []
    async with aclosing(pieces(response)) as arriving:
        async for piece in arriving:
            limit -= len(piece)
            if limit < 0:
                return None
            body.append(piece)
    return b"".join(body)


async def pieces(response: httpx.Response) -> AsyncGenerator[bytes, None]:
    """A streamed response's body as it arrives. httpx would inflate each chunk without a bound."""
    encoding = response.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise InvalidAgentResponse(f"the response is compressed as {encoding[:20]!r}, not as gzip")
    inflater = None if encoding in ("", "identity") else _Inflater()
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for chunk in response.stream:
        for piece in inflater.feed(chunk) if inflater else (chunk,):
            yield piece


class _Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)  # A gzip or a zlib header.

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        piece = b""
        while chunk or len(piece) == _PIECE:
            if self._member.eof:  # gzip allows several members in a row.
                self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._member.decompress(chunk, _PIECE)
            except zlib.error:
                raise InvalidAgentResponse("the compressed response is damaged") from None
            chunk = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            yield piece
