"""Keeps one service's certificate, which is renewed while it runs, and the CAs that it trusts."""

import ipaddress
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from urllib.parse import urlsplit

import grpc

from moot.client.credentials import LOOPBACK
from moot.protocol.errors import MootError, UsageError
from moot.server import tls_mode
from moot.server.address import Addresses, is_wildcard
from moot.settings import Settings
from moot.telemetry import log
from moot.trust import tls
from moot.trust.authority import Authority
from moot.trust.keys import Key

_SIOCGIFADDR = 0x8915

# Given a key and host names, gives a certificate and that of its CA.
Certifier = Callable[[Key, list[str]], Awaitable[tuple[str, str]]]


class Tls:
    """Holds a service's TLS contexts.

    With both kinds of certificate, the operator's own is for callers who use a host name.
    """

    def __init__(self, name: str, settings: Settings, addresses: Addresses) -> None:
        self._settings, self._addresses = settings, addresses
        self._given = tls.given_pair(settings)
        self._issued = tls.Issued(settings.folder, name)
        self._is_private = tls_mode.is_private(name, settings)
        self._certifier: Certifier | None = None
        self._servers: list[ssl.SSLContext] = []  # one for each of `_pairs`
        self._loaded: list[tuple[bytes, bytes]] = []
        self._last_error = ""
        tls_mode.check_urls(name, settings)
        uses_ca = tls_mode.uses_private_ca(name, settings)
        is_plain = not (uses_ca or settings.tls_cert or settings.tls_ca)
        self.client = None if is_plain else tls.client_context(settings)
        if uses_ca and not settings.join:
            self._keep_authority()
        if uses_ca and self.client:
            self.client.trust(tls.mesh_ca(settings.folder))
        if self._is_private:
            self._make()

    def _keep_authority(self) -> None:
        folder = self._settings.folder
        try:
            tls.keep_ca(folder, Authority(folder).pem)
        except UsageError as error:  # The keys may be a mounted secret.
            raise UsageError(
                f"{error}; the private CA is needed for TLS, and `moot keys new gateway --ca` "
                "makes it ahead of time"
            ) from None

    async def obtain(self, certifier: Certifier) -> None:
        """Get a certificate from the gateway, unless one is at hand."""
        self._certifier = certifier
        if self._is_private and not self._issued.serves(self._hosts(), margin=0):
            await self._request()
        if self.client and self._pairs():
            self.client.show(self._pairs()[-1])

    def listen(self, roots: str) -> tuple[ssl.SSLContext | None, grpc.ServerCredentials | None]:
        """Return what to serve HTTP and gRPC with. Client certificates must come from `roots`."""
        if self.client is None or not self._pairs():
            return None, None
        self._servers = [_server_context(roots) for _ in self._pairs()]
        named, context = self._servers[0], self._servers[-1]

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
            if name not in (None, "localhost"):
                connection.context = named

        if named is not context:
            context.sni_callback = choose
        self._load()
        served = self._loaded[0]

        def configuration() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([served], roots.encode() or None)

        def newer() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self._loaded[0]
            return None if served == before else configuration()

        return context, grpc.dynamic_ssl_server_credentials(configuration(), newer, bool(roots))  # type: ignore[arg-type]

    async def renew(self) -> None:
        if not self._servers:
            return
        try:
            if self._is_private and not self._make():
                await self._request()
            self._load()
        except MootError as error:
            if str(error) != self._last_error:
                log.warning("cannot renew the TLS certificate, and will keep trying: %s", error)
            self._last_error = str(error)

    def _pairs(self) -> list[tls.Pair]:
        issued = tls.Pair(self._issued.path, self._issued.path) if self._is_private else None
        return [pair for pair in (self._given, issued) if pair]

    def _load(self) -> None:
        assert self.client is not None
        pairs = self._pairs()
        if (read := [pair.read() for pair in pairs]) != self._loaded:
            for pair, context in zip(pairs, self._servers, strict=True):
                # Tried apart first: a pair that is half replaced would spoil the context in use.
                pair.load(_server_context(""))
                pair.load(context)
            self.client.show(pairs[-1])
            self._loaded = read

    def _make(self) -> bool:
        """Whether there is a fresh certificate, after making one if the CA's key is here."""
        if self._issued.serves(self._hosts()):
            return True
        if ca := tls.held_authority(self._settings.folder):
            self._issued.make(ca, self._hosts())
        return ca is not None

    async def _request(self) -> None:
        if self._certifier is None or self.client is None:
            raise UsageError("the private CA's key is no longer in the state folder")
        key = Key()
        certificate, ca = await self._certifier(key, sorted(self._hosts()))
        tls.keep_ca(self._settings.folder, ca)
        self._issued.keep(key, certificate)
        self.client.trust(ca)

    def _hosts(self) -> set[str]:
        """The names that others reach this service by."""
        settings = self._settings
        if settings.outbound and settings.join:  # Its certificate is only ever a client's.
            return set(LOOPBACK)
        told, local = self._addresses.advertised(settings.join), self._addresses.local
        urls = [told.url, local.url, told.grpc if "://" in told.grpc else f"//{told.grpc}"]
        hosts = {*LOOPBACK, *(urlsplit(url).hostname or "" for url in urls)}
        if is_wildcard(settings.host) and not settings.join:
            hosts.update(_own_addresses(), [socket.gethostname().lower()])
        return {_canonical(host) for host in hosts if host and host.isascii()}


def _server_context(roots: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if roots:
        # The guard requires a certificate. Probes, cards and agents that are joining need none.
        context.verify_mode = ssl.CERT_OPTIONAL
        context.load_verify_locations(cadata=roots)
    return context


def _canonical(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host


def _own_addresses() -> Iterator[str]:
    if sys.platform != "linux":
        with suppress(OSError):
            yield from socket.gethostbyname_ex(socket.gethostname())[2]
        return
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                yield socket.inet_ntoa(answer[20:24])
