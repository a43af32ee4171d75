"""What must hold of each parser, for any bytes. A check raises where it does not."""

import base64
import copy
import json
import random
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx2
import msgspec
from a2a.compat.v0_3 import types as sdk03
from google.protobuf import json_format, message_factory
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from moot.client.transports.sse import SseReader
from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.fields import load_document
from moot.protocol.cards.model import GRPC, JSONRPC, REST
from moot.protocol.cards.reader import read_card, read_texts
from moot.protocol.cards.signed_forms import as_served, pruned, specified
from moot.protocol.cards.v03 import v03_interfaces, with_v03_fields
from moot.protocol.codec import dumps, loads
from moot.protocol.errors import BadCard, InvalidAgentResponse, InvalidParams, ParseError
from moot.protocol.wire import protojson
from moot.protocol.wire.dialects import VERSIONS, dialect
from moot.protocol.wire.protobuf import POOL, SERVICES
from moot.protocol.wire.v03_reading import WRAPPED
from tests.fuzz.mutation import mutate_json, mutated
from tests.protocol.cards import samples
from tests.protocol.wire.test_codec_properties import Maker, sent


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]
    mutate: Callable[[bytes, int], bytes | None] = lambda data, seed: None
    longest: int = 4096  # bytes of input


def assert_same(ours, theirs):
    assert ours == theirs, f"\n{ours!r}\n{theirs!r}"


# Server-Sent Events. The first byte chooses the limit and where the stream is cut.


def read_sse(chunks, limit):
    reader, events = SseReader(limit), []
    try:
        for chunk in chunks:
            for event in reader.feed(chunk):
                events.append(event)
        return events, reader.leftover()
    except InvalidAgentResponse:
        return events, "too large"


def check_sse(data):
    choice, raw = sum(data[:1]), data[1:]
    cuts = sorted(random.Random(choice).choices(range(len(raw) + 1), k=choice % 8))
    pieces = [raw[start:end] for start, end in pairwise([0, *cuts, len(raw)])]
    for limit in (choice % 32, 10**6):
        whole = read_sse([raw], limit)
        assert_same(read_sse(pieces, limit), whole)
        assert_same(read_sse([raw[n : n + 1] for n in range(len(raw))], limit), whole)
        assert all(len(event.data) <= limit for event in whole[0])
    # Against the standard, httpx2 keeps a byte order mark and gives events that have no data. So
    # neither reader's empty events are compared. A last comment keeps it from closing an event.
    text = raw.removeprefix(b"\xef\xbb\xbf") + b":"
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=text)
    response.request = httpx2.Request("GET", "http://127.0.0.1")
    theirs = [event for event in httpx2.EventSource(response) if event.data]
    ours = [event for event in whole[0] if event.data]
    decode = partial(bytes.decode, errors="replace")
    assert_same(
        [(decode(event.name) or "message", decode(event.data)) for event in ours],
        [(event.event, event.data) for event in theirs],
    )
    assert all(mine.id in ("", other.id) for mine, other in zip(ours, theirs, strict=True))


def sse_seeds():
    return [
        b"\x20\xef\xbb\xbfdata:a\r\ndata:  b\r\nid: 1\r\n\r\n: note\rretry: 5\revent:e\rdata\r\r",
        b"\x1f\xef\xbb\xbfdata:abc\n\n",
        b"\xff" + "id: \0\nevent: é\ndata: \u2028\x85\n\ndata: unfinished".encode(),
    ]


# Protobuf to and from JSON. The first byte chooses the message's type.

MESSAGES = sorted(
    {
        message_factory.GetMessageClass(kind)
        for service in SERVICES.values()
        for method in POOL.FindServiceByName(service).methods
        for kind in (method.input_type, method.output_type)
    },
    key=lambda kind: kind.DESCRIPTOR.full_name,
)


def agrees(ours, theirs):
    """Ours keeps bytes, and times to the microsecond. A whole double is an int up to 2^53."""
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(agrees(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(agrees, ours, theirs))
    if isinstance(ours, bytes):
        return ours == base64.b64decode(theirs)
    if isinstance(ours, datetime):
        return ours == datetime.fromisoformat(theirs)
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)


