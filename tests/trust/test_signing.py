import copy
import json

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3.types import AgentCard as OldCard
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCard, a2a_pb2
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from google.protobuf.json_format import ParseDict
from jwt import PyJWK, api_jws, get_algorithm_by_name
from jwt.utils import base64url_encode

from moot.protocol.cards.fields import load_document
from moot.protocol.cards.reader import read_card
from moot.protocol.cards.signed_forms import FIELDS, as_served, prune, pruned, specified
from moot.protocol.errors import BadCard
from moot.trust.keys import Key
from moot.trust.signing import (
    canonical,
    protected_header,
    publish,
    sign_card,
    uncovered,
    verify_card,
)
from tests.protocol.cards.samples import BEARER, DATA, URL, as_card, clean, full, needs_data, older

KEY = Key()


def served(document, keys=(KEY,)):
    return load_document(publish(as_card(document), keys))


def sdk_verify(document):
    verify = create_signature_verifier(lambda *_: PyJWK(KEY.jwk), ["ES256"])
    verify(parse_agent_card(copy.deepcopy(document)))


def sdk_signed(document, private=KEY.private, alg="ES256", kid=KEY.kid):
    sign = create_agent_card_signer(private, {"alg": alg, "kid": kid, "typ": "JOSE"})
    return agent_card_to_dict(sign(ParseDict(document, AgentCard())))


def signed_over(document, payload, private=KEY.private, alg="ES256", **header):
    token = api_jws.encode(payload, private, alg, {"kid": KEY.kid, **header})
    protected, _, signature = token.split(".")
    return document | {"signatures": [{"protected": protected, "signature": signature}]}


def test_a_published_card_suits_both_versions_and_verifies_everywhere():
    document = served(full())
    assert prune(document) == document
    assert [protected_header(each) for each in document["signatures"]] == 2 * [
        {"alg": "ES256", "kid": KEY.kid, "typ": "JOSE"}
    ]
    sdk_verify(document)
    assert verify_card(document, [Key().jwk, KEY.jwk]) == (as_served(document), KEY.kid)
    old = OldCard.model_validate(document)
    assert (old.url, old.security) == (URL, [{"bearer": ["a2a"]}])
    assert old.additional_interfaces[2].url == "grpc://agent.example:50"
    assert read_card(document)[1] == []


def test_a_card_for_10_alone_has_one_signature_per_key():
    other = Key()
    document = served(clean(), [KEY, other])
    assert "url" not in document and len(document["signatures"]) == 2
    assert verify_card(document, [other.jwk]).kid == other.kid


def test_empty_values_that_mean_something_are_signed_too():
    document = served(
        clean(
            description="",
            capabilities={},
            securitySchemes={"tls": {"mtlsSecurityScheme": {}}},
            securityRequirements=[{"schemes": {"tls": {}}}],
        )
    )
    sdk_verify(document)
    assert pruned(document) == specified(document) == as_served(document)
    assert document["securitySchemes"] and document["securityRequirements"]


def alterations(value):
    """Copies of `value` with one thing, at any depth, changed or removed."""
    if not isinstance(value, dict | list):
        yield (not value) if isinstance(value, bool) else value * 2
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        without = copy.copy(value)
        del without[key]
        yield without
        for altered in alterations(value[key]):
            changed = copy.copy(value)
            changed[key] = altered
            yield changed


def test_changing_or_removing_any_field_fails_the_check():
    document = served(full())
    altered = list(alterations(as_served(document)))
    assert len(altered) > 200
    for each in altered:
        with pytest.raises(BadCard, match="changed after it was signed"):
            verify_card(each | {"signatures": document["signatures"]}, [KEY.jwk])


@pytest.mark.parametrize(
    "addition",
    [
        {"url": "https://other.example"},
        {"supported_interfaces": [{"url": "https://other.example"}]},
        {"security": [{}]},
        {"securityRequirements": [*full()["securityRequirements"], {}]},
    ],
)
def test_an_unsigned_addition_is_not_trusted(addition):
    document = served(full()) | addition
    with pytest.raises(BadCard, match="changed"):
        verify_card(document, [KEY.jwk])
    del document["signatures"][1]  # Anyone can take away the signature that covers everything.
    verified = verify_card(document, [KEY.jwk])
    assert verified.document == full()
    assert any(next(iter(addition)) in path for path in uncovered(document, verified))


def test_a_repeated_key_is_refused():
    raw = publish(as_card(clean()), [KEY]).replace(b'{"url"', b'{"url":"https://x.example","url"')
    with pytest.raises(BadCard, match="key url twice"):
        load_document(raw)


@pytest.mark.parametrize(
    ("alg", "generate"),
    [
        ("ES256", lambda: KEY.private),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
        ("RS256", lambda: rsa.generate_private_key(65537, 2048)),
    ],
)
def test_the_sdks_signatures_verify(alg, generate):
    private = generate()
    jwk = get_algorithm_by_name(alg).to_jwk(private.public_key(), as_dict=True) | {"kid": "k"}
    document = sdk_signed(full(), private, alg, "k")
    assert verify_card(document, [jwk]) == (full(), "k")
    with pytest.raises(BadCard, match="changed"):
        verify_card(document | {"name": "other"}, [jwk])


