"""Moot's tokens: ES256 JWTs, whose issuer is the name that the signing key is enrolled under.

A caller's token     signed by the gateway; good anywhere in the mesh
An agent's token     signed by the agent for one callee; `for` names the user it works for
A forwarded token    signed by the gateway for one callee; `caller` is who really called
"""

import time
from pathlib import Path
from typing import Any

import jwt
import msgspec

from moot.protocol.errors import Unauthenticated, UsageError
from moot.protocol.types import new_id
from moot.settings import GATEWAY
from moot.trust.callers import ANONYMOUS, Caller
from moot.trust.keyring import Keyring, identity
from moot.trust.keys import Key

MESH = "moot:mesh"  # No agent's name has a colon.
SCOPE = "a2a"
OPERATOR = "operator"

_LIFETIME = 300
_CLOCK_SKEW = 60
_MOST_CACHED = 10_000


class UnknownKey(Unauthenticated):
    """The token was not signed by a key that is enrolled here"""


def sign(key: Key, claims: dict[str, Any]) -> str:
    return jwt.encode(claims, key.private, "ES256", headers={"kid": key.kid})


def issue(state: Path, subject: str, *, operator: bool = False, lifetime: float) -> str:
    """Make a caller's token with the state folder's gateway key."""
    if not 0 < len(subject) <= 128 or not subject.isprintable():
        raise UsageError("a caller's name must be 1 to 128 printable characters")
    now = int(time.time())
    claims = {
        "iss": GATEWAY,
        "sub": subject,
        "aud": MESH,
        "scope": f"{SCOPE} {OPERATOR}" if operator else SCOPE,
        "jti": new_id(),
        "iat": now,
        "exp": now + int(lifetime),
    }
    return sign(identity(state, GATEWAY), claims)


class Signer:
    """Makes the short-lived tokens that one service calls others with."""

    def __init__(self, name: str, key: Key) -> None:
        self.name = name
        self.key = key
        self._made: dict[tuple[str, str, Caller | None], tuple[str, float]] = {}

    def header(self, audience: str, *, user: str = "", caller: Caller | None = None) -> str:
        """An Authorization header for `audience`."""
        now = time.time()
        made = self._made.get((audience, user, caller))
        if made is None or made[1] < now:
            claims: dict[str, Any] = {"iss": self.name, "sub": self.name, "aud": audience}
            claims.update(iat=int(now), exp=int(now) + _LIFETIME)
            if caller is not None:
                claims["caller"] = msgspec.to_builtins(caller)
            elif user not in ("", ANONYMOUS.subject):
                claims["for"] = user
            if len(self._made) >= _MOST_CACHED:
                self._made.clear()
            made = f"Bearer {sign(self.key, claims)}", now + _LIFETIME - 2 * _CLOCK_SKEW
            self._made[audience, user, caller] = made
        return made[0]


def verified_claims(token: str, keyring: Keyring, audiences: list[str]) -> dict[str, Any]:
    try:
        unchecked = jwt.decode_complete(token, options={"verify_signature": False})
        key = keyring.find(
            str(unchecked["payload"].get("iss")), str(unchecked["header"].get("kid"))
        )
        if key is None:
            raise UnknownKey
        return jwt.decode(
            token,
            jwt.PyJWK(key, "ES256"),
            algorithms=["ES256"],
            audience=audiences,
            options={"require": ["exp", "sub", "aud"], "verify_iat": False},
        )
    except jwt.ExpiredSignatureError:
        raise Unauthenticated("The token has expired") from None
    except jwt.InvalidAudienceError:
        raise Unauthenticated("The token was made for another service") from None
    except (jwt.PyJWTError, UnicodeError):
        raise Unauthenticated("The token is not valid") from None


def verify(token: str, keyring: Keyring, audience: str) -> tuple[Caller, float]:
    """Who holds this token, and until when."""
    claims = verified_claims(token, keyring, [audience, MESH])
    if claims["iss"] != GATEWAY:
        # An agent speaks only for itself, and only to the callee it names.
        if claims["aud"] != audience:
            raise Unauthenticated("The token was made for another service")
        caller = Caller("agent", claims["iss"], str(claims.get("for", "")), (SCOPE,))
    elif "caller" in claims:
        caller = msgspec.convert(claims["caller"], Caller)
    else:
        caller = Caller("moot", claims["sub"], scopes=tuple(claims.get("scope", "").split()))
    return caller, float(claims["exp"])
