"""Listens for HTTP and gRPC, and stops in good order."""

import asyncio
import gc
import os
import signal
import socket
import ssl
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from moot._utils.periodic import PeriodicTask, background
from moot.protocol.codec import dumps
from moot.protocol.errors import NotFound, UsageError
from moot.protocol.types import new_id
from moot.server.address import Addresses, authority, is_loopback, listen, serves_locally
from moot.server.bindings import grpc
from moot.server.bindings.connection import Connection
from moot.server.bindings.flow_control import FlowControl
from moot.server.bindings.http import error_response
from moot.server.origin_check import OriginCheck
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.server.tls import Tls
from moot.server.tls_mode import serves_tls
from moot.settings import GATEWAY, Settings
from moot.telemetry import log, set_up_logging
from moot.trust.keys import write_private

_THREADS = 64  # for plain functions given to `step` or used as skills
_DAY = 86_400
_PIPES = (stat.S_IFIFO, stat.S_IFSOCK)
_CLOSING = 1  # seconds for answers still on their way out


class BaseHost(ABC):
    """Brings requests to one service's routes, from its own sockets or from another server."""

    addresses: Addresses
    tls: Tls

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self.pid = os.getpid()  # the one to signal
        self.instance = new_id()  # as a gateway knows it
        self.ready: Callable[[], bool] = lambda: True
        self.routes: list[BaseRoute] = []

    @abstractmethod
    def serving(
        self, pipeline: RequestPipeline, routes: Sequence[BaseRoute]
    ) -> AbstractAsyncContextManager[None]:
        """Answer requests for as long as the block lasts."""

    def _app(self, pipeline: RequestPipeline, routes: Sequence[BaseRoute]) -> ASGIApp:
        self.routes = [*routes, Route("/healthz", _alive), Route("/readyz", self._readiness)]
        table = Router(self.routes, redirect_slashes=False, default=_no_route)
        router = FlowControl(table, pipeline.in_flight, self.settings)
        prefix, guard = self.addresses.prefix, pipeline.guard
        origin_check = OriginCheck(self.settings)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if not guard.closed and (refusal := origin_check.refusal(scope)):
                pipeline.refused(
                    CallContext("", {}, peer=(scope["client"] or ("",))[0]), refusal, "admit"
                )
                await error_response(refusal)(scope, receive, send)
                return
            path = scope["path"]
            # A proxy may pass the public URL's prefix on, or take it off.
            if prefix and f"{path}/".startswith(f"{prefix}/"):
                path = path.removeprefix(prefix)
                scope["raw_path"] = scope["raw_path"].removeprefix(prefix.encode())
            scope["path"] = path.removesuffix("/") or "/"
            await router(scope, receive, send)

        if not self.settings.cors_origins:
            return app
        return CORSMiddleware(
            app,
            allow_origins=self.settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["a2a-extensions", "etag", "retry-after", "www-authenticate"],
        )

    async def _readiness(self, request: Request) -> Response:
        return (
            PlainTextResponse("ready\n") if self.ready() else PlainTextResponse("not ready\n", 503)
        )


class Host(BaseHost):
    """Listens for one service.

    It takes its HTTP port at once, so that a busy one is reported before anything else starts.
    """

    def __init__(self, name: str, settings: Settings, default_port: int) -> None:
        super().__init__(name, settings)
        is_closed = settings.auth or settings.join or settings.mtls or settings.client_ca
        if not (is_loopback(settings.host) or is_closed or settings.open):
            raise UsageError(
                f"refusing to listen on {settings.host} without authentication; "
                "add --auth, or --open to let anyone call"
            )
        self._shared = settings.workers > 1 and name != GATEWAY
        wanted = default_port if settings.port is None else settings.port
        self._socket = listen(settings.host, wanted, shared=self._shared)
        self._bound, port = self._socket.getsockname()[:2]
        # Connections inherit this. Plain asyncio sets it only on sockets that it made itself.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            scheme = "https" if serves_tls(name, settings) else "http"
            self.addresses = Addresses(settings, self._bound, port, scheme)
            self.tls = Tls(name, settings, self.addresses)
        except UsageError:
            self.close()
            raise
        if scheme == "https" and settings.public_url.lower().startswith("http:"):
            log.warning("this service speaks TLS, but its --public-url does not begin with https")
        if self._shared:
            self.pid = os.getppid()

    def close(self) -> None:
        self._socket.close()

    @asynccontextmanager
    async def serving(
        self, pipeline: RequestPipeline, routes: Sequence[BaseRoute]
    ) -> AsyncIterator[None]:
        settings, guard = self.settings, pipeline.guard
        is_proxied = settings.public_url or settings.trusted_proxies
        guard.local = serves_locally(settings)
        context, credentials = self.tls.listen(guard.keyring.client_ca)
        if guard.closed and not (context or is_proxied or is_loopback(settings.host)):
            log.warning("tokens will cross the network unencrypted; set tls = true")
        rpc = grpc.create_server(
            pipeline, lambda: self.ready(), reuse_port=self._shared, tls=credentials is not None
        )
        wanted = self.settings.grpc_port or 0
        try:
            if wanted and not self._shared:  # gRPC would print its own long complaint first.
                listen(self._bound, wanted).close()
            address = authority(self._bound, wanted)
            self.addresses.grpc_port = (
                rpc.add_secure_port(address, credentials)
                if credentials
                else rpc.add_insecure_port(address)
            )
        except (RuntimeError, UsageError):
            raise UsageError(
                f"port {wanted} is in use; stop what holds it, or choose another with --grpc-port"
            ) from None
        await rpc.start()
        web = _Uvicorn(self._app(pipeline, routes), self._socket, context, self.name == GATEWAY)
        try:
            async with background(PeriodicTask(self.tls.renew, settings.trust_refresh)()):
                yield
        finally:
            await asyncio.gather(web.stop(), rpc.stop(_CLOSING))
            # Both servers cancel the requests that are left, but neither waits for them.
            await pipeline.wait_until_idle(_CLOSING)


