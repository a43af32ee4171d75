"""Logs, traces and metrics."""

import logging
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import NamedTuple

from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError

log = logging.getLogger("moot")

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}")


class Span(NamedTuple):
    trace_id: str
    span_id: str

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-01"


current_span: ContextVar[Span | None] = ContextVar("span", default=None)
current_task: ContextVar[str] = ContextVar("task", default="")


@contextmanager
def span(name: str, traceparent: str = "", **attributes: str) -> Iterator[Span]:
    """A unit of work, under `traceparent` or else the current span."""
    if found := _TRACEPARENT.fullmatch(traceparent):
        trace_id = found[1]
    else:
        parent = current_span.get()
        trace_id = parent.trace_id if parent else f"{random.getrandbits(128):032x}"
    new = Span(trace_id, f"{random.getrandbits(64):016x}")
    token = current_span.set(new)
    try:
        yield new
    finally:
        current_span.reset(token)


def traceparent() -> str:
    """What a request sent now should carry."""
    current = current_span.get()
    return current.traceparent if current else ""


def log_failure(what: str, error: BaseException) -> str:
    """Log an unexpected error, and give the id that a caller is told in place of its text."""
    log_id = f"{random.getrandbits(48):012x}"
    log.error("%s (log id %s)", what, log_id, exc_info=error)
    return log_id


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        current = current_span.get()
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "task": current_task.get(),
            "trace": current.trace_id if current else "",
            "error": self.formatException(record.exc_info) if record.exc_info else "",
        }
        return dumps({key: encodable(text) for key, text in fields.items() if text}).decode()


def encodable(text: str) -> str:
    """The text without lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def set_up_logging(level: str) -> None:
    """Log to stderr: readably on a terminal, and as JSON lines elsewhere."""
    if level.upper() not in logging.getLevelNamesMapping():
        raise UsageError(f"unknown log level {level!r}; use debug, info, warning or error")
    handler = logging.StreamHandler()
    readable = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(readable if sys.stderr.isatty() else _JsonLines())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    for noisy in ("httpx", "httpx2", "mcp", "uvicorn", "sse_starlette"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
