"""Decides which service a client command talks to, and with which token.

The operator's token is made from the state folder, for one live service that was started from that
folder. The token of `moot login` goes only to the gateway that it was got for.
"""

import math
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from msgspec.structs import replace

from moot.client.cards import check_url, fetch_card
from moot.client.client import Client
from moot.client.credentials import Credentials, Token, UrlOrigin, bearer
from moot.client.narrowing import Narrowed
from moot.client.retry import ConnectionLost, on_wait
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import Found, RegistryClient
from moot.protocol.cards.model import JSONRPC, Card, Interface
from moot.protocol.errors import NotFound, Retryable, TimedOut, Unreachable, UsageError
from moot.settings import GATEWAY, Settings, load, unknown_name
from moot.trust import tls
from moot.trust.tokens import issue
from moot_cli.logins import Login
from moot_cli.output import note, one_line
from moot_cli.state import joined, joined_elsewhere, listening

T = TypeVar("T")

OPERATOR = "operator"
REMOVE_HINT = "If an agent is gone for good, an operator can run `moot register --remove NAME`."
_DAY = 86_400
_COMMAND = "_command"  # No agent can have this name.


class _LocalClient(Client):
    """Stays at the local address, even where the card gives a public one."""

    async def card(self) -> Card:
        here = Interface(f"{self.url.rstrip('/')}/rpc", JSONRPC, "1.0")
        return replace(await super().card(), supported_interfaces=[here])


@dataclass(frozen=True)
class Access:
    """The options that every client command takes."""

    state: Path
    gateway: str | None = None
    token: str | None = None

    def gateway_url(self) -> str:
        if self.gateway:
            _origin(self.gateway)
            return self.gateway.rstrip("/")
        local = listening(self.state)
        if GATEWAY in local:
            return local[GATEWAY].url
        if joined_elsewhere(self.state) & local.keys():
            raise Unreachable(
                f"no gateway is running from {self.state}; run this on the gateway's host, "
                "or give --gateway URL and --token"
            )
        if alone := next(iter(local), None):
            raise Unreachable(
                f"no gateway is running from {self.state}; give --gateway URL, "
                f"or call its agent with `moot send -a {alone}`"
            )
        raise Unreachable(
            f"no mesh is running from {self.state}; start one with `moot up`, "
            "or give --state or --gateway"
        )

    def admin_urls(self, agent: str = "") -> list[str]:
        """Return where the admin routes are: at the gateway or, with none, at each lone agent.

        If `agent` is one of those, the others are left out.
        """
        local = listening(self.state)
        if self.gateway or GATEWAY in local or not local:
            return [self.gateway_url()]
        alone = local.keys() - joined(self.state)
        names = [agent] if agent in alone else sorted(alone)
        return [local[name].url for name in names] or [self.gateway_url()]

    def url_of(self, agent: str | None) -> str:
        """The URL of an agent given by name or URL; with neither, the router's."""
        if not agent:
            return self.gateway_url()
        if is_url(agent):
            _origin(agent)
            return agent
        local = listening(self.state)
        if not self.gateway and GATEWAY not in local and agent in local:
            return local[agent].url  # one that `moot serve` runs alone
        return f"{self.gateway_url()}/agents/{quote(agent, safe='')}"

    def token_for(self, url: str) -> Token | None:
        """The token that was given, or else the user's login, or else the operator's token."""
        if self.token:
            if not (self.token.isascii() and self.token.strip().isprintable()):
                raise UsageError("the token holds characters that no token has; copy it again")
            return self.token.strip()
        # Without --gateway, a command about the local mesh is the operator's, as `moot up` needs.
        if (self.gateway or not self.is_local(url)) and (login := Login.at(url)):
            return login.token
        if name := self._local_name(url, but=joined_elsewhere(self.state)):
            return issue(self.state, OPERATOR, operator=True, audience=name, lifetime=_DAY)
        return None

    def credentials(self, url: str, http: httpx.AsyncClient) -> Credentials | None:
        """Only a service that the user or the state folder calls the gateway gets a whole token."""
        if not (token := self.token_for(url)):
            return None
        gateway = self.gateway or getattr(listening(self.state).get(GATEWAY), "url", "")
        is_gateway = url.rstrip("/") == gateway.rstrip("/")
        return bearer(token) if is_gateway else Narrowed(bearer(token), http, url)

    def settings(self, url: str) -> Settings:
        """With the state folder's private CA; and for a local service, a client certificate."""
        chosen = load()
        if not _origin(url).secure:
            return chosen
        if tls.ca_path(self.state).exists() and not chosen.tls_ca:
            chosen = replace(chosen, tls_ca=str(tls.ca_path(self.state)))
        if self.is_local(url) and (ca := tls.held_authority(self.state)):
            own = tls.Issued(self.state, _COMMAND)
            if not own.serves(()):
                own.make(ca, ())
            chosen = replace(chosen, tls_cert=str(own.path), tls_key="")
        return chosen

    @asynccontextmanager
    async def registry(self, url: str = "") -> AsyncIterator[RegistryClient]:
        """For the gateway's own routes."""
        url = url or self.gateway_url()
        async with open_http(self.settings(url)) as http:
            yield RegistryClient(http, url, self.credentials(url, http))

    async def request(
        self, method: str, path: str, kind: type[T], body: Any = None, *, url: str = ""
    ) -> T:
        """Make one JSON request to the gateway, or to the service at `url`."""
        async with self.registry(url) as service:
            return await service.request(method, path, kind, body)

    async def request_each(
        self, method: str, path: str, kind: type[T], body: Any = None
    ) -> list[T]:
        """Make one JSON request to each of `admin_urls`, in turn."""
        return [await self.request(method, path, kind, body, url=url) for url in self.admin_urls()]

    def is_local(self, url: str) -> bool:
        return bool(self._local_name(url))

    def _local_name(self, url: str, but: Collection[str] = ()) -> str:
        origin, local = _origin(url), listening(self.state)
        return next((n for n in local if n not in but and _origin(local[n].url) == origin), "")

    @asynccontextmanager
    async def connect(self, agent: str | None) -> AsyncIterator[Client]:
        url = self.url_of(agent)
        token, chosen = self.token_for(url), self.settings(url)
        try:
            await _check_address(url, self, chosen)
        except NotFound:
            if not agent or agent == url:
                raise
            is_hidden = self.token and agent in listening(self.state)
            if not (self.gateway or is_hidden) and agent in joined(self.state):
                raise Unreachable(f"{agent} is not running; see `moot status`") from None
            names = [each.name for each in (await self.find(limit=1000)).agents]
            raise NotFound(unknown_name("agent", agent, names)) from None
        kind = _LocalClient if agent != url and self.is_local(url) else Client
        async with kind(url, token=token, ca=chosen.tls_ca, cert=chosen.tls_cert) as client:
            with _explaining_waits(chosen.reconnect_timeout):
                yield client

    async def find(self, text: str = "", *, skill: str = "", tag: str = "", limit: int) -> Found:
        async with self.registry() as registry:
            return await registry.find(text, skill=skill, tag=tag, limit=limit)


