"""Writes logs that are readable on a terminal, and JSON lines elsewhere.

A message may quote a caller. In neither form can its text act on a terminal or pass for a record.
"""

import logging
import os
import re
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

from moot.protocol.callbacks import without_callbacks
from moot.protocol.codec import dumps
from moot.protocol.errors import UsageError
from moot.telemetry.spans import current_span

log = logging.getLogger("moot")

current_task: ContextVar[str] = ContextVar("task", default="")

# What terminals act on, what line readers split at, and the marks that reorder text.
_ACTIVE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {"DEBUG": 2, "WARNING": 33, "ERROR": 31, "CRITICAL": 31}
_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 16_000


def log_failure(what: str, error: BaseException) -> str:
    """Log an unexpected error, and give the id that a caller is told in place of its text."""
    log_id = os.urandom(6).hex()
    log.error("%s (log id %s)", what, log_id, exc_info=error)
    return log_id


def encodable(text: str) -> str:
    """Return the text without lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


class _Formatter(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        span = current_span.get()
        error = self.formatException(record.exc_info) if record.exc_info else ""
        return {
            "message": _cut(without_callbacks(record.getMessage()), _LONGEST_MESSAGE),
            "task": current_task.get(),
            "trace": span.trace_id if span else "",
            "error": _cut(without_callbacks(error), _LONGEST_TRACEBACK),
        }


class JsonLines(_Formatter):
    """Formats each record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        line |= {key: text for key, text in self.fields(record).items() if text or key == "message"}
        return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", dumps(line).decode())


class Readable(_Formatter):
    """Formats records for a terminal. Only a record's first line starts at the margin."""

    def __init__(self, colour: bool) -> None:
        super().__init__()
        self._colour = colour

    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        first, *rest = map(_visible, f"{fields['message']}\n{fields['error']}".rstrip().split("\n"))
        clock = self._paint(self.formatTime(record, "%H:%M:%S"), 2)
        level = self._paint(f"{record.levelname.lower():7}", _COLOURS.get(record.levelname, 0))
        ids = "".join(f"  {key}={fields[key]}" for key in ("task", "trace") if fields[key])
        head = f"{clock} {level} {first}{self._paint(_visible(ids), 2)}"
        return "\n    | ".join([head, *rest])

    def _paint(self, text: str, code: int) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour and code and text else text


def _visible(text: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def _cut(text: str, limit: int) -> str:
    """Both ends are kept: a traceback's last lines say the most."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} … {text[-limit // 2 :]}"
    return encodable(text)


def set_up_logging(level: str) -> None:
    """Log to stderr."""
    if level.upper() not in logging.getLevelNamesMapping():
        raise UsageError(f"unknown log level {level!r}; use debug, info, warning or error")
    colour = not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    handler = logging.StreamHandler()
    handler.setFormatter(Readable(colour) if sys.stderr.isatty() else JsonLines())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for noisy in ("httpx", "httpx2", "mcp", "uvicorn", "sse_starlette"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