def test_what_the_sdk_leaves_unsigned_is_reported():
    requirements = [{"schemes": {"bearer": {}}}]
    document = sdk_signed(
        clean(securitySchemes={"bearer": BEARER}, securityRequirements=requirements)
    )
    assert "securityRequirements" in uncovered(document, verify_card(document, [KEY.jwk]))


@pytest.mark.parametrize("form", [as_served, specified, pruned])
def test_each_form_is_accepted_for_what_it_covers(form):
    extensions = [{"uri": "urn:x", "required": False}]
    document = older(description="", capabilities={"streaming": False, "extensions": extensions})
    signed = signed_over(document, canonical(form(document)))
    assert verify_card(signed, [KEY.jwk]).document == form(document)


def test_the_specifications_example():
    capabilities = {"streaming": False, "pushNotifications": False, "extensions": []}
    card = {"name": "Example Agent", "description": "", "capabilities": capabilities, "skills": []}
    assert canonical(specified(card)) == (
        b'{"capabilities":{"pushNotifications":false,"streaming":false},'
        b'"description":"","name":"Example Agent","skills":[]}'
    )


def test_the_table_of_fields_agrees_with_the_sdks_descriptors():
    def compare(name, descriptor):
        fields = {each.json_name: each for each in descriptor.fields if each.name != "signatures"}
        assert FIELDS[name].keys() == fields.keys()
        for key, (stays, is_map, inner) in FIELDS[name].items():
            field = fields[key]
            assert stays == (field.has_presence or "REQUIRED" in str(field.GetOptions())), key
            if inner:
                holder = field.message_type.fields_by_name["value"] if is_map else field
                compare(inner, holder.message_type)

    compare("Card", a2a_pb2.AgentCard.DESCRIPTOR)


def test_numbers_are_signed_as_doubles():
    document = served(
        clean(capabilities={"extensions": [{"uri": "u", "params": {"n": 2**60 + 1}}]})
    )
    sdk_verify(document)
    covered = verify_card(document, [KEY.jwk]).document
    assert covered["capabilities"]["extensions"][0]["params"]["n"] == 2**60


def header(**fields):
    return base64url_encode(json.dumps(fields).encode()).decode()


@pytest.mark.parametrize(
    ("signatures", "reason"),
    [
        ([], "not signed"),
        ("yes", "must be a list"),
        ([{}] * 17, "at most 16"),
        ([None], "not base64url"),
        ([{"protected": "é", "signature": ""}], "not base64url"),
        ([{"protected": header(alg="none", kid=KEY.kid), "signature": ""}], "Moot accepts"),
        ([{"protected": header(alg="HS256", kid=KEY.kid), "signature": "AA"}], "Moot accepts"),
        ([{"protected": header(alg="RS256", kid=KEY.kid), "signature": "AA"}], "not fit"),
        ([{"protected": header(alg="ES256", kid=KEY.kid), "signature": 7}], "not base64url"),
        ([{"protected": header(alg="ES256", kid=KEY.kid), "signature": ""}], "does not match"),
        ([{"protected": header(alg="ES256", kid=KEY.kid, crit=["x"])}], "crit"),
    ],
)
def test_a_bad_signature_is_explained(signatures, reason):
    with pytest.raises(BadCard, match=reason):
        verify_card(clean(signatures=signatures), [KEY.jwk])


def test_a_key_that_the_card_brings_is_not_trusted():
    stranger = Key()
    payload = canonical(clean())
    document = signed_over(clean(), payload, stranger.private, kid=stranger.kid, jwk=stranger.jwk)
    with pytest.raises(BadCard, match="not trusted"):
        verify_card(document, [KEY.jwk])
    with pytest.raises(BadCard, match="does not match"):
        verify_card(signed_over(clean(), payload, stranger.private), [KEY.jwk])


def vectors(kind):
    path = DATA / "card-signing" / f"card_signing_{kind}_vectors.json"
    cases = json.loads(path.read_bytes())["cases"]
    assert cases
    return cases


@needs_data
def test_canonicalization_vectors():
    for case in vectors("canonicalization"):
        card, payload = case["agent_card"], case["expected_jcs_payload"].encode()
        assert canonical(specified(card, keep_unknown=True)) == payload
        assert verify_card(signed_over(card, payload), [KEY.jwk]).document == json.loads(payload)
        last = sign_card(card, [KEY])["signatures"][-1]
        token = f"{last['protected']}.{base64url_encode(payload).decode()}.{last['signature']}"
        assert api_jws.decode(token, PyJWK(KEY.jwk), ["ES256"]) == payload


@needs_data
def test_protected_header_vectors():
    for case in vectors("protected_header"):
        signatures = case["agent_card"]["signatures"]
        if case["expected_valid"]:
            first, *_ = [protected_header(each) for each in signatures]
            assert (first["alg"], first["kid"]) == (case["decoded_alg"], case["decoded_kid"])
        else:
            with pytest.raises(BadCard, match=case["expected_error"]):
                verify_card(case["agent_card"], [KEY.jwk])
