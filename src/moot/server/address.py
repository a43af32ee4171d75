"""Works out where a service listens, and which address it tells others."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import Request

from moot.protocol.errors import UsageError
from moot.settings import Settings

_AUTHORITY = re.compile(r"([A-Za-z0-9._-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(:\d{1,5})?")
_PREFIX = re.compile(r"(/[A-Za-z0-9._~%-]+){0,16}")


class Address(NamedTuple):
    """A service's base URL and its gRPC address."""

    url: str
    grpc: str  # host:port; empty where it is not known to be reachable


def serves_locally(settings: Settings) -> bool:
    """Return whether only this machine can connect to a service with these settings."""
    return is_loopback(settings.host) and not (settings.public_url or settings.trusted_proxies)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("", "0.0.0.0", "::")


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_url(url: str, flag: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(_AUTHORITY.fullmatch(parts.netloc))
        valid = valid and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        valid = False
    if not valid or is_wildcard(parts.hostname or ""):
        raise UsageError(f"{flag} must be a URL that others can reach, such as https://example.org")
    return url.rstrip("/")


def listen(host: str, port: int, *, shared: bool = False) -> socket.socket:
    try:
        family = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0][0]
        if host == "localhost":
            host, family = "127.0.0.1", socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"port {port} is in use; stop what holds it, or choose another with --port"
            ) from None
        reason = str(error.strerror).partition(" (")[0]
        raise UsageError(
            f"cannot listen on {authority(host, port)}: {reason}; check --host",
            is_transient=True,  # The interface or its name may not be up yet.
        ) from None


class Addresses:
    """Gives a service's addresses. None is a wildcard, or a host that a caller merely claimed."""

    def __init__(self, settings: Settings, host: str, port: int, scheme: str = "http") -> None:
        self._settings, self._host, self._scheme = settings, host, scheme
        self.port, self.grpc_port = port, 0
        self._public = settings.public_url and check_url(settings.public_url, "--public-url")
        self.prefix = urlsplit(self._public).path
        try:
            self._proxies = [ipaddress.ip_network(each, False) for each in settings.trusted_proxies]
        except ValueError as error:
            raise UsageError(f"--trusted-proxy takes an IP address or network: {error}") from None

    @property
    def local(self) -> Address:
        """The address for programs on this machine."""
        loopback = "::1" if self._host == "::" else "127.0.0.1"
        return self._at(loopback if is_wildcard(self._host) else self._host)

    def advertised(self, towards: str = "") -> Address:
        """Return the address for others in general or, given its URL, for one peer."""
        if self._public:
            return self._behind(self._public)
        if not is_wildcard(self._host):
            return self._at(self._host)
        return self._at(_route_to(towards) if towards else socket.gethostname())

    def seen_by(self, request: Request) -> Address:
        if self._public:
            return self._behind(self._public)
        if forwarded := self._forwarded(request):
            return self._behind(forwarded)
        host = request.scope["server"][0]
        if is_loopback(host) and request.headers.get("host") == f"localhost:{self.port}":
            host = "localhost"
        return self._at(host)

    def reached_at(self, request: Request) -> list[str]:
        """Return the base URL that callers are told, and that of the socket, if it has a port."""
        urls = [self.seen_by(request).url]
        if self.port and (server := request.scope.get("server")):
            urls.append(self._at(server[0]).url)
        return list(dict.fromkeys(urls))

    def _at(self, host: str) -> Address:
        grpc = self._settings.public_grpc or authority(host, self.grpc_port)
        return Address(f"{self._scheme}://{authority(host, self.port)}", grpc)

    def _behind(self, url: str) -> Address:
        # A port that was picked at random cannot have been opened to the outside.
        port, host = self._settings.grpc_port, urlsplit(url).hostname or ""
        return Address(url, self._settings.public_grpc or (authority(host, port) if port else ""))

    def _forwarded(self, request: Request) -> str:
        """The base URL that a trusted proxy says the caller used."""
        if not self._proxies or request.client is None:
            return ""
        peer = ipaddress.ip_address(request.client.host)
        if not any(peer in network for network in self._proxies):
            return ""

        def last(name: str) -> str:  # Earlier values may be the caller's own.
            return ",".join(request.headers.getlist(name)).rpartition(",")[2].strip()

        pairs = (pair.strip().partition("=") for pair in last("forwarded").split(";"))
        standard = {name.lower(): value.strip('"') for name, _, value in pairs}
        scheme = last("x-forwarded-proto") or standard.get("proto", "")
        host = last("x-forwarded-host") or standard.get("host", "")
        prefix = last("x-forwarded-prefix").rstrip("/")
        if not (scheme or host or prefix):
            return ""
        scheme, host = scheme or self._scheme, host or last("host")
        valid = (
            scheme in ("http", "https") and _AUTHORITY.fullmatch(host) and _PREFIX.fullmatch(prefix)
        )
        return f"{scheme}://{host}{prefix}" if valid else ""


def _route_to(url: str) -> str:
    """This machine's address on the way to `url`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, peer = socket.getaddrinfo(
            urlsplit(url).hostname, 9, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError:
        return socket.gethostname()
