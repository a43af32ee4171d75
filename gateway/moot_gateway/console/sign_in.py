"""Signs a browser in to the console with a one-time link.

The gateway makes no token here. An operator leaves the one that it came with, and the first browser
to bring the link's code takes it away. So a link grants no more than that token, for no longer.
The store holds the token sealed under the code, and the code itself nowhere.
"""

import hmac
import secrets
from base64 import urlsafe_b64encode

from cryptography.fernet import Fernet
from msgspec import Struct
from starlette.requests import Request

from moot.protocol.errors import Forbidden, Unauthenticated
from moot.server.address import Addresses
from moot.server.bindings.http import http_call
from moot.server.endpoints import read_json
from moot.server.pipeline import RequestPipeline
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.callers import Caller

LINK_LIFETIME = 3600
_EVENT = "console-sign-in"


class Code(Struct):
    """The code in a one-time link."""

    code: str


class Me(Struct):
    """What the console needs to know about its caller."""

    name: str
    operator: bool
    everyone: bool  # whether it sees other callers' tasks
    closed: bool  # whether the gateway asks for credentials


class SignIn:
    """Makes and redeems one-time links."""

    def __init__(self, pipeline: RequestPipeline, addresses: Addresses, database: Database) -> None:
        self._pipeline, self._addresses = pipeline, addresses
        self._guard = pipeline.guard
        self._links = Documents(database, "console-links", bytes)

    async def me(self, caller: Caller, request: Request) -> Me:
        guard = self._guard
        return Me(
            str(caller), guard.is_operator(caller), guard.is_named_operator(caller), guard.closed
        )

    async def make_link(self, caller: Caller, request: Request) -> dict[str, str]:
        url = f"{self._addresses.seen_by(request).url}/console"
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not self._guard.is_named_operator(caller) or scheme.lower() != "bearer":
            if not self._guard.closed:
                return {"url": url}
            raise Forbidden(f"A link takes an operator's token; open {url} and paste yours")
        code = secrets.token_urlsafe(18)
        key, seal = _derive(code)
        await self._links.put(
            key, seal.encrypt(token.strip().encode()), ttl=LINK_LIFETIME, user=caller.user
        )
        if audit := self._pipeline.audit:
            await audit.change(caller, "console-link")
        return {"url": f"{url}#code={code}"}

    async def redeem(self, caller: Caller, request: Request) -> dict[str, str]:
        code, call = (await read_json(request, Code, 1024)).code, http_call(request)
        try:
            token = await self._take(code)
            call.proof = await self._guard.prove_token(f"Bearer {token}")
        except Unauthenticated as refusal:
            self._pipeline.refused(call, refusal, _EVENT)
            raise
        call.caller = call.proof.caller
        self._pipeline.accepted(call, _EVENT)
        return {"token": token}

    async def _take(self, code: str) -> str:
        key, seal = _derive(code)
        # Reading first keeps guesses from costing a commit each.
        link = await self._links.get(key)
        if link is None or not await self._links.delete(key, version=link.version):
            raise Unauthenticated("This link has been used, or has expired")
        return seal.decrypt(link.value).decode()


def _derive(code: str) -> tuple[str, Fernet]:
    """The key that a link is stored under, and its seal. Neither gives the other."""
    key, seal = (hmac.digest(code.encode(), purpose, "sha256") for purpose in (b"key", b"seal"))
    return key.hex(), Fernet(urlsafe_b64encode(seal))
