"""Sends a service a token that is good only there, in place of a caller's own."""

import time
from collections.abc import Mapping
from urllib.parse import unquote

import httpx

from moot.client.cards import check_url
from moot.client.credentials import Credentials, UrlOrigin
from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, refusal, shown
from moot.protocol.cards.model import CARD_PATH, HTTP_CARD_PATH, OLD_CARD_PATH
from moot.protocol.errors import Retryable, UsageError
from moot.telemetry import log
from moot.trust.narrowing import (
    INTRODUCTION_PATH,
    LIFETIME,
    Holder,
    Introduction,
    read_introduction,
)

_LARGEST = 16 * 1024


class Narrowed:
    """Credentials in which a token from `moot token` is narrowed to the service at `url`.

    Such a token is never sent as it is, not even to a service that says that it needs no other.
    Any other credential passes unchanged.
    """

    def __init__(self, credentials: Credentials, http: httpx.AsyncClient, url: str) -> None:
        self._credentials, self._http = credentials, http
        given = check_url(url)
        path = given.raw_path.decode().partition("?")[0].rstrip("/")
        for known in (CARD_PATH, OLD_CARD_PATH, HTTP_CARD_PATH):
            path = path.removesuffix(known)
        self._url = given.copy_with(raw_path=(path + INTRODUCTION_PATH).encode())
        self._service: Introduction | None = None
        self._given, self._sent, self._renew_at = "", "", 0.0

    async def __call__(self) -> Mapping[str, str]:
        headers = dict(await self._credentials())
        given = headers.pop("authorization", "")
        if given != self._given or time.time() >= self._renew_at:
            sent, life = await self._narrow(given)
            self._given, self._sent, self._renew_at = given, sent, time.time() + life
        return {**headers, "authorization": self._sent} if self._sent else headers

    async def _narrow(self, header: str) -> tuple[str, float]:
        """Return the header to send, and for how many seconds."""
        if (holder := Holder.of(header.partition(" ")[2].strip())) is None:
            return header, float("inf")
        self._service = self._service or await self._introduction()
        if self._service is None:
            log.warning(
                "the token is not sent to %s, where no Moot service says that this is its URL",
                shown(self._url).removesuffix(INTRODUCTION_PATH),
            )
            return "", 10
        return f"Bearer {holder.narrowed(self._service)}", LIFETIME / 2

    async def _introduction(self) -> Introduction | None:
        response, body = await self._get(self._url)
        if response.has_redirect_location and self._url.scheme == "http":
            response, body = await self._get(self._url.copy_with(scheme="https"))
        if response.is_error and isinstance(
            error := refusal(response, body, shown(self._url)), Retryable
        ):
            raise error
        found = read_introduction(body)
        return found if found and any(map(self._is_asked, found.urls)) else None

    async def _get(self, url: httpx.URL) -> tuple[httpx.Response, bytes]:
        try:
            async with self._http.stream("GET", url) as response:
                return response, await read_body(response, _LARGEST) or b""
        except HTTP_ERRORS as error:
            raise failure(error, shown(url).removesuffix(INTRODUCTION_PATH)) from error

    def _is_asked(self, base: str) -> bool:
        """Several services may share an origin, so the paths must be the same too."""
        try:
            named = check_url(base + INTRODUCTION_PATH)
        except UsageError:
            return False
        is_covered = UrlOrigin.of(str(self._url)).covers(UrlOrigin.of(str(named)))
        return is_covered and unquote(named.path) == unquote(self._url.path)
