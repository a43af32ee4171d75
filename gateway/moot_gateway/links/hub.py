"""Holds this gateway's links, and finds those that other replicas hold.

To the rest of the gateway, a linked instance is an ordinary one whose URL is `link://ID`. The hub
is the httpx transport for that scheme. The store says which replica holds each link, and a request
for a link that is held elsewhere makes one hop to that replica.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import httpx
import msgspec

from moot._utils import backoff
from moot._utils.periodic import until_first
from moot.client.transports.pool import HTTP_ERRORS, failure
from moot.protocol.errors import Unavailable, Unreachable
from moot.server.link.connection import SILENT_PERIODS, Link, LinkLost
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.tokens import Signer
from moot_gateway.links.exchange import NoLink, end_to_end, send_over

T = TypeVar("T")

HOP_AUDIENCE = "moot:link"  # No agent's name has a colon.
# In a hop's request, this header has the replica's token. In its response, it says what failed.
HOP_HEADER = "moot-link"
DOWN, LOST = "down", "lost"

_RECONNECTING = 1.0  # A request waits this many seconds for a link that may be about to return.
_HOLDER_LIFETIME = 3600
_MOST_REMEMBERED = 10_000


class Holder(msgspec.Struct, frozen=True):
    """The replica that holds a link, as stored."""

    url: str
    hostname: str = ""  # The name in its certificate, if that is not the URL's host.


class LinkHub(httpx.AsyncBaseTransport):
    """Sends each `link://` request over its link. `replicas` is the pool for hops."""

    def __init__(self, database: Database, signer: Signer, replicas: httpx.AsyncClient) -> None:
        self._signer, self._replicas = signer, replicas
        self._holders = Documents(database, "links", Holder)
        self._links: dict[str, Link] = {}
        self._elsewhere: dict[str, Holder] = {}
        self._own_urls: set[str] = set()
        self._waits: dict[asyncio.Timeout, Holder] = {}

    async def hold(self, link_id: str, link: Link, here: Holder, period: float) -> None:
        """Run a link until it ends, or until the same instance opens another. Raise LinkLost."""
        if older := self._links.get(link_id):
            older.close()
        self._links[link_id] = link
        self._own_urls.add(here.url)
        self._elsewhere.pop(link_id, None)
        try:
            await until_first(link.run(), self._announce(link_id, link, here, period))
        finally:
            if self._links.get(link_id) is link:
                del self._links[link_id]

    async def _announce(self, link_id: str, link: Link, here: Holder, period: float) -> None:
        """Keep the store saying that the link is here, for as long as the agent answers on it.

        A replica that was paused still finds links that their agents have given up, and its write
        can land after that of the replica to which they went.
        """
        due = 0.0
        while True:
            with suppress(Unavailable):
                stored = await self._holders.get(link_id)
                if stored is None or stored.value != here or time.monotonic() > due:
                    await link.confirm()
                    await self._holders.put(link_id, here, ttl=_HOLDER_LIFETIME)
                    due = time.monotonic() + _HOLDER_LIFETIME / 4
            await asyncio.sleep(period)

    async def check_replicas(self, period: float) -> None:
        """Cut the hops to each replica that has fallen silent, as its agents do their links."""
        holders = {*self._elsewhere.values(), *self._waits.values()}
        await asyncio.gather(*(self._check(holder, period) for holder in holders))

    async def _check(self, holder: Holder, period: float) -> None:
        named = {"sni_hostname": holder.hostname or None}
        for _ in range(SILENT_PERIODS):
            with suppress(*HTTP_ERRORS):
                async with asyncio.timeout(period):
                    await self._replicas.get(f"{holder.url}/healthz", extensions=named)
                    return
        self._elsewhere = {key: each for key, each in self._elsewhere.items() if each != holder}
        for wait, awaited in self._waits.items():
            if awaited == holder and not wait.expired():
                wait.reschedule(0)

    async def _unless_silent(self, holder: Holder, work: Awaitable[T]) -> T:
        """Await something from a replica. Raise LinkLost if `check_replicas` gives that one up."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits[wait] = holder
                return await work
        except TimeoutError:
            if wait.expired():
                raise LinkLost("the replica that holds the link is silent") from None
            raise
        finally:
            del self._waits[wait]

    async def send_here(self, request: httpx.Request) -> httpx.Response:
        """Send a request over a link that this replica holds, or raise NoLink."""
        if (link := self._links.get(request.url.host)) is None:
            raise NoLink
        return await send_over(link, request)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        give_up, waits = time.monotonic() + _RECONNECTING, backoff.delays(0.02, 0.2)
        upload = _Upload(request)
        while True:
            try:
                if request.url.host in self._links:
                    return await self.send_here(request)
                return await self._hop(request, upload)
            except NoLink:
                if upload.is_spent or time.monotonic() > give_up:
                    raise
            await asyncio.sleep(next(waits))

    async def _hop(self, request: httpx.Request, upload: "_Upload") -> httpx.Response:
        link_id = request.url.host
        holder = await self._holder_of(link_id)
        token = HOP_HEADER.encode(), self._signer.header(HOP_AUDIENCE).encode()
        hop = httpx.Request(
            request.method,
            f"{holder.url}/links/{link_id}{request.url.raw_path.decode()}",
            headers=[*end_to_end(request.headers.raw), token],
            content=upload.content(),
            extensions={**request.extensions, "sni_hostname": holder.hostname or None},
        )
        try:
            response = await self._unless_silent(holder, self._replicas.send(hop, stream=True))
        except HTTP_ERRORS as error:
            self._elsewhere.pop(link_id, None)
            if isinstance(cause := failure(error, f"the replica at {holder.url}"), Unreachable):
                raise NoLink(str(cause)) from None
            raise
        if problem := response.headers.get(HOP_HEADER):
            self._elsewhere.pop(link_id, None)
            await response.aclose()
            raise NoLink() if problem == DOWN else LinkLost("the link was cut")
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Watched(response.stream, partial(self._unless_silent, holder))
        return response

    async def _holder_of(self, link_id: str) -> Holder:
        if link_id not in self._elsewhere:
            if len(self._elsewhere) >= _MOST_REMEMBERED:
                self._elsewhere.clear()
            with suppress(Unavailable):
                # The store names a link's last holder, even once the link has ended.
                stored = await self._holders.get(link_id)
                if stored and stored.value.url not in self._own_urls:
                    self._elsewhere[link_id] = stored.value
        if (holder := self._elsewhere.get(link_id)) is None:
            raise NoLink
        return holder


class _Watched(httpx.AsyncByteStream):
    """A response's body, each piece of which is awaited through `watch`."""

    def __init__(
        self,
        stream: httpx.AsyncByteStream,
        watch: Callable[[Awaitable[bytes | None]], Awaitable[bytes | None]],
    ) -> None:
        self._stream, self._watch = stream, watch

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pieces = aiter(self._stream)
        while (piece := await self._watch(anext(pieces, None))) is not None:
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Upload:
    """Tells whether a request's body could still be sent again."""

    def __init__(self, request: httpx.Request) -> None:
        self._request = request
        self.is_spent = False

    def content(self) -> bytes | AsyncIterator[bytes]:
        is_whole = isinstance(self._request.stream, httpx.ByteStream)
        return self._request.read() if is_whole else self._pieces()

    async def _pieces(self) -> AsyncIterator[bytes]:
        assert isinstance(self._request.stream, httpx.AsyncByteStream)
        self.is_spent = True
        async for piece in self._request.stream:
            yield piece
