"""Finds and fetches an agent's card. Reading and verifying it are left to the caller."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import httpx

from moot.client.credentials import Credentials, UrlOrigin, withheld
from moot.client.secrets import unquoted
from moot.client.transports.pool import HTTP_ERRORS, failure, read_body, refusal, shown
from moot.protocol.cards.fields import decode
from moot.protocol.cards.model import CARD_PATH, OLD_CARD_PATH
from moot.protocol.errors import (
    A2AError,
    BadCard,
    Forbidden,
    NotFound,
    TimedOut,
    Unauthenticated,
    UsageError,
)
from moot.settings import Limits

_MAX_REDIRECTS = 5


class Fetched(NamedTuple):
    document: dict[str, Any]
    url: str  # Where it was found, after any redirects.
    etag: str
    raw: bytes  # As served. Only this shows a repeated key, which a verifier must refuse.


async def fetch_card(
    http: httpx.AsyncClient,
    url: str,
    *,
    settings: Limits,
    credentials: Credentials | None = None,
    etag: str = "",
    check_redirect: Callable[[UrlOrigin], None] | None = None,
) -> Fetched | None:
    """The card at an agent's base URL, or at its own. None if it still has this `etag`.

    `check_redirect` may raise BadCard, and then nothing is sent to where a redirect points.
    Raises UsageError for a bad URL, BadCard for what is no card, and otherwise A2AError.
    """
    given = check_url(url)
    problems: list[NotFound | BadCard] = []
    try:
        async with asyncio.timeout(min(settings.idle_timeout, settings.total_timeout)):
            for place in _places(given):
                try:
                    return await _fetch(http, place, settings, credentials, etag, check_redirect)
                except (NotFound, BadCard) as problem:  # Some sites answer every path with a page.
                    problems.append(problem)
                except A2AError:
                    if not (problems and place == given):
                        raise
    except TimeoutError:
        raise TimedOut(f"{shown(given)} did not give its card in time") from None
    raise problems[0]


def check_url(url: str) -> httpx.URL:
    """An address that a person gave, or UsageError."""
    try:
        parsed = httpx.URL(url.strip())
        UrlOrigin.of(str(parsed))
    except (httpx.InvalidURL, ValueError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https"):
        raise UsageError("an address must be an http:// or https:// URL")
    if parsed.userinfo:
        raise UsageError("an address may not hold a password; give a token or a header")
    return parsed


def _places(given: httpx.URL) -> list[httpx.URL]:
    path, mark, query = given.raw_path.decode().partition("?")
    path = path.rstrip("/")
    if path.endswith(".json") and not path.endswith(CARD_PATH):
        return [given]
    base = path.removesuffix(CARD_PATH)
    places = [
        given.copy_with(raw_path=f"{base}{known}{mark}{query}".encode())
        for known in (CARD_PATH, OLD_CARD_PATH)
    ]
    # A card's own URL need not end in .json.
    return [*places, given] if base and base == path else places


async def _fetch(
    http: httpx.AsyncClient,
    url: httpx.URL,
    settings: Limits,
    credentials: Credentials | None,
    etag: str,
    check_redirect: Callable[[UrlOrigin], None] | None,
) -> Fetched | None:
    home = here = UrlOrigin.of(str(url))
    for _ in range(_MAX_REDIRECTS + 1):
        headers = {"accept": "application/json", **({"if-none-match": etag} if etag else {})}
        if credentials and home.covers(here):
            headers.update(await credentials())
        response, body = await _get(http, url, headers, settings.max_card)
        if response.status_code == 304 and etag:
            return None
        if response.is_success:
            return _read(body, url, response.headers.get("etag", ""), settings)
        if not response.has_redirect_location:
            break
        url, here = _redirected(url, response.headers["location"])
        if check_redirect:
            check_redirect(here)
    else:
        raise BadCard(f"the card at {shown(url)} redirects more than {_MAX_REDIRECTS} times")
    if response.status_code in (404, 410):
        raise NotFound(f"there is no agent card at {shown(url)}")
    error = refusal(response, body or b"", shown(url))
    if isinstance(error, Unauthenticated | Forbidden) and credentials and not home.covers(here):
        raise type(error)(f"{error} ({withheld(home, here)})")
    with unquoted(credentials):
        raise error


async def _get(
    http: httpx.AsyncClient, url: httpx.URL, headers: dict[str, str], limit: int
) -> tuple[httpx.Response, bytes | None]:
    try:
        request = http.build_request("GET", url, headers=headers)
        async with aclosing(await http.send(request, stream=True)) as response:
            return response, await read_body(response, limit)
    except HTTP_ERRORS as error:
        raise failure(error, shown(url)) from error


def _redirected(url: httpx.URL, location: str) -> tuple[httpx.URL, UrlOrigin]:
    try:
        target = check_url(str(url.join(location)))
    except (httpx.InvalidURL, ValueError, UsageError):
        raise BadCard(f"the card at {shown(url)} redirects to no usable address") from None
    if (url.scheme, target.scheme) == ("https", "http"):
        raise BadCard(f"the card at {shown(url)} redirects to an address without TLS")
    return target, UrlOrigin.of(str(target))


def _read(body: bytes | None, url: httpx.URL, etag: str, settings: Limits) -> Fetched:
    if body is None:
        raise BadCard(f"the card at {shown(url)} is over max_card ({settings.max_card} bytes)")
    try:
        document, _ = decode(body)
    except BadCard as error:
        raise BadCard(f"{shown(url)}: {error}") from None
    if not isinstance(document, dict):
        raise BadCard(f"{shown(url)} is not an agent card: it is not a JSON object")
    # One that cannot go back in a header is no use.
    return Fetched(document, str(url), etag if etag.isascii() and etag.isprintable() else "", body)
