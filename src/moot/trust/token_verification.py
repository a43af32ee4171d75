"""Checks a bearer token against a keyring. It may be Moot's own, an OIDC token or an API key."""

import math
from collections.abc import Sequence
from contextlib import suppress

from moot.protocol.errors import Revoked, Unauthenticated
from moot.trust import narrowing, oidc, tokens
from moot.trust.callers import Caller, Proof
from moot.trust.keyring import API_KEY_PREFIX, Keyring, api_key_hash, api_key_id
from moot.trust.keys import NAME


class KeyringOutdated(Unauthenticated):
    """A refusal that a newer keyring might not give. `issuer` is the outside one, if any."""

    def __init__(self, message: str, issuer: str = "") -> None:
        super().__init__(message)
        self.issuer = issuer


class RevokedCaller(Revoked):
    """The refusal of a credential that is genuine, so that its `proof` says whose it was."""

    def __init__(self, proof: Proof, message: str = "") -> None:
        super().__init__(message)
        self.proof = proof


class LapsedProof(Unauthenticated):
    """The refusal of an agent whose proof for its user was genuine, but has ended."""

    def __init__(self, proof: Proof) -> None:
        super().__init__(proof.lapse)
        self.proof = proof


def prove(header: str, keyring: Keyring, audience: str, resources: Sequence[str] = ()) -> Proof:
    """What an Authorization header shows. Expiry and revocation are left to the guard."""
    try:
        return _prove(header, keyring, audience, resources)
    except Revoked as refusal:
        # Anyone can write a revoked key's id in a token, so only the key itself names a caller.
        revoked = Keyring(keyring.revoked_keys, api_keys=keyring.revoked_api_keys)
        proof = None
        with suppress(Unauthenticated):
            proof = _prove(header, revoked, audience)
        if proof is None:
            raise
        raise RevokedCaller(proof, str(refusal)) from None


def _prove(header: str, keyring: Keyring, audience: str, resources: Sequence[str] = ()) -> Proof:
    token = tokens.bearer_of(header)
    if token.startswith(API_KEY_PREFIX):
        tokens.refuse_at_member(keyring, audience)
        return _api_key(token, keyring)
    jose, claims = tokens.unchecked(token)
    signer = claims.get("iss")
    if names := [name for name, each in keyring.issuers.items() if signer in each.names]:
        tokens.refuse_at_member(keyring, audience)
        return _outside(token, jose, names, keyring, resources)
    is_narrowed = jose.get("typ") == narrowing.NARROWED
    if not (is_narrowed or NAME.fullmatch(str(signer))):
        raise Unauthenticated("The token's issuer (iss) is not exactly one that is trusted here")
    try:
        if is_narrowed:
            return narrowing.verify(token, claims, keyring, audience)
        return tokens.verify(token, keyring, audience)
    except oidc.UnknownKey as error:
        raise KeyringOutdated(str(error)) from None


def _api_key(token: str, keyring: Keyring) -> Proof:
    hashed = api_key_hash(token)
    key = keyring.api_keys.get(hashed)
    if api_key_id(hashed) in keyring.revoked:
        raise Revoked(f"The API key {api_key_id(hashed)} has been revoked")
    if key is None:
        raise KeyringOutdated("The API key is not valid")
    caller = Caller("moot", key.name, scopes=key.scopes)
    return Proof(caller, key.expires or math.inf, key.issued, (api_key_id(hashed),))


def _outside(
    token: str,
    jose: dict[str, object],
    names: list[str],
    keyring: Keyring,
    resources: Sequence[str],
) -> Proof:
    """Several tables may share an issuer. The first that takes the token names the caller."""
    reasons = []
    for name in names:
        try:
            with tokens.refusing():
                keys = keyring.issuer_keys.get(name, [])
                return oidc.verify(token, jose, name, keyring.issuers[name], keys, resources)
        except oidc.UnknownKey as error:
            raise KeyringOutdated(str(error), name) from None
        except Unauthenticated as error:
            reasons.append(str(error))
    raise Unauthenticated("; ".join(dict.fromkeys(reasons)))
