"""Checks one service over the network. No token goes to an address that a card names."""

import asyncio
import ssl
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import httpx

from moot.client.cards import fetch_card
from moot.client.credentials import Credentials
from moot.client.transports.pool import HTTP_ERRORS, failure
from moot.mesh.registry_client import RegistryClient
from moot.protocol.cards.model import GRPC
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import MootError
from moot.server.address import is_loopback
from moot.settings import GATEWAY, Settings
from moot.trust.keys import key_id
from moot_cli.doctor.findings import Report

_AT_ONCE = 32
_UNTRUSTED = "give its CA as MOOT_TLS_CA, use a name that the certificate has, or renew it"
_BLOCKED = "open that port to this machine, or give the service the right --public-url"


class Network:
    def __init__(
        self, report: Report, http: httpx.AsyncClient, tls: ssl.SSLContext, settings: Settings
    ) -> None:
        self._report, self._http, self._tls, self._settings = report, http, tls, settings
        self._timeout = settings.connect_timeout
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def registry(self, url: str, credentials: Credentials | None = None) -> RegistryClient:
        return RegistryClient(self._http, url, credentials, self._timeout)

    async def check_service(self, name: str, url: str, *, advertised: bool = False) -> set[str]:
        """Gives the ids of the keys that it signs with; none if it cannot be reached."""
        report, subject = self._report, f"{name} at {url}"
        check = "address" if advertised else "reachable"
        async with self._turns:
            try:
                status = await self._readiness(subject, url)
                keys = await self._keys(url) if status in (200, 503) else set()
            except HTTP_ERRORS as error:
                reason = (
                    str(failure(error, "the server")) if str(error) else "it did not answer in time"
                )
                report.problem(check, subject, reason, _advice(url, reason, advertised))
                return set()
            if not keys:
                advice = "check the URL, and any proxy in front of it"
                report.problem(check, subject, f"it is not Moot that answers ({status})", advice)
            elif status == 503:
                advice = "its store is away, or it is stopping; read its log"
                report.problem("reachable", subject, "it is not ready", advice)
            else:
                report.ok(check, subject, "ready")
            if keys and url.startswith("https:"):
                await self._check_certificate(subject, url)
            return keys

    async def _readiness(self, subject: str, url: str) -> int:
        asked = time.time()
        async with asyncio.timeout(self._timeout), self._http.stream("GET", f"{url}/readyz") as got:
            with suppress(ValueError):
                theirs = parsedate_to_datetime(got.headers.get("date", "")).timestamp()
                # The header is in whole seconds, and is made anew only once a second.
                self._report.clock(subject, theirs, asked, precision=2)
            return got.status_code

    async def _keys(self, url: str) -> set[str]:
        try:
            return set(map(key_id, await self.registry(url).gateway_keys()))
        except (MootError, LookupError):
            return set()

    async def _check_certificate(self, subject: str, url: str) -> None:
        place = urlsplit(url)
        with suppress(OSError):  # It has just answered, so only a proxy can be in the way.
            async with asyncio.timeout(self._timeout):
                _, writer = await asyncio.open_connection(
                    place.hostname, place.port or 443, ssl=self._tls
                )
            ends = ssl.cert_time_to_seconds(writer.get_extra_info("peercert")["notAfter"])
            writer.transport.abort()
            self._report.certificate(subject, ends, "renew it, or read in its log why that fails")

    async def check_card(
        self, name: str, url: str, keys: set[str], credentials: Credentials | None
    ) -> None:
        """Whether the addresses in the card lead back to the service at `url`."""
        report = self._report
        try:
            async with asyncio.timeout(self._timeout):
                got = await fetch_card(
                    self._http, url, settings=self._settings, credentials=credentials
                )
            assert got is not None
            interfaces = read_card(got.document)[0].supported_interfaces
        except (MootError, TimeoutError) as error:
            detail = f"its card cannot be read: {str(error) or 'no answer in time'}"
            report.warning("address", name, detail, "give --token, or read its log")
            return
        bases = {
            each.url.rpartition("/")[0] for each in interfaces if each.protocol_binding != GRPC
        }
        for base in sorted(bases):
            await self._check_base(name, url, base, keys)
        places = (each.url for each in interfaces if each.protocol_binding == GRPC)
        for place in sorted({each.rpartition("://")[2] for each in places}):
            await self._check_grpc(name, url, place)

    def is_misplaced(self, name: str, address: str, seen_at: str) -> bool:
        """A service on another machine must not send its callers to their own."""
        if is_loopback(_host(address)) and not is_loopback(_host(seen_at)):
            detail = "it advertises loopback, which only its own machine can reach"
            advice = "start it with --host 0.0.0.0, or set --public-url"
            # Agents reach the gateway by the URL that they joined, and not by its card.
            is_harmless = name == GATEWAY and self._settings.join
            level = self._report.warning if is_harmless else self._report.problem
            level("address", f"{name} at {address}", detail, advice)
            return True
        return False

    async def _check_base(self, name: str, url: str, base: str, keys: set[str]) -> None:
        if base == url:
            self._report.ok("address", f"{name} at {base}", "its card has this address")
        elif not self.is_misplaced(name, base, url):
            found = await self.check_service(name, base, advertised=True)
            if found and not found & keys:
                detail = "its card has this address, where another service answers"
                self._report.problem("address", f"{name} at {base}", detail, "fix --public-url")

    async def _check_grpc(self, name: str, url: str, place: str) -> None:
        subject = f"{name} at {place}"
        if self.is_misplaced(name, place, url):
            return
        try:
            port = urlsplit(f"//{place}").port or 443
            async with asyncio.timeout(self._timeout):
                _, writer = await asyncio.open_connection(_host(place), port)
        except (OSError, ValueError):
            advice = "open that port, or fix --grpc-port and --public-grpc"
            self._report.problem("address", subject, "its gRPC port cannot be reached", advice)
        else:
            writer.close()
            self._report.ok("address", subject, "its gRPC port is open")


def _advice(url: str, reason: str, advertised: bool) -> str:
    if "trust" in reason:
        return _UNTRUSTED
    if url.startswith("http:") and "was cut" in reason:
        return "if it serves TLS, write its URL with https://; if not, read its log"
    return _BLOCKED if advertised else "start it, or check the URL and the firewall"


def _host(address: str) -> str:
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""
