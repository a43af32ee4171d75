"""One trace for each request: passed on always, and exported when the OTEL_* variables ask."""

import asyncio
import socket
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from moot import Client
from moot.telemetry import Telemetry
from moot.telemetry.spans import read_context
from moot.testing import serve
from moot_agents import ModelAgent
from tests.gateway.mesh import running_mesh
from tests.support.model_server import ModelServer, Says
from tests.telemetry.office import SECRET, clerk, manager, outline, tree

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CARRIED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=a,other=b"}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    async def Export(self, request, context=None):
        for batch in request.resource_spans:
            resource = {each.key: each.value.string_value for each in batch.resource.attributes}
            self.spans += [
                SimpleNamespace(service=resource["service.name"], raw=span)
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()

    async def post(self, request):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(content_type="application/x-protobuf")

    def outline(self, parent, depth=0):
        for each in sorted(self.spans, key=lambda each: each.raw.start_time_unix_nano):
            if each.raw.parent_span_id == parent:
                failed = " (error)" if each.raw.status.code == 2 else ""
                yield f"{'  ' * depth}{each.service}: {each.raw.name}{failed}"
                yield from self.outline(each.raw.span_id, depth + 1)

    def named(self, name):
        return next(each.raw for each in self.spans if f"{each.service}: {each.raw.name}" == name)


@pytest.fixture
async def collector(monkeypatch):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.post)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # Only a stop sends anything.
    yield collector
    await runner.cleanup()


async def test_one_connected_trace_over_a_gateway_two_agents_and_a_tool(collector, tmp_path):
    async with running_mesh(tmp_path, manager(), clerk(tools=True)) as mesh:
        async with mesh.client("manager", headers=CARRIED) as client:
            events = [each async for each in client.stream("clerk consult", skill="delegate")]
            (result,) = (await client.get(events[0].task.id)).artifacts
        root = await tree(mesh, events[0].task.id)
        unsampled = {"traceparent": f"00-{'1' * 32}-{PARENT}-00"}
        async with mesh.client("manager", headers=unsampled) as client:
            quiet = (await client.send("clerk count", skill="delegate")).data["traceparent"]

    assert {each.raw.trace_id.hex() for each in collector.spans} == {TRACE} == {root["traceId"]}
    assert list(collector.outline(bytes.fromhex(PARENT))) == [
        "gateway: SendStreamingMessage",
        "  manager: SendStreamingMessage",
        "    manager: task delegate",
        "      manager: step plan",
        "        manager: step model stand-in",
        "          manager: model stand-in",
        "      manager: call clerk",
        "        clerk: SendStreamingMessage",
        "          clerk: task consult",
        "            clerk: tool jam (error)",
        "            clerk: tool look_up",
        "gateway: GetTask",
        "  manager: GetTask",
    ]
    tool, seen = collector.named("clerk: tool look_up"), result.parts[0].data
    assert seen["traceparent"] == f"00-{TRACE}-{tool.span_id.hex()}-01"
    assert seen["tracestate"] == CARRIED["tracestate"]
    stream = collector.named("gateway: SendStreamingMessage")
    assert stream.end_time_unix_nano > tool.end_time_unix_nano
    assert quiet.startswith(f"00-{'1' * 32}-") and quiet.endswith("-00")
    assert outline(root)[-2:] == ["      tool jam failed", "      tool look_up completed"]


async def test_failures_are_marked_without_their_text(collector):
    async with serve(manager(), clerk()) as client:
        await client.send("go", skill="cope")
    marked = [line.strip() for line in collector.outline(b"") if "(error)" in line]
    assert marked == [
        "manager: step log in\x1b[2J (error)",
        "manager: call clerk (error)",
        "clerk: task refuse (error)",
    ]
    assert SECRET not in str(collector.spans)


