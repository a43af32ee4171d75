"""Defines spans, and the W3C trace context that joins them across services.

A service that exports nothing passes its caller's context on as it came, so that the services
which do export still make one connected trace.
"""

import os
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, Token
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from moot.protocol.errors import A2AError
from moot.telemetry.metrics import Labels, Timer

OK, CANCELED = "ok", "canceled"

# A later version may add fields, and must still be understood (Trace Context, section 3.2.4).
_TRACEPARENT = re.compile(
    r"(?:00(?=.{53}$)|(?!00|ff)[0-9a-f]{2})"
    r"-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?"
)
_SAMPLED, _KNOWN_FLAGS = 0b01, 0b11
_LONGEST_STATE = 512

_ids = random.Random()  # Not the shared generator, which a handler may seed.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


class TraceContext(NamedTuple):
    """The fields of the `traceparent` and `tracestate` headers."""

    trace_id: str
    span_id: str
    flags: int
    state: str


class ExportedSpan(Protocol):
    """A span's counterpart in an exporter."""

    context: TraceContext

    def enter(self) -> None: ...

    def leave(self) -> None: ...

    def note(self, attributes: Mapping[str, Any]) -> None: ...

    def end(self, outcome: str) -> None: ...


class Exporter(Protocol):
    """Sends spans to a collector. `export.py` implements it with OpenTelemetry."""

    def start(
        self, name: str, parent: TraceContext | None, attributes: Mapping[str, Any]
    ) -> ExportedSpan: ...

    async def aclose(self) -> None: ...


class Recorder(Protocol):
    """The parts of a service's telemetry that its spans report to."""

    exporter: Exporter | None
    operations: Timer


def read_context(headers: Mapping[str, str]) -> TraceContext | None:
    """Return the headers' trace context. An invalid traceparent is ignored, with its tracestate."""
    text = headers.get("traceparent")
    if not text or not (found := _TRACEPARENT.fullmatch(text)):
        return None
    state = headers.get("tracestate", "").replace("\t", " ")
    if len(state) > _LONGEST_STATE:  # Keep whole entries, the latest first.
        state = state[: _LONGEST_STATE + 1].rpartition(",")[0]
    if not (state.isascii() and state.isprintable()):
        state = ""
    return TraceContext(found[1], found[2], int(found[3], 16) & _KNOWN_FLAGS, state.strip())


def _new_context() -> TraceContext:
    digits = _ids.randbytes(24).hex()
    return TraceContext(digits[:32], digits[32:], _SAMPLED, "")


class Span:
    """A unit of work: the current span inside its `with`, and timed if it has a `timer`."""

    __slots__ = (
        "_began",
        "_exported",
        "_holds",
        "_labels",
        "_timer",
        "_token",
        "context",
        "outcome",
        "telemetry",
    )

    def __init__(
        self,
        telemetry: Recorder | None,
        name: str,
        parent: TraceContext | None,
        attributes: Mapping[str, Any],
        timer: Timer | None = None,
        labels: Labels = (),
    ) -> None:
        self.telemetry, self.outcome = telemetry, OK
        self._timer, self._labels, self._holds = timer, labels, 1
        self._exported: ExportedSpan | None = None
        if telemetry is not None and telemetry.exporter is not None:
            self._exported = telemetry.exporter.start(name, parent, attributes)
            parent = self._exported.context
        self.context: TraceContext = parent or _new_context()
        self._began = perf_counter()

    @property
    def trace_id(self) -> str:
        return self.context.trace_id

    @property
    def headers(self) -> dict[str, str]:
        """What a request made under this span carries."""
        trace_id, span_id, flags, state = self.context
        parent = f"00-{trace_id}-{span_id}-0{flags}"
        return {"traceparent": parent, "tracestate": state} if state else {"traceparent": parent}

    def note(self, **attributes: str | int | list[str]) -> None:
        if self._exported is not None:
            self._exported.note(attributes)

    def __enter__(self) -> "Span":
        self._token: Token[Span | None] = current_span.set(self)
        if self._exported is not None:
            self._exported.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._exported is not None:
            self._exported.leave()
        current_span.reset(self._token)
        self._release(error)

    def _release(self, error: BaseException | None) -> None:
        if error is not None:
            self.outcome = outcome_of(error)
        self._holds -= 1
        if self._holds:
            return
        if self._timer is not None:
            self._timer.record(self._labels, self.outcome, perf_counter() - self._began)
        if self._exported is not None:
            self._exported.end(self.outcome)


current_span: ContextVar[Span | None] = ContextVar("span", default=None)


def outcome_of(error: BaseException) -> str:
    """Return one word for an error. Its text may hold a secret, so no span or metric gets it."""
    if isinstance(error, A2AError):
        return error.reason.lower()
    return "failed" if isinstance(error, Exception) else CANCELED


@contextmanager
def prolonged() -> Iterator[None]:
    """Keep the current span from ending before this block does: for a stream that outlives it."""
    span, error = current_span.get(), None
    if span is not None:
        span._holds += 1
    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        if span is not None:
            span._release(error)


def trace_headers() -> dict[str, str]:
    """Return the headers that a request sent now should carry."""
    current = current_span.get()
    return current.headers if current else {}
