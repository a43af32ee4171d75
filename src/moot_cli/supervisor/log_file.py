"""Keeps every service's log lines in one file of JSON lines, which is bounded in size."""

import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import Full, Queue
from threading import Thread
from typing import Any, BinaryIO, TextIO, TypeAlias

from moot_cli.output import paint

Record: TypeAlias = dict[str, Any]

SUPERVISOR = "moot"
MAX_FILE = 8 * 1024 * 1024  # There are two: the current one and the one before it.
MAX_LINE = 64 * 1024
_MAX_UNPRINTED = 2000
_COLOURS = ("cyan", "green", "magenta", "blue")
_LEVELS = {"debug": "dim", "warning": "yellow", "error": "red", "critical": "red"}
_USUAL = {"service", "time", "level", "logger", "message", "error"}


def files(state: Path) -> tuple[Path, Path]:
    """The older log file and the current one."""
    return state / "logs" / "mesh.1.jsonl", state / "logs" / "mesh.jsonl"


def parse(line: str) -> Record:
    """A service's line as a record. What an agent merely prints becomes the message."""
    with suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and record.keys() >= {"time", "level", "message"}:
            return record
    return {"message": line}


def render(record: Record, width: int, stream: TextIO) -> str:
    """A record for people to read. Each of its lines is prefixed, so none can pose as another's."""
    service, level = str(record.get("service", "")), str(record.get("level", "")).lower()
    text = str(record.get("message", ""))
    if level in _LEVELS:
        text = f"{level}: {text}"
    text += "".join(f"  {key}={value}" for key, value in record.items() if key not in _USUAL)
    if error := record.get("error"):
        text += f"\n{error}".rstrip()
    colour = _COLOURS[zlib.crc32(service.encode(errors="replace")) % len(_COLOURS)]
    prefix = paint(_clock(record), "dim", stream) + paint(f" {service:{width}} | ", colour, stream)
    style = _LEVELS.get(level, "")
    return "".join(f"{prefix}{paint(line, style, stream)}\n" for line in text.split("\n"))


def _clock(record: Record) -> str:
    try:
        return f"{datetime.fromisoformat(record['time']).astimezone():%H:%M:%S}"
    except (KeyError, TypeError, ValueError, OverflowError):
        return " " * 8


class LogFile:
    """Keeps records, and echoes them to stderr. Neither a full disk nor a stuck reader stops it."""

    def __init__(self, state: Path, width: int, *, echo: bool) -> None:
        self._older, self._current = files(state)
        self._current.parent.mkdir(mode=0o700, exist_ok=True)
        self._file = self._current.open("ab", buffering=0)
        self._width, self._echo = width, echo
        self._unprinted: Queue[str | None] = Queue(_MAX_UNPRINTED)
        self._skipped = 0
        self._printer = Thread(target=self._print, daemon=True)
        self._printer.start()

    def add(self, service: str, record: Record) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        record = {"time": now, **record, "service": service}
        with suppress(OSError):
            self._keep(json.dumps(record).encode() + b"\n")
        if self._echo:
            gap = f"… {self._skipped} lines are only in `moot logs`\n" if self._skipped else ""
            try:
                self._unprinted.put_nowait(gap + render(record, self._width, sys.stderr))
                self._skipped = 0
            except Full:
                self._skipped += 1

    def tell(self, message: str, level: str = "info") -> None:
        """Log in the supervisor's own name."""
        self.add(SUPERVISOR, {"level": level, "message": message})

    def _keep(self, line: bytes) -> None:
        if self._file.tell() + len(line) > MAX_FILE:
            with suppress(FileNotFoundError):
                self._current.replace(self._older)
            full, self._file = self._file, self._current.open("ab", buffering=0)
            full.close()
        self._file.write(line)

    def _print(self) -> None:
        # Unbuffered, so that a thread stuck here holds no lock that the exit would wait for.
        while (text := self._unprinted.get()) is not None:
            rest = text.encode(sys.stderr.encoding, "backslashreplace")
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(2, rest) :]

    def close(self) -> None:
        with suppress(Full):
            self._unprinted.put(None, timeout=1)
        self._printer.join(1)
        self._file.close()


def read(state: Path, *, follow: bool) -> Iterator[Record | None]:
    """The kept records, oldest first; then None; then, with `follow`, each new one as it comes."""
    older, current = files(state)
    file = current.open("rb")
    try:
        with suppress(FileNotFoundError), older.open("rb") as earlier:
            if not os.path.sameopenfile(earlier.fileno(), file.fileno()):
                yield from _records(earlier)
        yield from _records(file)
        yield None
        while follow:
            time.sleep(0.1)
            with suppress(FileNotFoundError):
                is_rotated = not os.path.samestat(current.stat(), os.fstat(file.fileno()))
                yield from _records(file)
                if is_rotated:
                    full, file = file, current.open("rb")
                    full.close()
    finally:
        file.close()


def _records(file: BinaryIO) -> Iterator[Record]:
    while (line := file.readline()).endswith(b"\n"):
        with suppress(ValueError):  # a line that a full disk cut short
            yield json.loads(line)
    file.seek(-len(line), os.SEEK_CUR)  # The last line is still being written.
