"""Signs and verifies Agent Cards: JWS over RFC 8785 bytes (A2A section 8.4).

Signers disagree on which bytes those are. So Moot serves cards on which all readings agree,
accepts each reading, and trusts only the fields that the matching one covers.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import rfc8785
from jwt import PyJWK, PyJWTError
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_decode, base64url_encode

from moot.protocol.cards.fields import MAX_DEPTH, load_document, shown
from moot.protocol.cards.model import Card
from moot.protocol.cards.reader import complete
from moot.protocol.cards.signed_forms import Json, as_served, prune, pruned, specified
from moot.protocol.cards.v03 import v03_interfaces, with_v03_fields
from moot.protocol.codec import check_depth, dumps
from moot.protocol.errors import BadCard, ParseError
from moot.trust.callers import SCOPE
from moot.trust.keys import Jwk, Key, thumbprint

MAX_SIGNATURES = 16
_MIN_RSA_BITS = 2048
_KEY_TYPES = {
    "ES256": ("EC", ("P-256",)),
    "EdDSA": ("OKP", ("Ed25519", "Ed448")),
    "RS256": ("RSA", (None,)),
}
_ES256 = ECAlgorithm(ECAlgorithm.SHA256)


class Verified(NamedTuple):
    document: Json  # Only what the signature covers.
    kid: str  # The trusted key's own `kid`, or else its thumbprint.


def publish(card: Card, keys: Sequence[Key]) -> bytes:
    """The card as it is served."""
    document = msgspec.to_builtins(complete(card, []))
    _keep_from_pruning(document)
    card = msgspec.convert(pruned(document), Card)
    document = with_v03_fields(card) if v03_interfaces(card) else msgspec.to_builtins(card)
    return dumps(sign_card(document, keys))


def _keep_from_pruning(document: Json) -> None:
    """Give a value to each empty thing that means something, lest signers leave it out."""
    if not prune(document["capabilities"]):
        document["capabilities"] = {"streaming": False}
    for owner in (document, *document["skills"]):
        for requirement in owner.get("securityRequirements", ()):
            for scopes in requirement.get("schemes", {}).values():
                scopes["list"] = prune(scopes.get("list")) or [SCOPE]
    for scheme in document.get("securitySchemes", {}).values():
        if "mtlsSecurityScheme" in scheme and not prune(scheme):
            scheme["mtlsSecurityScheme"] = {"description": "Mutual TLS"}


def sign_card(document: Json, keys: Sequence[Key]) -> Json:
    """A copy of `document` whose signatures are those of `keys`, one for each distinct form."""
    forms = (pruned(document), specified(document), as_served(document))
    payloads = dict.fromkeys(map(canonical, forms))
    signatures = [_sign(payload, key) for key in keys for payload in payloads]
    return as_served(document) | ({"signatures": signatures} if signatures else {})


def _sign(payload: bytes, key: Key) -> Json:
    protected = base64url_encode(dumps({"alg": "ES256", "kid": key.kid, "typ": "JOSE"}))
    signature = _ES256.sign(protected + b"." + base64url_encode(payload), key.private)
    return {"protected": protected.decode(), "signature": base64url_encode(signature).decode()}


def canonical(form: Json) -> bytes:
    try:
        return rfc8785.dumps(_doubles(form))
    except (ValueError, OverflowError):
        raise BadCard("the card holds a number or a text that has no RFC 8785 form") from None


def _doubles(value: Any) -> Any:
    """RFC 8785 sees every number as a double, so digits beyond that are never signed."""
    if isinstance(value, dict):
        return {key: _doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_doubles(item) for item in value]
    return float(value) if isinstance(value, int) and abs(value) >= 2**53 else value


def verify_card(document: Json, trusted: Sequence[Jwk]) -> Verified:
    """Check a card, as `load_document` gives it, against the keys that the caller trusts."""
    signatures = _signatures(document)
    forms = _forms(document)
    matches: list[tuple[int, Verified]] = []
    problems: list[BadCard] = []
    for signature in signatures:
        try:
            matches.append(_match(signature, forms, trusted))
        except BadCard as problem:
            problems.append(problem)
    changed = [problem for problem in problems if isinstance(problem, Changed)]
    if not matches:
        raise (changed or problems)[0]
    verified = min(matches, key=lambda match: match[0])[1]
    # Where a signer also signed the fields that this form leaves out, they must not have changed.
    if any(each.kid == verified.kid for each in changed) and uncovered(document, verified):
        raise Changed(verified.kid)
    return verified


def uncovered(document: Json, verified: Verified) -> list[str]:
    """The paths of the fields that the signature does not cover, and that are not trusted."""
    return list(_missing(as_served(document), verified.document, ""))


def _missing(served: Any, covered: Any, path: str) -> Iterator[str]:
    if isinstance(served, dict) and isinstance(covered, dict):
        for key, value in served.items():
            place = f"{path}.{shown(key)}".lstrip(".")
            if key in covered:
                yield from _missing(value, covered[key], place)
            elif value:
                yield place
    elif isinstance(served, list) and isinstance(covered, list):
        if len(served) != len(covered):
            yield f"part of {path}"
            return
        for number, pair in enumerate(zip(served, covered, strict=True)):
            yield from _missing(pair[0], pair[1], f"{path}[{number}]")


def protected_header(signature: Any) -> Json:
    """A signature's protected header, which has an `alg` and a `kid`."""
    try:
        header = load_document(base64url_decode(signature["protected"]))
    except (BadCard, LookupError, TypeError, ValueError):
        raise BadCard("a signature's protected header is not base64url-encoded JSON") from None
    for name in ("alg", "kid"):
        if not isinstance(header.get(name), str) or not header[name]:
            raise BadCard(f"a signature's protected header is not valid: {name} missing or empty")
    return header


