"""Speaks OAuth through the MCP SDK's client. Importing this takes about a second.

The SDK does discovery, registration, PKCE and refreshing. Before it spends a refresh token it takes
a lock in the store, so concurrent tasks and replicas refresh once.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import httpx2
from mcp.client import oauth as sdk

from moot.client.transports.pool import configured_tls
from moot.client.user_oauth import UserOAuth
from moot.mesh.grants import Rejection
from moot.protocol.errors import Forbidden, Unavailable
from moot.settings import Settings
from moot.store.database import Database
from moot_gateway.grants.encrypted import EncryptedDocuments, Keys
from moot_gateway.grants.models import CALLBACK_PATH, ConsentFailed, Target

_TIMEOUT = 15  # A silent issuer must be given up before a caller gives the gateway up.
_LONGEST_PAUSE = 60
_OUTAGES = ("network_error", "timeout", "server_unavailable")
_FOR_PROGRAMMERS = re.compile(r"\. [^.]*ServerSettings.*", re.DOTALL)
_ADVICE = {
    "resource_mismatch": "set `resource` in its `oauth` table",
    "issuer_not_listed": "set `issuer` in its `oauth` table",
    "metadata_not_found": "check its url, or set `issuer` in its `oauth` table",
    "insecure_server_url": "it must be reached over https",
}

# The libraries log each step and each request's URL, which may hold a key.
for _name in ("httpx2", "mcp.client.oauth"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class TokenStatus(NamedTuple):
    scopes: tuple[str, ...]
    expired: bool


class _Store:
    """Implements the SDK's `OAuthStore`."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self.tokens = EncryptedDocuments(database, "grant-tokens", str, keys)
        self.flows = EncryptedDocuments(database, "grant-flows", str, keys)  # These expire.

    async def get(self, key: sdk.StoreKey, /) -> str | None:
        return await self._space(key).get(str(key))

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await self._space(key).swap(str(key), expected, value, ttl)

    def _space(self, key: sdk.StoreKey) -> EncryptedDocuments[str]:
        return self.tokens if key.kind == "tokens" else self.flows


class OAuthClient:
    """Each method raises Unavailable for an outage, and ConsentFailed for any other failure."""

    def __init__(self, database: Database, keys: Keys, settings: Settings) -> None:
        self._store, self._tls = _Store(database, keys), configured_tls(settings)

    async def token(self, target: Target, rejection: Rejection | None) -> str:
        """Return the access token, refreshed if need be, or nothing if the user must consent."""
        with _explained():
            get = partial(
                self._auth(target).get_access_token,
                rejected_token=rejection.token if rejection else None,
                challenge=_challenge(target, rejection.challenge if rejection else {}),
            )
            try:
                return await _after_pause(get)
            except sdk.AuthorizationRequiredError:
                return ""

    async def start(
        self, target: Target, challenge: dict[str, str], gateway: str, session: str
    ) -> str:
        """Return the issuer's page for a browser's `session`. It leads back to `gateway`."""
        back = f"{gateway}{CALLBACK_PATH}/{{issuer_hash}}"
        with _explained():
            request = await self._auth(target).start_authorization(
                _challenge(target, challenge), session_id=session, redirect_uri=back
            )
        return request.url

    async def finish(self, target: Target, callback: str, session: str) -> None:
        """Exchange the code in the URL that the issuer sent the browser to, and store the tokens.

        Raises:
            Forbidden: It is not the user and the session that started. Nothing has changed.
        """
        with _explained():
            await self._auth(target).finish_authorization(callback, session_id=session)

    async def status(self, target: Target) -> TokenStatus:
        with _explained():
            status = await self._auth(target).status()
        return TokenStatus(status.scopes, status.state != "authorized")

    async def revoke(self, target: Target) -> bool:
        """Delete the tokens, and return whether the issuer has revoked them too."""
        with _explained():
            return await self._auth(target).delete_tokens()

    async def erase(self, user: str) -> None:
        """Delete whatever is left of a user, such as flows that were never finished."""
        prefix = sdk.StoreKey.user_prefix(user)
        async for key, _ in self._store.tokens.scan(prefix):
            await self._store.tokens.delete(key)
        async for key, flow in self._store.flows.scan():
            if flow is None or sdk.StoredTokens.model_validate_json(flow).context.user_id == user:
                await self._store.flows.delete(key)

    async def encrypt_again(self) -> None:
        await self._store.tokens.encrypt_again()

    def _auth(self, target: Target) -> sdk.UserAuth:
        app = sdk.OAuthApp(
            "Moot",
            store=self._store,
            server_settings={target.server: _settings(target.oauth)},
            http_client_factory=lambda: httpx2.AsyncClient(verify=self._tls or True),
        )
        return app.auth(target.server, user_id=target.user, account=target.agent)


async def _after_pause(get: Callable[[], Awaitable[str]]) -> str:
    """After a failed refresh the SDK repeats its error for a while, even if the issuer is back."""
    try:
        return await get()
    except sdk.OAuthUnavailableError as error:
        if error.retry_after is None or error.retry_after > _LONGEST_PAUSE:
            raise
        await asyncio.sleep(error.retry_after + 0.1)
    return await get()


def _settings(oauth: UserOAuth) -> sdk.ServerSettings:
    client = endpoints = None
    if oauth.token_url:
        endpoints = sdk.AuthorizationServerMetadata(
            issuer=oauth.issuer,
            authorization_endpoint=oauth.authorization_url,
            token_endpoint=oauth.token_url,
            code_challenge_methods_supported=("S256",),
        )
    if oauth.client_id:
        client = sdk.RegisteredClient(
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret or None,
            metadata=endpoints,
        )
    removed: dict[str, str | None] = {"resource": None} if oauth.resource is False else {}
    return sdk.ServerSettings(
        client=client,
        issuer=oauth.issuer or None,
        resource=oauth.resource if isinstance(oauth.resource, str) else None,
        scopes=oauth.scopes,
        authorization_params={**oauth.params, **removed},
        token_params=removed,
        token_timeout=_TIMEOUT,
    )


def _challenge(target: Target, params: dict[str, str]) -> sdk.Challenge | None:
    return sdk.Challenge(server_url=target.server, params=params) if params else None


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK's messages quote nothing secret, but advise on its own arguments."""
    try:
        yield
    except sdk.PreRegistrationRequiredError as error:
        raise ConsentFailed(
            f"{error.issuer} registers no clients by itself. Register one with the redirect URI "
            f"{error.redirect_uri}, and give its `issuer` and `client_id` in the `oauth` table"
        ) from None
    except sdk.OAuthError as error:
        # An outage while a code is exchanged has another class, since that code is lost.
        if isinstance(error, sdk.OAuthUnavailableError) or error.reason in _OUTAGES:
            raise Unavailable(f"The user's grant is not available just now: {error}") from None
        if error.reason in ("wrong_user", "wrong_session", "wrong_server", "unknown_state"):
            raise Forbidden("This consent was begun by someone else, or elsewhere") from None
        reason, advice = _FOR_PROGRAMMERS.sub("", str(error)), _ADVICE.get(error.reason)
        text = f"{reason}; {advice}" if advice else reason
        raise ConsentFailed(text, is_refusal=error.reason == "access_denied") from None
    except ValueError as error:  # The SDK has refused the entry's settings.
        raise ConsentFailed(f"its `oauth` table is not valid: {error}") from None
