"""Finding a card, and where credentials go."""

import gzip
import json

import pytest

from moot.client.cards import fetch_card
from moot.client.client import Client
from moot.client.credentials import UrlOrigin, bearer
from moot.protocol import errors
from moot.protocol.cards.model import CARD_PATH, OLD_CARD_PATH
from moot.settings import Settings
from tests.support.scripted import card, respond, result, scripted, silence, snapshot

CARD = card("https://agent.example/rpc")


def only_at(path, otherwise=404):
    async def step(peer):
        await (respond(CARD) if peer.path == path else respond(b"<p>", otherwise))(peer)

    return step


@pytest.mark.parametrize("otherwise", [404, 200])
@pytest.mark.parametrize(
    ("given", "served"),
    [
        ("", CARD_PATH),
        ("", OLD_CARD_PATH),
        (CARD_PATH, OLD_CARD_PATH),
        ("/agents/a/?k=1", f"/agents/a{CARD_PATH}?k=1"),
        ("/cards/a.json", "/cards/a.json"),
        ("/v1/card", "/v1/card"),
    ],
)
async def test_the_card_is_found(http, given, served, otherwise):
    async with scripted(only_at(served, otherwise)) as site:
        fetched = await fetch_card(http, site.url + given, settings=Settings())
    assert (fetched.document, fetched.url) == (CARD, site.url + served)


async def test_an_unchanged_card_is_not_fetched_again(http):
    async with scripted(respond(CARD, etag='"1"'), respond(status=304)) as site:
        etag = (await fetch_card(http, site.url, settings=Settings())).etag
        assert await fetch_card(http, site.url, settings=Settings(), etag=etag) is None
    assert site.requests[1].headers["if-none-match"] == '"1"'


BIG = json.dumps(CARD | {"description": "x" * 5000}).encode()


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        (only_at(CARD_PATH), errors.NotFound, f"no agent card at .*/a{CARD_PATH}"),
        (respond(b"<html>"), errors.BadCard, "not JSON"),
        (respond(BIG), errors.BadCard, "max_card"),
        (respond(gzip.compress(BIG), content_encoding="gzip"), errors.BadCard, "max_card"),
        (respond(status=302, location="/again"), errors.BadCard, "more than 5 times"),
        (respond(status=302, location="file:///card.json"), errors.BadCard, "no usable address"),
    ],
)
async def test_what_is_wrong_is_said(http, step, kind, words):
    async with scripted(step) as site:
        with pytest.raises(kind, match=words):
            await fetch_card(http, f"{site.url}/a", settings=Settings(max_card=2000))


async def test_the_timeout_covers_discovery():
    async with scripted(silence) as site, Client(site.url, timeout=0.1) as client:
        with pytest.raises(errors.TimedOut):
            await client.card()


async def test_credentials_apply_to_discovery_and_to_calls():
    async def guarded(peer):
        if (peer.headers.get("authorization"), peer.headers.get("x-key")) != ("Bearer t", "k"):
            await respond(status=401)(peer)
        elif peer.verb == "GET":
            await respond(card(site.url.replace("127.0.0.1", "localhost")))(peer)
        else:
            await result(snapshot("COMPLETED", "in"))(peer)

    async with scripted(guarded) as site:
        async with Client(site.url, token="t", headers={"X-Key": "k"}) as client:
            assert (await client.send("hi", skill="play")).text == "in"
        assert site.requests[-1].body["params"]["message"]["metadata"] == {"skill": "play"}
        async with Client(site.url) as client:
            with pytest.raises(errors.Unauthenticated):
                await client.card()


async def test_a_redirect_to_another_origin_carries_no_credentials(http):
    async with scripted(respond(CARD), respond(status=401)) as other:
        moves = (respond(status=301, location="/x"), respond(status=302, location=other.url))
        async with scripted(*moves) as site:
            options = {"settings": Settings(), "credentials": bearer("t")}
            assert (await fetch_card(http, site.url, **options)).document == CARD
            with pytest.raises(errors.Unauthenticated, match="were not sent to"):
                await fetch_card(http, site.url, **options)
    assert all("authorization" in request.headers for request in site.requests)
    assert not any("authorization" in request.headers for request in other.requests)


async def test_a_card_cannot_send_credentials_elsewhere():
    async with (
        scripted(respond(status=401)) as other,
        scripted(respond(card(other.url))) as site,
        Client(site.url, token="secret") as client,
    ):
        for attempt in (client.send("hi"), anext(client.stream("hi"))):
            with pytest.raises(errors.Unauthenticated, match=r"credentials are for .* not sent to"):
                await attempt
    assert not any("authorization" in request.headers for request in other.requests)


@pytest.mark.parametrize(
    ("given", "target", "over_http", "over_grpc"),
    [
        ("https://a.example", "https://A.example:443/rpc", True, True),
        ("http://a.example", "https://a.example", True, True),
        ("https://a.example", "grpcs://a.example:50051", False, True),
        ("https://a.example", "a.example:443", True, True),
        ("http://localhost:1", "127.0.0.1:2", False, True),
        ("http://localhost:1", "http://[::1]:1", True, True),
        ("https://a.example", "a.example:50051", False, False),
        ("https://a.example", "http://a.example:443", False, False),
        ("https://a.example", "https://b.a.example", False, False),
        ("https://a.example", "https://a.example@b.example", False, False),
    ],
)
def test_where_credentials_may_go(given, target, over_http, over_grpc):
    given, target = UrlOrigin.of(given), UrlOrigin.of(target)
    assert (given.covers(target), given.covers(target, grpc=True)) == (over_http, over_grpc)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "localhost:8711"},
        {"url": "http://localhost:port"},
        {"url": "http://user:secret@localhost"},
        {"token": "a\nsecret"},
        {"headers": {"authorization: secret": ""}},
        {"binding": "soap"},
        {"version": "2"},
        {"keys": "jwks.json"},
        {"timeout": 0},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(errors.UsageError) as raised:
        Client(**{"url": "http://localhost", **options})
    assert "secret" not in str(raised.value)
