"""An agent's place in a mesh: it registers, renews its lease, and keeps the mesh's keyring."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec

from moot.client.directory import Directory, Registration
from moot.protocol.codec import digest, dumps, loads
from moot.protocol.errors import A2AError, MootError, Unauthenticated, UsageError
from moot.protocol.types import new_id
from moot.server.address import is_loopback
from moot.server.cards import Published
from moot.settings import GATEWAY, Settings
from moot.telemetry import log
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, enrolled
from moot.trust.keys import Jwk, write_private
from moot.trust.tokens import Signer, UnknownKey, verified_claims

KEYRING_AUDIENCE = "moot:keyring"
_RETRY = 1.0


class Membership:
    """The last keyring is kept on disk, so callers are known even while the gateway is down."""

    def __init__(
        self, directory: Directory, signer: Signer, guard: Guard, settings: Settings
    ) -> None:
        self._directory, self._signer, self._guard = directory, signer, guard
        self._settings = settings
        self._path = settings.folder / "joined" / f"{signer.name}-{digest(directory.url)[:12]}.json"
        self._instance = new_id()
        self._complaint = ""
        self._keyring: Keyring | None = None
        with suppress(OSError, msgspec.DecodeError):
            self._keyring = msgspec.json.decode(self._path.read_bytes(), type=Keyring)
        self._apply()
        guard.refresh = self.refresh

    def _apply(self) -> None:
        """Until the gateway has said that its mesh is open, this agent is closed."""
        settings = self._settings
        keyring = self._keyring or Keyring(enrolled(settings.folder), auth=not settings.open)
        exposed = not (is_loopback(settings.host) or settings.open)
        self._guard.use(
            msgspec.structs.replace(keyring, auth=keyring.auth or settings.auth or exposed)
        )

    async def refresh(self) -> None:
        with suppress(MootError, TimeoutError):
            async with asyncio.timeout(self._settings.connect_timeout):
                await self._fetch_keyring()

    async def _fetch_keyring(self) -> None:
        token = await self._directory.keyring()
        try:
            trusted = Keyring({GATEWAY: await self._gateway_keys()})
            claims = verified_claims(token, trusted, [KEYRING_AUDIENCE])
        except UnknownKey:
            raise UsageError(
                "the gateway's key is not the one that this agent trusts; if it was replaced, "
                f"delete {self._path} and update trusted/{GATEWAY}.json in the state folder"
            ) from None
        keyring = msgspec.convert(claims["keyring"], Keyring)
        if keyring != self._keyring:
            self._keyring = keyring
            self._apply()
            with suppress(OSError, UsageError):
                await asyncio.to_thread(write_private, self._path, dumps(keyring))

    async def _gateway_keys(self) -> list[Jwk]:
        known = enrolled(self._settings.folder).get(GATEWAY, [])
        if self._keyring is not None:
            return known + self._keyring.keys.get(GATEWAY, [])
        # The first answer is believed only where nobody can stand in between.
        url = urlsplit(self._directory.url)
        if url.scheme == "https" or is_loopback(url.hostname or "") or self._settings.open:
            return known + await self._directory.gateway_keys()
        return known

    async def keep(self, store: str, describe: Callable[[], tuple[str, Published]]) -> None:
        """Stay registered. `describe` gives this instance's URL and its card."""
        registered = ""
        while True:
            url, card = describe()
            registration = Registration(url, store, card.etag)
            if registered != card.etag:
                registration.card, registration.key = loads(card.body), self._signer.key.jwk
            wait = _RETRY
            try:
                async with asyncio.timeout(self._settings.connect_timeout):
                    lease = await self._directory.register(
                        self._signer.name, self._instance, registration
                    )
                    if self._keyring is None or lease.keyring != digest(self._keyring):
                        await self._fetch_keyring()
                if lease.seconds and (self._complaint or not registered):
                    log.info("registered with the gateway at %s", self._directory.url)
                registered, self._complaint = card.etag if lease.seconds else "", ""
                # The keyring may just have changed the card, by opening or closing the agent.
                wait = lease.seconds / 4 if registered == describe()[1].etag else 0.05
            except (MootError, TimeoutError) as error:
                self._complain(error)
            await asyncio.sleep(wait)

    def _complain(self, error: Exception) -> None:
        reason = str(error) or "it did not answer in time"
        if isinstance(error, Unauthenticated):
            reason = f"this agent's key is not enrolled there ({reason})"
        if reason != self._complaint:
            log.warning("cannot register with the gateway, and will keep trying: %s", reason)
        self._complaint = reason

    async def leave(self) -> None:
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(1):
                await self._directory.leave(self._signer.name, self._instance)
