"""Turns a request's credentials into a Caller, alike on every binding."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from moot.protocol.errors import Unauthenticated
from moot.trust import tokens
from moot.trust.callers import ANONYMOUS, Caller
from moot.trust.keyring import Keyring

_MOST_CACHED = 10_000
_REFRESH_GAP = 0.5


class Guard:
    def __init__(self, audience: str, keyring: Keyring) -> None:
        self.audience = audience
        self.keyring = keyring
        # Fetches the latest keyring; called when a token names a key that is not in this one.
        self.refresh: Callable[[], Awaitable[None]] | None = None
        self._verified: dict[str, tuple[Caller, float]] = {}
        self._refreshing = asyncio.Lock()
        self._refreshed = 0.0

    @property
    def closed(self) -> bool:
        return self.keyring.auth

    def use(self, keyring: Keyring) -> None:
        if keyring != self.keyring:
            self.keyring = keyring
            self._verified.clear()

    def security(self) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
        """The schemes and requirements for a card: exactly what `authenticate` enforces."""
        if not self.closed:
            return {}, []
        scheme = {"httpAuthSecurityScheme": {"scheme": "Bearer", "bearerFormat": "JWT"}}
        return {"bearer": scheme}, [{"schemes": {"bearer": {"list": [tokens.SCOPE]}}}]

    def allows(self, caller: Caller, agent: str, skill: str = "") -> bool:
        """Whether a caller may see and call an agent or, given one, its skill."""
        return True

    def is_operator(self, caller: Caller) -> bool:
        return not self.closed or tokens.OPERATOR in caller.scopes

    async def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """An open service still honours a good token, so that callers stay apart."""
        header = headers.get("authorization", "")
        known = self._verified.get(header)
        if known is not None and known[1] > time.time():
            return known[0]
        if not header and not self.closed:
            return ANONYMOUS
        try:
            known = await self._verify(header)
        except Unauthenticated:
            if self.closed:
                raise
            return ANONYMOUS
        if len(self._verified) >= _MOST_CACHED:
            self._verified.clear()
        self._verified[header] = known
        return known[0]

    async def _verify(self, header: str) -> tuple[Caller, float]:
        scheme, _, token = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("A bearer token is required; `moot token NAME` makes one")
        try:
            return tokens.verify(token.strip(), self.keyring, self.audience)
        except tokens.UnknownKey:
            await self._refresh_keys()
            return tokens.verify(token.strip(), self.keyring, self.audience)

    async def _refresh_keys(self) -> None:
        # Requests share one refresh and refreshes are spaced, so bad tokens cause little work.
        asked = time.monotonic()
        async with self._refreshing:
            if self.refresh is not None and self._refreshed < asked:
                await asyncio.sleep(self._refreshed + _REFRESH_GAP - time.monotonic())
                self._refreshed = time.monotonic()
                await self.refresh()
