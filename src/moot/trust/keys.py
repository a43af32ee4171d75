"""Signing keys, and how they are kept in the state folder."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import rfc8785
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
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
        public = ECAlgorithm.to_jwk(self.private.public_key(), as_dict=True)
        self.kid = thumbprint(public)
        self.jwk: Jwk = {**public, "kid": self.kid, "alg": "ES256", "use": "sig"}

    def pem(self) -> bytes:
        return self.private.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    @classmethod
    def read(cls, path: Path) -> "Key":
        try:
            private = serialization.load_pem_private_key(path.read_bytes(), None)
        except OSError as error:
            raise UsageError(f"cannot read the key {path}: {error.strerror}") from None
        except (ValueError, TypeError):
            private = None
        if not isinstance(private, ec.EllipticCurvePrivateKey) or private.curve.name != "secp256r1":
            raise UsageError(f"{path} is not an unencrypted P-256 private key in PEM form")
        return cls(private)


def key_path(state: Path, name: str) -> Path:
    return state / "keys" / f"{name}.pem"


def own_key(state: Path, name: str) -> Key:
    """The key of `name` in this state folder, made on first use."""
    path = key_path(state, name)
    if not path.exists():
        # A link, unlike a rename, fails if another process got there first: both then use its key.
        with _drafted(path, Key().pem()) as draft, suppress(FileExistsError):
            os.link(draft, path)
    return Key.read(path)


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
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
