"""Gets credentials for others' services. An entry says where a secret is, and never holds it."""

import asyncio
import base64
import os
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import httpx
import msgspec
from msgspec.structs import replace

from moot.client.blanking import ChunkBlanker, blank
from moot.client.credentials import Credentials, UrlOrigin, static
from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, shown
from moot.protocol import types as t
from moot.protocol.errors import MootError, Unauthenticated, Unreachable, UsageError
from moot.settings import read_text

# ${NAME}, ${env:NAME}, ${NAME:-default} or ${file:PATH}
REFERENCE = re.compile(r"\$\{(?:file:([^}]+)|(?:env:)?([A-Za-z_]\w*)(?::-([^}]*))?)\}")
SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie", re.IGNORECASE)

_REREAD = 10  # seconds; a mounted secret can be replaced under a running process
_AFTER_FAILURE = 1
_AFTER_REFUSAL = 5  # the least age at which a token that was refused is replaced
_SHORTEST_SECRET = 4
_SHORTEST_IN_RESULTS = 8
_REMEMBERED = 16  # A task may quote a secret that has since been replaced.
_TIMEOUT = 15
_LARGEST_ANSWER = 64 * 1024
_ERROR_CODE = re.compile(r"[a-z_]{1,40}")


def fill(text: str, where: str, secrets: set[str] | None = None) -> str:
    """`text` with each reference filled in. The values that were looked up go into `secrets`."""

    def lookup(found: re.Match[str]) -> str:
        path, name, default = found.groups()
        value = read_text(Path(path).expanduser()).strip() if path else os.environ.get(name)
        if not value and default is not None:
            return default
        if path and not value:
            raise UsageError(f"{where}: the file {path} is empty; put the value in it")
        if value is None:
            raise UsageError(f"{where}: the environment variable {name} is not set; set it")
        if secrets is not None:
            secrets.add(value.strip())
        return value

    return REFERENCE.sub(lookup, text)


def check_reference(name: str, value: str) -> None:
    """Raise ValueError if a secret is written out, in place of where to find it."""
    references = REFERENCE.findall(value)
    if value and (not references or any(default for _, _, default in references)):
        raise ValueError(
            f"{name[:40]} may not hold the secret itself; write ${{VARIABLE}} or ${{file:PATH}}"
        )


class SecretCredentials(ABC):
    """Credentials that know what a service must not be able to quote."""

    @abstractmethod
    async def __call__(self) -> Mapping[str, str]: ...

    @abstractmethod
    def secrets(self) -> set[str]:
        """Return what no part of a response may show."""

    @abstractmethod
    def hidden(self) -> set[str]:
        """Return what no error and no status message may show, which includes the secrets."""


