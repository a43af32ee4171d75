"""Fetches other parties' public keys from where the operator said that they are."""

import asyncio
import time
from contextlib import aclosing, suppress
from typing import TypeVar

import httpx
import msgspec

from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, shown
from moot.protocol.errors import A2AError, Unavailable, UsageError
from moot.settings import Limits
from moot.telemetry import log
from moot.trust.keyring import Jwks
from moot.trust.keys import Jwk, public_jwk
from moot.trust.oidc import Issuer, is_safe

T = TypeVar("T")
_FRESH = 300
_AFTER_FAILURE = 5
_MOST_KEYS = 100


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class KeySets:
    """A source is an issuer, or a key set's URL. One that fails keeps the keys it last gave."""

    def __init__(self, http: httpx.AsyncClient | None, settings: Limits) -> None:
        self._http, self._settings = http, settings
        self._keys: dict[str, list[Jwk]] = {}
        self._tried: dict[str, float] = {}
        self._complaints: dict[str, str] = {}

    def keys(self, source: Issuer | str) -> list[Jwk]:
        return self._keys.get(_place(source), [])

    async def refresh(self, source: Issuer | str, age: float | None = None) -> None:
        place, now = _place(source), time.monotonic()
        if age is None:
            age = _AFTER_FAILURE if place in self._complaints else _FRESH
        if place in self._tried and now - self._tried[place] < age:
            return
        self._tried[place] = now
        try:
            self._keys[place] = await self.fetch(source)
            self._complaints.pop(place, None)
        except A2AError as error:
            if self._complaints.get(place) != str(error):
                log.warning("cannot fetch keys, and will keep trying: %s", error)
            self._complaints[place] = str(error)

    async def fetch(self, source: Issuer | str) -> list[Jwk]:
        url = _place(source)
        if isinstance(source, Issuer) and not source.jwks_url:
            found = await self._get(url, _Discovery)
            if found.issuer != source.issuer:
                raise Unavailable(f"{url} is about the issuer {found.issuer[:200]!r}")
            url = found.jwks_uri
        keys = []
        for key in (await self._get(url, Jwks)).keys[:_MOST_KEYS]:
            with suppress(UsageError):  # A set may also hold kinds of key that are no use here.
                keys.append(public_jwk(key))
        return keys

    async def _get(self, url: str, kind: type[T]) -> T:
        assert self._http is not None
        try:
            request = self._http.build_request("GET", url) if is_safe(url) else None
        except (httpx.InvalidURL, ValueError):
            request = None
        if request is None:
            raise Unavailable("keys are fetched only from an https address, or on loopback")
        where = shown(request.url)
        try:
            async with (
                asyncio.timeout(self._settings.connect_timeout),
                aclosing(await self._http.send(request, stream=True)) as response,
            ):
                body = await read_body(response, self._settings.max_card)
        except HTTP_ERRORS as error:
            raise Unavailable(str(failure(error, where))) from None
        if response.status_code != 200:
            raise Unavailable(f"{where} answered with HTTP {response.status_code}")
        try:
            return msgspec.json.decode(body or b"", type=kind)
        except (msgspec.DecodeError, RecursionError):
            raise Unavailable(f"{where} did not answer with the JSON that was expected") from None


def _place(source: Issuer | str) -> str:
    return source if isinstance(source, str) else source.jwks_url or source.discovery_url
