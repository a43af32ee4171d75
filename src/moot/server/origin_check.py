"""Keeps web pages from driving an open service.

A page on another site gives itself away by its Origin. One whose own name has been pointed at
127.0.0.1 (DNS rebinding) counts as the same origin, and gives itself away by its Host.
"""

from functools import lru_cache
from urllib.parse import urlsplit

from starlette.types import Scope

from moot.protocol.errors import Forbidden
from moot.server.address import is_loopback, is_wildcard
from moot.settings import Settings


class OriginCheck:
    """Refuses a request whose Origin or Host is not the service's own."""

    def __init__(self, settings: Settings) -> None:
        public = urlsplit(settings.public_url.lower())
        self._public = public.hostname
        self._origins = {f"{public.scheme}://{public.netloc}", *settings.cors_origins}
        # Behind a proxy, the names that it answers to are known only from the public URL.
        is_unknown = settings.trusted_proxies and not self._public
        self._checks_host = is_loopback(settings.host) and not is_unknown
        self._judge = lru_cache(256)(self._reason)

    def refusal(self, scope: Scope) -> Forbidden | None:
        headers = dict(scope["headers"])
        reason = self._judge(headers.get(b"host", b"")[:300], headers.get(b"origin", b"")[:320])
        return Forbidden(reason) if reason else None

    def _reason(self, raw_host: bytes, raw_origin: bytes) -> str:
        host, origin = raw_host.decode("latin-1").lower(), raw_origin.decode("latin-1").lower()
        if self._checks_host and host and not self._is_own(host):
            return "This open service does not answer to that Host; set --public-url or --auth"
        is_allowed = origin in self._origins or "*" in self._origins
        if origin and not is_allowed and origin not in (f"http://{host}", f"https://{host}"):
            return "This open service does not answer pages from that Origin; see --cors-origin"
        return ""

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        is_local = is_loopback(name) or is_wildcard(name) or name.endswith(".localhost")
        return is_local or name == self._public
