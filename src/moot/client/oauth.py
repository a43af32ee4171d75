"""Signs a user in at an outside issuer as a public OAuth client, for the console and the command.

It uses the authorization code with PKCE (RFC 7636) or the device flow (RFC 8628), and registers
itself (RFC 7591) where the operator has named no client.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import httpx
import msgspec
from jwt.utils import base64url_encode
from msgspec import Struct

from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, shown
from moot.protocol.errors import Unauthenticated, Unavailable
from moot.settings import MIB
from moot.trust.oidc import discovery_url, is_safe

T = TypeVar("T")
ISSUERS_PATH = "/auth/issuers"
DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_OFFLINE = "offline_access"
_TIMEOUT = 15


class SignInOption(Struct, rename="camel"):
    """What a gateway tells anyone about signing in with one of its issuers."""

    name: str
    issuer: str
    scopes: list[str]
    resource: str  # what the token is asked for (RFC 8707)
    client_id: str = ""
    id_tokens: bool = False  # The gateway takes the ID token, and not the access token.


class Tokens(Struct, rename="camel"):
    """The token that the gateway takes, and what renews it."""

    token: str
    refresh_token: str
    expires_in: float


class Authorization(Struct):
    """Where to send the browser, and the two secrets to keep until it is back."""

    url: str
    state: str
    verifier: str


class DeviceCode(Struct):
    """What the user is to open and enter on another device."""

    device_code: str
    user_code: str
    verification_uri: str
    expires_in: float
    verification_uri_complete: str = ""
    interval: float = 5


class IssuerRefused(Unauthenticated):
    """The issuer answered with an OAuth error, whose name is `oauth_error`."""

    def __init__(self, oauth_error: str, description: str = "") -> None:
        detail = f" ({description[:300]})" if description else ""
        super().__init__(f"The issuer refused: {oauth_error[:100]}{detail}")
        self.oauth_error = oauth_error


class _Metadata(Struct):
    issuer: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""
    registration_endpoint: str = ""
    device_authorization_endpoint: str = ""
    revocation_endpoint: str = ""
    scopes_supported: list[str] = []
    authorization_response_iss_parameter_supported: bool = False


class _Registered(Struct):
    client_id: str


class _Granted(Struct):
    access_token: str
    id_token: str = ""
    refresh_token: str = ""
    expires_in: float = 300


class _Failure(Struct):
    error: str
    error_description: str = ""


class OAuthClient:
    """Talks to one issuer. Its methods raise IssuerRefused, or Retryable if it does not answer."""

    def __init__(self, http: httpx.AsyncClient, option: SignInOption, metadata: _Metadata) -> None:
        self._http, self._option, self._metadata = http, option, metadata
        self.client_id = option.client_id
        self.has_device_flow = bool(metadata.device_authorization_endpoint)
        self._resource = {} if option.id_tokens else {"resource": option.resource}
        wanted = [*option.scopes, *(["openid"] if option.id_tokens else [])]
        wanted += [_OFFLINE] if _OFFLINE in metadata.scopes_supported else []
        self._scopes = list(dict.fromkeys(wanted))

    @classmethod
    async def discover(cls, http: httpx.AsyncClient, option: SignInOption) -> "OAuthClient":
        """Read the issuer's discovery document."""
        metadata = await _request(http, "GET", discovery_url(option.issuer), _Metadata)
        if metadata.issuer != option.issuer:
            raise Unavailable(f"{option.issuer} calls itself {metadata.issuer[:200]!r}")
        return cls(http, option, metadata)

    async def register(
        self, redirect_uri: str, *, is_native: bool, grants: Sequence[str] = ()
    ) -> None:
        """Get a `client_id` from the issuer."""
        if not (url := self._metadata.registration_endpoint):
            raise Unauthenticated(
                f"{self._option.issuer} does not register clients by itself; register Moot there, "
                f"and set client_id in [auth.oidc.{self._option.name}]"
            )
        client = {
            "client_name": "Moot command line" if is_native else "Moot console",
            "application_type": "native" if is_native else "web",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token", *grants],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        }
        registered = await _request(self._http, "POST", url, _Registered, json=client)
        self.client_id = registered.client_id

    def authorize(self, redirect_uri: str) -> Authorization:
        """Begin the authorization code flow."""
        state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": redirect_uri,
            "scope": " ".join(self._scopes),
            "state": state,
            "code_challenge": base64url_encode(hashlib.sha256(verifier.encode()).digest()).decode(),
            "code_challenge_method": "S256",
            **self._resource,
            # OpenID Connect Core, section 11, ignores `offline_access` without this.
            **({"prompt": "consent"} if _OFFLINE in self._scopes else {}),
        }
        url = _checked(self._metadata.authorization_endpoint).copy_merge_params(query)
        return Authorization(str(url), state, verifier)

    async def redeem(self, code: str, verifier: str, redirect_uri: str, iss: str) -> Tokens:
        """Trade a code for tokens. `iss` is the one that came with it, if any did (RFC 9207)."""
        is_promised = self._metadata.authorization_response_iss_parameter_supported
        if (iss or is_promised) and iss != self._option.issuer:
            raise Unauthenticated("The answer came from another issuer than the one that was asked")
        return await self._grant(
            "authorization_code", code=code, code_verifier=verifier, redirect_uri=redirect_uri
        )

    async def authorize_device(self, show: Callable[[DeviceCode], None]) -> Tokens:
        """Run the device flow, and return once the user has approved it elsewhere."""
        url, scope = self._metadata.device_authorization_endpoint, " ".join(self._scopes)
        device = await self._post(url, DeviceCode, scope=scope, **self._resource)
        show(device)
        interval, give_up = max(device.interval, 1), time.monotonic() + device.expires_in
        while time.monotonic() < give_up:
            await asyncio.sleep(interval)
            try:
                return await self._grant(DEVICE_GRANT, device_code=device.device_code)
            except IssuerRefused as refusal:
                if refusal.oauth_error not in ("authorization_pending", "slow_down"):
                    raise
                interval += 5 * (refusal.oauth_error == "slow_down")
            except Unavailable:
                if time.monotonic() >= give_up:
                    raise
        raise Unauthenticated("The code expired before anyone approved it")

    async def refresh(self, refresh_token: str) -> Tokens:
        """Renew the tokens. The refresh token that was given may not work again."""
        tokens = await self._grant("refresh_token", refresh_token=refresh_token)
        tokens.refresh_token = tokens.refresh_token or refresh_token
        return tokens

    async def revoke(self, refresh_token: str) -> None:
        """End a refresh token, if the issuer has a way to (RFC 7009)."""
        if url := self._metadata.revocation_endpoint:
            await self._post(url, bytes, token=refresh_token, token_type_hint="refresh_token")

    async def _grant(self, grant_type: str, **form: str) -> Tokens:
        url = self._metadata.token_endpoint
        got = await self._post(url, _Granted, grant_type=grant_type, **form, **self._resource)
        token = got.id_token if self._option.id_tokens else got.access_token
        return Tokens(token, got.refresh_token, got.expires_in)

    async def _post(self, url: str, kind: type[T], **form: str) -> T:
        data = {"client_id": self.client_id, **form}
        return await _request(self._http, "POST", url, kind, data=data)


def _checked(url: str) -> httpx.URL:
    try:
        if is_safe(url):
            return httpx.URL(url)
    except httpx.InvalidURL:
        pass
    raise Unavailable(f"An issuer's address must be https, or on loopback, and not {url[:200]!r}")


async def _request(http: httpx.AsyncClient, verb: str, url: str, kind: type[T], **body: Any) -> T:
    where, headers = shown(_checked(url)), {"accept": "application/json"}
    try:
        async with (
            asyncio.timeout(_TIMEOUT),
            http.stream(verb, url, headers=headers, **body) as response,
        ):
            raw = await read_body(response, MIB) or b""
    except (*HTTP_ERRORS, TimeoutError) as error:
        raise Unavailable(str(failure(error, where))) from None
    try:
        if response.is_success:
            return (
                raw if isinstance(raw, kind) else msgspec.json.decode(raw, type=kind, strict=False)
            )
        if response.status_code in (400, 401, 403):
            said = msgspec.json.decode(raw, type=_Failure)
            raise IssuerRefused(said.error, said.error_description)
    except (msgspec.DecodeError, RecursionError):
        pass
    raise Unavailable(f"{where} did not answer as an issuer does (HTTP {response.status_code})")
