"""Sends a task's stream as Server-Sent Events.

A response ends cleanly only when the service's stream has. An error goes out as the last event.
When the reader stalls, the connection is dropped without HTTP's closing chunk.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import anyio
from sse_starlette import EventSourceResponse, ServerSentEvent
from sse_starlette.sse import SendTimeoutError
from starlette.types import Receive, Scope, Send

from moot.client.transports.in_flight import SMALL
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError
from moot.protocol.types import Event, Frame, Stream
from moot.server.errors import presentable
from moot.settings import Settings

log = logging.getLogger(__name__)

# Some readers split lines as Python's str.splitlines does, so these go as JSON escapes.
_LINE_BREAKS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]


class _KeepAlive(ServerSentEvent):
    """A comment with no blank line, which some readers would take for an event with no data."""

    def encode(self) -> bytes:
        return b": ping\n"


def data_event(value: Any, head: bytes = b"") -> bytes:
    data = dumps(value)
    if not data.isascii():
        for mark, escape in _LINE_BREAKS:
            data = data.replace(mark, escape)
    return b"%sdata: %s\n\n" % (head, data)


class EventStream(EventSourceResponse):
    """Sends `stream`, and closes it however the response ends."""

    def __init__(
        self,
        stream: Stream,
        write_event: Callable[[Event], Any],
        write_error: Callable[[A2AError], bytes],
        settings: Settings,
        headers: Mapping[str, str],
    ) -> None:
        self._stream = stream
        super().__init__(
            _blocks(stream, write_event, write_error),
            headers=headers,
            ping=settings.keep_alive,
            ping_message_factory=_KeepAlive,
            send_timeout=settings.stall_timeout,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except SendTimeoutError:
            log.warning("Dropped a stream whose reader took nothing for %g s", self.send_timeout)
        finally:
            await self._stream.aclose()

    async def _stream_response(self, send: Send) -> None:
        # anyio cancels again at every await, which would cut short the service's own clean-up.
        # In a task of its own, the stream is cancelled once.
        pump = asyncio.create_task(super()._stream_response(send))
        try:
            await asyncio.wait([pump])
        finally:
            if pump.cancel():
                with anyio.move_on_after(self.DEFAULT_CLEANUP_TIMEOUT, shield=True):
                    await asyncio.wait([pump])
        if pump.cancelled():  # Left to propagate, this would be taken for a clean end.
            raise ConnectionAbortedError("the task's stream was cancelled")
        pump.result()

    @staticmethod
    async def _listen_for_exit_signal() -> None:
        """Ignore SIGTERM, on which the library would end the stream as if it were complete."""
        await asyncio.Future()


async def _blocks(
    stream: Stream, write_event: Callable[[Event], Any], write_error: Callable[[A2AError], bytes]
) -> AsyncIterator[bytes]:
    try:
        async for frames in stream:
            block = b"".join([data_event(write_event(each.event), _id(each)) for each in frames])
            del frames  # An idle stream should not hold its last batch.
            if block:
                yield block
            if len(block) > SMALL:  # The library holds each block until it is given the next.
                yield (block := b"")
    except Exception as error:
        yield write_error(presentable(error))


def _id(frame: Frame) -> bytes:
    # A position may be another vendor's, and must not be able to start a line of its own.
    position = frame.position
    return b"id: %s\n" % position.encode() if position and position.isprintable() else b""
