import copy
import json

import msgspec
import pytest
from a2a.compat.v0_3.types import AgentCard as OldCard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moot.protocol.cards.reader import read_card, read_texts
from moot.protocol.cards.v03 import to_v03, with_v03_fields
from moot.protocol.errors import BadCard
from moot.trust.keys import Key
from moot.trust.signing import publish, verify_card
from tests.protocol.cards.samples import (
    BEARER,
    DATA,
    URL,
    as_card,
    assert_valid,
    clean,
    full,
    interface,
    needs_data,
    older,
)

SOURCE = "https://agent.example/.well-known/agent-card.json"
KEY = Key()


def repaired(document, url=""):
    card, warnings = read_card(document, url)
    assert warnings
    assert_valid(card)
    assert read_card(msgspec.to_builtins(card)) == (card, [])
    return card


@pytest.mark.parametrize("document", [clean(), full()])
def test_a_clean_card_is_unchanged_and_gets_no_warning(document):
    assert read_card(document) == (as_card(document), [])
    assert read_card(with_v03_fields(as_card(document))) == (as_card(document), [])


def test_a_card_survives_being_written_for_03():
    card = as_card(full())
    document = to_v03(card)
    OldCard.model_validate(document)
    assert "supportedInterfaces" not in document
    assert document["securitySchemes"]["key"] == {"type": "apiKey", "in": "header", "name": "X-Key"}
    assert card == as_card(full())
    del card.supported_interfaces[:3]
    assert read_card(document) == (card, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_editors_encoding_and_line_ends_do_not_matter(encoding):
    text = json.dumps(clean(), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read_card(text.encode(encoding)) == (as_card(clean()), [])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"endpoint": URL}, (URL, "JSONRPC", "0.3")),
        ({"service_url": f" {URL} ", "protocol_version": 1}, (URL, "JSONRPC", "1.0")),
        ({"endpoint": {"url": URL}, "transport": "rest"}, (URL, "HTTP+JSON", "0.3")),
        ({"endpoints": {"a2a": URL}}, (URL, "JSONRPC", "0.3")),
        ({"endpoints": [{"type": "JSON-RPC 2.0", "url": URL}]}, (URL, "JSONRPC", "0.3")),
        ({"url": "/a2a", "protocolVersion": "0.2.5"}, (URL, "JSONRPC", "0.3")),
        ({"url": "agent.example/a2a", "protocolVersion": "a2a-2025-06"}, (URL, "JSONRPC", "0.3")),
        ({"url": "https://user:secret@agent.example/a2a"}, (URL, "JSONRPC", "0.3")),
        ({"url": f"{URL}/.well-known/agent.json"}, (URL, "JSONRPC", "0.3")),
        ({"url": "http://0.0.0.0:9/"}, ("http://agent.example:9/", "JSONRPC", "0.3")),
        ({"url": "grpc://agent.example:9"}, ("grpc://agent.example:9", "GRPC", "0.3")),
        ({"supportedInterfaces": [URL]}, (URL, "JSONRPC", "1.0")),
        ({"supportedInterfaces": [], "url": URL}, (URL, "JSONRPC", "0.3")),
        ({"supported_interfaces": interface(binding="gRPC")}, (URL, "GRPC", "1.0")),
        ({"supportedInterfaces": [7, interface(binding="http_json")]}, (URL, "HTTP+JSON", "1.0")),
    ],
)
def test_an_endpoint_is_found_however_it_is_written(fields, expected):
    document = clean(**{"supportedInterfaces": None, **fields})
    [found] = repaired(document, SOURCE).supported_interfaces
    assert (found.url, found.protocol_binding, found.protocol_version) == expected
    assert "secret" not in str(read_card(document, SOURCE))


