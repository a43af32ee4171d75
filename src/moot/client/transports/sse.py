"""Reads Server-Sent Events from chunks of any size, in time linear in their length."""

from collections.abc import Iterator
from typing import NamedTuple

from moot.protocol.errors import InvalidAgentResponse

_BOM = b"\xef\xbb\xbf"


class Sse(NamedTuple):
    name: bytes
    id: str  # Only this event's own: a position must not carry over to the next.
    data: bytes


class SseReader:
    """Works on bytes, where only CR and LF end a line; in text, U+2028 and U+0085 would too."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished = bytearray()
        self._after_cr = False
        self._first_line = True
        self._name, self._id, self._data = b"", "", bytearray()

    def feed(self, chunk: bytes) -> Iterator[Sse]:
        """The events that `chunk` completes."""
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\r", b"\n")) else b""
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        for line in lines:
            if event := self._read(line):
                yield event
        self._check(len(self._unfinished) + len(rest))
        self._unfinished += rest

    def leftover(self) -> Sse | None:
        """At the end of the stream, an event that no blank line closed. It may be incomplete."""
        return self._read(bytes(self._unfinished)) or self._read(b"")

    def _read(self, line: bytes) -> Sse | None:
        if self._first_line:
            self._check(len(line))  # with its mark, as it would be counted while unfinished
            line, self._first_line = line.removeprefix(_BOM), False
        if not line:
            event = Sse(self._name, self._id, bytes(self._data[:-1])) if self._data else None
            self._name, self._id, self._data = b"", "", bytearray()
            return event
        self._check(len(line))
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value
            self._data += b"\n"
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif field == b"event":
            self._name = value
        return None

    def _check(self, more: int) -> None:
        if len(self._data) + more > self._limit:
            raise InvalidAgentResponse(
                f"an event is over the {self._limit} bytes that max_task_size allows"
            )
