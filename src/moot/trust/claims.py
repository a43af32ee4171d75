"""Reads the claims of an outside issuer's token, which each issuer arranges in its own way."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Claims = Mapping[str, Any]

# The last word of a claim that holds an address, as in `email` or `https://example.org/email`.
_ADDRESS = re.compile(r"(?:.*[/.:_])?(?:e?mail(?:s|_?address)?|phone_number)", re.IGNORECASE)
# Keycloak says what a token is for in the claim `typ`, Cognito in `token_use`, and others in the
# header's `typ` (RFC 8725, section 3.11).
_ACCESS_TYPES = {"", "jwt", "jose", "at+jwt", "at", "bearer", "access", "access_token"}
_ID_TYPES = {"id", "id_token", "id_token+jwt"}


def lookup(claims: Claims, path: str) -> Any:
    """Return the claim at a dotted path, or None. A claim's own name may hold dots too."""
    if path in claims:
        return claims[path]
    for name, inner in claims.items():
        if isinstance(inner, dict) and path.startswith(f"{name}."):
            found = lookup(inner, path[len(name) + 1 :])
            if found is not None:
                return found
    return None


def required(table: Claims, prefix: str = "") -> Iterator[tuple[str, str | int]]:
    """Yield each path and value that a `claims` table asks for, or raise ValueError."""
    for name, wanted in table.items():
        if isinstance(wanted, dict) and wanted:  # TOML reads an unquoted dotted key so.
            yield from required(wanted, f"{prefix}{name}.")
        elif isinstance(wanted, str | int):
            yield prefix + name, wanted
        else:
            raise ValueError(f"claims.{prefix}{name} must be a text, a whole number or a boolean")


def holds(claims: Claims, path: str, wanted: str | int) -> bool:
    """Return whether a claim is the wanted value, or a list that has it."""
    value = lookup(claims, path)
    return wanted in (value if isinstance(value, list) else [value])


def is_unverified(claims: Claims, path: str) -> bool:
    """Return whether a claim holds an address that the issuer does not vouch for."""
    # Entra has no `email_verified`. Its optional `xms_edov` says that the domain's owner vouches.
    about_email = [claims.get("email_verified"), claims.get("xms_edov")]
    if not _ADDRESS.fullmatch(path):
        # A user name may be a copy of the address, as where people register by email in Keycloak.
        is_copy = path != "sub" and _is_same(lookup(claims, path), claims.get("email"))
        return is_copy and not all(_is_true(each) for each in about_email if each is not None)
    marks = [lookup(claims, f"{path}_verified")]
    if _is_same(lookup(claims, path), claims.get("email")):
        marks += about_email
    given = [each for each in marks if each is not None]
    return not (given and all(map(_is_true, given)))


def purpose(header: Claims, claims: Claims) -> str:
    """Return "access" for an access token, "id" for an ID token, and "other" for the rest."""
    named = (header.get("typ"), claims.get("typ"), claims.get("token_use"))
    types = {str(each or "").lower().removeprefix("application/") for each in named}
    if types - _ACCESS_TYPES - _ID_TYPES or "events" in claims:  # A logout token has `events`.
        return "other"
    if types & _ID_TYPES:
        return "id"
    if types - {"", "jwt", "jose"} or claims.keys() & {"scope", "scp"}:
        return "access"
    # Entra marks neither kind, but each of its access tokens names the client that asked for it.
    is_entra_id = claims.keys() >= {"tid", "uti"} and not claims.keys() & {"azp", "appid"}
    return "id" if is_entra_id or claims.keys() & {"nonce", "at_hash", "c_hash"} else "access"


def _is_true(mark: Any) -> bool:
    """Some issuers write a boolean as text."""
    return str(mark).lower() in ("true", "1")


def _is_same(one: Any, other: Any) -> bool:
    return isinstance(one, str) and isinstance(other, str) and one.lower() == other.lower()
