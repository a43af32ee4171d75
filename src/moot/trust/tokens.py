"""Issues and verifies Moot's tokens: ES256 JWTs whose issuer is the key's enrolled name.

A caller's token     signed by the gateway, for the gateway or else for one agent
An agent's token     signed by the agent for one callee; `for` names the user it works for
A forwarded token    signed by the gateway for one callee; `caller` is who really called,
                     and `credential` the id of what they showed

A token for an agent may hold a `proof`, with which that agent can work for the user in its turn.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jwt
import msgspec
from jwt.utils import base64url_decode
from msgspec.structs import replace

from moot.protocol.errors import Revoked, Unauthenticated, UsageError
from moot.protocol.types import new_id
from moot.settings import GATEWAY
from moot.trust import delegation, narrowing
from moot.trust.callers import ANONYMOUS, NO_PROOF, OPERATOR, SCOPE, Caller, Proof, check_name
from moot.trust.delegation import Link
from moot.trust.keyring import Keyring, identity
from moot.trust.keys import NAME, Key, verifier
from moot.trust.oidc import UnknownKey
from moot.trust.policy import ANY

MESH = "moot:mesh"  # No agent's name has a colon.
METRICS = "metrics"

_LIFETIME = 300
_CLOCK_SKEW = 60
_MOST_CACHED = 10_000
_LONGEST = 16 * 1024
_LONGEST_USER = 400
_read_object = msgspec.json.Decoder(dict[str, Any]).decode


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
    audience: str = MESH,
    lifetime: float,
) -> str:
    """Make a caller's token with the state folder's gateway key."""
    if audience != MESH and not NAME.fullmatch(audience):
        raise UsageError(f"an audience is one agent's name, not {audience[:80]!r}")
    now = time.time()  # It is exact, so that a token made just after a revocation is good.
    caller = Caller("moot", check_name(subject), scopes=scopes_for(only, operator, metrics))
    shown = Proof(caller, int(now + lifetime), now, (new_id(),))
    return for_caller(identity(state, GATEWAY), shown, audience)


def for_caller(key: Key, shown: Proof, audience: str) -> str:
    """Make a token that names the same caller as `shown`, and is revoked along with it."""
    caller = shown.caller
    claims: dict[str, Any] = {
        "iss": GATEWAY,
        "sub": caller.subject,
        "aud": audience,
        "scope": " ".join(caller.scopes),
        "jti": shown.credential,
        "iat": shown.issued,
        "exp": int(shown.expires),
        **({} if caller.issuer == "moot" else {"idp": caller.issuer}),
    }
    first = _first_link(caller, shown, "" if audience == MESH else audience, int(shown.expires))
    first = replace(first, is_direct=True)
    if audience == MESH and caller.scopes != (METRICS,):
        claims["holder"] = narrowing.holder_claim(key, replace(first, scope=claims["scope"]))
    elif audience not in (MESH, GATEWAY):
        claims["proof"] = delegation.sign(key, first)
    return sign(key, claims)


def _first_link(caller: Caller, shown: Proof, audience: str, ends: float) -> Link:
    issued = time.time() if shown is NO_PROOF else shown.issued  # A schedule shows nothing.
    return Link(GATEWAY, audience, ends, user=caller.user, credential=shown.credential, iat=issued)


class Signer:
    """Makes the short-lived tokens that one service calls others with."""

    def __init__(self, name: str, key: Key) -> None:
        self.name = name
        self.key = key
        self.keys = [key]  # All of its keys that count; two during a rotation. Changed in place.
        self._made: dict[tuple[Any, ...], tuple[str, float]] = {}

    def use(self, key: Key) -> None:
        self.key, self._made = key, {}

    def header(
        self,
        audience: str,
        *,
        user: str = "",
        proof: str = "",
        task: str = "",
        caller: Caller | None = None,
        credential: str = "",
    ) -> str:
        """An Authorization header for `audience`. An agent hands on the `proof` of its `task`."""
        claims: dict[str, Any] = {} if user in ("", ANONYMOUS.subject) else {"for": user}
        if proof:  # Each task's is another, so these are not kept.
            link = Link(self.name, audience, task=task)
            return self._sign(
                audience, {**claims, "proof": delegation.extend(proof, self.key, link)}
            )
        return self._kept(
            (audience, user, caller, credential),
            lambda: claims if caller is None else _forwarding(caller, credential),
        )

    def forwarded_message(self, audience: str, caller: Caller, shown: Proof) -> str:
        """The gateway's header for a message, which alone lets an agent work for its sender."""

        def claims() -> dict[str, Any]:
            if caller.on_behalf_of and shown.chain:  # A new first link would give it more time.
                proof = delegation.extend(shown.chain, self.key, Link(self.name, audience))
            else:
                first = _first_link(caller, shown, audience, int(time.time()) + _LIFETIME)
                proof = delegation.sign(self.key, replace(first, is_declared=caller.is_delegated))
            return {**_forwarding(caller, shown.credential), "proof": proof}

        if not caller.issuer:
            return self.header(audience, caller=caller)
        if caller.on_behalf_of:
            return self._sign(audience, claims())
        return self._kept((audience, caller, shown.credential, shown.issued), claims)

    def _kept(self, asked: tuple[Any, ...], claims: Callable[[], dict[str, Any]]) -> str:
        now, made = time.time(), self._made.get(asked)
        if made is None or made[1] < now:
            if len(self._made) >= _MOST_CACHED:
                self._made.clear()
            made = self._sign(asked[0], claims()), now + _LIFETIME - 2 * _CLOCK_SKEW
            self._made[asked] = made
        return made[0]

    def _sign(self, audience: str, claims: dict[str, Any]) -> str:
        now, own = time.time(), {"iss": self.name, "sub": self.name, "aud": audience}
        return (
            f"Bearer {sign(self.key, {**own, 'iat': now, 'exp': int(now) + _LIFETIME, **claims})}"
        )


