"""Provides logs, traces and metrics."""

from moot.telemetry.logs import current_task, encodable, log, log_failure, set_up_logging
from moot.telemetry.service import Telemetry, span
from moot.telemetry.spans import Span, current_span, prolonged, trace_headers

__all__ = [
    "Span",
    "Telemetry",
    "current_span",
    "current_task",
    "encodable",
    "log",
    "log_failure",
    "prolonged",
    "set_up_logging",
    "span",
    "trace_headers",
]
