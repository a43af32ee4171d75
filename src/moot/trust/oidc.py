"""Verifies tokens that come from an outside OpenID Connect or OAuth 2 issuer."""

from typing import Annotated, Any
from urllib.parse import urlsplit

import jwt
from msgspec import Meta, Struct

from moot.protocol.errors import Unauthenticated
from moot.settings import GATEWAY
from moot.trust.callers import SCOPE, Caller, Proof
from moot.trust.keys import Jwk

Text = Annotated[str, Meta(min_length=1)]

_KEY_TYPES = {
    **{f"{family}{bits}": "RSA" for family in ("RS", "PS") for bits in (256, 384, 512)},
    **{f"ES{bits}": "EC" for bits in (256, 384, 512)},
    "EdDSA": "OKP",
}
_SHORTEST_RSA = 2048
_CLOCK_SKEW = 60


class UnknownKey(Unauthenticated):
    """The token was not signed by a key that is trusted here."""

    default_message = "The token was not signed by a key that is trusted here"


class Issuer(Struct, frozen=True, forbid_unknown_fields=True):
    """One [auth.oidc.NAME] table. Its users are called NAME:SUBJECT."""

    issuer: Text
    audience: Text
    jwks_url: str = ""  # for an issuer that has no discovery document
    subject_claim: Text = "sub"
    scopes: list[str] = []
    claims: dict[str, str | bool | int] = {}

    def __post_init__(self) -> None:
        if not is_safe(self.jwks_url or self.issuer):
            key = "jwks_url" if self.jwks_url else "issuer"
            raise ValueError(f"{key} must be an https address, or on loopback")
        if "/.well-known/" in self.issuer:
            raise ValueError("issuer must be the tokens' `iss`, without /.well-known/…")
        if self.issuer == GATEWAY:
            raise ValueError(f"issuer cannot be {GATEWAY!r}, which issues Moot's own tokens")
        if any(each.split() != [each] for each in self.scopes):
            raise ValueError('scopes must be one word each, as in ["read", "write"]')

    @property
    def discovery_url(self) -> str:
        return f"{self.issuer.rstrip('/')}/.well-known/openid-configuration"


def is_safe(url: str) -> bool:
    """Whether keys can be fetched from here with nobody able to swap them."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and local))


def verify(token: str, header: dict[str, Any], name: str, issuer: Issuer, keys: list[Jwk]) -> Proof:
    """Raises Unauthenticated or one of PyJWT's errors."""
    claims, kid = _signed_claims(token, header, issuer, keys)
    granted = claims.get("scope", claims.get("scp", ""))
    scopes = granted if isinstance(granted, list) else str(granted).split()
    if not all(scope in scopes for scope in issuer.scopes):
        raise Unauthenticated("The token lacks a scope that is required here")
    for claim, wanted in issuer.claims.items():
        value = claims.get(claim)
        if value != wanted and not (isinstance(value, list) and wanted in value):
            raise Unauthenticated("The token lacks a claim that is required here")
    subject = claims.get(issuer.subject_claim)
    if not (isinstance(subject, str) and 0 < len(subject) <= 255 and subject.isprintable()):
        raise Unauthenticated(f"The token has no usable {issuer.subject_claim} claim")
    if issuer.subject_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise Unauthenticated("The token's email address is not verified")
    # The issuer's own scopes are not kept: they could be named like Moot's.
    caller = Caller("oidc", f"{name}:{subject}", scopes=(SCOPE,))
    ids = (str(claims.get("jti", ""))[:255], kid)
    return Proof(caller, float(claims["exp"]), float(claims.get("iat", 0)), ids)


def _signed_claims(
    token: str, header: dict[str, Any], issuer: Issuer, keys: list[Jwk]
) -> tuple[dict[str, Any], str]:
    algorithm = str(header.get("alg"))
    if algorithm not in _KEY_TYPES:
        raise Unauthenticated("The token's algorithm is not accepted")
    for jwk in keys:
        fits = jwk["kty"] == _KEY_TYPES[algorithm] and jwk.get("alg", algorithm) == algorithm
        named = "kid" not in header or header["kid"] == jwk.get("kid")
        if not (fits and named and jwk.get("use", "sig") == "sig"):
            continue
        key = jwt.PyJWK(jwk, algorithm)
        if jwk["kty"] == "RSA" and key.key.key_size < _SHORTEST_RSA:
            continue
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=[algorithm],
                audience=issuer.audience,
                issuer=issuer.issuer,
                leeway=_CLOCK_SKEW,  # For `nbf`. The guard holds every token to its `exp` exactly.
                options={"require": ["exp", "aud", "iss"]},
            )
        except jwt.InvalidSignatureError:
            continue  # An issuer may have replaced the key and kept its id.
        return claims, jwk.get("kid", "")
    raise UnknownKey
