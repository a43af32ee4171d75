"""Signs and checks the proof that an agent works for a user.

A proof is a chain of signed links. The first names the user and the service that the user called.
Each later one is signed by the service that the link before it names, and names the next. So a
proof is of use only to the service at its end, which can lengthen it but cannot change its user.

    first link    signed by the gateway; or by an agent, if the user is that agent itself
    holder link   signed by the key in a caller's token, where the first link vouches for that key
    other links   signed by an agent for its callee, or by the gateway as it forwards a call

No link is a credential. A proof travels inside a token, and the token goes no further than its
callee. So nobody down the chain gets anything that an earlier service would accept.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import jwt
import msgspec
from jwt.utils import base64url_decode
from msgspec import Struct

from moot.protocol.errors import Unauthenticated
from moot.settings import GATEWAY
from moot.trust.keyring import Keyring
from moot.trust.keys import Jwk, Key, verifier
from moot.trust.oidc import UnknownKey

LINK = "moot-link+jwt"
_SEPARATOR = "~"
_MOST_LINKS = 32
_BAD = "The proof of whom this agent works for is not valid"
_EXPIRED = (
    "The proof of whom this agent works for has expired (proof_lifetime and proof_renewal); "
    "the user must send the request again"
)


class Link(Struct, frozen=True, omit_defaults=True):
    """The claims of one link."""

    iss: str = ""
    aud: str = ""
    exp: float = 0  # when the user's request ended; the proof lasts `proof_lifetime` longer
    task: str = ""  # the signer's own
    key: str = ""  # In a holder link, the id of a key that `aud` must have.
    # The rest are in a first link only.
    user: str = ""
    credential: str = ""  # This and `iat` let a revocation reach the proof.
    iat: float = 0
    holder: Jwk | None = None
    scope: str = ""  # of the token that has the holder's key
    origin: tuple[str, str] | None = None  # After a renewal, the agent and task of the user's call.
    seen: float = 0  # After a renewal, when the holder's own task was last seen unfinished.
    is_direct: bool = False  # It comes from a token, so the gateway has no record of the request.
    is_declared: bool = False  # It rests on the word of an agent that is older than proofs.


class Chain(NamedTuple):
    """A proof whose signatures are good."""

    links: list[Link]
    kid: str  # of the key that signed the first link
    ended: float  # when the user's request ended, as far as the proof itself shows
    expires: float
    revoked: str  # what has been revoked, if anything has

    @property
    def first(self) -> Link:
        return self.links[0]

    @property
    def last(self) -> Link:
        return self.links[-1]

    @property
    def origin(self) -> tuple[str, str] | None:
        """The agent that the user called and its task, once that agent has added a link."""
        named = ((link.iss, link.task) for link in self.links if link.task)
        return self.first.origin or next(named, None)

    def lapse(self, now: float) -> str:
        """Return why this proof lets no more work begin, or "" if it still does."""
        if self.revoked:
            return f"The proof of whom this agent works for has ended: {self.revoked} is revoked"
        return _EXPIRED if self.expires <= now else ""


def sign(key: Key, link: Link) -> str:
    """Return a signed link. By itself, a first link is a whole proof."""
    headers = {"typ": LINK, **({"kid": key.kid} if link.iss else {})}
    return jwt.api_jws.encode(msgspec.json.encode(link), key.private, "ES256", headers)


def extend(proof: str, key: Key, link: Link) -> str:
    """Return the proof with one more link."""
    return proof + _SEPARATOR + sign(key, link)


def read(proof: str, keyring: Keyring) -> Chain:
    """Check a proof's signatures and their order.

    Raises:
        UnknownKey: The keyring lacks a key that signed it.
        Unauthenticated: It is not a proof.
    """
    texts = proof.split(_SEPARATOR)
    if len(texts) > _MOST_LINKS:
        raise Unauthenticated(_BAD)
    links: list[Link] = []
    revoked = ""
    for text in texts:
        kid, link = _unchecked(text, LINK)
        if len(links) == 1 and links[0].holder:
            check_held(text, LINK, links[0].holder, keyring)
        elif _may_follow(link, links):
            if (key := keyring.find_ever(link.iss, kid)) is None:
                raise UnknownKey
            _check(text, key["x"], key["y"])
            if keyring.revokes_key(link.iss, kid):
                revoked = "a key that signed it"
        else:
            raise Unauthenticated(_BAD)
        links.append(link)
    first, kid = links[0], _unchecked(texts[0], LINK)[0]
    if first.credential in keyring.revoked or first.iat <= keyring.revoked.get(first.user, -1):
        revoked = "the user's credential"
    # A key that has been replaced vouches for no later request, whatever time it writes.
    limits = [keyring.retiring.get(kid, math.inf)]
    limits += [link.exp for link in links[1:2] if first.holder]
    ended, seen = min(first.exp, *limits), min(first.seen, *limits)
    return Chain(links, kid, ended, max(ended, seen) + keyring.proof_lifetime, revoked)


def check_held(text: str, kind: str, holder: Jwk, keyring: Keyring) -> Link:
    """Return what a token's holder signed for a service, which it knew by one of its keys."""
    link = _unchecked(text, kind)[1]
    _check(text, str(holder.get("x")), str(holder.get("y")))
    if keyring.find_ever(link.aud, link.key) is None:
        raise UnknownKey("The token was made for another service")
    return link


def _may_follow(link: Link, before: list[Link]) -> bool:
    if before:
        return link.iss == before[-1].aud
    return link.iss == GATEWAY or (link.user == f"agent:{link.iss}" and not link.holder)


def _unchecked(text: str, kind: str) -> tuple[str, Link]:
    try:
        header, claims, _ = text.split(".")
        jose = msgspec.json.decode(base64url_decode(header), type=dict[str, str])
        if jose["typ"] == kind:
            return jose.get("kid", ""), msgspec.json.decode(base64url_decode(claims), type=Link)
    except (ValueError, LookupError, RecursionError, msgspec.DecodeError):
        pass
    raise Unauthenticated(_BAD)


@lru_cache(1024)  # The first links of a proof come again with each call.
def _check(text: str, x: str, y: str) -> None:
    try:
        jwt.api_jws.decode(text, verifier(x, y), ["ES256"])
    except (jwt.PyJWTError, ValueError):
        raise Unauthenticated(_BAD) from None
