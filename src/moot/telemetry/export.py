"""Sends spans to an OpenTelemetry collector by OTLP.

This module is imported only when the OTEL_* variables ask for it.
"""

import asyncio
import threading
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from moot.telemetry.logs import encodable, log
from moot.telemetry.spans import CANCELED, OK, TraceContext

_FLUSH = 3  # seconds that a stopping service waits for its collector
_LONGEST_TEXT = 200
_KINDS = {
    "call": SpanKind.CLIENT,
    "model": SpanKind.CLIENT,
    "tool": SpanKind.CLIENT,
    "send": SpanKind.PRODUCER,
}
# Where OpenTelemetry has a name for an attribute; the others begin with `moot.`.
_NAMES = {
    "agent": "gen_ai.agent.name",
    "model": "gen_ai.request.model",
    "provider": "gen_ai.provider.name",
    "operation": "gen_ai.operation.name",
    "response_model": "gen_ai.response.model",
    "response_id": "gen_ai.response.id",
    "finish_reasons": "gen_ai.response.finish_reasons",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "host": "server.address",
    "port": "server.port",
    "tool": "gen_ai.tool.name",
    "task": "moot.task.id",
}


class OtlpExporter:
    """Exports through a provider of its own, since the global one is the application's to set."""

    def __init__(self, service: str, *, grpc: bool) -> None:
        # OTEL_SERVICE_NAME may be the same for a whole mesh; `moot.service` still tells them apart.
        named = OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
        resource = Resource.create({SERVICE_NAME: named or service, "moot.service": service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_otlp(grpc)))
        self._tracer = self._provider.get_tracer("moot", version("moot"))

    def start(
        self, name: str, parent: TraceContext | None, attributes: Mapping[str, Any]
    ) -> "_OtelSpan":
        kind = _KINDS.get(name.partition(" ")[0], SpanKind.INTERNAL)
        if "binding" in attributes:
            kind = SpanKind.SERVER
        under = _under(parent, remote=kind is SpanKind.SERVER)
        span = self._tracer.start_span(_short(name), under, kind, _named(attributes))
        return _OtelSpan(span, parent.state if parent else "")

    async def aclose(self) -> None:
        # A daemon, since the exit must not wait for a collector that is down.
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH)
        if flush.is_alive():
            log.warning("the last spans were not exported: the collector did not take them in time")


class _OtelSpan:
    def __init__(self, span: trace.Span, state: str) -> None:
        self._span = span
        own = span.get_span_context()
        self.context = TraceContext(
            f"{own.trace_id:032x}", f"{own.span_id:016x}", int(own.trace_flags), state
        )

    def enter(self) -> None:
        """From here on, the spans of instrumented libraries fall under this one."""
        self._token = context.attach(trace.set_span_in_context(self._span))

    def leave(self) -> None:
        context.detach(self._token)

    def note(self, attributes: Mapping[str, Any]) -> None:
        self._span.set_attributes(_named(attributes))

    def end(self, outcome: str) -> None:
        if outcome not in (OK, CANCELED):
            self._span.set_attribute("error.type", outcome)
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


def _otlp(grpc: bool) -> SpanExporter:
    if grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

        return by_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

    return by_http.OTLPSpanExporter()


def _under(parent: TraceContext | None, *, remote: bool) -> context.Context:
    if parent is None:
        return context.Context()
    known = trace.SpanContext(
        int(parent.trace_id, 16),
        int(parent.span_id, 16),
        is_remote=remote,
        trace_flags=trace.TraceFlags(parent.flags),
        trace_state=trace.TraceState.from_header([parent.state]) if parent.state else None,
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(known), context.Context())


def _named(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        _NAMES.get(key, f"moot.{key}"): _short(value) if isinstance(value, str) else value
        for key, value in attributes.items()
    }


def _short(text: str) -> str:
    return encodable(text[:_LONGEST_TEXT])
