"""Which public keys speak for which names."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError
from moot.settings import read_text
from moot.trust.keys import Jwk, Key, own_key, write_private


class Keyring(msgspec.Struct, frozen=True):
    """All that a service needs to check a token. A gateway hands its own to the agents."""

    keys: dict[str, list[Jwk]] = {}
    auth: bool = False  # whether callers must authenticate

    def find(self, name: str, kid: str) -> Jwk | None:
        return next((key for key in self.keys.get(name, ()) if key.get("kid") == kid), None)


class _Jwks(msgspec.Struct):
    keys: list[Jwk]


def jwks(keys: Sequence[Jwk]) -> bytes:
    return dumps({"keys": keys})


def identity(state: Path, name: str) -> Key:
    """The key of `name`, made on first use and enrolled with all who share this state folder."""
    key = own_key(state, name)
    path = state / "trusted" / f"{name}.json"
    known = _read_jwks(path) if path.exists() else []
    if key.jwk not in known:
        write_private(path, jwks([*known, key.jwk]))
    return key


def enrolled(state: Path) -> dict[str, list[Jwk]]:
    """The keys that the operator trusts by having them in `trusted/NAME.json`."""
    return {path.stem: _read_jwks(path) for path in sorted((state / "trusted").glob("[!.]*.json"))}


def _read_jwks(path: Path) -> list[Jwk]:
    try:
        return msgspec.json.decode(read_text(path), type=_Jwks).keys
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is not a JSON Web Key Set: {error}") from None
