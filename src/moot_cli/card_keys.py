"""Gathers the public keys that `moot card verify` checks against, and notes their sources."""

import asyncio
import re
from contextlib import aclosing
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from jwt import PyJWTError
from jwt.algorithms import ECAlgorithm, OKPAlgorithm, RSAAlgorithm

from moot import settings
from moot.client.cards import check_url
from moot.client.transports.pool import HTTP_ERRORS, failure, open_http, read_body, shown
from moot.protocol.codec import loads
from moot.protocol.errors import ParseError, TimedOut, Unavailable, UsageError
from moot.trust.keyring import enrolled
from moot.trust.keys import Jwk, public_jwk

_PEM = re.compile(rb"-----BEGIN ([A-Z ]*(?:KEY|CERTIFICATE))-----.*?-----END \1-----", re.DOTALL)


async def trusted_keys(given: list[str], state: Path) -> dict[str, list[Jwk]]:
    """Keys by their source: each file or URL in `given`, then each name in the state folder."""
    keys = {}
    for source in given:
        if "://" in source:
            keys[shown(check_url(source))] = await fetch_keys(source)
        else:
            keys[source] = read_keys(Path(source))
    for name, own in enrolled(state).items():
        keys[f"{name} in {state}"] = own
    return keys


def read_keys(path: Path) -> list[Jwk]:
    """The public keys in a file. If it holds private ones, those parts go no further."""
    return list(map(public_jwk, _parse(settings.read_text(path.expanduser()).encode(), str(path))))


async def fetch_keys(url: str) -> list[Jwk]:
    limits, address = settings.load(), check_url(url)
    where = shown(address)
    try:
        async with asyncio.timeout(limits.idle_timeout), open_http(limits) as http:
            request = http.build_request("GET", address)
            async with aclosing(await http.send(request, stream=True)) as response:
                body = await read_body(response, limits.max_card)
    except TimeoutError:
        raise TimedOut(f"{where} did not give its keys in time") from None
    except HTTP_ERRORS as error:
        raise failure(error, where) from error
    if response.status_code != 200:
        raise Unavailable(f"there are no keys at {where}: HTTP {response.status_code}")
    return _parse(body or b"", where)


def _parse(raw: bytes, source: str) -> list[Jwk]:
    try:
        if block := _PEM.search(raw):
            # In a chain, only the first certificate is the signer's.
            blocks = [block] if block[1] == b"CERTIFICATE" else _PEM.finditer(raw)
            return [_from_pem(each[0], each[1]) for each in blocks]
        value = loads(raw)
    except (ParseError, ValueError, TypeError, UnsupportedAlgorithm, PyJWTError):
        value = None
    keys = value.get("keys", [value]) if isinstance(value, dict) else value
    if not isinstance(keys, list) or not keys or not all(map(_is_jwk, keys)):
        raise UsageError(f"{source} is not a JWKS, a JWK, or an unencrypted key in PEM form")
    return keys


def _is_jwk(value: object) -> bool:
    return isinstance(value, dict) and "kty" in value


def _from_pem(pem: bytes, label: bytes) -> Jwk:
    key: object
    if label == b"CERTIFICATE":
        key = x509.load_pem_x509_certificate(pem).public_key()
    elif b"PRIVATE" in label:
        key = serialization.load_pem_private_key(pem, None).public_key()
    else:
        key = serialization.load_pem_public_key(pem)
    match key:
        case ec.EllipticCurvePublicKey():
            return ECAlgorithm.to_jwk(key, as_dict=True)
        case rsa.RSAPublicKey():
            return RSAAlgorithm.to_jwk(key, as_dict=True)
        case ed25519.Ed25519PublicKey() | ed448.Ed448PublicKey():
            return OKPAlgorithm.to_jwk(key, as_dict=True)
    raise ValueError("no signature that Moot accepts is made with this kind of key")
