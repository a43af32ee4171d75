"""Narrows a caller's token to one service, with no help from the gateway.

A token from `moot token` holds a private key, and a link in which the gateway vouches for that key.
Moot's client keeps the token to itself, and sends what it signs with the key: a short-lived token
for the one service that it is calling.

A service could claim another's name, to be sent a token for that one. So the client first asks for
the service's introduction, in which a key signs for the URLs that its holder is reached at, and the
token names that key.
"""

import time
from functools import lru_cache
from typing import Any, NamedTuple

import jwt
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.utils import from_base64url_uint, to_base64url_uint
from msgspec import Struct

from moot.protocol.errors import Unauthenticated, UsageError
from moot.settings import GATEWAY
from moot.trust import delegation
from moot.trust.callers import Caller, Proof
from moot.trust.delegation import Link
from moot.trust.keyring import Keyring
from moot.trust.keys import Jwk, Key, signing_jwk, verifier

INTRODUCTION_PATH = "/.well-known/moot-service"
NARROWED = "moot-narrowed+jwt"
LIFETIME = 3600  # The client's clock may be out by half of this.
_INTRODUCTION = "moot-service+jwt"


class Introduction(Struct):
    """A service's name, one of its keys, and the base URLs that it was reached at."""

    name: str
    key: Jwk
    urls: tuple[str, ...]


class Holder(NamedTuple):
    """What a client takes from a token in order to narrow it."""

    link: str
    key: Key

    @classmethod
    def of(cls, token: str) -> "Holder | None":
        """Return None for any credential that holds no key."""
        try:
            claims = jwt.decode(token, options={"verify_signature": False})
            if claims["iss"] != GATEWAY:
                return None
            link, secret = claims["holder"]
            number = from_base64url_uint(secret)
            return cls(str(link), Key(ec.derive_private_key(number, ec.SECP256R1())))
        except (jwt.PyJWTError, LookupError, TypeError, ValueError):
            return None

    def narrowed(self, service: Introduction) -> str:
        """Return a token that only this service accepts."""
        link = Link(aud=service.name, key=service.key["kid"], exp=int(time.time()) + LIFETIME)
        proof = delegation.extend(self.link, self.key, link)
        claims = {**msgspec.to_builtins(link), "proof": proof}
        return jwt.encode(claims, self.key.private, "ES256", headers={"typ": NARROWED})


def holder_claim(gateway_key: Key, first: Link) -> list[str]:
    """Return the claim that lets a token be narrowed."""
    key = Key()
    vouching = msgspec.structs.replace(first, holder={"x": key.jwk["x"], "y": key.jwk["y"]})
    secret = to_base64url_uint(key.private.private_numbers().private_value)
    return [delegation.sign(gateway_key, vouching), secret.decode()]


def verify(token: str, claims: dict[str, Any], keyring: Keyring, audience: str) -> Proof:
    """Return what a narrowed token shows. Expiry and revocation are left to the guard."""
    proof = str(claims.get("proof"))
    chain = delegation.read(proof, keyring)
    if not (first := chain.first).holder:
        raise Unauthenticated("The token is not valid: nobody vouches for its key")
    own = delegation.check_held(token, NARROWED, first.holder, keyring)
    if own.aud != audience or chain.links[1:] != [own]:
        raise Unauthenticated("The token was made for another service (aud)")
    caller = Caller("moot", first.user, scopes=tuple(first.scope.split()))
    expires = min(own.exp, first.exp, keyring.retiring.get(chain.kid, first.exp))
    return Proof(caller, expires, first.iat, (first.credential, chain.kid), chain=proof)


@lru_cache(1024)
def introduce(name: str, key: Key, urls: tuple[str, ...]) -> str:
    """Return a service's signed introduction."""
    claims = msgspec.json.encode(Introduction(name, key.jwk, urls))
    return jwt.api_jws.encode(claims, key.private, "ES256", {"typ": _INTRODUCTION})


def read_introduction(signed: bytes) -> Introduction | None:
    """Return an introduction that its own key signed, or None for anything else."""
    try:
        whole = jwt.api_jws.decode_complete(signed, options={"verify_signature": False})
        found = msgspec.json.decode(whole["payload"], type=Introduction)
        found.key = signing_jwk(found.key)  # This works its id out anew.
        jwt.api_jws.decode(signed, verifier(found.key["x"], found.key["y"]), ["ES256"])
    except (jwt.PyJWTError, msgspec.DecodeError, UsageError, ValueError, RecursionError):
        return None
    return found if whole["header"].get("typ") == _INTRODUCTION else None
