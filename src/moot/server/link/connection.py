"""Carries many HTTP exchanges over one WebSocket, as HTTP/2 in which the gateway is the client.

Each exchange has a flow-control window of its own, which is refilled only as its body is read. The
connection's window is always kept open, so an exchange that nobody reads holds up no other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import hpack
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error, NoAvailableStreamIDError, ProtocolError
from h2.settings import SettingCodes

from moot._utils.periodic import until_first

Headers = list[tuple[bytes, bytes]]

SUBPROTOCOL = "moot.link.v1"
MAX_MESSAGE = 64 * 1024  # A slow network must still deliver one in every few `keep_alive`s.
SILENT_PERIODS = 3

_FIRST_WINDOW, _LARGEST_WINDOW = 65_535, 1024 * 1024
_CONNECTION_WINDOW = 2**29
_MAX_FRAME = 32 * 1024
_MAX_HEADERS = 60 * 1024  # At 64 KiB, h2 would end the whole connection.
_MAX_REPLIES = 4 * 1024 * 1024
# h2 would also end the whole connection at a body of another length than was declared.
_LENGTH, _CARRIED_LENGTH = b"content-length", b"moot-content-length"


class LinkLost(ConnectionError):
    """The link ended, or the other side gave up one exchange."""


class Exchange:
    """One request and its response. Either side reads the other's half and writes its own.

    Attributes:
        headers: The other side's headers, once they have come.
        is_complete: The other side's body has all come, though it may not have been read.
        is_closed: Nothing more can be sent or will arrive.
    """

    def __init__(self, link: "Link", number: int) -> None:
        self._link, self._number = link, number
        self.headers: Headers | None = None
        self.is_complete = self.is_closed = False
        self._unread = bytearray()
        self._window, self._owed = _FIRST_WINDOW, 0
        self._changed = asyncio.Event()

    async def read_headers(self) -> Headers:
        """Wait for the other side's headers, or raise LinkLost."""
        while self.headers is None:
            await self._wait()
        return self.headers

    async def read(self) -> bytes:
        """Return the next piece of the body, which is empty at its end, or raise LinkLost."""
        while not (self._unread or self.is_complete):
            await self._wait()
        piece = bytes(self._unread)
        self._unread.clear()
        self._owed += len(piece)
        if self._owed >= self._window // 2 and not (self.is_complete or self.is_closed):
            # Only an exchange that moves a lot earns the memory of a large window.
            growth = min(self._window, _LARGEST_WINDOW - self._window)
            self._link._h2.increment_flow_control_window(self._owed + growth, self._number)
            self._window, self._owed = self._window + growth, 0
            self._link._flush()
        return piece

    @property
    def is_read(self) -> bool:
        return self.is_complete and not self._unread

    def write_headers(self, headers: Headers, *, end: bool = False) -> None:
        """Send this side's headers. Raise ValueError if they are too large, or LinkLost."""
        if sum(len(name) + len(value) + 32 for name, value in headers) > _MAX_HEADERS:
            raise ValueError("the headers are too large")
        self._check_open()
        self._link._h2.send_headers(self._number, _renamed(headers, _LENGTH, _CARRIED_LENGTH), end)
        self._link._flush()

    async def write(self, body: bytes, *, end: bool = False) -> None:
        """Send a piece of the body, as fast as the other side reads. Raise LinkLost."""
        link, sent = self._link, 0
        while sent < len(body) or end:
            # One wait for each frame, so that busy exchanges take turns.
            await link._has_room.wait()
            self._check_open()
            room = min(link._h2.local_flow_control_window(self._number), link._frame_size)
            if room <= 0 and sent < len(body):
                await self._wait()
                continue
            frame = body[sent : sent + room]
            sent += len(frame)
            link._h2.send_data(self._number, frame, end and sent == len(body))
            link._flush()
            if sent == len(body):
                return

    async def wait_closed(self) -> None:
        while not self.is_closed:
            await self._wait()

    def close(self) -> None:
        """End the exchange. If either half is unfinished, the other side is told."""
        if not self.is_closed:
            self._end()
            stream = self._link._h2.streams.get(self._number)
            if stream is not None and stream.open:
                self._link._h2.reset_stream(self._number, ErrorCodes.CANCEL)
                self._link._flush()

    def _end(self) -> None:
        self.is_closed = True
        self._link._exchanges.pop(self._number, None)
        self._changed.set()

    def _check_open(self) -> None:
        if self.is_closed:
            raise LinkLost("the exchange was cut")

    async def _wait(self) -> None:
        self._check_open()
        self._changed.clear()
        await self._changed.wait()


