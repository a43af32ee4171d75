"""Seeded properties: every dialect reads what it wrote, and bad input raises only our errors."""

import contextlib
import copy
import random
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, JSONRPC, REST
from moot.protocol.codec import dumps, loads
from moot.protocol.errors import A2AError, InvalidAgentResponse, InvalidParams, ParseError
from moot.protocol.wire import error_mapping, rest
from moot.protocol.wire.dialects import VERSIONS, dialect
from tests.server.bindings.stub import CARD

FORMS = [(binding, version) for binding in (JSONRPC, REST, GRPC) for version in VERSIONS]
WORDS = [
    "a",
    "data",
    "value",
    "kind",
    "snake_case",
    "é",
    "日本",
    "🙂",
    "\u2028",
    "\n",
    "%2F",
    ":",
    " ",
]
ODD = [None, True, 0, -1, 2**31, 10**400, 1.5, "", "x", "NaN", "1e999", [], [[]], [None], {}]
ODD += [{"a": 1}, {"data": None}, "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59.9999999Z"]


class Maker:
    """Makes values, using only the fields that one wire form has."""

    def __init__(self, binding, version):
        self.random = random.Random(7)
        self.current = version == "1.0"
        self.json_rpc = binding == JSONRPC
        self.largest = 2**53 if binding == GRPC else 2**70

    def maybe(self, value, otherwise, when=True):
        return value if when and self.random.random() < 0.6 else otherwise

    def many(self, make, least=0):
        return [make() for _ in range(self.random.randint(least, 2))]

    def text(self):
        return "".join(self.many(lambda: self.random.choice(WORDS), 1))

    def value(self, depth=2):
        number = self.random.randint(-self.largest, self.largest)
        plain = self.random.choice([self.text(), "", number, 0, 0.1, 1e300, True, False, None])
        if depth and self.random.random() < 0.6:
            return self.maybe(self.object(depth - 1), self.many(lambda: self.value(depth - 1)))
        return plain

    def object(self, depth=1):
        return dict(self.many(lambda: (self.text(), self.value(depth))))

    def moment(self):
        offset = timedelta(microseconds=self.random.randint(-(10**16), 10**16))
        return self.maybe(datetime(2000, 1, 1, tzinfo=UTC) + offset, None)

    def length(self):
        return self.maybe(self.random.randint(0 if self.current else 1, 3), None)

    def tenant(self):
        return self.maybe(self.text(), "", self.current)

    def part(self):
        value = self.value()
        content = self.random.choice(
            [
                {"text": self.maybe(self.text(), "")},
                {"data": [None] if value is None else value},
                {"bytes": self.maybe(self.random.randbytes(5), self.maybe(b"abcd", b""))},
                {"url": self.text()},
            ]
        )
        named = self.current or content.keys() & {"bytes", "url"}
        names = {name: self.maybe(self.text(), "", named) for name in ("filename", "media_type")}
        return t.Part(**content, **names, metadata=self.object())

    def message(self):
        role, parts = self.random.choice(list(t.Role)), self.many(self.part, 1)
        ids = self.maybe(self.text(), ""), self.maybe(self.text(), "")
        references = self.maybe([self.text()], [], self.current or self.json_rpc)
        extensions = self.many(self.text)
        return t.Message(self.text(), role, parts, *ids, self.object(), extensions, references)

    def artifact(self):
        words = self.maybe(self.text(), ""), self.maybe(self.text(), "")
        return t.Artifact(self.text(), self.many(self.part), *words, self.object())

    def status(self):
        state = self.random.choice(list(t.TaskState))
        return t.TaskStatus(state, self.maybe(self.message(), None), self.moment())

    def task(self):
        return t.Task(
            id=self.text(),
            context_id=self.maybe(self.text(), ""),
            status=self.status(),
            artifacts=self.many(self.artifact),
            history=self.many(self.message),
            metadata=self.object(),
        )

    def event(self, kinds=4):
        ids, flags = (self.text(), self.text()), (self.maybe(True, False), self.maybe(True, False))
        match self.random.randrange(kinds):
            case 0:
                return t.Event(task=self.task())
            case 1:
                return t.Event(message=self.message())
            case 2:
                return t.Event(status_update=t.StatusUpdate(*ids, self.status(), self.object()))
        update = t.ArtifactUpdate(*ids, self.artifact(), *flags, self.object())
        return t.Event(artifact_update=update)

    def config(self):
        authentication = self.maybe(t.PushAuthentication(self.text(), self.text()), None)
        token = self.maybe(self.text(), "")
        return t.PushConfig(self.text(), self.text(), self.text(), token, authentication)

    def request(self, operation):
        text = self.text
        match operation:
            case op.SEND | op.STREAM:
                config = self.maybe(replace(self.config(), task_id=""), None)
                options = self.many(text), config, self.length(), self.maybe(True, False)
                made = t.SendRequest(self.message(), t.SendConfiguration(*options), self.object())
            case op.GET_TASK:
                made = t.GetTaskRequest(text(), self.length())
            case op.LIST_TASKS:
                filters = text(), self.status().state, self.length(), text(), self.length()
                made = t.ListTasksRequest(*filters, self.moment(), self.maybe(False, None))
            case op.CANCEL:
                metadata = self.maybe(self.object(), {}, self.current or self.json_rpc)
                made = t.CancelRequest(text(), metadata)
            case op.CREATE_PUSH:
                made = self.config()
            case op.GET_PUSH | op.DELETE_PUSH:
                made = t.PushConfigRef(text(), text())
            case op.SUBSCRIBE | op.LIST_PUSH:
                made = operation.request(text())
            case op.EXTENDED_CARD:
                made = t.ExtendedCardRequest()
        return replace(made, tenant=self.tenant())

    def response(self, operation):
        return {
            t.Event: lambda: self.event(4 if operation.streams else 2),
            t.Task: self.task,
            t.TaskPage: lambda: t.TaskPage(self.many(self.task), self.text(), 2, 3),
            t.PushConfig: self.config,
            t.PushConfigPage: lambda: t.PushConfigPage(self.many(self.config)),
            t.Empty: t.Empty,
        }.get(operation.response, lambda: CARD)()

    def damage(self, payload):
        if isinstance(payload, bytes):
            damaged = bytearray(payload or b"\x00")
            damaged[self.random.randrange(len(damaged))] = self.random.randrange(256)
            return bytes(self.maybe(damaged, damaged[: self.random.randrange(len(damaged))]))
        if not payload or not isinstance(payload, dict | list) or self.random.random() < 0.15:
            return copy.deepcopy(self.random.choice(ODD))
        key = self.random.choice(
            list(payload) if isinstance(payload, dict) else range(len(payload))
        )
        if self.random.random() < 0.1:
            del payload[key]
        else:
            payload[key] = self.damage(payload[key])
        return payload