def check_protojson(data):
    kind = MESSAGES[sum(data[:1]) % len(MESSAGES)]
    try:
        message = kind.FromString(data[1:])
    except DecodeError:
        return
    try:
        theirs = json_format.MessageToDict(message, descriptor_pool=POOL)
    except (json_format.Error, ValueError):
        theirs = None
    try:
        ours = protojson.to_json(message)
    except InvalidParams:
        ours = None
    assert_same(ours is None, theirs is None)
    if ours is not None:
        assert agrees(ours, theirs), f"\n{ours!r}\n{theirs!r}"
        written = protojson.from_json(kind, ours)
        assert_same(written, json_format.ParseDict(json.loads(dumps(ours)), kind()))
        assert_same(protojson.to_json(written), ours)
    for version in VERSIONS:
        wire = dialect(GRPC, version)
        for operation in wire.names:
            if wire._requests[operation] is kind:
                with suppress(InvalidParams, ParseError):
                    wire.read_request(operation, data[1:])
            if wire._responses[operation] is kind:
                with suppress(InvalidAgentResponse):
                    dumps(wire.read_response(operation, data[1:]))


def protojson_seeds():
    seeds = []
    for version in VERSIONS:
        wire, maker = dialect(GRPC, version), Maker(GRPC, version)
        for operation in [*wire.names] * 3:
            request = wire.write_request(operation, maker.request(operation))
            response = wire.write_response(operation, maker.response(operation))
            seeds.append(bytes([MESSAGES.index(wire._requests[operation])]) + request)
            seeds.append(bytes([MESSAGES.index(wire._responses[operation])]) + response)
    return seeds


def mutate_protobuf(data, seed):
    """Half of the changes are made as JSON, since a change of length breaks what encloses it."""
    if seed % 2:
        return None
    kind = MESSAGES[sum(data[:1]) % len(MESSAGES)]
    try:
        value = mutated(json_format.MessageToDict(kind.FromString(data[1:])), random.Random(seed))
        message = json_format.ParseDict(value, kind(), ignore_unknown_fields=True)
    except Exception:  # Neither the input nor its change need be a message.
        return None
    return data[:1] + message.SerializeToString()


# Agent Cards.

SOURCE = "https://agent.example/.well-known/agent-card.json"


def check_card(data):
    with suppress(BadCard):
        dumps(read_texts(data)[0])
        document = load_document(data)
        dumps([as_served(document), specified(document), pruned(document)])
    try:
        card, warnings = read_card(data, SOURCE if len(data) % 4 else "")
    except BadCard:
        return
    assert all(warning.isprintable() for warning in warnings), warnings
    samples.assert_valid(card)
    # A gateway serves what it has read, and its callers read that again.
    assert_same(read_card(dumps(card))[0], card)
    if v03_interfaces(card):
        unsigned = replace(card, signatures=[])
        assert_same(read_card(dumps(with_v03_fields(unsigned)))[0], unsigned)
    for each in card.supported_interfaces:
        if each.protocol_binding in (JSONRPC, REST):
            url = urlsplit(each.url)
            assert url.scheme in ("http", "https") and url.hostname and "@" not in url.netloc, url
    for binding, version in ((GRPC, "1.0"), (GRPC, "0.3"), (JSONRPC, "0.3")):
        wire = dialect(binding, version)
        written = sent(wire.write_response(op.EXTENDED_CARD, card))
        again = wire.read_response(op.EXTENDED_CARD, written)
        for mine, other in zip([card, *card.skills], [again, *again.skills], strict=True):
            assert_same(
                (binding, version, other.name, other.security_requirements),
                (binding, version, mine.name, mine.security_requirements),
            )


def card_seeds():
    oauth = {"type": "oauth2", "flows": {"implicit": {"authorizationUrl": "https://a.example"}}}
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "k"}, "oauth": oauth}
    cards = [
        *(samples.clean(), samples.older(), samples.full()),
        samples.older(securitySchemes=schemes, security=[{"key": []}, {"oauth": ["read"]}]),
        samples.older(authentication={"schemes": ["Bearer"], "required": False}),
        {"agent": {"name": "a", "endpoint": "/rpc", "tools": {"b": "c"}, "capabilities": ["sse"]}},
        {"url": "0.0.0.0:1", "transport": "grpc", "endpoints": {"rest": "localhost/a"}},
    ]
    return list(map(dumps, cards))


