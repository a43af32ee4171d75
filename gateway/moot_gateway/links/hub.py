"""Holds this gateway's links, and finds those that other replicas hold.

To the rest of the gateway, a linked instance is an ordinary one whose URL is `link://ID`. The hub
is the httpx transport for that scheme. The store says which replica holds each link, and a request
for a link that is held elsewhere makes one hop to that replica.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx
import msgspec

from moot._utils import backoff
from moot._utils.periodic import until_first
from moot.client.transports.pool import HTTP_ERRORS, failure
from moot.protocol.errors import Unavailable, Unreachable
from moot.server.link.connection import Link, LinkLost
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.tokens import Signer
from moot_gateway.links.exchange import NoLink, end_to_end, send_over

HOP_AUDIENCE = "moot:link"  # No agent's name has a colon.
# In a hop's request, this header has the replica's token. In its response, it says what failed.
HOP_HEADER = "moot-link"
DOWN, LOST = "down", "lost"

_RECONNECTING = 1.0  # A request waits this many seconds for a link that may be about to return.
_HOLDER_LIFETIME = 3600
_MOST_REMEMBERED = 10_000


class Holder(msgspec.Struct):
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

    async def hold(self, link_id: str, link: Link, here: Holder) -> None:
        """Run a link until it ends, or until the same instance opens another. Raise LinkLost."""
        if older := self._links.get(link_id):
            older.close()
        self._links[link_id] = link
        self._own_urls.add(here.url)
        self._elsewhere.pop(link_id, None)
        try:
            await until_first(link.run(), self._announce(link_id, here))
        finally:
            if self._links.get(link_id) is link:
                del self._links[link_id]

    async def _announce(self, link_id: str, here: Holder) -> None:
        """Keep the store saying that the link is here, until it says that a newer one is not."""
        version = None
        while True:
            try:
                version = await self._holders.put(
                    link_id, here, version=version, ttl=_HOLDER_LIFETIME
                )
                if version is None:
                    return
                await asyncio.sleep(_HOLDER_LIFETIME / 4)
            except Unavailable:
                await asyncio.sleep(1)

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
            response = await self._replicas.send(hop, stream=True)
        except HTTP_ERRORS as error:
            self._elsewhere.pop(link_id, None)
            if isinstance(cause := failure(error, f"the replica at {holder.url}"), Unreachable):
                raise NoLink(str(cause)) from None
            raise
        if problem := response.headers.get(HOP_HEADER):
            self._elsewhere.pop(link_id, None)
            await response.aclose()
            raise NoLink() if problem == DOWN else LinkLost("the link was cut")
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
