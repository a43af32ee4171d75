"""Verifies tokens that come from an outside OpenID Connect or OAuth 2 issuer."""

import re
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

import jwt
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from moot.protocol.errors import Unauthenticated
from moot.settings import GATEWAY
from moot.trust.callers import SCOPE, Caller, Proof
from moot.trust.claims import Claims, holds, is_unverified, lookup, purpose, required
from moot.trust.keys import Jwk

Text = Annotated[str, Meta(min_length=1)]

_KEY_TYPES = {
    **{f"{family}{bits}": "RSA" for family in ("RS", "PS") for bits in (256, 384, 512)},
    **{f"ES{bits}": "EC" for bits in (256, 384, 512)},
    "EdDSA": "OKP",
}
_SCOPE = re.compile(r"[!#-\[\]-~]+")  # RFC 6749, section 3.3
_SHORTEST_RSA = 2048
_CLOCK_SKEW = 60
# Google writes either as `iss`. Its discovery document has the first.
_GOOGLE = ("https://accounts.google.com", "accounts.google.com")


class UnknownKey(Unauthenticated):
    """The token was not signed by a key that is trusted here."""

    default_message = "The token was not signed by a key that is trusted here"


class Issuer(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One [auth.oidc.NAME] table. Its users are called NAME:SUBJECT."""

    issuer: Text
    audience: Text
    jwks_url: str = ""  # for an issuer that has no discovery document
    subject_claim: Text = "sub"
    scopes: list[str] = []
    claims: dict[str, Any] = {}
    id_tokens: bool = False  # whether an ID token may stand in for an access token
    client_id: str = ""  # for the console and `moot login`, which otherwise register themselves
    sign_in_scopes: list[str] = []  # what a client asks for, where that is not `scopes`

    def __post_init__(self) -> None:
        if self.issuer in _GOOGLE:
            force_setattr(self, "issuer", _GOOGLE[0])
        force_setattr(self, "claims", dict(required(self.claims)))
        if not is_safe(self.jwks_url or self.issuer):
            key = "jwks_url" if self.jwks_url else "issuer"
            raise ValueError(f"{key} must be an https address, or on loopback")
        if "/.well-known/" in self.issuer:
            raise ValueError("issuer must be the tokens' `iss`, without /.well-known/…")
        if self.issuer == GATEWAY:
            raise ValueError(f"issuer cannot be {GATEWAY!r}, which issues Moot's own tokens")
        if not all(map(_SCOPE.fullmatch, (*self.scopes, *self.sign_in_scopes))):
            raise ValueError('scopes must be one word each, as in ["read", "write"]')

    @property
    def names(self) -> tuple[str, ...]:
        """The values that its tokens' `iss` may have."""
        return _GOOGLE if self.issuer in _GOOGLE else (self.issuer,)

    @property
    def takes_id_tokens(self) -> bool:
        """Google's access tokens are opaque, so its ID tokens are what a service is given."""
        return self.id_tokens or self.issuer in _GOOGLE

    @property
    def discovery_url(self) -> str:
        return discovery_url(self.issuer)


def discovery_url(issuer: str) -> str:
    return f"{issuer.rstrip('/')}/.well-known/openid-configuration"


def is_safe(url: str) -> bool:
    """Whether keys can be fetched from here with nobody able to swap them."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (parts.scheme == "https" or (parts.scheme == "http" and local))


def verify(
    token: str,
    header: dict[str, Any],
    name: str,
    issuer: Issuer,
    keys: list[Jwk],
    resources: Sequence[str] = (),
) -> Proof:
    """Raises Unauthenticated or one of PyJWT's errors. `resources` count as audiences too."""
    claims, kid = _signed_claims(token, header, issuer, keys, resources)
    _check_purpose(header, claims, issuer)
    _check_requirements(claims, issuer)
    subject = lookup(claims, issuer.subject_claim)
    if not (isinstance(subject, str) and 0 < len(subject) <= 255 and subject.isprintable()):
        raise Unauthenticated(f"The token has no usable {issuer.subject_claim} claim")
    for path in (issuer.subject_claim, *issuer.claims):
        if is_unverified(claims, path):
            raise Unauthenticated(
                f"The address in the token's {path} claim is not verified; its issuer must say "
                "that it is, as with email_verified or xms_edov"
            )
    # The issuer's own scopes are not kept: they could be named like Moot's.
    caller = Caller("oidc", f"{name}:{subject}", scopes=(SCOPE,))
    ids = (str(claims.get("jti", ""))[:255], kid)
    return Proof(caller, float(claims["exp"]), float(claims.get("iat", 0)), ids)


def _check_purpose(header: Claims, claims: Claims, issuer: Issuer) -> None:
    kind = purpose(header, claims)
    if kind == "other":
        raise Unauthenticated("The token's type (typ) is not that of a bearer access token")
    if kind == "id" and not issuer.takes_id_tokens:
        raise Unauthenticated("The token is an ID token; send the access token")


def _check_requirements(claims: Claims, issuer: Issuer) -> None:
    granted = claims.get("scope", claims.get("scp", ""))
    scopes = granted if isinstance(granted, list) else str(granted).split()
    for scope in issuer.scopes:
        if scope not in scopes:
            raise Unauthenticated(f"The token lacks a scope that is required here: {scope}")
    for path, wanted in issuer.claims.items():
        if not holds(claims, path, wanted):
            raise Unauthenticated(f"The token lacks a claim that is required here: {path}")


def _signed_claims(
    token: str, header: dict[str, Any], issuer: Issuer, keys: list[Jwk], resources: Sequence[str]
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
                audience=[issuer.audience, *resources],
                issuer=issuer.names,
                leeway=_CLOCK_SKEW,  # For `nbf`. The guard holds every token to its `exp` exactly.
                options={"require": ["exp", "aud", "iss"]},
            )
        except jwt.InvalidSignatureError:
            continue  # An issuer may have replaced the key and kept its id.
        return claims, jwk.get("kid", "")
    raise UnknownKey
