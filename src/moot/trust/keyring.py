"""A keyring holds all that a service needs to tell who is calling and what they may do."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError
from moot.settings import read_text
from moot.trust.callers import Caller, Proof
from moot.trust.keys import Jwk, Key, key_id, own_key, public_jwk, write_private
from moot.trust.oidc import Issuer
from moot.trust.policy import Policy
from moot.trust.quotas import Quota

API_KEY_PREFIX = "moot_key_"
# An API key, an invite or a JWT, or the start of one.
CREDENTIAL = re.compile(r"moot_(?:key|invite)_[\w-]+|eyJ[\w-]+\.eyJ[\w.-]+")


class ApiKey(Struct, frozen=True):
    name: str
    scopes: tuple[str, ...]
    issued: float
    expires: float | None = None


class Keyring(Struct, frozen=True):
    """It holds no secret. A gateway signs its own and hands it to the agents, which keep it."""

    keys: dict[str, list[Jwk]] = {}
    auth: bool = False  # whether callers must authenticate
    guests: list[str] = []  # names that an open gateway let a stranger's key take
    retiring: dict[str, float] = {}  # when each replaced key stops counting
    revoked: dict[str, float] = {}  # when each id, or each caller's name, was revoked
    api_keys: dict[str, ApiKey] = {}  # by hash
    issuers: dict[str, Issuer] = {}
    issuer_keys: dict[str, list[Jwk]] = {}
    policy: Policy = msgspec.field(default_factory=Policy)
    mesh_ca: str = ""
    client_ca: str = ""  # if there is any, each caller must show a certificate from one of these
    # These admit nobody. They only tell whose credential was refused.
    revoked_keys: dict[str, list[Jwk]] = {}
    revoked_api_keys: dict[str, ApiKey] = {}
    quotas: list[Quota] = []
    local: bool = False  # Only its own machine can reach the service that made this keyring.
    former_keys: dict[str, list[Jwk]] = {}  # replaced ones, which still check the links they signed
    proof_lifetime: float = 0  # If this is 0, an agent's word for its user is taken without proof.
    proofs_since: float = 0  # when a closed gateway began to require proofs
    unproved: list[str] = []  # agents from before then, which have yet to declare their tasks

    def find(self, name: str, kid: str) -> Jwk | None:
        return next((key for key in self.keys.get(name, ()) if key.get("kid") == kid), None)

    def find_ever(self, name: str, kid: str) -> Jwk | None:
        """Find a key even if it has been replaced or revoked."""
        tables = self.keys, self.former_keys, self.revoked_keys
        return next((k for each in tables for k in each.get(name, ()) if k.get("kid") == kid), None)

    def revokes_key(self, name: str, kid: str) -> bool:
        """Revoking a name lists the ids of its keys, but not of those that had been replaced."""
        revoked_at = self.revoked_at(Caller("agent", name))
        return kid in self.revoked or revoked_at > self.retiring.get(kid, revoked_at)

    def revokes(self, proof: Proof) -> bool:
        if any(each in self.revoked for each in proof.ids):
            return True
        # The gateway has checked the token of a caller whom it forwards, and reuses its own.
        return not proof.forwarded and proof.issued <= self.revoked.get(proof.caller.name, -1)

    def revoked_at(self, caller: Caller) -> float:
        """When the caller's name was last revoked, or 0. An agent's may have had no prefix."""
        return max(self.revoked.get(name, 0) for name in (caller.name, caller.subject))


class Jwks(Struct):
    keys: list[Jwk]


def jwks(keys: Sequence[Jwk]) -> bytes:
    return dumps({"keys": keys})


def api_key_hash(key: str) -> str:
    """A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def api_key_id(hashed: str) -> str:
    return hashed[:16]


def identity(state: Path, name: str) -> Key:
    """The key of `name`, made on first use and enrolled with all who share this state folder."""
    key = own_key(state, name)
    with suppress(UsageError):  # The folder may be a mounted secret, which cannot be written.
        enrol(state, name, [key.jwk])
    return key


def enrol(state: Path, name: str, keys: Sequence[Jwk]) -> None:
    path = state / "trusted" / f"{name}.json"
    known = _read_jwks(path) if path.exists() else []
    if new := [key for key in keys if key not in known]:
        write_private(path, jwks([*known, *new]))


def enrolled(state: Path) -> dict[str, list[Jwk]]:
    """The keys that the operator trusts by having them in `trusted/NAME.json`."""
    return {path.stem: _read_jwks(path) for path in sorted((state / "trusted").glob("[!.]*.json"))}


def _read_jwks(path: Path) -> list[Jwk]:
    text = read_text(path)
    try:
        keys = msgspec.json.decode(text, type=Jwks).keys
        return [{**key, "kid": key_id(key)} for key in map(public_jwk, keys)]
    except (msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"{path} is not a JSON Web Key Set: {error}") from None
