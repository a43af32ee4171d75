"""The mesh's keyring, of which the gateway is the keeper."""

import asyncio
import time

import msgspec

from moot.protocol.codec import digest
from moot.server.membership import KEYRING_AUDIENCE
from moot.settings import GATEWAY, Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, enrolled
from moot.trust.keys import Jwk
from moot.trust.tokens import Signer, sign

_LIFETIME = 600


class Keys:
    """Enrolled keys are the operator's. An open gateway also lets guests hold a free name."""

    def __init__(self, settings: Settings, database: Database, signer: Signer) -> None:
        self._settings, self._signer = settings, signer
        self._guests: Documents[Jwk] = Documents(database, "guests", dict)
        self.trusted: dict[str, list[Jwk]] = {}
        self.guard = Guard(GATEWAY, Keyring(auth=settings.auth))
        self.guard.refresh = self.reload
        self.digest = ""

    async def reload(self) -> None:
        self.trusted = await asyncio.to_thread(enrolled, self._settings.folder)
        guests = {}
        if not self._settings.auth:
            guests = {guest.key: [guest.value] async for guest in self._guests.scan()}
        self._use({**guests, **self.trusted})

    async def welcome(self, name: str, key: Jwk) -> None:
        await self._guests.put(name, key)
        self._use({**self.guard.keyring.keys, name: [key]})

    def _use(self, keys: dict[str, list[Jwk]]) -> None:
        keyring = Keyring(keys, self._settings.auth)
        if keyring != self.guard.keyring:
            self.guard.use(keyring)
            self.digest = digest(keyring)

    def signed(self) -> str:
        claims = {"iss": GATEWAY, "sub": GATEWAY, "aud": KEYRING_AUDIENCE}
        keyring = msgspec.to_builtins(self.guard.keyring)
        return sign(
            self._signer.key, {**claims, "exp": int(time.time()) + _LIFETIME, "keyring": keyring}
        )
