"""Makes signing keys, and keeps them in the state folder."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import rfc8785
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from jwt import PyJWTError
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_encode

from moot.protocol.errors import UsageError

Jwk: TypeAlias = dict[str, Any]

# A name is used in URLs, file names and tokens.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_THUMBPRINTED = {
    "EC": ("crv", "kty", "x", "y"),
    "OKP": ("crv", "kty", "x"),
    "RSA": ("e", "kty", "n"),
}
_PRIVATE = re.compile(rb"-----BEGIN (?:EC )?PRIVATE KEY-----.+?PRIVATE KEY-----", re.DOTALL)
_MOST_HELD = 4


def slug(name: str) -> str:
    """The name that an agent has in the mesh, given the one on its card."""
    if NAME.fullmatch(name):
        return name
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:56]
    if plain and name.isascii():
        return plain
    return f"{plain or 'agent'}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def thumbprint(jwk: Jwk) -> str:
    """The RFC 7638 thumbprint of a public key."""
    members = {name: jwk[name] for name in _THUMBPRINTED[jwk["kty"]]}
    return base64url_encode(hashlib.sha256(rfc8785.dumps(members)).digest()).decode()


class Key:
    """A private ES256 key. Its `kid` is its thumbprint."""

    def __init__(self, private: ec.EllipticCurvePrivateKey | None = None) -> None:
        self.private = private or ec.generate_private_key(ec.SECP256R1())
        self.jwk = _jwk(self.private.public_key())
        self.kid: str = self.jwk["kid"]

    def pem(self) -> bytes:
        return self.private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    @classmethod
    def read(cls, path: Path) -> "Key":
        return read_keys(path)[0]


def read_keys(path: Path) -> list[Key]:
    """A key file holds the current key, then any that it is replacing."""
    try:
        keys = [_parsed(block) for block in _PRIVATE.findall(path.read_bytes())[:_MOST_HELD]]
    except OSError as error:
        raise UsageError(f"cannot read the key {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        keys = []
    if not keys:
        raise UsageError(f"{path} is not an unencrypted P-256 private key in PEM form")
    return keys


@lru_cache(64)
def _parsed(pem: bytes) -> Key:
    private = serialization.load_pem_private_key(pem, None)
    if not isinstance(private, ec.EllipticCurvePrivateKey) or private.curve.name != "secp256r1":
        raise ValueError
    return Key(private)


@lru_cache(1024)
def verifier(x: str, y: str) -> ec.EllipticCurvePublicKey:
    """The P-256 public key with these coordinates. Raises ValueError or one of PyJWT's errors."""
    public = ECAlgorithm.from_jwk({"kty": "EC", "crv": "P-256", "x": x, "y": y})
    assert isinstance(public, ec.EllipticCurvePublicKey)
    return public


def signing_jwk(jwk: Jwk) -> Jwk:
    """A P-256 public key as a stranger sent it, rebuilt so that nothing else of theirs is kept."""
    try:
        public = ECAlgorithm.from_jwk({name: jwk[name] for name in _THUMBPRINTED["EC"]})
        if isinstance(public, ec.EllipticCurvePublicKey) and jwk["crv"] == "P-256":
            return _jwk(public)
    except (PyJWTError, LookupError, TypeError, ValueError):
        pass
    raise UsageError("an agent's key must be a P-256 public key")


def public_jwk(jwk: Jwk) -> Jwk:
    """Any kind of signing key, less its private and unknown members."""
    try:
        names = (*_THUMBPRINTED[jwk["kty"]], "kid", "alg", "use")
        thumbprint(jwk)
    except (LookupError, TypeError, ValueError):
        raise UsageError("a key must be an EC, OKP or RSA public key") from None
    return {name: str(jwk[name]) for name in names if name in jwk}


def key_id(jwk: Jwk) -> str:
    return str(jwk.get("kid") or thumbprint(jwk))


def _jwk(key: ec.EllipticCurvePublicKey) -> Jwk:
    public = ECAlgorithm.to_jwk(key, as_dict=True)
    return {**public, "kid": thumbprint(public), "alg": "ES256", "use": "sig"}


def key_path(state: Path, name: str) -> Path:
    return state / "keys" / f"{name}.pem"


def own_key(state: Path, name: str) -> Key:
    """The key of `name` in this state folder, made on first use."""
    path = key_path(state, name)
    if not path.exists():
        write_once(path, Key().pem())
    return Key.read(path)


def rotate(state: Path, name: str) -> Key:
    """Put a new key before the old ones. The service that uses the file does the rest."""
    path, new = key_path(state, name), Key()
    write_private(path, b"".join(key.pem() for key in [new, *read_keys(path)][:_MOST_HELD]))
    return new


def write_once(path: Path, content: bytes) -> None:
    # A link, unlike a rename, fails if another process got there first: both then use its file.
    with _drafted(path, content) as draft, suppress(FileExistsError):
        os.link(draft, path)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file, all at once, with one that only its owner can read."""
    with _drafted(path, content) as draft:
        draft.replace(path)


@contextmanager
def _drafted(path: Path, content: bytes) -> Iterator[Path]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")  # mode 0600
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; check --state") from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            _give_to_owner(descriptor, path.parent)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def _give_to_owner(descriptor: int, folder: Path) -> None:
    """What root writes in a service's private folder must stay readable by that service."""
    about = folder.stat()
    if sys.platform != "win32" and os.geteuid() == 0 and not about.st_mode & 0o077:
        with suppress(OSError):  # A container may withhold the right.
            os.fchown(descriptor, about.st_uid, about.st_gid)
