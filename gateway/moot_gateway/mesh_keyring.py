"""Builds and signs the mesh's keyring, which the gateway hands to its agents."""

import asyncio
import time
from collections.abc import Iterable
from functools import cached_property

import msgspec

from moot.server.admin.enrolment import KEYRING_AUDIENCE, SignedKeyring
from moot.server.admin.keyring_manager import KeyringManager, TrustRecord
from moot.settings import GATEWAY
from moot.store.documents import Documents
from moot.trust.keys import Jwk
from moot.trust.tokens import sign

_LIFETIME = 600
_VENDOR_GAP = 1
_SINCE, _AGENT = "since", "agent/"
_DECLARING = 3600  # An agent's replicas have this long after the first of them has declared.


class MeshKeyring(KeyringManager):
    """Holds the keys that the operator enrolled. An open gateway also lets a guest take a free
    name.
    """

    _signed = ("", 0.0, SignedKeyring([]))

    async def add_guest(self, name: str, key: Jwk) -> None:
        self.check_free(name, key)
        await self.add(TrustRecord("guest", key["kid"], name, key=key))

    @cached_property
    def _adoption(self) -> Documents[float]:
        """When proofs began, and when each agent from before then declared its tasks, or 0."""
        return Documents(self._database, "proof-adoption", float)

    async def require_proofs(self, known: Iterable[str]) -> None:
        """Begin to require proofs, if this gateway is closed.

        At its first closed start, the `known` agents may have unfinished tasks that have none.
        Each agent's word is taken as it was before, until it has declared those tasks.
        """
        if not self.guard.closed:
            if self._proofs_since:
                await self._adoption.delete(_SINCE)
        elif not self._proofs_since:
            life = self.settings.proof_lifetime
            await asyncio.gather(*(self._adoption.put(_AGENT + n, 0, ttl=life) for n in known))
            await self._adoption.put(_SINCE, time.time(), version=0)
        await self.reload()

    async def accept_declaration(self, agent: str) -> bool:
        """Return whether an agent may still declare tasks that have no proof."""
        if not self._proofs_since or (found := await self._adoption.get(_AGENT + agent)) is None:
            return False
        if not found.value:
            await self._adoption.put(found.key, time.time(), ttl=_DECLARING)
            await self.reload()
        return True

    async def _read_more(self) -> None:
        stored = {each.key: each.value async for each in self._adoption.scan()}
        self._proofs_since = stored.pop(_SINCE, 0.0)
        self._unproved = [key.removeprefix(_AGENT) for key, at in stored.items() if not at]

    async def refresh_vendors(self) -> None:
        """Fetch the vendors' keys again, since one of them may just have rotated its key."""
        await self.reload()
        await self.fetch_key_sets(_VENDOR_GAP)

    def signed(self) -> SignedKeyring:
        """Return the signed keyring. Every agent asks after a change, so one signing serves all."""
        now, keyring = time.time(), self.guard.keyring
        if self._signed[0] != self.digest or abs(now - self._signed[1]) > _LIFETIME / 10:
            claims = {"iss": GATEWAY, "sub": GATEWAY, "aud": KEYRING_AUDIENCE}
            whole = {**claims, "exp": int(now) + _LIFETIME, "keyring": msgspec.to_builtins(keyring)}
            tokens = [sign(key, whole) for key in self.rotation.held()]
            self._signed = self.digest, now, SignedKeyring(tokens)
        return self._signed[2]
