"""Publishes cards: adds the addresses and the security that really hold, and signs the result."""

import hashlib
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.protocol.cards.model import (
    CARD_PATH,
    GRPC,
    HTTP_CARD_PATH,
    JSONRPC,
    JWKS_PATH,
    OLD_CARD_PATH,
    REST,
    Card,
    Interface,
)
from moot.protocol.cards.reader import read_card
from moot.protocol.codec import dumps
from moot.protocol.errors import NotFound, Unauthenticated
from moot.server.address import Address, Addresses
from moot.server.bindings.http import JSON, http_call
from moot.server.endpoints import endpoint, unless_cached
from moot.settings import GATEWAY
from moot.trust.callers import ANONYMOUS, Caller
from moot.trust.guard import API_KEY_HEADER, Guard, forbidden, with_skills
from moot.trust.keyring import jwks
from moot.trust.keys import Key
from moot.trust.narrowing import INTRODUCTION_PATH, introduce
from moot.trust.signing import publish

_MOST_CACHED = 1000
_MAX_AGE = 60


class Published(NamedTuple):
    """A signed card, with the values of its cache headers."""

    body: bytes
    etag: str
    modified: str
    source: Card  # Held, so that its id cannot be reused while it is a cache key.


class Cards:
    """Signs and caches the cards that a service publishes, and serves their routes."""

    def __init__(self, keys: list[Key], guard: Guard, addresses: Addresses) -> None:
        self.keys = keys
        self._guard, self._addresses = guard, addresses
        self._published: dict[tuple[Any, ...], Published] = {}

    def published(
        self, card: Card, address: Address, agent: str = "", *, caller: Caller | None = None
    ) -> Published:
        """Return the signed card. `agent` is the name that a gateway serves it under.

        Given a caller, the skills that it may not use are left out.
        """
        skills = [each for each in card.skills if self._shows(caller, agent, each.id)]
        schemes, requirements = self._guard.security()
        variable = dumps([schemes, requirements, [each.id for each in skills]])
        key = (id(card), address, agent, variable, *(key.kid for key in self.keys))
        if key not in self._published:
            whole = replace(
                with_skills(card, skills),
                supported_interfaces=_interfaces(self._with_scheme(address), agent),
                security_schemes=schemes,
                security_requirements=requirements,
                signatures=[],
            )
            if len(self._published) >= _MOST_CACHED:
                self._published.clear()
            # ES256 signatures differ each time, and replicas should agree on the tag.
            tag = hashlib.sha256(dumps([whole, key[4:]])).hexdigest()[:32]
            body, now = publish(whole, self.keys), formatdate(usegmt=True)
            self._published[key] = Published(body, f'"{tag}"', now, card)
        return self._published[key]

    def signed(self, card: Card, agent: str = "", *, caller: Caller | None = None) -> Card:
        """Return the card for GetExtendedAgentCard, whose answer keeps only the 1.0 fields."""
        body = self.published(card, self._addresses.advertised(), agent, caller=caller).body
        return read_card(body)[0]

    def _with_scheme(self, address: Address) -> Address:
        """A bare `host:port` would be taken for gRPC without TLS."""
        is_secure = self._addresses.local.url.startswith("https:")
        if is_secure and address.grpc and "://" not in address.grpc:
            return address._replace(grpc=f"https://{address.grpc}")
        return address

    def _shows(self, caller: Caller | None, agent: str, skill: str = "") -> bool:
        name = agent.partition("@")[0] or self._guard.audience
        if caller is None or name == GATEWAY:
            return True
        if not caller.issuer:
            return self._guard.is_public(name, skill)
        return self._guard.allows(caller, name, skill)

    async def _reader(self, request: Request) -> Caller:
        """Who is asking for a card, which needs no credentials unless its agent is private."""
        call, caller = http_call(request), ANONYMOUS
        refusal = None
        if call.certificate or "authorization" in call.headers or API_KEY_HEADER in call.headers:
            try:
                caller = await self._guard.authenticate(call.headers, call.certificate)
            except Unauthenticated as error:
                refusal = error
        if self._shows(caller, call.agent):
            return caller
        if call.agent:
            raise _unknown(call.agent)
        if caller.issuer:
            raise forbidden(caller, "see this agent")
        raise refusal or Unauthenticated("This agent's card is private; give a token")

    def routes(self, find: Callable[[Request], Awaitable[Card]], prefix: str = "") -> list[Route]:
        """Return the well-known routes, for the card that `find` gives."""

        async def serve(request: Request) -> Response:
            caller, agent = await self._reader(request), request.path_params.get("agent", "")
            try:
                card, address = await find(request), self._addresses.seen_by(request)
            except NotFound:
                raise _unknown(agent) from None
            # Some clients refuse a card that names any address but the HTTP one they fetched it at.
            if request.scope["path"].endswith(HTTP_CARD_PATH):
                address = address._replace(grpc="")
            found = self.published(card, address, agent, caller=caller)
            private = bool(caller.issuer) or "authorization" in request.headers
            headers = {
                "etag": found.etag,
                "last-modified": found.modified,
                "vary": f"authorization, {API_KEY_HEADER}",
                "cache-control": f"{'private' if private else 'public'}, max-age={_MAX_AGE}",
            }
            return unless_cached(request, found.body, headers, JSON)

        async def keys(request: Request) -> Response:
            headers = {"cache-control": f"public, max-age={_MAX_AGE}"}
            return Response(jwks([key.jwk for key in self.keys]), headers=headers, media_type=JSON)

        async def introduction(request: Request) -> Response:
            agent = request.path_params.get("agent")
            below = f"/agents/{quote(agent)}" if agent else ""
            urls = tuple(url + below for url in self._addresses.reached_at(request))
            signed = introduce(self._guard.audience, self.keys[0], urls)
            return Response(signed, 200, {"cache-control": "no-store"}, "application/jose")

        paths = (CARD_PATH, OLD_CARD_PATH, HTTP_CARD_PATH)
        return [
            *(Route(prefix + path, endpoint(serve)) for path in paths),
            Route(prefix + JWKS_PATH, keys),
            Route(prefix + INTRODUCTION_PATH, introduction),
        ]


def _unknown(agent: str) -> NotFound:
    """Said alike of an agent that is private and of one that does not exist."""
    return NotFound(f"No running agent that you may see is named {agent[:100]!r}")


def _interfaces(address: Address, agent: str) -> list[Interface]:
    """1.0 comes first: some clients take the first entry of a binding, whatever its version."""
    base = f"{address.url}/agents/{agent}" if agent else address.url
    found = []
    for version in ("1.0", "0.3"):
        found += [
            Interface(f"{base}/rpc", JSONRPC, version),
            Interface(f"{base}/rest", REST, version),
        ]
        if address.grpc and version == "1.0":
            found.append(Interface(address.grpc, GRPC, version, tenant=agent))
        elif address.grpc and not agent:  # 0.3 has no tenant to tell a gateway's agents apart.
            url = address.grpc if "://" in address.grpc else f"grpc://{address.grpc}"
            found.append(Interface(url, GRPC, version))
    return found
