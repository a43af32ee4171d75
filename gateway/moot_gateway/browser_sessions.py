"""Tells a page that the gateway serves which user its browser is signed in as.

The console keeps its token where only its own script can read it, so a browser that follows a link
brings none. Such a page sends the browser to the console, which signs the user in, has a cookie
set and sends the browser back:

    caller = await sessions.caller(request)
    if caller is None:
        return sessions.sign_in_first(request)

The cookie is no credential for any other route, and it says nothing of who made the browser send
the request. A page that changes anything needs a secret of its own too, such as OAuth's `state`.
"""

import secrets
import time
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from moot.protocol.codec import digest
from moot.protocol.errors import Forbidden
from moot.server.address import Addresses
from moot.store.database import Database
from moot.store.documents import Documents
from moot.trust.callers import Caller, Proof
from moot.trust.guard import Guard

_LIFETIME = 1800  # This leaves time to consent at another site and come back.


class BrowserSessions:
    """Keeps short sessions in the gateway's store, each under the hash of its cookie."""

    def __init__(self, guard: Guard, addresses: Addresses, database: Database) -> None:
        self._guard, self._addresses = guard, addresses
        self._sessions = Documents(database, "browser-sessions", Proof)

    async def caller(self, request: Request) -> Caller | None:
        """Return who the browser is signed in as. On an open gateway, that may be anonymous."""
        secret = request.cookies.get(self._cookie(request))
        found = await self._sessions.get(digest(secret)) if secret else None
        if found is None or found.value.expires <= time.time():
            return None
        is_shut_out = self._guard.closed and not found.value.caller.issuer
        return (
            None if is_shut_out or self._guard.keyring.revokes(found.value) else found.value.caller
        )

    def sign_in_first(self, request: Request) -> Response:
        """Return a redirect to the console, which sends the browser back once it is signed in."""
        here = request.scope["raw_path"].decode("latin-1").lstrip("/")
        if query := request.scope["query_string"].decode("latin-1"):
            here += f"?{query}"
        url = f"{self._addresses.seen_by(request).url}/console#continue={quote(here, safe='')}"
        return RedirectResponse(url, 303, {"cache-control": "no-store"})

    async def begin(self, proof: Proof, request: Request, response: Response) -> None:
        """Set the cookie for the caller who has shown `proof`."""
        if proof.caller.is_agent:
            raise Forbidden("An agent cannot sign a browser in")
        secret = secrets.token_urlsafe(32)
        kept = Proof(proof.caller, time.time() + _LIFETIME, proof.issued, proof.ids)
        await self._sessions.put(digest(secret), kept, ttl=_LIFETIME, user=proof.caller.user)
        self._set(request, response, secret, _LIFETIME)

    async def end(self, request: Request, response: Response) -> None:
        """End the browser's session, if it has one."""
        if secret := request.cookies.get(self._cookie(request)):
            await self._sessions.delete(digest(secret))
            self._set(request, response, "", 0)

    def _set(self, request: Request, response: Response, secret: str, lifetime: int) -> None:
        name = self._cookie(request)
        is_secure = name.startswith("__Host-")
        response.set_cookie(name, secret, lifetime, secure=is_secure, httponly=True, samesite="lax")

    def _cookie(self, request: Request) -> str:
        """Gateways on one host share its cookies. No sibling domain can set a `__Host-` one."""
        url = self._addresses.seen_by(request).url
        return f"{'__Host-' if url.startswith('https:') else ''}moot-{digest(url)[:8]}"
