"""Which service a client command talks to, and with what token.

The operator's token is made from the state folder, and goes only to a live service that was
started from that folder.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from moot import settings
from moot.client.client import Client
from moot.client.credentials import bearer
from moot.client.directory import Directory, Found
from moot.client.http import open_http
from moot.protocol.errors import BadCard, NotFound, Unreachable, UsageError
from moot.settings import GATEWAY, unknown_name
from moot.trust.tokens import issue
from moot_cli.state import listening

OPERATOR = "operator"
_DAY = 86_400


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
        if local := listening(self.state).get(GATEWAY):
            return local.url
        raise Unreachable(
            f"no mesh is running from {self.state}; start one with `moot up`, "
            "or give --state or --gateway"
        )

    def url_of(self, agent: str | None) -> str:
        """The URL of an agent given by name or URL; with neither, the router's."""
        if not agent:
            return self.gateway_url()
        if ":" in agent or "/" in agent:
            _origin(agent)
            return agent
        local = listening(self.state)
        if not self.gateway and GATEWAY not in local and agent in local:
            return local[agent].url  # one that `moot serve` runs alone
        return f"{self.gateway_url()}/agents/{quote(agent, safe='')}"

    def token_for(self, url: str) -> str | None:
        if self.token:
            if not (self.token.isascii() and self.token.strip().isprintable()):
                raise UsageError("the token holds characters that no token has; copy it again")
            return self.token.strip()
        if _origin(url) in {_origin(each.url) for each in listening(self.state).values()}:
            return issue(self.state, OPERATOR, operator=True, lifetime=_DAY)
        return None

    @asynccontextmanager
    async def connect(self, agent: str | None) -> AsyncIterator[Client]:
        url = self.url_of(agent)
        async with Client(url, token=self.token_for(url)) as client:
            try:
                await client.card()
            except (NotFound, BadCard):
                if agent and agent != url:
                    names = [each.name for each in (await self.find(limit=1000)).agents]
                    if agent not in names:
                        raise NotFound(unknown_name("agent", agent, names)) from None
                raise
            yield client

    async def find(self, text: str = "", *, skill: str = "", tag: str = "", limit: int) -> Found:
        url = self.gateway_url()
        token = self.token_for(url)
        async with open_http(settings.load()) as http:
            directory = Directory(http, url, bearer(token) if token else None)
            return await directory.find(text, skill=skill, tag=tag, limit=limit)


def _origin(url: str) -> tuple[str, str, int | None]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
            return parts.scheme, host, parts.port
    except ValueError:
        pass
    raise UsageError(f"{url!r} is not a URL; write it like http://127.0.0.1:8710")
