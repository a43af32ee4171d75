"""Sends an MCP server's credentials, and fetches them anew when the server refuses them."""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Mapping

import httpx2

from moot.client.credentials import Credentials
from moot.client.secrets import SECRET_NAME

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