def sent(payload):
    return payload if isinstance(payload, bytes) else loads(dumps(payload))


def same(read, written):
    """Stricter than ==, to which 1, 1.0 and True are alike."""
    return read == written and sorted(dumps(read)) == sorted(dumps(written))


def cases(binding, version, rounds):
    wire, maker = dialect(binding, version), Maker(binding, version)
    return [(wire, maker, operation) for _ in range(rounds) for operation in wire.names]


@pytest.mark.parametrize(("binding", "version"), FORMS)
def test_what_is_written_is_read_back(binding, version):
    for wire, maker, operation in cases(binding, version, 30):
        request, response = maker.request(operation), maker.response(operation)
        payload = sent(wire.write_request(operation, request))
        assert same(wire.read_request(operation, payload), request)
        assert payload == sent(wire.write_request(operation, request)), "reading changed its input"
        read = wire.read_response(operation, sent(wire.write_response(operation, response)))
        if operation is op.EXTENDED_CARD:
            read = replace(read, supported_interfaces=CARD.supported_interfaces)
        assert same(read, response)


@pytest.mark.parametrize("version", VERSIONS)
def test_requests_survive_the_trip_through_a_url(version):
    for _, maker, operation in cases(REST, version, 30):
        request = maker.request(operation)
        verb, path, query, body = rest.to_http(version, operation, request)
        found = rest.match(version, verb, path)
        assert found.operation is operation
        assert rest.from_http(version, found, query, body and loads(body)) == request


@pytest.mark.parametrize(("binding", "version"), FORMS)
def test_damaged_payloads_raise_only_our_errors(binding, version):
    refused = 0
    for wire, maker, operation in cases(binding, version, 80):
        request = sent(wire.write_request(operation, maker.request(operation)))
        try:
            read = wire.read_request(operation, maker.damage(request))
        except (InvalidParams, ParseError):
            refused += 1
        else:
            assert isinstance(read, operation.request)
        response = sent(wire.write_response(operation, maker.response(operation)))
        with contextlib.suppress(InvalidAgentResponse):
            dumps(wire.read_response(operation, maker.damage(response)))
    assert refused > 100


def test_damaged_json_raises_only_parse_errors():
    maker, refused = Maker(JSONRPC, "1.0"), 0
    for _ in range(1000):
        try:
            loads(maker.damage(dumps(maker.message())))
        except ParseError:
            refused += 1
    assert refused > 500


def test_damaged_errors_are_still_errors():
    maker, error = Maker(REST, "1.0"), InvalidParams("no", field="id")
    code, message, details = error_mapping.to_grpc(error)
    for _ in range(500):
        trailers = [(error_mapping.GRPC_DETAILS, maker.damage(details))]
        wait = {"retry-after": str(maker.random.choice(ODD))}
        for read in (
            error_mapping.from_http(
                200, {}, {"error": maker.damage(error_mapping.to_jsonrpc(error))}
            ),
            error_mapping.from_http(503, wait, maker.damage(error_mapping.to_rest(error))),
            error_mapping.from_grpc(code, message, trailers),
        ):
            assert isinstance(read, A2AError)
            assert str(read)
