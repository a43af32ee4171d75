"""A certificate for localhost, and the TLS contexts that serve and trust it."""

import ssl
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from moot.trust.keys import Key


def self_signed(folder):
    key, now = Key(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    period = (now - timedelta(days=1), now + timedelta(days=1))
    certificate = (
        x509.CertificateBuilder(name, name, key.private.public_key(), 1, *period)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key.private, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    both = folder / "server.pem"
    both.write_bytes(key.pem() + certificate)
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    server.load_cert_chain(both)
    client.load_verify_locations(cadata=certificate.decode())
    return SimpleNamespace(server=server, client=client, pair=(key.pem(), certificate))
