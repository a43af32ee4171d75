"""Keeps the tokens of `moot login`, in one file for each gateway, and renews them.

They are in the user's own configuration folder, since agents may read the state folder.
"""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import msgspec
import typer
from msgspec import Struct

from moot.client.cards import check_url
from moot.client.oauth import IssuerRefused, OAuthClient, SignInOption, Tokens
from moot.client.transports.pool import open_http
from moot.protocol.codec import digest, dumps
from moot.protocol.errors import Retryable, Unauthenticated, Unavailable, UsageError
from moot.settings import load
from moot.trust.keys import write_private

_EARLY = 60


class _Saved(Struct):
    gateway: str
    option: SignInOption
    token: str
    refresh_token: str
    renew_at: float
    expires_at: float


class Login:
    """The login at one gateway, which may not exist yet."""

    def __init__(self, gateway: str) -> None:
        self.gateway = str(check_url(gateway)).rstrip("/")
        self.path = Path(typer.get_app_dir("moot")) / "logins" / f"{digest(self.gateway)}.json"

    @classmethod
    def at(cls, url: str) -> "Login | None":
        """Return the login for a URL that is a gateway's own, or that of an agent behind it."""
        base, _, agent = url.rstrip("/").rpartition("/agents/")
        candidates = [url, *([base] if base and "/" not in agent else [])]
        return next((each for each in map(cls, candidates) if each.path.exists()), None)

    def save(self, option: SignInOption, tokens: Tokens) -> None:
        """Write the tokens to a file that only the user can read."""
        now, life = time.time(), tokens.expires_in
        times = now + max(life - _EARLY, life / 2), now + life
        saved = _Saved(self.gateway, option, tokens.token, tokens.refresh_token, *times)
        write_private(self.path, dumps(saved))

    async def token(self) -> str:
        """Return the token, renewed if it is about to expire."""
        if time.time() < (saved := self._read()).renew_at:
            return saved.token
        async with self._locked(), open_http(load()) as http:
            saved = self._read()  # Another command may have renewed it meanwhile.
            try:
                if saved.refresh_token and time.time() >= saved.renew_at:
                    return await self._renew(http, saved)
            except IssuerRefused as refusal:
                raise self._ended(f"has ended. {refusal}") from None
            except Retryable as error:
                if time.time() >= saved.expires_at:
                    raise Unavailable(f"your login cannot be renewed just now: {error}") from None
        if time.time() >= saved.expires_at:
            raise self._ended("has expired")
        return saved.token

    async def end(self) -> None:
        """Remove the file, and then have the issuer revoke the refresh token."""
        async with self._locked():
            try:
                saved = self._read()
            finally:
                self.path.unlink(missing_ok=True)
        if saved.refresh_token:
            async with open_http(load()) as http:
                await (await OAuthClient.discover(http, saved.option)).revoke(saved.refresh_token)

    async def _renew(self, http: httpx.AsyncClient, saved: _Saved) -> str:
        client = await OAuthClient.discover(http, saved.option)
        tokens = await client.refresh(saved.refresh_token)
        self.save(saved.option, tokens)
        return tokens.token

    def _read(self) -> _Saved:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=_Saved)
        except (OSError, msgspec.DecodeError):
            raise UsageError(f"cannot read the login in {self.path}; run `moot login`") from None

    def _ended(self, how: str) -> Unauthenticated:
        return Unauthenticated(f"Your login {how}; run `moot login --gateway {self.gateway}`")

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """An issuer may end the whole grant if two commands use one refresh token."""
        with self.path.with_suffix(".lock").open("w") as lock:
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
            yield
