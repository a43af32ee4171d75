"""Serves the gRPC binding (specification 10), with health and reflection."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, Protocol, cast

import grpc
from google.protobuf import duration_pb2
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from moot.client.transports.in_flight import SMALL, Capacity, InFlight, Transfer, current_transfer
from moot.protocol.cards.model import GRPC
from moot.protocol.errors import A2AError, Busy, InvalidRequest, Unavailable, VersionNotSupported
from moot.protocol.operations import Operation
from moot.protocol.types import Stream
from moot.protocol.wire import error_mapping, protobuf
from moot.protocol.wire.dialects import dialect, parse_version
from moot.server.bindings.http import free_frames
from moot.server.errors import presentable
from moot.server.service import CallContext, Pipeline

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_Health = health_pb2.HealthCheckResponse
_HEALTH_POLL = 0.5
# gRPC tells a message's size only once it has all of it, so the reads under way are counted.
_MOST_READS = 8


class GrpcPipeline(Pipeline, Protocol):
    """Adds what gRPC needs because it can admit a caller only after reading the request."""

    in_flight: InFlight

    async def identify(self, call: CallContext) -> str:
        """Return whose share of the bytes in flight a request takes."""


def create_server(
    pipeline: GrpcPipeline,
    ready: Callable[[], bool],
    *,
    reuse_port: bool = False,
    tls: bool = False,
) -> grpc.aio.Server:
    """Return a server that is not yet bound or started."""
    settings = pipeline.settings
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", min(settings.max_body, 2**31 - 1)),
            # Left on, the windows grow until whole messages arrive that nobody has asked to read.
            ("grpc.http2.bdp_probe", 0),
            # Left on, a second server would share a busy port without a word.
            ("grpc.so_reuseport", int(reuse_port)),
            # Pings find a peer that vanished under an idle stream; clients may send their own.
            ("grpc.keepalive_time_ms", int(settings.idle_timeout * 1000)),
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.enable_channelz", 0),  # It counts each call, for a service that is not offered.
        ]
    )
    reads = Capacity(_MOST_READS)
    for version, service in protobuf.SERVICES.items():
        handlers = {
            name: _GrpcMethod(pipeline, operation, version, tls, reads).handler()
            for operation, name in dialect(GRPC, version).names.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(ready), server)
    names = (*protobuf.SERVICES.values(), _HEALTH, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server, _REFLECTED)
    return server


class _GrpcMethod:
    """One operation in one version. It takes and gives bytes."""

    def __init__(
        self, pipeline: GrpcPipeline, operation: Operation, version: str, tls: bool, reads: Capacity
    ) -> None:
        self._pipeline, self._operation, self._version = pipeline, operation, version
        self._tls, self._reads = tls, reads
        self._dialect = cast(protobuf.ProtobufDialect, dialect(GRPC, version))

    def handler(self) -> Any:
        # On the wire, one request is a stream of one. As a stream, it is read only when asked for.
        if self._operation.streams:
            return grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.stream_unary_rpc_method_handler(self._unary)

    async def _unary(self, requests: object, context: Any) -> bytes:
        transfer, written = Transfer(self._pipeline.in_flight), b""
        try:
            call, response = await self._invoke(transfer, context)
            await _echo_extensions(call, context)
            written = self._dialect.write_response(self._operation, response)
            return written
        except Exception as error:
            await _abort(context, presentable(error))
            raise
        finally:
            if len(written) > SMALL:  # It stays in memory until the caller has taken it.
                transfer.responding(len(written))
                context.add_done_callback(lambda _: transfer.close())
            else:
                transfer.close()

    async def _stream(self, requests: object, context: Any) -> None:
        transfer = Transfer(self._pipeline.in_flight)
        try:
            call, stream = await self._invoke(transfer, context)
            async with aclosing(stream):
                await _echo_extensions(call, context)
                await self._send(stream, context)
        except Exception as error:
            await _abort(context, presentable(error))
        finally:
            transfer.close()

    async def _invoke(self, transfer: Transfer, context: Any) -> tuple[CallContext, Any]:
        certificate = _certificate(context) if self._tls else None
        call = CallContext(GRPC, _headers(context), self._version, "", certificate)
        call.peer = context.peer()
        current_transfer.set(transfer)
        request = await self._admitted_request(call, transfer, context)
        return call, await self._pipeline.invoke(call, self._operation, request)

    async def _read(self, call: CallContext, context: Any) -> bytes:
        timeout = self._pipeline.settings.stall_timeout
        reading = await self._reads.reserve(await self._pipeline.identify(call), 1, timeout / 2)
        if reading is None:
            raise Busy("Too many requests are still arriving; try again later")
        try:
            async with asyncio.timeout(timeout):
                payload = await context.read()
        except TimeoutError:
            raise InvalidRequest("The request arrived too slowly (stall_timeout)") from None
        finally:
            self._reads.release(reading)
        if not isinstance(payload, bytes):
            raise InvalidRequest("The call ended before its request was complete")
        return payload

    async def _admitted_request(self, call: CallContext, transfer: Transfer, context: Any) -> Any:
        operation, pipeline = self._operation, self._pipeline
        payload = await self._read(call, context)
        call.agent = self._dialect.tenant(operation, payload)
        await pipeline.admit(call)
        named = call.headers.get("a2a-version")
        if named and parse_version(named) != self._version:
            service = protobuf.SERVICES[parse_version(named)]
            raise VersionNotSupported(f"This service is A2A {self._version}; call {service}")
        if len(payload) > SMALL:  # It is in memory already, so it cannot wait for room.
            await transfer.reserve_request(len(payload), 0)
        return self._dialect.read_request(operation, payload, pipeline.settings.max_nesting)

    async def _send(self, stream: Stream, context: Any) -> None:
        timeout = self._pipeline.settings.stall_timeout
        async for frames in stream:
            for frame in frames:
                data = self._dialect.write_response(self._operation, protobuf.with_position(frame))
                try:
                    async with asyncio.timeout(timeout):
                        await context.write(data)
                except TimeoutError:
                    raise Unavailable(f"The stream went unread for {timeout:g} s") from None
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise Unavailable("The stream was cut") from None


def _headers(context: Any) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in context.invocation_metadata() or ():
        if isinstance(value, str):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _certificate(context: Any) -> bytes | None:
    found = context.auth_context().get("x509_pem_cert")
    return ssl.PEM_cert_to_DER_cert(found[0].decode()) if found else None


async def _echo_extensions(call: CallContext, context: Any) -> None:
    if call.activated:
        await context.send_initial_metadata(tuple(call.extension_headers().items()))


async def _abort(context: Any, error: A2AError) -> None:
    free_frames(error)
    code, message, details = error_mapping.to_grpc(error)
    await context.abort(grpc.StatusCode[code], message, ((error_mapping.GRPC_DETAILS, details),))


class _HealthService:
    """grpc.health.v1, answered from `ready` so that it always agrees with /readyz."""

    def __init__(self, ready: Callable[[], bool]) -> None:
        self._ready = ready

    def _status(self, service: str) -> Any:
        if service and service not in protobuf.SERVICES.values():
            return _Health.SERVICE_UNKNOWN
        return _Health.SERVING if self._ready() else _Health.NOT_SERVING

    async def Check(self, request: Any, context: Any) -> Any:
        status = self._status(request.service)
        if status == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service")
        return _Health(status=status)

    async def List(self, request: Any, context: Any) -> Any:
        names = ("", *protobuf.SERVICES.values())
        statuses = {name: _Health(status=self._status(name)) for name in names}
        return health_pb2.HealthListResponse(statuses=statuses)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        last = None
        while True:
            if (status := self._status(request.service)) != last:
                yield _Health(status=status)
                last = status
            await asyncio.sleep(_HEALTH_POLL)


def _reflected_pool() -> Any:
    pool = protobuf.load_pool()
    # With the error details in the pool, a client such as grpcurl can print them.
    for module in (health_pb2, reflection_pb2, duration_pb2, error_details_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    return pool


_REFLECTED = _reflected_pool()
