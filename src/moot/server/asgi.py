"""Serves an agent inside another ASGI server, which owns the sockets and TLS.

Where that server listens cannot be seen from here. So an agent that may be called from elsewhere
is set up as one that listens on every address, and any other checks each caller's address.
"""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, urlsplit

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import BaseRoute, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from moot._utils.state_folder import prepare
from moot.agent import Agent
from moot.protocol.errors import Forbidden, Unavailable, UsageError
from moot.runtime.worker import Worker
from moot.server.address import (
    Address,
    Addresses,
    authority,
    check_url,
    is_loopback,
    serves_locally,
)
from moot.server.agent_app import running_agent
from moot.server.bindings.http import error_response
from moot.server.host import BaseHost
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.server.tls import Tls
from moot.settings import Settings, load
from moot.telemetry import log_failure
from moot.trust.keys import slug, write_private

_MOUNT = "moot.mount"  # the scope's key for the path that the agent is mounted at
_LISTENING = ("outbound", "host", "port", "grpc_port", "public_grpc", "workers")
_SERVING_TLS = ("tls", "tls_cert", "tls_key", "mtls", "client_ca")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-", b"x-real-ip")
# The outer app's own keys, such as its path parameters and its state, must not be taken for ours.
_KEPT = ("type", "asgi", "http_version", "method", "scheme", "query_string", "headers", "server")
_ONLY_LOCAL = (
    "This agent has no authentication, so it answers only direct callers on its own machine; "
    "give asgi() auth=True, or open=True to let anyone call"
)


class AgentApp:
    """What `Agent.asgi` returns."""

    def __init__(self, agent: Agent, given: Mapping[str, Any]) -> None:
        self._agent, self._settings = agent, _read_settings(given)
        self._service: _Service | None = None
        self._is_stopped = False

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Start the agent on entry, and drain it on exit."""
        self._is_stopped = False
        service = self._running()
        try:
            await service.started()
            yield
        finally:
            await service.stop()
            self._is_stopped = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # With no routes, it runs a lifespan and refuses a WebSocket.
            await Router(lifespan=self.lifespan)(scope, receive, send)
            return
        scope, app = _below_mount(scope), None
        if not self._is_stopped:
            try:
                app = await self._running().started(scope)
            except Exception as error:  # The next request tries anew.
                log_failure(f"the agent {self._agent.name} could not start", error)
        app = app or error_response(Unavailable("The agent has stopped, or could not start"))
        await app(scope, receive, send)

    def _running(self) -> "_Service":
        if self._service is None or self._service.task.done():
            self._service = _Service(self._agent, self._settings)
        return self._service


class _Stopping(asyncio.Future[None]):
    """Is done when the agent is to stop, and is cancelled when the event loop closes.

    A closing loop cancels the handlers too, which would fail their tasks. `cancel` is called before
    any of them runs again, and leaves the tasks as a crash would.
    """

    def __init__(self) -> None:
        super().__init__()
        self.workers: list[Worker] = []

    def cancel(self, msg: Any = None) -> bool:
        for run in [run for worker in self.workers for run in worker.runs.values()]:
            run.journal.abandon()
        return super().cancel(msg)


class _Service:
    """Runs the agent in a task of its own, which outlasts the request that started it."""

    def __init__(self, agent: Agent, settings: Settings) -> None:
        prepare(settings.folder)
        self._host = _MountedHost(slug(agent.name), settings)
        self._settled, self._stopping = asyncio.Event(), _Stopping()
        self._error: Exception | None = None
        self.task = asyncio.Task(self._run(agent, settings), context=contextvars.Context())

    async def _run(self, agent: Agent, settings: Settings) -> None:
        observe = self._stopping.workers.append
        try:
            async with running_agent(agent, settings, observe=observe, host=self._host):
                self._settled.set()
                await self._stopping
        except Exception as error:
            self._error = error
            if self._settled.is_set():
                log_failure(f"the agent {agent.name} did not stop cleanly", error)
        finally:
            self._settled.set()

    async def started(self, scope: Scope | None = None) -> ASGIApp | None:
        if scope is not None:
            self._host.addresses.learn(scope)
        await self._settled.wait()
        if self._error is not None:
            raise self._error
        return self._host.app

    async def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)
        await self.task


class _MountedAddresses(Addresses):
    """Without a public URL, the address is that of the socket and path that requests arrive at."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(settings, settings.host, 0)
        self.prefix = ""
        # A task that is taken up at the start may need the address before any request has come.
        self._note = settings.folder / "run" / f"{name}.url"
        self._seen = ""

    def learn(self, scope: Scope) -> None:
        if self._public or (url := _arrived_at(scope)) == self._seen:
            return
        if not self._seen or not is_loopback(urlsplit(url).hostname or ""):
            if not self._seen or is_loopback(urlsplit(self._seen).hostname or ""):
                write_private(self._note, url.encode())
            self._seen = url

    @property
    def local(self) -> Address:
        return Address(self._public or self._seen, "")

    def advertised(self, towards: str = "") -> Address:
        if not (url := self.local.url):
            try:
                url = self._note.read_text()
            except FileNotFoundError:
                raise UsageError("the agent's address is not known; set public_url") from None
        return Address(url, "")

    def seen_by(self, request: Request) -> Address:
        if self._public:
            return Address(self._public, "")
        if forwarded := self._forwarded(request):
            return Address(forwarded + quote(request.scope[_MOUNT]), "")
        return Address(_arrived_at(request.scope), "")


