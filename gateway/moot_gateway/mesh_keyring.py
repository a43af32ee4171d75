"""Builds and signs the mesh's keyring, which the gateway hands to its agents."""

import time

import msgspec

from moot.server.admin.enrolment import KEYRING_AUDIENCE, SignedKeyring
from moot.server.admin.keyring_manager import KeyringManager, TrustRecord
from moot.settings import GATEWAY
from moot.trust.keys import Jwk
from moot.trust.tokens import sign

_LIFETIME = 600
_VENDOR_GAP = 1


class MeshKeyring(KeyringManager):
    """Holds the keys that the operator enrolled. An open gateway also lets a guest take a free
    name.
    """

    _signed = ("", 0.0, SignedKeyring([]))

    async def add_guest(self, name: str, key: Jwk) -> None:
        self.check_free(name, key)
        await self.add(TrustRecord("guest", key["kid"], name, key=key))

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
