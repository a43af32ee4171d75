"""Builds the TLS settings of clients and servers, for both HTTP and gRPC."""

import ssl
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from moot.protocol.errors import UsageError
from moot.settings import Settings, read_text
from moot.trust import authority
from moot.trust.keys import Key, write_private

_RENEW_WITHIN = authority.SERVICE_LIFETIME / 3


class Pair(NamedTuple):
    """The files of a certificate chain and of its key, which may be the same."""

    chain: Path
    key: Path

    def read(self) -> tuple[bytes, bytes]:
        """The key and the chain, as gRPC takes them."""
        return read_text(self.key).encode(), read_text(self.chain).encode()

    def load(self, context: ssl.SSLContext) -> None:
        self.read()  # This says which file is missing.
        try:
            context.load_cert_chain(self.chain, self.key, password="")
        except OSError as error:
            if "MISMATCH" in str(error) or "NO_CERTIFICATE_ASSIGNED" in str(error):
                raise UsageError(f"the key in {self.key} is not that of {self.chain}") from None
            raise UsageError(
                f"{self.chain} must be a certificate in PEM form, with its unencrypted key "
                "in the same file or in tls_key"
            ) from None


class ClientContext(ssl.SSLContext):
    """Remembers what it was given, since gRPC needs that and cannot read it back."""

    pair: Pair | None = None
    roots = ""

    def trust(self, roots: str) -> None:
        if roots and roots not in self.roots:
            self.load_verify_locations(cadata=roots)
            self.roots += roots

    def show(self, pair: Pair) -> None:
        pair.load(self)
        self.pair = pair


def client_context(settings: Settings) -> ClientContext:
    """Trusts the system's CAs and `tls_ca`, and shows `tls_cert` to a server that asks."""
    context = ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if settings.tls_ca:
        context.trust(read_roots(Path(settings.tls_ca).expanduser()))
    if pair := given_pair(settings):
        context.show(pair)
    return context


def given_pair(settings: Settings) -> Pair | None:
    if settings.tls_key and not settings.tls_cert:
        raise UsageError("tls_key needs tls_cert, the certificate that goes with it")
    chain, key = settings.tls_cert, settings.tls_key or settings.tls_cert
    return Pair(Path(chain).expanduser(), Path(key).expanduser()) if chain else None


def read_roots(path: Path) -> str:
    try:
        return "".join(
            map(authority.pem, x509.load_pem_x509_certificates(read_text(path).encode()))
        )
    except ValueError:
        raise UsageError(f"{path} holds no certificate in PEM form") from None


def ca_path(state: Path) -> Path:
    """The private CA's certificate, which is what a client needs in order to trust the mesh."""
    return state / "tls" / "ca.crt"


def mesh_ca(state: Path) -> str:
    return read_roots(ca_path(state)) if ca_path(state).exists() else ""


def keep_ca(state: Path, pem: str) -> None:
    if pem != mesh_ca(state):
        write_private(ca_path(state), pem.encode())


def held_authority(state: Path) -> authority.Authority | None:
    """The mesh's CA, if this state folder has its key."""
    held = authority.Authority(state) if authority.authority_path(state).exists() else None
    return held if held and held.pem == mesh_ca(state) else None


def client_roots(settings: Settings) -> str:
    """The CAs of the certificates that this service's own settings require of callers."""
    if not (settings.mtls or settings.client_ca):
        return ""
    given = read_roots(Path(settings.client_ca).expanduser()) if settings.client_ca else ""
    return mesh_ca(settings.folder) + given


class Issued:
    """One service's certificate from the private CA, in a file with a key of its own."""

    def __init__(self, state: Path, name: str) -> None:
        self._state, self._name = state, name
        self.path = state / "tls" / f"{name}.pem"

    def serves(self, hosts: Collection[str], margin: float = _RENEW_WITHIN) -> bool:
        with suppress(OSError, ValueError):
            held = x509.load_pem_x509_certificate(self.path.read_bytes())
            return (
                held.not_valid_after_utc.timestamp() > time.time() + margin
                and authority.hosts_of(held).issuperset(hosts)
                and authority.is_issued_by(held, mesh_ca(self._state))
            )
        return False

    def keep(self, key: Key, certificate: str) -> None:
        write_private(self.path, certificate.encode() + key.pem())

    def make(self, ca: authority.Authority, hosts: Collection[str]) -> None:
        key = Key()
        self.keep(key, ca.for_service(self._name, key.private.public_key(), sorted(hosts)))