def _forwarding(caller: Caller, credential: str) -> dict[str, Any]:
    return {"caller": msgspec.to_builtins(caller), "credential": credential}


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
    except (jwt.PyJWTError, KeyError, ValueError, TypeError, OverflowError, RecursionError):
        raise Unauthenticated("The token is not valid: it is not a well-formed JWT") from None


def unchecked(token: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A token's header and claims, to choose a key by and for nothing else."""
    with refusing():  # PyJWT takes much longer, and it reads the token again to check it.
        header, claims, _ = token.split(".")
        return _read_object(base64url_decode(header)), _read_object(base64url_decode(claims))


def bearer_of(header: str) -> str:
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("A bearer token is required; `moot token NAME` makes one")
    if len(token) > _LONGEST:
        raise Unauthenticated("The token is too long")
    return token.strip()


def verified_claims(token: str, keyring: Keyring, audiences: list[str]) -> dict[str, Any]:
    return _verified(token, keyring, audiences)[0]


def _verified(token: str, keyring: Keyring, audiences: list[str]) -> tuple[dict[str, Any], str]:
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
        claims = jwt.decode(
            token,
            verifier(key["x"], key["y"]),
            algorithms=["ES256"],
            audience=audiences,
            options={"require": ["exp", "sub", "aud"], "verify_iat": False},
        )
    return claims, kid


def verify(token: str, keyring: Keyring, audience: str) -> Proof:
    claims, kid = _verified(token, keyring, [audience, MESH])
    with refusing():
        expires, issued = float(claims["exp"]), float(claims.get("iat", 0))
        chain = str(claims.get("proof", ""))
        if claims["iss"] != GATEWAY:
            proof = Proof(_agent(claims, audience), expires, issued, (kid,), chain=chain)
            return _delegated(proof, keyring, audience)
        if "caller" in claims:
            caller = msgspec.convert(claims["caller"], Caller)
            ids = str(claims.get("credential", "")), kid
            return Proof(caller, expires, issued, ids, True, chain)
        scopes = tuple(str(claims.get("scope", "")).split())
        if claims["aud"] != audience and scopes != (METRICS,):
            refuse_at_member(keyring, audience)
        caller = Caller(str(claims.get("idp", "moot")), claims["sub"], scopes=scopes)
        return Proof(caller, expires, issued, (str(claims.get("jti", "")), kid), chain=chain)


def refuse_at_member(keyring: Keyring, audience: str) -> None:
    """An agent that took a credential which the gateway takes could act as its owner anywhere."""
    if keyring.proofs_since and audience != GATEWAY:
        raise Unauthenticated(
            "This agent takes no credential that also opens its gateway. Call through the gateway, "
            f"or use a token for this agent alone: `moot token NAME --audience {audience}`"
        )


def _delegated(proof: Proof, keyring: Keyring, audience: str) -> Proof:
    """Hold an agent to a proof that names its user, and that ends with this very call."""
    caller = proof.caller
    if not keyring.proof_lifetime:
        return proof
    if not proof.chain:
        if caller.on_behalf_of and caller.subject not in keyring.unproved:
            raise Unauthenticated(
                f"An agent needs proof that it works for {caller.on_behalf_of}, which comes with a "
                "message that they send through the gateway, or with a token"
            )
        return proof
    chain = delegation.read(proof.chain, keyring)
    if (chain.first.user, chain.last.iss, chain.last.aud) != (
        caller.user,
        caller.subject,
        audience,
    ):
        raise Unauthenticated("The proof is for another user, or for another call")
    if lapse := chain.lapse(time.time()):
        return proof._replace(lapse=lapse)
    return proof._replace(expires=min(proof.expires, chain.expires))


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
