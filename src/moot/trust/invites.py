"""An invitation holds a single-use key, and what its guest needs to recognise the gateway.

The gateway keeps only that key's public half. The guest signs its own public key with it, so
someone who sees the request learns nothing that would let them join in the guest's place.
"""

import ssl
import time

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.utils import base64url_decode, base64url_encode

from moot.protocol.errors import UsageError
from moot.trust.keys import NAME, Jwk, Key, signing_jwk
from moot.trust.tokens import sign

AUDIENCE = "moot:invite"
_PREFIX = "moot_invite_"


class Invite(msgspec.Struct, frozen=True, array_like=True):
    name: str
    secret: bytes
    x: str  # With `y`, the gateway's public key.
    y: str
    ca: bytes  # in DER; empty if the mesh has no private CA

    @classmethod
    def of(cls, name: str, key: Key, gateway: Jwk, ca: str) -> "Invite":
        secret = key.private.private_numbers().private_value.to_bytes(32)
        der = ssl.PEM_cert_to_DER_cert(ca) if ca else b""
        return cls(name, secret, gateway["x"], gateway["y"], der)

    @classmethod
    def read(cls, text: str) -> "Invite":
        try:
            packed = base64url_decode("".join(text.split()).removeprefix(_PREFIX))
            invite = msgspec.msgpack.decode(packed, type=cls)
            if invite.ca:
                x509.load_der_x509_certificate(invite.ca)
            if invite.key and invite.gateway and NAME.fullmatch(invite.name):
                return invite
        except (ValueError, UsageError, msgspec.DecodeError, RecursionError):
            pass
        raise UsageError("the invite is damaged; copy all that `moot invite` printed")

    def text(self) -> str:
        return _PREFIX + base64url_encode(msgspec.msgpack.encode(self)).decode()

    @property
    def key(self) -> Key:
        return Key(ec.derive_private_key(int.from_bytes(self.secret), ec.SECP256R1()))

    @property
    def gateway(self) -> Jwk:
        return signing_jwk({"kty": "EC", "crv": "P-256", "x": self.x, "y": self.y})

    def application(self, own: Jwk) -> str:
        # The gateway times the invite itself, so this need not depend on the guest's clock.
        claims = {"iss": self.name, "sub": self.name, "aud": AUDIENCE, "key": own}
        return sign(self.key, {**claims, "exp": int(time.time()) + 86_400})
