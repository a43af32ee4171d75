"""Calls an agent over the gRPC binding."""

import asyncio
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc

from moot.client.credentials import UrlOrigin
from moot.client.retry import ConnectionLost
from moot.client.transports.base import (
    bad_header,
    method_name,
    oversized_response,
    response_limit,
    too_large,
)
from moot.client.transports.pool import configured_tls
from moot.protocol.cards.model import GRPC, Interface
from moot.protocol.errors import A2AError, TimedOut, Unavailable, Unreachable
from moot.protocol.operations import SEND, Operation
from moot.protocol.types import Stream
from moot.protocol.wire import error_mapping
from moot.protocol.wire.dialects import dialect
from moot.protocol.wire.protobuf import method_path, take_position
from moot.settings import Limits
from moot.trust.tls import ClientContext

_State = grpc.ChannelConnectivity
_METADATA = re.compile(r"[a-z0-9._-]+(?<!-bin)\n[ -~]*")
_OUR_LIMIT = re.compile(r"CLIENT: Received message larger|Decompressed message.* larger", re.I)


class GrpcTransport:
    def __init__(self, interface: Interface, settings: Limits) -> None:
        self._origin = UrlOrigin.of(interface.url)
        self._where = f"gRPC at {self._origin.address}"
        self._version = interface.protocol_version
        self._dialect = dialect(GRPC, self._version)
        self._settings = settings
        self._limit = min(response_limit(settings, interface), 2**31 - 1)
        self._channel: grpc.aio.Channel | None = None

    async def call(self, operation: Operation, request: Any, headers: Mapping[str, str]) -> Any:
        path, payload, metadata = self._write(operation, request, headers)
        timeout = None if operation is SEND else self._settings.idle_timeout
        method: Any = (await self._connected()).unary_unary(path)
        call = method(payload, metadata=metadata, timeout=timeout)
        try:
            return self._dialect.read_response(operation, await call)
        except grpc.aio.AioRpcError as error:
            if _is_over_our_limit(error):
                return oversized_response(operation, request, self._limit)
            raise self._failure(error) from None
        except asyncio.CancelledError:
            self._unless_closed()
            raise

    async def stream(
        self, operation: Operation, request: Any, headers: Mapping[str, str]
    ) -> Stream:
        path, payload, metadata = self._write(operation, request, headers)
        method: Any = (await self._connected()).unary_stream(path)
        call = method(payload, metadata=metadata)
        heard = False
        try:
            while (raw := await self._next(call, heard)) is not grpc.aio.EOF:
                heard = True
                yield [take_position(self._dialect.read_response(operation, raw))]
        finally:
            call.cancel()

    async def aclose(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close(None)

    async def _next(self, call: Any, heard: bool) -> Any:
        try:
            async with asyncio.timeout(self._settings.idle_timeout):
                return await call.read()
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        except TimeoutError:
            # A gRPC stream has no keep-alives, and servers hang up on clients that ping often.
            # So a quiet stream counts as cut, and resuming it shows whether the agent is alive.
            kind = ConnectionLost if heard else TimedOut
            raise kind(f"{self._where} was silent for longer than idle_timeout") from None
        except asyncio.CancelledError:
            self._unless_closed()
            raise

    def _unless_closed(self) -> None:
        """Closing a channel raises CancelledError in tasks that no one has cancelled."""
        task = asyncio.current_task()
        if task is not None and not task.cancelling():
            raise Unavailable(f"the connection to {self._where} was closed") from None

    def _write(
        self, operation: Operation, request: Any, headers: Mapping[str, str]
    ) -> tuple[str, bytes, tuple[tuple[str, str], ...]]:
        path = method_path(self._version, method_name(self._dialect, self._version, operation))
        if not all(map(_METADATA.fullmatch, map("\n".join, headers.items()))):
            raise bad_header()
        return path, self._dialect.write_request(operation, request), tuple(headers.items())

    async def _connected(self) -> grpc.aio.Channel:
        """Connect before calling: a failed call does not say whether it was sent."""
        channel = self._channel = self._channel or self._open()
        if (state := channel.get_state(try_to_connect=True)) is _State.READY:
            return channel
        with suppress(TimeoutError, grpc.aio.UsageError):
            async with asyncio.timeout(self._settings.connect_timeout):
                while state in (_State.IDLE, _State.CONNECTING):
                    await channel.wait_for_state_change(state)
                    state = channel.get_state(try_to_connect=True)
        if state is not _State.READY:
            hint = ", or cannot trust its certificate" if self._origin.secure else ""
            raise Unreachable(f"cannot connect to {self._where}{hint}")
        return channel

    def _open(self) -> grpc.aio.Channel:
        options = [
            ("grpc.max_receive_message_length", self._limit),
            ("grpc.primary_user_agent", "moot"),
            ("grpc.enable_http_proxy", int(not self._origin.is_local)),
            ("grpc.service_config_disable_resolution", 1),  # DNS must not switch retries on.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Despite its name, this bounds one attempt to connect.
            ("grpc.min_reconnect_backoff_ms", max(100, int(self._settings.connect_timeout * 1000))),
        ]
        target = f"dns:///{self._origin.address}"
        if not self._origin.secure:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, self._credentials(), options)

    def _credentials(self) -> grpc.ChannelCredentials:
        tls = configured_tls(self._settings)
        roots = tls.get_ca_certs(binary_form=True) if tls else []
        pem = "".join(map(ssl.DER_cert_to_PEM_cert, roots))
        if not isinstance(tls, ClientContext):  # A plain context does not give up its key.
            return grpc.ssl_channel_credentials(pem.encode() or None)
        shown = tls.pair.read() if tls.pair else ()
        return grpc.ssl_channel_credentials((pem + tls.roots).encode() or None, *shown)

    def _failure(self, error: grpc.aio.AioRpcError) -> A2AError:
        code, message, trailers = error.code(), error.details() or "", error.trailing_metadata()
        is_bare = not any(key == error_mapping.GRPC_DETAILS for key, _ in tuple(trailers or ()))
        if is_bare and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return ConnectionLost(f"the connection to {self._where} was cut: {message[:200]}")
        if is_bare and code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimedOut(f"{self._where} did not answer in time")
        if _is_over_our_limit(error):
            return too_large(self._limit)
        return error_mapping.from_grpc(code.name, message, trailers)


def _is_over_our_limit(error: grpc.aio.AioRpcError) -> bool:
    is_exhausted = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    return is_exhausted and bool(_OUR_LIMIT.search(error.details() or ""))
