"""Moves a service to a new key, with no moment at which its tokens are refused.

1. A new key appears at the top of the service's key file.
2. The old key vouches for it, which enrols it and sets the time at which the old one ends.
3. Once every agent has had time to hear of the new key, the service signs with it.
"""

import time
from collections.abc import Awaitable, Callable

from moot.settings import Settings
from moot.telemetry import log
from moot.trust.guard import Guard
from moot.trust.keys import Jwk, Key, key_path, read_keys
from moot.trust.tokens import Signer

Announce = Callable[[Key, Jwk], Awaitable[None]]


class Rotation:
    def __init__(
        self, signer: Signer, guard: Guard, settings: Settings, announce: Announce
    ) -> None:
        self._signer, self._guard, self._announce = signer, guard, announce
        self._path = key_path(settings.folder, signer.name)
        self._spread = settings.trust_refresh * 2  # to a gateway's replicas, then to their agents
        self._known_since: dict[str, float] = {}

    def held(self) -> list[Key]:
        """Newest first. Keys in use stay held when a mounted secret is replaced outright."""
        keys = [*read_keys(self._path), *self._signer.keys, self._signer.key]
        return list({key.kid: key for key in keys}.values())

    async def step(self) -> None:
        signer = self._signer
        newest, *older = held = self.held()
        for old in filter(self._counts, older):
            if old.kid not in self._guard.keyring.retiring:
                await self._announce(old, newest.jwk)
        if not (counting := list(filter(self._counts, held))):
            return
        signer.keys[:] = counting
        best, now = counting[0], time.monotonic()
        is_spread = now - self._known_since.setdefault(best.kid, now) >= self._spread
        if best.kid != signer.key.kid and (is_spread or not self._counts(signer.key)):
            signer.use(best)
            log.info("%s now signs with the key %s", signer.name, best.kid)

    def _counts(self, key: Key) -> bool:
        return self._guard.keyring.find(self._signer.name, key.kid) is not None