# A2A 0.3 as JSON. The first byte chooses the binding, the operation and the direction.

SLOTS = [
    (binding, operation, direction)
    for binding in (JSONRPC, REST)
    for operation in dialect(binding, "0.3").names
    for direction in ("request", "response")
    if operation is not op.EXTENDED_CARD
]
FORMS = [(binding, version) for binding in (JSONRPC, REST, GRPC) for version in VERSIONS]
SDK_TYPES = {
    t.SendRequest: sdk03.MessageSendParams,
    t.Task: sdk03.Task,
    t.PushConfig: sdk03.TaskPushNotificationConfig,
    "task": sdk03.Task,
    "message": sdk03.Message,
    "status-update": sdk03.TaskStatusUpdateEvent,
    "artifact-update": sdk03.TaskArtifactUpdateEvent,
}


def contents(value):
    """Return what no wire form may change: each part's content and metadata, and each state."""
    if isinstance(value, t.Part):
        metadata = {key: each for key, each in value.metadata.items() if key != WRAPPED}
        return [dumps([value.text, plain(value.data), value.bytes, value.url, plain(metadata)])]
    if isinstance(value, t.TaskState | t.Role):
        return [value]
    if isinstance(value, msgspec.Struct):
        value = list(msgspec.structs.astuple(value))
    return [found for each in value for found in contents(each)] if isinstance(value, list) else []


def plain(value):
    """Protobuf has only doubles, so it carries larger integers as text. Its maps have no order."""
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(plain, value))
    if type(value) is int and abs(value) > 2**53:
        return str(value)
    return float(value) + 0 if type(value) in (int, float) else value


def check_v03(data):
    binding, operation, direction = SLOTS[sum(data[:1]) % len(SLOTS)]

    def read(wire, payload):
        return getattr(wire, f"read_{direction}")(operation, payload)

    def write(wire, value):
        return sent(getattr(wire, f"write_{direction}")(operation, value))

    refusal = InvalidParams if direction == "request" else InvalidAgentResponse
    try:
        payload = loads(data[1:])
        untouched = copy.deepcopy(payload)
        value = read(dialect(binding, "0.3"), payload)
    except (ParseError, refusal):
        return
    assert_same(payload, untouched)
    # A gateway passes on what it has read, in whichever form the next one speaks.
    for form in FORMS:
        wire = dialect(*form)
        written = write(wire, value)
        try:
            again = read(wire, written)
        except (ParseError, refusal) as error:
            # Protobuf nests less deeply, and cannot tell an empty field from a missing one.
            excuses = "nested|is required" if direction == "request" else "nested|url: this field"
            assert form[0] == GRPC and re.search(excuses, str(error)), (form, error)
            continue
        assert_same((form, contents(again)), (form, contents(value)))
        if form == (JSONRPC, "1.0"):
            assert_same(again, value)
        elif form == (JSONRPC, "0.3") and isinstance(value, t.Event):
            SDK_TYPES[written["kind"]].model_validate(written)
        elif form == (JSONRPC, "0.3") and type(value) in SDK_TYPES:
            SDK_TYPES[type(value)].model_validate(written)


def v03_seeds():
    seeds, makers = [], {binding: Maker(binding, "0.3") for binding in (JSONRPC, REST)}
    for number, (binding, operation, direction) in enumerate(SLOTS):
        write = getattr(dialect(binding, "0.3"), f"write_{direction}")
        for _ in range(8 if operation.streams or operation is op.SEND else 1):
            value = getattr(makers[binding], direction)(operation)
            seeds.append(bytes([number]) + dumps(write(operation, value)))
    return seeds


TARGETS = {
    "sse": Target(check_sse, sse_seeds, longest=128),
    "protojson": Target(check_protojson, protojson_seeds, mutate_protobuf),
    "cards": Target(check_card, card_seeds, mutate_json),
    "v03": Target(check_v03, v03_seeds, partial(mutate_json, header=1)),
}