async def _alive(request: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    error = NotFound("No such route; the card is at /.well-known/agent-card.json")
    await error_response(error)(scope, receive, send)


class _Uvicorn(uvicorn.Server):
    """uvicorn on a socket of ours, leaving signals to `run_until_stopped`."""

    def __init__(
        self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, takes_links: bool
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http=Connection,
                ssl_context_factory=(lambda *_: tls) if tls else None,
                # A busy connection would otherwise outlive the certificate that opened it.
                limit_connection_max_age=_DAY if tls else None,
                lifespan="off",
                ws="websockets-sansio" if takes_links else "none",
                ws_max_size=1024 * 1024,
                ws_ping_interval=None,  # A link has pings of its own.
                ws_per_message_deflate=False,
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=4096,
                timeout_keep_alive=75,  # Longer than load balancers keep an idle connection.
                timeout_graceful_shutdown=_CLOSING,
            )
        )
        self._stopping = asyncio.Event()
        self._serving = asyncio.create_task(self.serve([listener]))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. The Date header needs only one."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), 1)

    async def stop(self) -> None:
        self.should_exit = True
        self._stopping.set()
        await self._serving


def run_until_stopped(service: AbstractAsyncContextManager[BaseHost], settings: Settings) -> None:
    """Be one service's process, until SIGTERM, SIGINT or the end of its supervisor."""
    set_up_logging(settings.log_level)
    _raise_file_limit()
    loop = _new_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    main = loop.create_task(_serve(service, settings))
    while not main.done():
        # `sys.exit` in a branch that a handler started stops the loop. It must fail only that task.
        with suppress(SystemExit):
            loop.run_until_complete(main)
    main.result()
    # A step's thread cannot be interrupted. Its task has been handed over, so do not wait long.
    last_resort = threading.Timer(_CLOSING, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def stop_signal() -> asyncio.Event:
    """Return an event that is set on SIGTERM or SIGINT, and when the supervisor is gone."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if os.environ.get("MOOT_PARENT_PIPE") == "1" and stat.S_IFMT(os.fstat(0).st_mode) in _PIPES:

        def orphaned() -> None:
            loop.remove_reader(0)
            stop.set()

        loop.add_reader(0, orphaned)
    return stop


async def _serve(service: AbstractAsyncContextManager[BaseHost], settings: Settings) -> None:
    stop = stop_signal()
    async with service as host:
        # What start-up made lives for good, and most of what a request makes dies with it.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
        local, path = host.addresses.local, settings.folder / "run" / f"{host.name}.json"
        outbound = {"outbound": True} if settings.outbound and host.name != GATEWAY else {}
        note = dumps({"pid": host.pid, "url": local.url, "grpc": local.grpc, **outbound})
        write_private(path, note)
        if outbound:
            import fcntl

            # With no port to try, this lock tells commands that the process is still here.
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
            log.info("%s has no open port, and is served at %s", host.name, local.url)
        else:
            log.info("%s is listening on %s (gRPC %s)", host.name, local.url, local.grpc)
        await stop.wait()
        log.info("%s is stopping", host.name)
    with suppress(OSError):
        if path.read_bytes() == note:  # A replica may have written its own since.
            path.unlink()


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _raise_file_limit() -> None:
    """Each open stream is a descriptor, and the usual soft limit is 1,024."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
