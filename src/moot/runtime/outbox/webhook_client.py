"""Posts to a caller's webhook, without letting the caller reach into the agent's own network."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import httpx

from moot.client.transports.pool import HTTP_ERRORS, failure
from moot.protocol.codec import invalid
from moot.protocol.errors import Forbidden, Unavailable, Unreachable
from moot.protocol.types import PushConfig

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Resolver = Callable[[str, int], Awaitable[list[str]]]

_HEADER_VALUE = re.compile(r"[ -~]{0,8192}")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_LOCALHOST = ("127.0.0.1", "::1")


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class AllowedTargets:
    """Public addresses, and the names, addresses and networks that the operator allows."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in allowed:
            for each in _LOCALHOST if entry == "localhost" else (entry.strip("[]"),):
                try:
                    self._networks.append(ipaddress.ip_network(each, strict=False))
                except ValueError:
                    self._names.add(each.lower())

    def permits(self, url: httpx.URL, address: str) -> bool:
        if url.host in self._names or url.netloc.decode() in self._names:
            return True
        ip = _unwrapped(ipaddress.ip_address(address))
        public = ip.is_global and not (ip.is_multicast or ip.is_reserved)
        public &= not getattr(ip, "is_site_local", False)
        return public or any(ip in network for network in self._networks)

    def check(self, config: PushConfig) -> None:
        """Refuse what is plainly wrong. A name is looked up only when there is news."""
        try:
            url = httpx.URL(config.url)
            valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536
        except (httpx.InvalidURL, UnicodeError):
            valid = False
        if not valid or url.userinfo or len(config.url) > 2048:
            raise invalid("url", "a webhook needs an http or https URL with no user name in it")
        known = _literal(url.host)
        if known and not any(self.permits(url, address) for address in known):
            raise invalid("url", _refusal(url))
        if not all(_HEADER_VALUE.fullmatch(value) for value in _credentials(config).values()):
            raise invalid("authentication", "credentials and token must be printable ASCII")


class WebhookClient:
    def __init__(
        self, http: httpx.AsyncClient, targets: AllowedTargets, resolver: Resolver = resolve
    ) -> None:
        self._http, self._targets, self._resolver = http, targets, resolver

    async def post(
        self,
        config: PushConfig,
        body: bytes,
        headers: dict[str, str],
        authorize: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Post the body. `authorize` is awaited last of all before an address is dialled.

        Raises:
            Forbidden: It may never be sent.
            A2AError: This try failed.
        """
        url = httpx.URL(config.url)
        host = url.raw_host.decode()
        try:
            addresses = await self._resolver(host, url.port or 0)
        except (OSError, UnicodeError):
            raise Unreachable(f"the name {host} does not resolve") from None
        permitted = [address for address in addresses if self._targets.permits(url, address)]
        if not permitted:
            raise Forbidden(_refusal(url))
        headers = {**headers, **_credentials(config), "host": url.netloc.decode()}
        for address in permitted:
            if authorize:
                await authorize()
            try:
                await self._post_to(address, url, body, headers)
                return
            except Unreachable:
                if address == permitted[-1]:
                    raise

    async def _post_to(
        self, address: str, url: httpx.URL, body: bytes, headers: dict[str, str]
    ) -> None:
        # The checked address is what is dialled, so a second look-up cannot swap it.
        tls = {"sni_hostname": url.raw_host.decode()} if url.scheme == "https" else {}
        try:
            async with self._http.stream(
                "POST", url.copy_with(host=address), content=body, headers=headers, extensions=tls
            ) as response:
                if not response.is_success:
                    raise Unavailable(f"the webhook answered {response.status_code}")
        except HTTP_ERRORS as error:
            raise failure(error, url.host) from error


def _credentials(config: PushConfig) -> dict[str, str]:
    headers = {"x-a2a-notification-token": config.token} if config.token else {}
    if (given := config.authentication) and given.credentials:
        scheme = {"bearer": "Bearer", "basic": "Basic", "": "Bearer"}.get(
            given.scheme, given.scheme
        )
        headers["authorization"] = f"{scheme} {given.credentials}"
    return headers


def _literal(host: str) -> tuple[str, ...]:
    """The addresses that a host means without asking DNS."""
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return _LOCALHOST
    with suppress(ValueError):
        return (str(ipaddress.ip_address(host)),)
    with suppress(OSError, ValueError):  # Older spellings, such as 127.1 and 0x7f000001.
        return (socket.inet_ntoa(socket.inet_aton(host)),)
    return ()


def _unwrapped(ip: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it stands for one."""
    if isinstance(ip, ipaddress.IPv4Address):
        return ip
    if ip in _NAT64:
        return ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
    return ip.ipv4_mapped or ip.sixtofour or ip


def _refusal(url: httpx.URL) -> str:
    return (
        f"{url.host} is a private address; the agent's operator can allow it with --webhook-allow"
    )
