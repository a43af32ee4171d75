"""a2a-sdk 0.3, @a2a-js/sdk and Google ADK, as clients and as servers."""

import json

import httpx
import pytest

from moot import Client, TaskState
from moot.protocol.cards.model import CARD_PATH, HTTP_CARD_PATH
from moot.protocol.errors import BadCard
from moot.trust.keys import write_private
from moot.trust.signing import verify_card
from tests.support.peers import Peer

pytestmark = [pytest.mark.interop, pytest.mark.timeout(1200)]  # The first test of each installs.

TRANSPORTS = ["JSONRPC", "HTTP+JSON", "GRPC"]
TEXT = "日本語 🙂 a\u2028b\x85c"
FRONTS = [("jsonrpc", "1.0"), ("rest", "1.0"), ("grpc", "1.0"), ("jsonrpc", "0.3"), ("rest", "0.3")]


@pytest.fixture(scope="module")
def old():
    return Peer("python03")


@pytest.fixture(scope="module")
def js():
    return Peer("js")


@pytest.fixture(scope="module")
def adk():
    return Peer("adk")


async def check_calls(peer, url, token, transport):
    seen = await peer.run("call", url, token, transport, TEXT)
    assert seen.pop("events") >= 3
    echoed = dict.fromkeys(("sent", "stored", "streamed"), TEXT)
    assert seen == {**echoed, "question": "Which one?", "answered": "this one", "canceled": True}


async def check_fronted(gateway, name):
    for binding, version in FRONTS:
        async with gateway.client(name, binding=binding, version=version) as client:
            events = [event async for event in client.stream(TEXT, message_id=binding + version)]
            assert (
                "".join(e.artifact_update.artifact.text for e in events if e.artifact_update)
                == TEXT
            )
            assert events[-1].status.state is TaskState.COMPLETED
            assert (await client.get(events[0].task.id)).artifacts[0].text == TEXT
            asked = await client.send("ask")
            assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "Which one?")
            answered = await client.send("this one", task_id=asked.task_id)
            assert (answered.task_id, answered.text) == (asked.task_id, "this one")
            working = await client.send("wait", wait=False)
            assert (await client.cancel(working.task_id)).status.state is TaskState.CANCELED


@pytest.mark.parametrize(
    ("way", "transport"),
    [("direct", each) for each in TRANSPORTS] + [("gateway", each) for each in TRANSPORTS[:2]],
    indirect=["way"],
)
async def test_the_old_python_client(old, way, transport):
    await check_calls(old, way.url, way.token, transport)


@pytest.mark.parametrize("mode", ["streaming", "plain"])
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_an_old_python_server_behind_the_gateway(old, gateway_with, transport, mode):
    async with old.serving(transport, mode) as server, gateway_with() as gateway:
        added = await gateway.register(server["url"], allow_unsigned=True)
        await check_fronted(gateway, added["name"])


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_the_js_client(js, way, transport):
    await check_calls(js, way.url, way.token, transport)


async def test_moots_signature_verifies_in_js(js, way):
    async with httpx.AsyncClient(timeout=60) as http:
        served = (await http.get(way.url + CARD_PATH)).text
    assert all(odd in served for odd in ("Café", "🙂", '"Bearer"'))
    assert await js.run("verify", served, json.dumps(way.jwks))
    assert not await js.run("verify", served.replace('"Bearer"', '"Basic"'), json.dumps(way.jwks))


@pytest.mark.parametrize("transport", TRANSPORTS[:2])
async def test_a_signed_js_server_behind_the_gateway(js, gateway_with, tmp_path, transport):
    async with js.serving(transport) as server, gateway_with() as gateway:
        async with Client(server["url"], keys=server["jwks"]) as client:
            card = await client.card()
        assert (card.name, card.capabilities.extensions[0].params) == ("Café JS", {"🙂": 0.000001})
        served = (await gateway.http.get(server["url"] + CARD_PATH)).json()
        with pytest.raises(BadCard, match="changed after it was signed"):
            verify_card(served | {"name": "Cafe JS"}, server["jwks"]["keys"])

        write_private(tmp_path / "trusted" / "js.json", json.dumps(server["jwks"]).encode())
        assert (await gateway.register(server["url"], name="js"))["verified"]
        await check_fronted(gateway, "js")


@pytest.mark.parametrize("mode", ["streaming", "plain"])
async def test_google_adk(adk, way, mode):
    url = way.url + HTTP_CARD_PATH
    turns = await adk.run("call", url, way.token, mode, TEXT, "ask", "this one")
    assert turns[0]["partial"] == (mode == "streaming")
    assert [turn["errors"] for turn in turns] == [[], [], []]
    assert (turns[0]["text"], turns[2]["text"]) == (TEXT, "this one")