def test_another_protocol_is_not_taken_for_a2a():
    card, warnings = read_card(older(preferredTransport="MCP"))
    assert card.supported_interfaces[0].protocol_binding == "MCP"
    assert "none is JSONRPC" in warnings[0]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (clean(supportedInterfaces=None), "names no endpoint"),
        (older(url=""), "names no endpoint"),
        (older(url="/a2a"), "no usable endpoint: url: is relative"),
        (older(url="file:///etc/passwd"), "no usable endpoint"),
        (older(url="https://{host}/a2a"), "placeholder"),
        (older(url="http://agent.example:port"), "not a valid URL"),
        (b"", "it is empty"),
        (b"<!doctype html>", "HTML"),
        (b'{\n"name": "a",\n}', "line [23].*comma"),
        (b"{ // Ours\n}", "no comments"),
        (b"[1, 2]", "one JSON object"),
        (b'{"name": "\xe9"}', "UTF-8"),
        (b'{"name": "\\ud800"}', "UTF-8"),
        (b'{"version": 1e999}', "number"),
        pytest.param(b"[" * 100_000, "nested", id="deep"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_reason(raw, reason):
    with pytest.raises(BadCard, match=reason):
        read_card(raw)


def test_wrong_types_and_names_are_repaired():
    card = repaired(
        {
            "agent_card": {
                "Name": "shop",
                "version": 2,
                "url": URL,
                "capabilities": ["streaming", "push-notifications"],
                "default_input_modes": "text, json",
                "provider": "Example",
                "iconUrl": "javascript:alert(1)",
                "skills": {
                    "buy": {"tags": "a, b", "examples": [{"input": "buy tea"}, None]},
                    "sell": "Sells things.",
                },
            }
        }
    )
    assert (card.name, card.version, card.provider, card.icon_url) == ("shop", "2", None, None)
    assert card.capabilities.streaming and card.capabilities.push_notifications
    assert card.default_input_modes == ["text/plain", "application/json"]
    buy, sell = card.skills
    assert (buy.id, buy.tags, buy.examples) == ("buy", ["a", "b"], ["buy tea"])
    assert (sell.id, sell.description) == ("sell", "Sells things.")
    assert repaired(clean(capabilities={"streaming": "false"})).capabilities.streaming is False


def test_skills_get_distinct_ids():
    card = repaired(clean(skills=["Buy tea", {"name": "Buy tea"}, {"id": "buy-tea"}]))
    assert len({skill.id for skill in card.skills}) == 3


ODD_SECURITY = [
    {"security": {"bearer": []}},
    {"security": ["bearer"]},
    {"security": "bearer"},
    {"security": True},
    {"security": [None]},
    {"security": [[]]},
    {"security": [{"bearer": None}]},
    {"security": [{"type": "apiKey", "name": "X-Key", "in": "header"}]},
    {"security": [{"schemes": []}]},
    {"security": [{"undeclared": []}], "securityRequirements": []},
    {"security_requirements": [{"bearer": "read write"}]},
    {"securityRequirements": [{"schemes": ["bearer"]}]},
    {"securityRequirements": [{"schemes": {"bearer": ["read"]}}]},
    {"securityRequirements": [{"schemes": None}]},
    {"authentication": {"schemes": ["Basic"]}},
    {"authentication": {"required": True}},
    {"authentication": {"schemes": [], "credentials": "ask us"}},
    {"auth": "token"},
    {"requiresAuth": True},
]


@pytest.mark.parametrize("fields", ODD_SECURITY, ids=json.dumps)
def test_an_odd_requirement_is_never_read_as_none(fields):
    on_card = repaired(clean(securitySchemes={"bearer": BEARER}, **fields))
    on_skill = repaired(clean(skills=[{"id": "a", **fields}]))
    for card, owner in ((on_card, on_card), (on_skill, on_skill.skills[0])):
        [requirement] = owner.security_requirements
        assert requirement["schemes"]
        assert requirement["schemes"].keys() <= card.security_schemes.keys()


@pytest.mark.parametrize(
    "fields",
    [
        {"capabilities": {"authentication": ["bearer"]}},
        {"supportedInterfaces": [interface() | {"security": [{"bearer": []}]}]},
    ],
)
def test_a_requirement_in_the_wrong_place_still_counts(fields):
    assert repaired(clean(**fields)).security_requirements == [{"schemes": {"bearer": {}}}]


def test_a_repeated_key_does_not_cancel_a_requirement():
    raw = json.dumps(older(security=[{"key": []}]))[:-1] + ', "security": []}'
    assert repaired(raw.encode()).security_requirements == [{"schemes": {"key": {}}}]


@pytest.mark.parametrize("value", ["none", {"schemes": ["none"]}, {"required": False}, False])
def test_a_card_may_say_that_it_is_open(value):
    assert read_card(clean(authentication=value))[0].security_requirements == []


def test_the_safest_oauth_flow_is_kept():
    flows = {
        "password": {"tokenUrl": URL},
        "client_credentials": {"tokenUrl": URL, "scopes": ["a"]},
    }
    card = repaired(older(securitySchemes={"o": {"type": "OAuth", "flows": flows}}))
    kept = card.security_schemes["o"]["oauth2SecurityScheme"]["flows"]
    assert kept == {"clientCredentials": {"tokenUrl": URL, "scopes": {"a": "a"}}}


def test_schemes_as_the_javascript_sdk_serves_them():
    def case(oneof, message):
        [(field, value)] = message.items()
        return {oneof: {"$case": field, "value": value}}

    document = full()
    schemes = document["securitySchemes"]
    oauth = schemes["code"]["oauth2SecurityScheme"]
    oauth["flows"] = case("flow", oauth["flows"])
    schemes.update({name: case("scheme", scheme) for name, scheme in schemes.items()})
    assert repaired(document) == as_card(full())


def test_warnings_are_bounded_and_hold_no_control_characters():
    _, warnings = read_card(clean(skills=[{"id": f"{n}", "\x1b[2J\n": 1} for n in range(500)]))
    assert len(warnings) == 201
    assert all(warning.isprintable() for warning in warnings)


def test_a_file_of_texts_needs_no_endpoint_and_gets_no_defaults():
    card, warnings = read_texts(b'\xef\xbb\xbf{"skills": [{"id": "a", "exampels": ["x"]}]}\r\n')
    assert (card.name, card.version, card.default_input_modes) == ("", "", [])
    assert (card.skills[0].id, card.skills[0].description) == ("a", "")
    [warning] = warnings
    assert "exampels" in warning


@needs_data
def test_vendors_cards():
    paths = list((DATA / "discovery" / "wild-cards").glob("*.json"))
    assert paths
    for path in paths:
        raw = path.read_bytes()
        if "url" not in json.loads(raw):
            with pytest.raises(BadCard, match="names no endpoint"):
                read_card(raw)
            continue
        assert_valid(read_card(raw)[0])


def paths_in(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from paths_in(child, (*path, key))


STARTS = [full(), to_v03(as_card(full())), older(authentication={"schemes": ["bearer"]})]
NAMES = sorted({key for each in STARTS for *_, key in paths_in(each) if isinstance(key, str)})
TEXTS = st.sampled_from([*NAMES, "", " ", URL, "//", "http://[", "a:1", "1.0"]) | st.text(
    max_size=6
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def damaged(draw):
    document = copy.deepcopy(draw(st.sampled_from(STARTS)))
    for _ in range(draw(st.integers(1, 4))):
        *parents, key = draw(st.sampled_from(list(paths_in(document))))
        owner = document
        for parent in parents:
            owner = owner[parent]
        owner[key] = draw(VALUES)
    return document


@settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(damaged(), st.sampled_from(["", SOURCE]))
def test_any_damage_gives_a_valid_card_or_a_refusal(document, url):
    try:
        card, _ = read_card(json.dumps(document).encode(), url)
    except BadCard:
        return
    assert_valid(card)
    verify_card(json.loads(publish(card, [KEY])), [KEY.jwk])
