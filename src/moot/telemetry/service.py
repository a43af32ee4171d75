"""Holds one service's spans and metrics. Nothing is shared, so several can run in one process."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from moot.protocol.errors import A2AError
from moot.telemetry.logs import log
from moot.telemetry.metrics import Metrics, Timer
from moot.telemetry.spans import Exporter, Span, current_span, outcome_of, read_context


class Telemetry:
    """Holds one service's metrics and exporter, and starts its spans."""

    def __init__(self) -> None:
        self.exporter: Exporter | None = None
        self.metrics = metrics = Metrics()
        labels = "operation", "binding"
        self._requests = Timer(
            metrics.counter("moot_requests_total", "A2A requests that ended.", *labels, "outcome"),
            metrics.histogram(
                "moot_request_duration_seconds", "To the answer, or the stream's end.", *labels
            ),
        )
        self._refusals = metrics.counter(
            "moot_refusals_total", "Requests turned away before they were read.", "reason"
        )
        labels = "kind", "target"
        self.operations = Timer(
            metrics.counter(
                "moot_operations_total", "Steps and calls of all kinds.", *labels, "outcome"
            ),
            metrics.histogram(
                "moot_operation_duration_seconds", "How long steps and calls took.", *labels
            ),
        )

    def request(self, operation: str, binding: str, headers: Mapping[str, str]) -> Span:
        """Start the span of an A2A request that came in."""
        parent, labels = read_context(headers), (operation, binding)
        return Span(self, operation, parent, {"binding": binding}, self._requests, labels)

    def refused(self, error: A2AError) -> None:
        self._refusals.add((outcome_of(error),))

    def resume(self, name: str, headers: Mapping[str, str], **attributes: str | int) -> Span:
        """Start a span for work that outlives its request, under the headers that were stored with
        it.
        """
        return Span(self, name, read_context(headers), attributes)

    def sending(self, agent: str, headers: Mapping[str, str]) -> Span:
        """Start the span of one attempt to deliver a message from the outbox."""
        parent, timer = read_context(headers), self.operations
        return Span(self, f"send {agent}", parent, {"agent": agent}, timer, ("send", agent))

    @asynccontextmanager
    async def exporting(self, service: str) -> AsyncIterator[None]:
        """Export spans inside the block if the OTEL_* variables ask for it; then flush them."""
        self.exporter = _exporter(service)
        try:
            yield
        finally:
            exporter, self.exporter = self.exporter, None
            if exporter is not None:
                await exporter.aclose()


def span(name: str, **attributes: str) -> Span:
    """Start a child of the current span. `name` is a kind and a target, such as `tool git_log`."""
    parent = current_span.get()
    if parent is None or parent.telemetry is None:
        return Span(None, name, parent.context if parent else None, attributes)
    kind, _, target = name.partition(" ")
    labels = kind, "" if kind == "step" else target  # A step's name may be made of its input.
    timer = parent.telemetry.operations
    return Span(parent.telemetry, name, parent.context, attributes, timer, labels)


def _exporter(service: str) -> Exporter | None:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    chosen = variable("TRACES_EXPORTER")
    endpoint = variable("EXPORTER_OTLP_TRACES_ENDPOINT") or variable("EXPORTER_OTLP_ENDPOINT")
    if not (chosen or endpoint) or chosen == "none" or variable("SDK_DISABLED") == "true":
        return None
    protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL") or variable("EXPORTER_OTLP_PROTOCOL")
    # The variables are often set for a whole machine, so a mistake in them stops no service.
    if chosen and "otlp" not in chosen.replace(",", " ").split():
        problem = "OTEL_TRACES_EXPORTER must be otlp or none"
    elif protocol not in ("", "http/protobuf", "grpc"):
        problem = "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc"
    else:
        try:
            from moot.telemetry.export import OtlpExporter

            return OtlpExporter(service, grpc=protocol == "grpc")
        except ImportError:
            problem = 'the OTEL_* variables need an extra: pip install ".[otel]" in the checkout'
        except (ValueError, OSError) as error:
            problem = f"an OTEL_* variable is not valid: {error}"
    log.warning("no traces are exported: %s", problem)
    return None
