"""Sends an MCP server's credentials, which are the agent's own or those of one user."""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping

import httpx2
from mcp.client.oauth import Challenge
from mcp.shared._per_request_error import PerRequestError

from moot.client.credentials import Credentials
from moot.client.secrets import SECRET_NAME
from moot.protocol.codec import loads
from moot.tools.types import TokenRefused

_RENEWAL_GAP = 5.0  # seconds between renewals while the server accepts none of them
_REMEMBERED_TOKENS = 16


class RenewingAuth(httpx2.Auth):
    """A request that gets HTTP 401 has not been acted on, so it is repeated with a new token."""

    def __init__(self, url: str, provide: Callable[[], Credentials]) -> None:
        self.tokens: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)  # No message may show these.
        self._url, self._provide = httpx2.URL(url), provide
        self._credentials = provide()
        self._renew_from = 0.0

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if (request.url.scheme, request.url.netloc) != (self._url.scheme, self._url.netloc):
            yield request
            return
        used = self._credentials
        request.headers.update(sent := await self._headers())
        response = yield request
        if response.status_code == 401:
            # Requests that were refused together share one renewal.
            if used is self._credentials and time.monotonic() >= self._renew_from:
                self._renew_from = time.monotonic() + _RENEWAL_GAP
                self._credentials = self._provide()
            used = self._credentials
            if (renewed := await self._headers()) != sent:
                request.headers.update(renewed)
                response = yield request
        if response.is_success and used is self._credentials:
            self._renew_from = 0.0

    async def _headers(self) -> Mapping[str, str]:
        headers = await self._credentials()
        for name, value in headers.items():
            if SECRET_NAME.search(name) and (token := value.rpartition(" ")[2]) not in self.tokens:
                self.tokens.append(token)
        return headers


class _Refused(TokenRefused, PerRequestError):
    """The library fails only the one request for this, and keeps the session."""


class UserAuth(httpx2.Auth):
    """Sends one user's token beside the entry's own headers. A refusal raises TokenRefused."""

    def __init__(self, url: str, credentials: Credentials) -> None:
        self.tokens: deque[str] = deque(maxlen=_REMEMBERED_TOKENS)  # Nothing may show these.
        self._url, self._credentials = httpx2.URL(url), credentials
        self._token = ""

    def use(self, token: str) -> None:
        self._token = token
        if token and token not in self.tokens:
            self.tokens.append(token)

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if (request.url.scheme, request.url.netloc) != (self._url.scheme, self._url.netloc):
            yield request
            return
        request.headers.update(await self._credentials())
        if token := self._token:
            request.headers["authorization"] = f"Bearer {token}"
        response = yield request
        challenge = Challenge.from_response(response, str(self._url))
        if challenge and not _continues_a_call(request):
            raise _Refused(token, challenge.params)


def _continues_a_call(request: httpx2.Request) -> bool:
    """If an answer or a resumed stream is refused, its call has begun and may not be repeated."""
    is_answer = request.method == "POST" and "method" not in loads(request.content)
    return is_answer or "last-event-id" in request.headers
