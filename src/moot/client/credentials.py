"""Holds credentials, and decides where they may be sent."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from moot.protocol.errors import UsageError

# Gives the headers to send, with lower-case names. It is asked anew for each request.
Credentials: TypeAlias = Callable[[], Awaitable[Mapping[str, str]]]
Token: TypeAlias = str | Callable[[], Awaitable[str]]  # A function is asked for each request.

_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[\t -~]*")
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def static(headers: Mapping[str, str]) -> Credentials:
    """The same headers every time."""
    fixed = {name.strip().lower(): value.strip() for name, value in headers.items()}
    for name, value in fixed.items():
        # A name that is not valid is often a whole header, secret and all, so it is not shown.
        if not _NAME.fullmatch(name):
            raise UsageError("a header's name may not be empty or hold a space or a colon")
        if not _VALUE.fullmatch(value):
            raise UsageError(f"the {name} header may hold only printable ASCII, on one line")

    async def give() -> Mapping[str, str]:
        return fixed

    return give


def bearer(token: Token, headers: Mapping[str, str] = {}) -> Credentials:
    """A bearer token, along with any further headers."""
    if isinstance(token, str):
        return static({**headers, "authorization": f"Bearer {token.strip()}"})
    static(headers)  # A mistake in them should show at once.

    async def give() -> Mapping[str, str]:
        return await bearer(await token(), headers)()

    return give


class UrlOrigin(NamedTuple):
    """Where a connection goes, and whether it is encrypted."""

    secure: bool
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "UrlOrigin":
        """Read a URL, or gRPC's bare `host:port`. Raises ValueError."""
        parts = urlsplit(url if "://" in url else f"//{url}")
        if not parts.hostname or parts.scheme not in ("", "http", "https", "grpc", "grpcs"):
            raise ValueError("it is not an HTTP or gRPC address")
        secure = parts.scheme.endswith("s") if parts.scheme else parts.port in (None, 443)
        return cls(secure, parts.hostname, parts.port or (443 if secure else 80))

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.host in LOOPBACK

    def covers(self, target: "UrlOrigin", *, grpc: bool = False) -> bool:
        """Whether credentials given for this origin may go to `target`.

        gRPC seldom shares a port with HTTP, so for it any port of the host will do. Moving from
        http to https on the standard ports is safe too; moving the other way never is.
        """
        same_host = self.host == target.host or (self.is_local and target.is_local)
        if not same_host or (self.secure and not target.secure):
            return False
        upgraded = target.secure and (self.port, target.port) == (80, 443)
        return grpc or upgraded or self.port == target.port

    def __str__(self) -> str:
        return self.address if self.secure else f"{self.address} (no TLS)"


def withheld(given_for: UrlOrigin, target: UrlOrigin) -> str:
    """What to add to a refusal that came because credentials were kept back."""
    return f"the credentials are for {given_for}, so they were not sent to {target}"