class Untrusted(BadCard):
    """No trusted key has the signature's `kid`. `jku` is where the card says that the key is."""

    def __init__(self, header: Json) -> None:
        kid, jku = header["kid"], header.get("jku")
        super().__init__(f"the card is signed by the key {shown(kid)}, which is not trusted")
        self.jku = jku if isinstance(jku, str) else ""


class Changed(BadCard):
    """A trusted key is named, but its signature does not hold."""

    def __init__(self, kid: str) -> None:
        super().__init__(
            f"the signature does not match the key {shown(kid)}: "
            "the card was changed after it was signed, or another key signed it"
        )
        self.kid = kid


def _signatures(document: Json) -> list[Any]:
    signatures = document.get("signatures")
    if not signatures:
        raise BadCard("the card is not signed")
    if not isinstance(signatures, list) or len(signatures) > MAX_SIGNATURES:
        raise BadCard(f"the card's signatures must be a list of at most {MAX_SIGNATURES}")
    return signatures


def _forms(document: Json) -> dict[bytes, Json]:
    """Each distinct payload that a signer may have meant, those that cover most first."""
    try:
        check_depth(document, MAX_DEPTH)
    except ParseError:
        raise BadCard(f"the card is nested more than {MAX_DEPTH} levels deep") from None
    whole = specified(document, keep_unknown=True)
    candidates = [as_served(document), whole, specified(document), pruned(document)]
    distinct = [form for n, form in enumerate(candidates) if form and form not in candidates[:n]]
    return {base64url_encode(canonical(form)): _doubles(form) for form in distinct}


def _match(
    signature: Any, forms: dict[bytes, Json], trusted: Sequence[Jwk]
) -> tuple[int, Verified]:
    """The rank of the form that one signature matches, and what it vouches for."""
    header = protected_header(signature)
    alg, kid = header["alg"], header["kid"]
    if alg not in _KEY_TYPES:
        raise BadCard(f"the card is signed with {shown(alg)}; Moot accepts {', '.join(_KEY_TYPES)}")
    if "crit" in header:
        raise BadCard("the signature depends on a JWS extension (crit) that Moot does not know")
    try:
        proof = base64url_decode(signature["signature"])
    except (LookupError, TypeError, ValueError):
        raise BadCard("a signature's value is not base64url") from None
    # A key that has no `kid`, as from a PEM file, may have signed under any.
    named = [jwk for jwk in trusted if jwk.get("kid", kid) == kid]
    usable = [(jwk, key) for jwk in named if (key := _public_key(jwk, alg))]
    for jwk, key in usable:
        for rank, (payload, form) in enumerate(forms.items()):
            if key.Algorithm.verify(
                signature["protected"].encode() + b"." + payload, key.key, proof
            ):
                return rank, Verified(form, jwk.get("kid") or thumbprint(jwk))
    for jwk, _ in usable:
        if "kid" in jwk or thumbprint(jwk) == kid or len(trusted) == 1:
            raise Changed(jwk.get("kid") or thumbprint(jwk))
    if any("kid" in jwk for jwk in named):
        raise BadCard(f"the trusted key {shown(kid)} is not fit to verify {alg} signatures")
    raise Untrusted(header)


def _public_key(jwk: Jwk, alg: str) -> PyJWK | None:
    kind, curves = _KEY_TYPES[alg]
    suits = jwk.get("kty") == kind and jwk.get("crv") in curves
    if not suits or jwk.get("use", "sig") != "sig" or jwk.get("alg", alg) != alg:
        return None
    try:
        key = PyJWK(
            {name: jwk[name] for name in ("kty", "crv", "x", "y", "n", "e") if name in jwk}, alg
        )
    except (PyJWTError, LookupError, TypeError, ValueError):
        return None
    return key if kind != "RSA" or key.key.key_size >= _MIN_RSA_BITS else None