def is_url(agent: str | None) -> bool:
    """Return whether an `--agent` option holds an address, and not a name."""
    return bool(agent and (":" in agent or "/" in agent))


@contextmanager
def _explaining_waits(outage: float) -> Iterator[None]:
    """Say why the client is waiting: once, or in a long command once for each outage."""
    quiet_until = 0.0

    def tell(error: Retryable, left: float) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + outage
            reason = one_line(str(error), 300).rstrip(".")
            note(f"Waiting: {reason}. Trying again for up to {math.ceil(left)} s.", style="yellow")

    before = on_wait.set(tell)
    try:
        yield
    finally:
        on_wait.reset(before)


async def _check_address(url: str, access: Access, limits: Settings) -> None:
    """Fail at once on a wrong address, where the client would wait for an agent to come back."""
    async with open_http(limits) as http:
        try:
            await fetch_card(http, url, settings=limits, credentials=access.credentials(url, http))
        except (Unreachable, TimedOut):
            raise
        except ConnectionLost:  # TLS refuses a caller without a word.
            if _origin(url).secure and limits.tls_cert:
                note("The server may not accept the certificate in MOOT_TLS_CERT.", style="yellow")
            elif not _origin(url).secure:
                note("If the server uses TLS, write its URL with https://.", style="yellow")
        except Retryable:
            pass


def _origin(url: str) -> UrlOrigin:
    parsed = check_url(url)
    return UrlOrigin.of(
        str(parsed.copy_with(host="127.0.0.1") if parsed.host == "localhost" else parsed)
    )
