"""Each fault that fuzzing has found, and a short run of the checks so that they keep working."""

import pytest

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC
from moot.protocol.cards.reader import read_card
from moot.protocol.codec import dumps
from moot.protocol.errors import BadCard, InvalidParams
from moot.protocol.wire import protojson
from moot.protocol.wire.dialects import dialect
from moot.protocol.wire.v03_reading import WRAPPED
from tests.fuzz.targets import TARGETS, read_sse
from tests.protocol.cards.samples import BEARER, older
from tests.protocol.wire.test_codec_properties import sent

TASK = dialect(GRPC, "1.0")._responses[op.GET_TASK]


@pytest.mark.parametrize("name", TARGETS)
def test_the_checks_pass_on_their_seeds(name):
    check, seeds, mutate, _ = TARGETS[name]
    for number, seed in enumerate(seeds()):
        check(seed)
        check(mutate(seed, number) or seed[:-1])


@pytest.mark.parametrize("limit", range(7, 13))
def test_the_limit_does_not_depend_on_where_a_first_line_is_cut(limit):
    line = b"\xef\xbb\xbfdata:abc"
    events, _ = read_sse([line + b"\n\n"], limit)
    assert events == read_sse([line, b"\n\n"], limit)[0]
    assert [event.data for event in events] == ([b"abc"] if limit >= len(line) else [])


def test_an_unknown_enum_value_keeps_its_number():
    task = TASK(status={"state": 73})
    assert protojson.from_json(TASK, protojson.to_json(task)) == task
    with pytest.raises(InvalidParams, match=r"status\.state"):
        protojson.from_json(TASK, {"status": {"state": "BUSY"}})


@pytest.mark.parametrize("nanos", [-1, 10**9])
def test_nanoseconds_do_not_spill_into_seconds(nanos):
    with pytest.raises(InvalidParams, match=r"status\.timestamp: this time is out of range"):
        protojson.to_json(TASK(status={"timestamp": {"nanos": nanos}}))


def test_null_is_a_value_where_any_json_may_stand():
    task = protojson.from_json(TASK, {"id": None, "history": [{"parts": [{"data": None}]}]})
    assert protojson.to_json(task) == {"history": [{"parts": [{"data": None}]}]}


def test_the_wrapper_flag_costs_an_object_nothing():
    wire, flag = dialect(JSONRPC, "0.3"), {WRAPPED: True}
    part = {"kind": "data", "data": {"value": 1, "unit": "kg"}, "metadata": flag}
    message = {"messageId": "m", "role": "user", "parts": [part]}
    assert wire.read_request(op.SEND, {"message": message}).message.data == part["data"]
    request = t.SendRequest(t.Message("m", t.Role.USER, [t.Part(data={"value": 1}, metadata=flag)]))
    again = wire.read_request(op.SEND, sent(wire.write_request(op.SEND, request)))
    assert again.message.data == {"value": 1}


@pytest.mark.parametrize("required", ["key", "schemes"])
def test_a_security_scheme_may_be_named_schemes(required):
    schemes = {"key": BEARER, "schemes": BEARER}
    card, _ = read_card(older(securitySchemes=schemes, security=[{required: ["read"]}]))
    assert card.security_requirements == [{"schemes": {required: {"list": ["read"]}}}]
    assert read_card(dumps(card)) == (card, [])


@pytest.mark.parametrize("listed", ["/rpc", "http://0.0.0.0:80/rpc"])
def test_an_endpoint_takes_no_placeholder_from_the_cards_main_url(listed):
    with pytest.raises(BadCard, match="holds a placeholder"):
        read_card(older(url="https://{host}/a2a", supportedInterfaces=[{"url": listed}]))


def test_wrapped_data_is_unwrapped_beside_a_stray_file_field():
    part = {
        "kind": "data",
        "data": {"value": 1},
        "metadata": {WRAPPED: True},
        "file": {"name": "a"},
    }
    message = {"messageId": "m", "role": "user", "parts": [part]}
    assert dialect(JSONRPC, "0.3").read_request(op.SEND, {"message": message}).message.data == 1


def test_a_default_webhook_goes_by_its_task_wherever_that_is_named():
    given = {"pushNotificationConfig": {"url": "https://a.example", "taskId": "a"}}
    assert dialect(JSONRPC, "0.3").read_request(op.CREATE_PUSH, given).id == "a"
