"""Signs a browser in to the console at an outside issuer.

The browser's tab keeps the flow's secrets and the tokens. The gateway only passes its requests on,
because the console's script may connect to no other site.
"""

import httpx
from msgspec import Struct
from starlette.requests import Request

from moot.client.oauth import Authorization, OAuthClient, Tokens
from moot.protocol.codec import digest
from moot.protocol.errors import NotFound, Unauthenticated
from moot.server.bindings.http import http_call
from moot.server.endpoints import read_json
from moot.server.pipeline import RateLimiter, RequestPipeline
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.callers import Caller
from moot_gateway.issuers import Issuers

_EVENT = "console-sign-in"
_LARGEST = 32 * 1024
_RATE = 20
_REGISTRATION_LIFETIME = 86_400  # An issuer may forget a client, and it tells only the browser so.


class _Asked(Struct, rename="camel"):
    issuer: str
    client_id: str = ""
    code: str = ""
    verifier: str = ""
    iss: str = ""
    refresh_token: str = ""


class Started(Struct, rename="camel"):
    """A sign-in that has begun."""

    authorization: Authorization
    client_id: str


class IssuerSignIn:
    """Begins, completes, renews and ends sign-ins. None of its routes takes credentials."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        issuers: Issuers,
        http: httpx.AsyncClient,
        database: Database,
    ) -> None:
        self._pipeline, self._issuers, self._http = pipeline, issuers, http
        self._clients = Documents(database, "console-clients", str)
        self._rates = RateLimiter(_RATE, "sign-ins")

    async def start(self, caller: Caller, request: Request) -> Started:
        asked, client = await self._read(request)
        redirect_uri = self._redirect_uri(request)
        if not client.client_id:
            key = digest([self._pipeline.guard.keyring.issuers[asked.issuer].issuer, redirect_uri])
            if known := await self._clients.get(key):
                client.client_id = known.value
            else:
                await client.register(redirect_uri, is_native=False)
                await self._clients.put(key, client.client_id, ttl=_REGISTRATION_LIFETIME)
        return Started(client.authorize(redirect_uri), client.client_id)

    async def tokens(self, caller: Caller, request: Request) -> Tokens:
        """Trade a code or a refresh token. Tokens that the gateway would refuse are not given."""
        (asked, client), call = await self._read(request), http_call(request)
        try:
            if asked.refresh_token:
                tokens = await client.refresh(asked.refresh_token)
            else:
                redirect_uri = self._redirect_uri(request)
                tokens = await client.redeem(asked.code, asked.verifier, redirect_uri, asked.iss)
            call.proof = await self._pipeline.guard.prove_token(f"Bearer {tokens.token}")
        except Unauthenticated as refusal:
            self._pipeline.refused(call, refusal, _EVENT)
            raise
        if not asked.refresh_token:
            call.caller = call.proof.caller
            self._pipeline.accepted(call, _EVENT)
        return tokens

    async def revoke(self, caller: Caller, request: Request) -> dict[str, str]:
        asked, client = await self._read(request)
        await client.revoke(asked.refresh_token)
        return {}

    async def _read(self, request: Request) -> tuple[_Asked, OAuthClient]:
        self._rates.take(("", http_call(request).peer))
        asked = await read_json(request, _Asked, _LARGEST)
        for option in self._issuers.options(request):
            if option.name == asked.issuer:
                client = await OAuthClient.discover(self._http, option)
                client.client_id = client.client_id or asked.client_id
                return asked, client
        raise NotFound(f"No issuer is named {asked.issuer[:100]!r}")

    def _redirect_uri(self, request: Request) -> str:
        return f"{self._issuers.url(request)}/console"
