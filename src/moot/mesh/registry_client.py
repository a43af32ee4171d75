"""Calls the gateway's registry, for agents and for the command line."""

import asyncio
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Struct

from moot.client.credentials import Credentials
from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, refusal, shown
from moot.protocol.cards.model import JWKS_PATH, Card
from moot.protocol.codec import dumps
from moot.protocol.errors import InvalidAgentResponse, TimedOut
from moot.settings import MIB
from moot.trust.keys import Jwk

T = TypeVar("T")
_MOST_BYTES = 256 * MIB


class Instance(Struct, frozen=True, omit_defaults=True):
    """Where one of Moot's agents listens. Instances with the same store serve the same tasks."""

    url: str
    store: str
    outbound: bool = False  # It has no port, and `url` is the gateway's relay to it.
    standby: bool = False  # Another has newer code, so this one is used only if that fails.


def relay_url(gateway: str, name: str, store: str) -> str:
    """Return where a gateway passes requests on to the instances of an agent that have `store`."""
    return f"{gateway}/relay/{name}/{store}"


class Listing(Struct, omit_defaults=True):
    """One agent in the mesh. After a search, `skill` is the one that matched."""

    name: str
    card: Card
    verified: bool
    url: str  # at the gateway
    instances: list[Instance] = []  # none for another vendor's agent
    skill: str = ""
    score: float = 0.0
    confident: bool = False
    is_hidden: bool = False  # `ctx.find` sets it if the task's user may not know of the agent.


class Query(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """`skill`, `tag` and `media_type` must all hold for one skill."""

    text: str = ""
    name: str = ""
    skill: str = ""
    tag: str = ""
    limit: int = 10
    media_type: str = ""  # that the skill takes or gives
    binding: str = ""
    provider: str = ""
    verified: bool | None = None


class Found(Struct):
    agents: list[Listing]
    method: str  # of ranking: "lexical" or "semantic"


class Revision(Struct):
    """One of the cards that an agent has had."""

    card: Card
    first_seen: datetime
    instances: int  # that show it now
    url: str  # at the gateway, pinned to its version


class Registration(Struct, omit_defaults=True):
    """What an instance says to join, and again to renew; the card goes only when it is new."""

    url: str
    store: str
    digest: str
    card: dict[str, Any] | None = None
    key: Jwk | None = None
    outbound: bool = False  # It is served over its link, and has no `url`.
    unlisted: dict[str, list[str]] = {}  # the topics' tags of each skill that the card leaves out


class Lease(Struct):
    seconds: float  # 0: send the card
    keyring: str  # changes when the keyring does
    url: str = ""  # the gateway's public address
    unreachable: str = ""  # why the gateway cannot reach this instance


class _Keys(Struct):
    keys: list[Jwk]


class RegistryClient:
    def __init__(
        self,
        http: httpx.AsyncClient,
        url: str,
        credentials: Credentials | None = None,
        timeout: float = 30,
    ) -> None:
        self.url = url.rstrip("/")
        self._http, self._credentials, self._timeout = http, credentials, timeout

    async def find(
        self, text: str = "", *, name: str = "", skill: str = "", tag: str = "", limit: int = 10
    ) -> Found:
        return await self.search(Query(text, name, skill, tag, limit))

    async def search(self, query: Query) -> Found:
        """The live agents that pass the filters: by rank if there is a text, else by name."""
        return await self.request("POST", "/registry/find", Found, query)

    async def history(self, name: str) -> list[Revision]:
        """An agent's cards, newest first."""
        return await self.request("GET", f"/agents/{quote(name, safe='')}/history", list[Revision])

    async def register(self, name: str, instance: str, registration: Registration) -> Lease:
        return await self.request("PUT", f"/registry/agents/{name}/{instance}", Lease, registration)

    async def leave(self, name: str, instance: str) -> None:
        await self.request("DELETE", f"/registry/agents/{name}/{instance}", object)

    async def gateway_keys(self) -> list[Jwk]:
        return (await self.request("GET", JWKS_PATH, _Keys)).keys

    async def request(self, method: str, path: str, kind: type[T], body: Any = None) -> T:
        """One JSON exchange with the gateway. Raises A2AError."""
        headers = dict(await self._credentials()) if self._credentials else {}
        if body is not None:
            headers["content-type"] = "application/json"
        content = None if body is None else dumps(body)
        where = f"the gateway at {shown(httpx.URL(self.url)).rstrip('/')}"
        try:
            async with (
                asyncio.timeout(self._timeout) as limit,
                self._http.stream(method, self.url + path, headers=headers, content=content) as got,
            ):
                raw = await read_body(got, _MOST_BYTES) or b""
        except HTTP_ERRORS as error:
            late = TimedOut(f"{where} did not answer in time")
            raise (late if limit.expired() else failure(error, where)) from error
        if not got.is_success:
            raise refusal(got, raw, where)
        try:
            return msgspec.json.decode(raw, type=kind)
        except msgspec.DecodeError:
            raise InvalidAgentResponse(f"{where} did not answer as a Moot gateway does") from None