class Outbound(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """An entry's `credentials` table. It is safe to store and to show."""

    token: str = ""
    headers: dict[str, str] = {}
    token_url: str = ""  # This and the rest are OAuth 2 client credentials (RFC 6749, 4.4).
    client_id: str = ""
    client_secret: str = ""
    scopes: tuple[str, ...] = ()
    audience: str = ""
    resource: str = ""

    def __post_init__(self) -> None:
        # msgspec reports a ValueError with the path of the table that it is about.
        needed = (self.token_url, self.client_id, self.client_secret)
        if any((*needed, self.scopes, self.audience, self.resource)) and not all(needed):
            raise ValueError("OAuth needs all of token_url, client_id and client_secret")
        in_headers = any(name.lower() == "authorization" for name in self.headers)
        if bool(self.token) + bool(self.token_url) + in_headers > 1:
            raise ValueError("give only one of token, token_url and an Authorization header")
        secret = {name: value for name, value in self.headers.items() if SECRET_NAME.search(name)}
        secret.update(token=self.token, client_secret=self.client_secret)
        for name, value in secret.items():
            check_reference(name, value)

    def provider(self, http: httpx.AsyncClient) -> SecretCredentials:
        """Raises UsageError at once if a secret is missing."""
        return _Provider(self, http)


class _Grant(msgspec.Struct):
    access_token: str = ""
    expires_in: float | None = None
    error: object = None


class _Provider(SecretCredentials):
    """Callers share one fetch. A token is renewed early, and kept while renewing fails."""

    def __init__(self, outbound: Outbound, http: httpx.AsyncClient) -> None:
        self._outbound, self._http = outbound, http
        self._lock = asyncio.Lock()
        self._headers: Mapping[str, str] = {}
        self._renew_at = self._expires = self._made = 0.0
        self._failure: Exception = Unreachable()
        self._in_body = False
        self._sent: deque[str] = deque(maxlen=_REMEMBERED)
        self._written()
        if outbound.token_url:
            self._client()

    async def __call__(self) -> Mapping[str, str]:
        now = time.monotonic()
        if now >= self._renew_at and not (self._lock.locked() and now < self._expires):
            async with self._lock:
                if time.monotonic() >= self._renew_at:
                    await self._renew()
        if time.monotonic() >= self._expires:
            raise self._failure.with_traceback(None)
        return self._headers

    def doubt(self) -> None:
        """An issuer can end a token early, as when it restarts."""
        self._renew_at = min(self._renew_at, self._made + _AFTER_REFUSAL)

    def hidden(self) -> set[str]:
        written = self._outbound.headers.items()
        plain = {value for _, value in written if not REFERENCE.search(value)}
        words = {value.rpartition(" ")[2] for value in self._headers.values() if value not in plain}
        return {word for word in words if len(word) >= _SHORTEST_SECRET} | self.secrets()

    def secrets(self) -> set[str]:
        return set(self._sent)

    async def _renew(self) -> None:
        began = time.monotonic()
        try:
            headers, renew, lasts = await self._written()(), float(_REREAD), float("inf")
            if self._outbound.token_url:
                token, lasts = await self._grant()
                headers = await static({**headers, "authorization": f"Bearer {token}"})()
                renew = max(lasts / 2, lasts - 60)
        except (UsageError, Unauthenticated, Unreachable) as error:
            self._failure = Unreachable(str(error)) if isinstance(error, UsageError) else error
            self._renew_at = time.monotonic() + _AFTER_FAILURE
        else:
            self._headers, self._renew_at, self._expires = headers, began + renew, began + lasts
            self._made = began
            named = {
                v.rpartition(" ")[2] for name, v in headers.items() if SECRET_NAME.search(name)
            }
            long = {word for word in named if len(word) >= _SHORTEST_IN_RESULTS}
            self._sent = deque([*(s for s in self._sent if s not in long), *long], _REMEMBERED)

    def _written(self) -> Credentials:
        headers = {name: _filled(value, name) for name, value in self._outbound.headers.items()}
        if self._outbound.token:
            headers["authorization"] = f"Bearer {_filled(self._outbound.token, 'token')}"
        return static(headers)

    def _client(self) -> tuple[httpx.URL, str, str]:
        outbound = self._outbound
        address = _filled(outbound.token_url, "token_url")
        try:
            url, origin = httpx.URL(address), UrlOrigin.of(address)
            safe = url.scheme == "https" or (url.scheme == "http" and origin.is_local)
        except (ValueError, httpx.InvalidURL):
            safe = False
        if not safe:
            raise UsageError("credentials: token_url must be an https address, or on loopback")
        secret = _filled(outbound.client_secret, "client_secret")
        return url, _filled(outbound.client_id, "client_id"), secret

    async def _grant(self) -> tuple[str, float]:
        url, client, secret = self._client()
        status, grant = await self._ask(url, client, secret, in_body=self._in_body)
        if status in (400, 401):  # Some issuers take the secret only in the body.
            status, grant = await self._ask(url, client, secret, in_body=not self._in_body)
            self._in_body ^= status == 200
        if status == 200 and grant.access_token:
            return grant.access_token, max(grant.expires_in or 300, 2)
        # Only the code is passed on: a description may quote what was sent.
        code = str(grant.error)
        why = code if _ERROR_CODE.fullmatch(code) and secret not in code else f"HTTP {status}"
        refusal = Unauthenticated if status in (400, 401, 403) else Unreachable
        raise refusal(f"{shown(url)} gave no token for these client credentials ({why})")

    async def _ask(
        self, url: httpx.URL, client: str, secret: str, *, in_body: bool
    ) -> tuple[int, _Grant]:
        outbound, headers = self._outbound, {"accept": "application/json"}
        form = {"grant_type": "client_credentials", "scope": " ".join(outbound.scopes)}
        form.update(audience=outbound.audience, resource=outbound.resource)
        if in_body:
            form.update(client_id=client, client_secret=secret)
        else:
            pair = f"{quote_plus(client)}:{quote_plus(secret)}".encode()
            headers["authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        data = {name: value for name, value in form.items() if value}
        request = self._http.build_request("POST", url, data=data, headers=headers)
        try:
            async with (
                asyncio.timeout(_TIMEOUT),
                aclosing(await self._http.send(request, stream=True)) as response,
            ):
                body = await read_body(response, _LARGEST_ANSWER) or b""
        except HTTP_ERRORS as error:
            raise Unreachable(f"no token: {failure(error, shown(url))}") from None
        try:
            return response.status_code, msgspec.json.decode(body, type=_Grant, strict=False)
        except (msgspec.DecodeError, RecursionError):
            return response.status_code, _Grant()


@contextmanager
def unquoted(credentials: Credentials | None) -> Iterator[None]:
    """Goes around each use of credentials, since an error may quote the key that was sent.

    Credentials that were refused are also fetched anew for the next request.
    """
    try:
        yield
    except MootError as error:
        if isinstance(credentials, SecretCredentials):
            error.args = (blank(str(error), credentials.hidden()),)
        if isinstance(credentials, _Provider) and isinstance(error, Unauthenticated):
            credentials.doubt()
        raise


def blanked(credentials: Credentials | None, value: Any, chunks: ChunkBlanker) -> Any:
    """Return a response in which nothing quotes the credential that was sent.

    A short secret, or a header that is not named like one, could be an ordinary word of a result.
    So it is blanked only in status messages, including those in a task's history.
    """
    if not isinstance(credentials, SecretCredentials):
        return value
    secrets = credentials.secrets()
    return blank(chunks(_in_statuses(value, credentials.hidden()), secrets), secrets)


def _in_statuses(value: Any, hidden: set[str]) -> Any:
    def clean(message: t.Message) -> t.Message:
        if message.role is t.Role.USER:
            return message
        parts = [replace(p, text=blank(p.text, hidden)) if p.text else p for p in message.parts]
        return replace(message, parts=parts)

    if isinstance(value, t.Event):
        task, update = _in_statuses(value.task, hidden), _in_statuses(value.status_update, hidden)
        return replace(value, task=task, status_update=update)
    if isinstance(value, t.Task):
        value = replace(value, history=[clean(each) for each in value.history])
    if isinstance(value, t.Task | t.StatusUpdate) and value.status.message:
        return replace(value, status=replace(value.status, message=clean(value.status.message)))
    return value


def _filled(text: str, key: str) -> str:
    if value := fill(text, "credentials").strip():
        return value
    raise UsageError(f"credentials: {key[:40]} is empty; check its variable or file")
