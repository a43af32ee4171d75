"""Runs the mesh's private certificate authority, and reads the caller from a certificate."""

import ipaddress
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from moot.protocol.errors import Unauthenticated, UsageError
from moot.trust.callers import SCOPE, Caller, Proof
from moot.trust.keys import Key, write_once

DAY = 86_400
SERVICE_LIFETIME = 90 * DAY

_CA_LIFETIME = 3650 * DAY
_BACKDATED = timedelta(minutes=5)  # for clocks that run behind
_SERVICE = "service"


def authority_path(state: Path) -> Path:
    return state / "keys" / "mesh.ca"


class Authority:
    """Its key and its certificate are one file, made on first use."""

    def __init__(self, state: Path) -> None:
        path = authority_path(state)
        if not path.exists():
            key = Key()
            write_once(path, key.pem() + _root(key).encode())
        self._key = Key.read(path)
        try:
            self.certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except ValueError:
            raise UsageError(f"{path} holds no certificate") from None
        self.pem = pem(self.certificate)

    def for_service(self, name: str, key: ec.EllipticCurvePublicKey, hosts: Iterable[str]) -> str:
        subject = _name(name, _SERVICE)
        return self._issue(subject, key, [_host(host) for host in hosts], SERVICE_LIFETIME)

    def for_caller(self, name: str, key: ec.EllipticCurvePublicKey, lifetime: float) -> str:
        if len(name.encode()) > 64:
            raise UsageError("a name in a certificate may be at most 64 bytes long")
        return self._issue(_name(name, "caller"), key, [], min(lifetime, _CA_LIFETIME))

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePublicKey,
        hosts: Sequence[x509.GeneralName],
        lifetime: float,
    ) -> str:
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.private.public_key())
        draft = _draft(subject, self.certificate.subject, key, lifetime, is_ca=False)
        draft = draft.add_extension(signer, False)
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if hosts:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
            draft = draft.add_extension(x509.SubjectAlternativeName(hosts), False)
        draft = draft.add_extension(x509.ExtendedKeyUsage(uses), False)
        return pem(draft.sign(self._key.private, hashes.SHA256()))


def _root(key: Key) -> str:
    name = _name(f"Moot mesh {key.kid[:8]}", "authority")
    draft = _draft(name, name, key.private.public_key(), _CA_LIFETIME, is_ca=True)
    return pem(draft.sign(key.private, hashes.SHA256()))


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    lifetime: float,
    *,
    is_ca: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + timedelta(seconds=lifetime))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
    )


def _name(common: str, unit: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
            x509.NameAttribute(NameOID.COMMON_NAME, common),
        ]
    )


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def signing_request(key: Key) -> str:
    request = x509.CertificateSigningRequestBuilder(x509.Name([]))
    signed = request.sign(key.private, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM).decode()


def requested_key(text: str) -> ec.EllipticCurvePublicKey:
    """The key of a signing request. Nothing else that the request asks for is granted."""
    try:
        request = x509.load_pem_x509_csr(text.encode())
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey):
            return key
    except ValueError:
        pass
    raise UsageError("expected a signing request in PEM form, for an elliptic-curve key")


def hosts_of(certificate: x509.Certificate) -> set[str]:
    return {str(name.value) for name in _other_names(certificate)}


def _other_names(certificate: x509.Certificate) -> list[x509.GeneralName]:
    try:
        found = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except x509.ExtensionNotFound:
        return []
    return list(found.value)


def is_issued_by(certificate: x509.Certificate, ca: str) -> bool:
    try:
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(ca.encode()))
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def serial(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


def prove(der: bytes, mesh_ca: str) -> Proof:
    """Whom a certificate names. The handshake has checked its chain."""
    try:
        certificate = x509.load_der_x509_certificate(der)
        names: list[x509.GeneralName | x509.NameAttribute[str | bytes]] = [
            *(n for n in _other_names(certificate) if type(n) is x509.UniformResourceIdentifier),
            *certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME),
            *_other_names(certificate),
        ]
    except ValueError:
        names = []
    name = str(names[0].value) if names else ""
    if not (0 < len(name) <= 255 and name.isprintable()):
        raise Unauthenticated("The client certificate names nobody")
    issued = certificate.not_valid_before_utc
    if is_issued_by(certificate, mesh_ca):
        is_service = certificate.subject == _name(name, _SERVICE)
        caller = Caller("agent" if is_service else "moot", name, scopes=(SCOPE,))
        # Rounded up, so that one made just after its name was revoked is good.
        issued += _BACKDATED + timedelta(seconds=1)
    else:
        caller = Caller("cert", f"cert:{name}", scopes=(SCOPE,))
    expires = certificate.not_valid_after_utc.timestamp()
    return Proof(caller, expires, issued.timestamp(), (serial(certificate),))
