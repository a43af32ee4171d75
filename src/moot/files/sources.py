"""Reaches the service that signed a link.

Its address comes from the registry, and never from the link, so no caller can choose what is
fetched.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

import httpx
import msgspec

from moot.client.files import open_link
from moot.client.transports.pool import HTTP_ERRORS, read_body
from moot.files.links import NO_FILE
from moot.protocol.errors import NotFound, Retryable, Unauthenticated, Unavailable
from moot.protocol.files import Link
from moot.settings import GATEWAY
from moot.store.files.store import File
from moot.trust.callers import Caller
from moot.trust.tokens import Signer

# It gives the base URLs of a service's instances, or none if the mesh has no such service.
Locate = Callable[[str], Awaitable[Sequence[str]]]
# It gives the headers that take a token to the service at one of those URLs.
Authorize = Callable[[str, str], dict[str, str]]
# An upload is kept from when a copy of it has begun until that has ended.
Stage = Literal["", "begun", "ended"]


class Offer(NamedTuple):
    """What a service tells one that takes its own hold on a link's file."""

    file: File
    token: str  # The file is copied with this.


class Sources:
    def __init__(
        self,
        http: httpx.AsyncClient,
        signer: Signer,
        locate: Locate,
        authorize: Authorize = lambda url, token: {"authorization": token},
    ) -> None:
        self._http, self._signer, self._locate = http, signer, locate
        self._authorize = authorize

    async def request(
        self, token: str, start: int = 0, suffix: str = "", caller: Caller | None = None
    ) -> httpx.Response:
        """Ask the service's instances in turn, since each of its stores has files of its own.

        A gateway names the `caller` that it asks for.

        Raises:
            NotFound: No service of this mesh has the file.
            Forbidden: The link is altered or has expired.
            Unavailable: One that may have it does not answer.
        """
        link, is_down = Link.of(token), False
        if link is None:
            raise NotFound(NO_FILE)
        if caller is None and self._signer.name == GATEWAY:
            caller = Caller("agent", GATEWAY)  # It copies a held message's files as an agent does.
        for url in await self._locate(link.service):
            headers = self._authorize(url, self._signer.header(link.service, caller=caller))
            if caller is not None and not caller.issuer:
                headers = {}  # An agent would log a token that names nobody as refused.
            try:
                return await open_link(self._http, f"{url}/files/{token}{suffix}", headers, start)
            except NotFound:
                continue
            # One that does not know our key yet is as good as down. The text may have an address.
            except (Retryable, Unauthenticated):
                is_down = True
        raise not_running() if is_down else NotFound(NO_FILE)

    async def describe(self, token: str, caller: Caller | None = None, copy: Stage = "") -> Offer:
        """Return the file that a link names, or raise as `request` does."""
        suffix = f"/proof?copy={copy}" if copy else "/proof"
        try:
            async with aclosing(await self.request(token, 0, suffix, caller)) as response:
                return msgspec.json.decode(await read_body(response, 8192) or b"", type=Offer)
        except (*HTTP_ERRORS, msgspec.DecodeError):
            raise not_running() from None


def not_running() -> Unavailable:
    return Unavailable("The service that has this file does not answer; try again")