async def test_a_model_span_follows_the_genai_conventions(collector, monkeypatch):
    monkeypatch.setenv("NAME", "large")
    async with (
        ModelServer(Says(SECRET, tokens=42)) as server,
        serve(ModelAgent("helper", model=server.entry(name="${NAME}"))) as client,
    ):
        await client.send(SECRET)
    span = collector.named("helper: model ${NAME}")
    values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
    reasons = values.pop("gen_ai.response.finish_reasons").values
    assert [reason.string_value for reason in reasons] == ["stop"]
    assert values == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "large",
        "gen_ai.response.model": "stand-in",
        "gen_ai.response.id": "reply",
        "gen_ai.usage.input_tokens": 41,
        "gen_ai.usage.output_tokens": 1,
        "server.address": "127.0.0.1",
        "server.port": urlsplit(server.url).port,
    }
    assert span.span_id.hex() in server.headers[0]["traceparent"]


async def test_export_over_grpc(monkeypatch):
    collector, server = Collector(), grpc.aio.server()
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "books")
    telemetry = Telemetry()
    async with telemetry.exporting("clerk"):
        with telemetry.request("GetTask", "GRPC", {}):
            pass
    await server.stop(0)
    assert list(collector.outline(b"")) == ["books: GetTask"]


async def test_a_collector_that_hangs_does_not_hold_up_a_stop(monkeypatch, caplog):
    monkeypatch.setattr("moot.telemetry.export._FLUSH", 0.1)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as hung:
        url = f"http://127.0.0.1:{hung.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        telemetry = Telemetry()
        async with telemetry.exporting("clerk"):
            with telemetry.request("GetTask", "GRPC", {}):
                pass
    assert "the last spans were not exported" in caplog.text


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({}, 'pip install ".[otel]"'),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "must be http/protobuf or grpc"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp or none"),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_SDK_DISABLED": "true"}, ""),
    ],
)
async def test_export_that_cannot_start_says_why(collector, monkeypatch, caplog, variables, said):
    monkeypatch.setitem(sys.modules, "moot.telemetry.export", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    telemetry = Telemetry()
    async with telemetry.exporting("clerk"):
        assert telemetry.exporter is None
    lines = [each.getMessage() for each in caplog.records if each.name == "moot"]
    assert [said in line for line in lines] == ([True] if said else [])


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])
async def test_the_context_passes_through_when_nothing_is_exported(mesh, binding):
    carried = {**CARRIED, "traceparent": f"00-{TRACE}-{PARENT}-00"}
    options = {"headers": carried, "binding": binding, "token": mesh.token("caller-a")}
    for url in (f"{mesh.url}/agents/manager", mesh.urls["manager"]):
        async with Client(url, **options) as client:
            assert (await client.send("clerk count", skill="delegate")).data == carried


async def test_a_tool_gets_the_context_when_nothing_is_exported():
    async with serve(clerk(tools=True)) as plain, Client(plain.url, headers=CARRIED) as client:
        assert CARRIED.items() <= (await client.send("go", skill="consult")).data.items()


async def test_each_request_without_a_context_gets_its_own(mesh):
    replies = await asyncio.gather(*(mesh.send("go", "clerk", skill="count") for _ in range(2)))
    assert len({read_context(each.data).trace_id for each in replies}) == 2


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"00-{TRACE}-{PARENT}-ff", 3),
        (f"07-{TRACE}-{PARENT}-01-later", 1),
        (f"00-{TRACE}-{PARENT}-01-later", None),
        (f"ff-{TRACE}-{PARENT}-01", None),
        (f"00-{TRACE.upper()}-{PARENT}-01", None),
        (f"00-{'0' * 32}-{PARENT}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (f"00-{TRACE}-{PARENT}-01\n", None),
    ],
)
def test_reading_a_traceparent(text, flags):
    found = read_context({"traceparent": text})
    assert (found and found.flags) == flags


def test_a_tracestate_is_bounded_and_safe_to_send_on():
    def kept(state):
        return read_context({**CARRIED, "tracestate": state}).state

    assert kept(f"a={'x' * 250},b={'x' * 250},c={'x' * 250}") == f"a={'x' * 250},b={'x' * 250}"
    assert kept("a=1\r\nx-other: 2") == kept("a=é") == ""


def test_nothing_is_imported_for_export_that_is_off():
    script = """
import asyncio, sys
from moot.testing import serve
from moot import Agent
agent = Agent("echo", "Echoes.")
@agent.skill
async def echo(ctx): return ctx.text
async def main():
    async with serve(agent) as client:
        print((await client.send("ok")).text)
asyncio.run(main())
print([name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "ok\n[]\n", done.stderr