class _MountedHost(BaseHost):
    addresses: _MountedAddresses

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self.addresses = _MountedAddresses(name, settings)
        self.tls = Tls(name, settings, self.addresses)
        self.app: ASGIApp | None = None

    @asynccontextmanager
    async def serving(
        self, pipeline: RequestPipeline, routes: Sequence[BaseRoute]
    ) -> AsyncIterator[None]:
        settings, guard, inner = self.settings, pipeline.guard, self._app(pipeline, routes)
        guard.local = serves_locally(settings)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if guard.closed or settings.open or _is_local(scope):
                await inner(scope, receive, send)
                return
            refusal, peer = Forbidden(_ONLY_LOCAL), (scope["client"] or ("",))[0]
            pipeline.refused(CallContext("", {}, peer=peer), refusal, "admit")
            await error_response(refusal)(scope, receive, send)

        self.app = app
        try:
            yield
        finally:
            self.app = None
            await pipeline.wait_until_idle(1)


def _read_settings(given: Mapping[str, Any]) -> Settings:
    settings = load(**given)
    # A variable such as MOOT_PORT may be meant for another service, but a demand for TLS must hold.
    for name in (*_LISTENING, *_SERVING_TLS):
        if name in given if name in _LISTENING else getattr(settings, name):
            raise UsageError(f"asgi() cannot honour {name}; set it on the server that runs the app")
    if settings.public_url:
        check_url(settings.public_url, "public_url")
    elif settings.join:
        raise UsageError("to join a gateway, asgi() needs public_url, with the path of the mount")
    is_exposed = settings.auth or settings.open or settings.join
    return replace(settings, outbound=False, host="0.0.0.0" if is_exposed else "127.0.0.1")


def _below_mount(scope: Scope) -> Scope:
    """Return the request as the agent would get it on a port of its own."""
    mount, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    raw = scope.get("raw_path") or quote(path).encode()
    if f"{path}/".startswith(f"{mount}/"):
        path = path.removeprefix(mount)
        raw = b"/".join([b"", *raw.split(b"/")[mount.count("/") + 1 :]])
    kept = {key: scope[key] for key in _KEPT if key in scope}
    return {**kept, "client": scope.get("client"), "path": path, "raw_path": raw, _MOUNT: mount}


def _arrived_at(scope: Scope) -> str:
    host, port = scope.get("server") or ("localhost", None)
    named = dict(scope["headers"]).get(b"host")
    if host.startswith("/") or (is_loopback(host) and named == f"localhost:{port}".encode()):
        host = "localhost"  # A Unix socket has a path in place of a host.
    place = authority(host, port) if port else host
    return f"{scope.get('scheme', 'http')}://{place}{quote(scope[_MOUNT])}"


def _is_local(scope: Scope) -> bool:
    """A proxy on this machine calls from loopback too, but for someone who may be anywhere."""
    is_relayed = any(name.startswith(_PROXY_HEADERS) for name, _ in scope["headers"])
    return bool(scope["client"]) and is_loopback(scope["client"][0]) and not is_relayed