class Link:
    """One end of a link.

    Args:
        send: Sends one WebSocket message.
        receive: Returns the next WebSocket message. Both raise LinkLost once the socket is closed.
        keep_alive: The seconds between pings. A side that is silent for three of them is dead.
        on_request: Is given each new exchange, at the agent's end. The gateway's has none.
    """

    def __init__(
        self,
        send: Callable[[bytes], Awaitable[None]],
        receive: Callable[[], Awaitable[bytes]],
        keep_alive: float,
        on_request: Callable[[Exchange], None] | None = None,
    ) -> None:
        self._send, self._receive = send, receive
        self._keep_alive, self._on_request = keep_alive, on_request
        self._exchanges: dict[int, Exchange] = {}
        self._unsent = bytearray()
        self._replies = self._silent = 0
        self._has_output, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_flushed, self._ended = asyncio.Event(), asyncio.Event()
        self._heard = asyncio.Event()
        self._has_room.set()
        self._h2 = _new_connection(is_client=on_request is None)
        self._flush()

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    @property
    def _frame_size(self) -> int:
        return min(self._h2.max_outbound_frame_size, _MAX_FRAME)

    def request(self, headers: Headers, *, end: bool) -> Exchange:
        """Begin an exchange. After LinkLost or ValueError, nothing has been sent."""
        try:
            exchange = Exchange(self, self._h2.get_next_available_stream_id())
            exchange.is_closed = not self.is_open
            exchange.write_headers(headers, end=end)
        except H2Error as error:
            if isinstance(error, NoAvailableStreamIDError):
                self.close()
            raise LinkLost("the link takes no more requests") from error
        self._exchanges[exchange._number] = exchange
        return exchange

    async def run(self) -> None:
        """Carry the exchanges until `close` is called, or raise LinkLost with the reason."""
        try:
            await until_first(self._read(), self._write(), self._ping(), self._ended.wait())
        finally:
            self.close()

    async def confirm(self) -> None:
        """Ping, and wait until something comes from the other side."""
        self._heard.clear()
        if self.is_open:
            self._h2.ping(bytes(8))
            self._flush()
        await self._heard.wait()

    async def flushed(self) -> None:
        """Wait until all that was written has gone to the socket."""
        await self._is_flushed.wait()

    def close(self) -> None:
        """End the link, and cut every exchange on it."""
        for exchange in list(self._exchanges.values()):
            exchange._end()
        for event in (self._ended, self._has_room, self._is_flushed):
            event.set()

    def _flush(self) -> None:
        if self.is_open and (output := self._h2.data_to_send()):
            self._unsent += output
            self._has_output.set()
            self._is_flushed.clear()
            if len(self._unsent) >= MAX_MESSAGE:
                self._has_room.clear()

    async def _write(self) -> None:
        while await self._has_output.wait():
            while self._unsent:
                message = bytes(self._unsent[:MAX_MESSAGE])
                del self._unsent[:MAX_MESSAGE]
                await self._send(message)
                self._replies = 0
            self._has_output.clear()
            self._has_room.set()
            self._is_flushed.set()

    async def _read(self) -> None:
        while True:
            message = await self._receive()
            self._silent, before = 0, len(self._unsent)
            self._heard.set()
            try:
                for event in self._h2.receive_data(message):
                    self._handle(event)
                if self._h2.inbound_flow_control_window < _CONNECTION_WINDOW:
                    self._h2.increment_flow_control_window(_CONNECTION_WINDOW)
            except H2Error as error:
                self.close()  # At once, since h2 refuses every further use.
                raise LinkLost(f"the other side broke the protocol ({error})") from error
            self._flush()
            self._replies += len(self._unsent) - before
            if self._replies > _MAX_REPLIES:
                raise LinkLost("the other side sends, but does not read")

    async def _ping(self) -> None:
        # Periods are counted, so that a pause of this process is not taken for the other's silence.
        while self._silent < SILENT_PERIODS:
            self._h2.ping(bytes(8))
            self._flush()
            await asyncio.sleep(self._keep_alive)
            self._silent += 1
        raise LinkLost(f"nothing came for {SILENT_PERIODS * self._keep_alive:g} s")

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.ConnectionTerminated):
            raise ProtocolError("it sent GOAWAY")
        number: int = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived):
            self._exchanges[number] = Exchange(self, number)
        if (exchange := self._exchanges.get(number)) is None:
            return
        match event:
            case events.DataReceived():
                exchange._unread += event.data
            case events.RequestReceived() | events.ResponseReceived():
                exchange.headers = _renamed(event.headers, _CARRIED_LENGTH, _LENGTH)
                if self._on_request is not None:
                    self._on_request(exchange)
            case events.StreamEnded():
                exchange.is_complete = True
            case events.StreamReset():
                exchange._end()
        exchange._changed.set()


class _PlainEncoder(hpack.Encoder):
    """Leaves out Huffman coding, which in Python costs more than the rest of a request."""

    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        return super().encode(headers, huffman=False)


def _new_connection(*, is_client: bool) -> H2Connection:
    # A header that h2 objects to would end the link. Whoever uses a header checks it.
    connection = H2Connection(
        H2Configuration(
            client_side=is_client,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            validate_inbound_headers=False,
            normalize_inbound_headers=False,
        )
    )
    connection.encoder = _PlainEncoder()
    del connection.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS]  # `max_streams` limits them.
    connection.initiate_connection()
    connection.update_settings(
        {SettingCodes.MAX_FRAME_SIZE: _MAX_FRAME, SettingCodes.ENABLE_PUSH: 0}
    )
    connection.increment_flow_control_window(_CONNECTION_WINDOW)
    return connection


def _renamed(headers: Iterable[Any], old: bytes, new: bytes) -> Headers:
    return [(new if name == old else name, value) for name, value in headers if name != new]
