"""Issues and verifies Moot's tokens: ES256 JWTs whose issuer is the key's enrolled name.

A caller's token     signed by the gateway; good anywhere in the mesh, unless its scopes narrow it
An agent's token     signed by the agent for one callee; `for` names the user it works for
A forwarded token    signed by the gateway for one callee; `caller` is who really called,
                     and `credential` the id of what they showed
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jwt
import msgspec

from moot.protocol.errors import Revoked, Unauthenticated, UsageError
from moot.protocol.types import new_id
from moot.settings import GATEWAY
from moot.trust.callers import ANONYMOUS, OPERATOR, SCOPE, Caller, Proof, check_name
from moot.trust.keyring import Keyring, identity
from moot.trust.keys import NAME, Key
from moot.trust.oidc import UnknownKey
from moot.trust.policy import ANY

__all__ = ["METRICS", "OPERATOR", "SCOPE", "Signer", "issue", "sign", "verify"]

MESH = "moot:mesh"  # No agent's name has a colon.
METRICS = "metrics"

_LIFETIME = 300
_CLOCK_SKEW = 60
_MOST_CACHED = 10_000
_LONGEST = 16 * 1024
_LONGEST_USER = 400


def sign(key: Key, claims: dict[str, Any]) -> str:
    return jwt.encode(claims, key.private, "ES256", headers={"kid": key.kid})


def scopes_for(only: Sequence[str], operator: bool, metrics: bool = False) -> tuple[str, ...]:
    """The scopes of a credential. Each of `only` is `AGENT` or `AGENT/SKILL`."""
    if bool(only) + operator + metrics > 1:
        raise UsageError("give only one of --scope, --operator and --metrics")
    if metrics:
        return (METRICS,)
    for each in only:
        agent, slash, skill = each.partition("/")
        if not NAME.fullmatch(agent) or (slash and skill.split() != [skill]):
            raise UsageError(f"a scope is AGENT or AGENT/SKILL, not {each[:80]!r}")
    return (SCOPE, OPERATOR) if operator else tuple(f"{SCOPE}:{each}" for each in only) or (SCOPE,)


def issue(
    state: Path,
    subject: str,
    *,
    operator: bool = False,
    only: Sequence[str] = (),
    metrics: bool = False,
    lifetime: float,
) -> str:
    """Make a caller's token with the state folder's gateway key."""
    now = time.time()
    claims = {
        "iss": GATEWAY,
        "sub": check_name(subject),
        "aud": MESH,
        "scope": " ".join(scopes_for(only, operator, metrics)),
        "jti": new_id(),
        "iat": now,  # Exact, so that a token made just after a revocation is good.
        "exp": int(now + lifetime),
    }
    return sign(identity(state, GATEWAY), claims)


class Signer:
    """Makes the short-lived tokens that one service calls others with."""

    def __init__(self, name: str, key: Key) -> None:
        self.name = name
        self.key = key
        self.keys = [key]  # All of its keys that count; two during a rotation. Changed in place.
        self._made: dict[tuple[str, str, Caller | None, str], tuple[str, float]] = {}

    def use(self, key: Key) -> None:
        self.key, self._made = key, {}

    def header(
        self, audience: str, *, user: str = "", caller: Caller | None = None, credential: str = ""
    ) -> str:
        """An Authorization header for `audience`."""
        now, asked = time.time(), (audience, user, caller, credential)
        made = self._made.get(asked)
        if made is None or made[1] < now:
            claims: dict[str, Any] = {"iss": self.name, "sub": self.name, "aud": audience}
            claims.update(iat=now, exp=int(now) + _LIFETIME)
            if caller is not None:
                claims.update(caller=msgspec.to_builtins(caller), credential=credential)
            elif user not in ("", ANONYMOUS.subject):
                claims["for"] = user
            if len(self._made) >= _MOST_CACHED:
                self._made.clear()
            made = f"Bearer {sign(self.key, claims)}", now + _LIFETIME - 2 * _CLOCK_SKEW
            self._made[asked] = made
        return made[0]


@contextmanager
def refusing() -> Iterator[None]:
    """Turn whatever reading a stranger's token can raise into a reason that quotes none of it."""
    try:
        yield
    except jwt.ExpiredSignatureError:
        raise Unauthenticated("The token has expired") from None
    except jwt.ImmatureSignatureError:
        raise Unauthenticated("The token is not valid yet; check the clocks") from None
    except jwt.InvalidAudienceError:
        raise Unauthenticated("The token was made for another service (aud)") from None
    except jwt.MissingRequiredClaimError as error:
        raise Unauthenticated(f"The token has no {error.claim} claim") from None
    except jwt.InvalidSignatureError:
        raise Unauthenticated("The token is not valid: its signature does not match") from None
    except jwt.exceptions.InvalidSubjectError:
        raise Unauthenticated("The token's sub claim is not a text") from None
    except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
        raise Unauthenticated("The token is not valid: it is not a well-formed JWT") from None


def unchecked(token: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A token's header and claims, to choose a key by and for nothing else."""
    with refusing():
        whole = jwt.decode_complete(token, options={"verify_signature": False})
    return whole["header"], whole["payload"]


def bearer_of(header: str) -> str:
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("A bearer token is required; `moot token NAME` makes one")
    if len(token) > _LONGEST:
        raise Unauthenticated("The token is too long")
    return token.strip()


def verified_claims(token: str, keyring: Keyring, audiences: list[str]) -> dict[str, Any]:
    header, claims = unchecked(token)
    # The same keys sign cards, whose signatures must never pass for tokens.
    if header.get("alg") != "ES256" or header.get("typ") != "JWT":
        raise Unauthenticated("The token's algorithm or type is not accepted")
    kid = str(header.get("kid"))
    key = keyring.find(str(claims.get("iss")), kid)
    if key is None and kid in keyring.revoked:
        raise Revoked(f"The key {kid} has been revoked")
    if key is None:
        raise UnknownKey
    with refusing():
        return jwt.decode(
            token,
            jwt.PyJWK(key, "ES256"),
            algorithms=["ES256"],
            audience=audiences,
            options={"require": ["exp", "sub", "aud"], "verify_iat": False},
        )


def verify(token: str, keyring: Keyring, audience: str) -> Proof:
    claims = verified_claims(token, keyring, [audience, MESH])
    kid = unchecked(token)[0]["kid"]
    with refusing():
        expires, issued = float(claims["exp"]), float(claims.get("iat", 0))
        if claims["iss"] != GATEWAY:
            return Proof(_agent(claims, audience), expires, issued, (kid,))
        if "caller" in claims:
            ids = str(claims.get("credential", "")), kid
            return Proof(msgspec.convert(claims["caller"], Caller), expires, issued, ids, True)
        caller = Caller("moot", claims["sub"], scopes=tuple(str(claims.get("scope", "")).split()))
        return Proof(caller, expires, issued, (str(claims.get("jti", "")), kid))


def _agent(claims: dict[str, Any], audience: str) -> Caller:
    """An agent speaks only as itself, and only to the callee that it names."""
    if claims["aud"] != audience:
        raise Unauthenticated("The token was made for another service")
    user = claims.get("for", "")
    if not isinstance(user, str) or len(user) > _LONGEST_USER or not user.isprintable():
        raise ValueError
    if user == ANY:
        raise ValueError
    return Caller("agent", str(claims["iss"]), user, (SCOPE,))
