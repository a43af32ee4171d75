"""Serves an agent over a link to its gateway, in place of any port."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from moot._utils import backoff
from moot._utils.periodic import PeriodicTask, background
from moot.protocol.errors import UsageError
from moot.server.address import Address, Addresses, check_url
from moot.server.host import BaseHost
from moot.server.link.asgi import serve_exchange
from moot.server.link.connection import Exchange, Link, LinkLost
from moot.server.link.dialer import dial
from moot.server.pipeline import RequestPipeline
from moot.server.tls import Tls
from moot.settings import GATEWAY, Settings
from moot.telemetry import log
from moot.trust.tokens import Signer

_CLOSING = 1  # seconds for answers still on their way out
_STEADY = 1  # A link that lasted for this many seconds is opened again at once.


class LinkedHost(BaseHost):
    """Keeps a link to the gateway open, and answers the requests that come over it."""

    def __init__(self, signer: Signer, settings: Settings) -> None:
        super().__init__(signer.name, settings)
        if not settings.join:
            raise UsageError("--outbound needs --join, with the gateway's URL")
        gateway = check_url(settings.join, "--join")
        self.addresses = _AtGateway(settings, f"{gateway}/agents/{self.name}")
        self.tls = Tls(self.name, settings, self.addresses)
        if settings.workers > 1:
            self.pid = os.getppid()
        self._signer = signer
        self._url = f"{gateway}/registry/links/{self.name}/{self.instance}"
        self._link: Link | None = None
        self._requests: set[asyncio.Task[None]] = set()
        self._has_tried = asyncio.Event()

    @asynccontextmanager
    async def serving(
        self, pipeline: RequestPipeline, routes: Sequence[BaseRoute]
    ) -> AsyncIterator[None]:
        self.tls.listen(pipeline.guard.keyring.client_ca)  # Its certificate is then renewed.
        renewing = PeriodicTask(self.tls.renew, self.settings.trust_refresh)()
        async with background(self._stay_linked(self._app(pipeline, routes)), renewing):
            await self._has_tried.wait()  # So the agent can be reached as soon as it is listed.
            try:
                yield
            finally:
                await self._finish_requests()
        await pipeline.wait_until_idle(_CLOSING)

    async def _stay_linked(self, app: ASGIApp) -> None:
        failures, reported = 0, ""
        while True:
            began, was_open = time.monotonic(), False
            try:
                async with self._dial(app) as self._link:
                    log.info("linked to the gateway at %s", self.settings.join)
                    self._has_tried.set()
                    was_open, reported = True, ""
                    await self._link.run()
            except (LinkLost, UsageError) as error:  # Its certificate's file may be missing.
                if was_open:
                    log.warning("lost the link to the gateway: %s", error)
                elif str(error) != reported:
                    log.warning("cannot link to the gateway, and will keep trying: %s", error)
                    reported = str(error)
            self._has_tried.set()
            failures = 0 if was_open and time.monotonic() > began + _STEADY else failures + 1
            await asyncio.sleep(backoff.delay(failures, 0.05, 2))

    def _dial(self, app: ASGIApp) -> AbstractAsyncContextManager[Link]:
        def start(exchange: Exchange) -> None:
            task = asyncio.create_task(serve_exchange(app, exchange, certificate))
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)

        certificate, token = self._certificate(), self._signer.header(GATEWAY)
        return dial(self._url, token, self.settings, self.tls.client, start)

    def _certificate(self) -> bytes | None:
        """Under mutual TLS, the certificate that opened the link vouches for all that it brings."""
        if self.tls.client is None or self.tls.client.pair is None:
            return None
        chain = self.tls.client.pair.read()[1]
        return x509.load_pem_x509_certificate(chain).public_bytes(Encoding.DER)

    async def _finish_requests(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING):
                if self._requests:
                    await asyncio.wait(self._requests)
                if self._link is not None:
                    await self._link.flushed()
        for task in self._requests:
            task.cancel()


class _AtGateway(Addresses):
    """An agent with no port has only the address that its gateway gives it."""

    def __init__(self, settings: Settings, url: str) -> None:
        super().__init__(settings, "", 0)
        self._public, self.prefix = url, ""

    @property
    def local(self) -> Address:
        return Address(self._public, "")

    def _behind(self, url: str) -> Address:
        return Address(url, "")
