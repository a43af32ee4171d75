"""Faults that deployments of A2A agents are known for, tried on real services."""

from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
from aiohttp import web
from msgspec.structs import replace

from moot import Client
from moot.client.credentials import bearer
from moot.client.remote import Remote
from moot.client.reply import Reply
from moot.client.transports.pool import open_http
from moot.protocol import types as t
from moot.protocol.cards.model import CARD_PATH, GRPC, OLD_CARD_PATH
from moot.protocol.cards.reader import read_card
from moot.protocol.errors import TimedOut, UsageError
from moot.protocol.lifecycle import fold
from moot.protocol.operations import SEND, STREAM
from moot.server.agent_app import running_agent
from moot.settings import load
from moot.testing import serve
from moot.trust.signing import verify_card
from moot.trust.tokens import issue
from tests.interop.echo_agent import agent
from tests.support.self_signed import self_signed
from tests.support.waiting import eventually

TEXT = "日本語 🙂 a\u2028b\x85c\r\nd"
CLAIMS = {
    "x-forwarded-proto": "https",
    "x-forwarded-host": "claimed.test",
    "x-forwarded-prefix": "/y",
}


@pytest.fixture(scope="module")
async def http():
    async with httpx.AsyncClient(timeout=60) as client:
        yield client


@pytest.fixture
def started(tmp_path):
    @asynccontextmanager
    async def start(**settings):
        chosen = load(state=str(tmp_path), port=0, grace=0, **settings)
        async with running_agent(agent, chosen) as host:
            yield host.addresses.local.url

    return start


@asynccontextmanager
async def proxy(prefix="", *, strips=True, tls=None, hides=""):
    """A reverse proxy at `url`. It passes requests on to `target`, which the test sets."""
    it = SimpleNamespace(target="")

    async def forward(request):
        if not request.path.startswith(prefix) or request.path == hides:
            raise web.HTTPNotFound
        told = {"Proto": request.scheme, "Host": request.host, "Prefix": prefix}
        headers = {**request.headers, **{f"X-Forwarded-{k}": v for k, v in told.items()}}
        path = request.raw_path.removeprefix(prefix) if strips else request.raw_path
        async with session.request(
            request.method, it.target + path, headers=headers, data=await request.read()
        ) as answer:
            kept = {"content-type": answer.content_type}
            return web.Response(status=answer.status, body=await answer.read(), headers=kept)

    runner = web.ServerRunner(web.Server(forward))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    it.url = (
        f"{'https://localhost' if tls else 'http://127.0.0.1'}:{runner.addresses[0][1]}{prefix}"
    )
    try:
        async with aiohttp.ClientSession() as session:
            yield it
    finally:
        await runner.cleanup()


def saying(text):
    return t.SendRequest(t.Message(t.new_id(), t.Role.USER, [t.Part(text=text)]))


async def call_every_interface(url, token="", trust=None):
    """Send and stream on each interface, just as the card gives it. Gives the interfaces."""
    settings, credentials = load(), bearer(token) if token else None
    async with open_http(settings, tls=trust) as http:
        card, _ = read_card((await http.get(url + CARD_PATH)).content)
        for interface in card.supported_interfaces:
            only = replace(card, supported_interfaces=[interface])
            async with aclosing(Remote(only, http, settings, credentials=credentials)) as remote:
                assert Reply.of((await remote.call(SEND, saying(TEXT))).task, "").text == TEXT
                batches = [batch async for batch in remote.stream(STREAM, saying(TEXT))]
                assert fold(f.event for batch in batches for f in batch).artifacts[0].text == TEXT
    return card.supported_interfaces


def all_under(url, interfaces):
    return {each.url for each in interfaces} == {f"{url}/rpc", f"{url}/rest"}


async def test_every_advertised_interface_and_version_carries_any_text(mesh, way):
    interfaces = await call_every_interface(way.url, way.token)
    assert len(interfaces) == (6 if way is mesh.ways["direct"] else 5)


@pytest.mark.parametrize(("prefix", "strips"), [("", True), ("/x", True), ("/x", False)])
async def test_the_card_carries_the_public_url(started, prefix, strips):
    async with proxy(prefix, strips=strips) as front, started(public_url=front.url) as local:
        front.target = local
        assert all_under(front.url, await call_every_interface(front.url))


async def test_a_wildcard_address_is_never_in_a_card(started, tmp_path):
    async with started(host="0.0.0.0", auth=True) as local:
        interfaces = await call_every_interface(local, issue(tmp_path, "caller-a", lifetime=600))
    assert all("127.0.0.1:" in each.url for each in interfaces)


async def test_a_trusted_tls_proxy_gives_scheme_host_and_prefix(started, tmp_path):
    tls = self_signed(tmp_path)
    async with (
        proxy("/x", tls=tls.server) as front,
        started(trusted_proxies=["127.0.0.1"]) as local,
    ):
        front.target = local
        assert all_under(front.url, await call_every_interface(front.url, trust=tls.client))
        (tmp_path / "ca.pem").write_bytes(tls.pair[1])
        async with Client(front.url, ca=tmp_path / "ca.pem") as client:
            assert (await client.send("hi")).text == "hi"


@pytest.mark.parametrize("trusted", [[], ["192.0.2.0/24"]])
async def test_others_forwarded_headers_count_for_nothing(started, http, trusted):
    async with started(trusted_proxies=trusted, auth=True) as local:
        claims = {**CLAIMS, "host": "claimed.test", "forwarded": "host=claimed.test"}
        card, _ = read_card((await http.get(local + CARD_PATH, headers=claims)).content)
    assert all_under(local, [e for e in card.supported_interfaces if e.protocol_binding != GRPC])


async def test_a_gateway_behind_a_proxy_fronts_an_agent_at_another_path(started, gateway_with):
    async with (
        proxy("/a") as front,
        proxy("/b") as back,
        started(public_url=back.url) as back.target,
        gateway_with(public_url=front.url) as gateway,
    ):
        front.target = gateway.url
        added = await gateway.register(back.url, name="echo", allow_unsigned=True)
        assert added["url"] == f"{front.url}/agents/echo"
        interfaces = await call_every_interface(added["url"], gateway.token("caller-a"))
        assert all_under(added["url"], interfaces)


def rpc(method, text="hi"):
    message = {"messageId": t.new_id(), "role": "ROLE_USER", "parts": [{"text": text}]}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}


def headers(way, version="1.0"):
    return {"authorization": f"Bearer {way.token}", "a2a-version": version}


async def test_a_trailing_slash_changes_nothing(way, http):
    body = rpc("SendMessage")
    for paths, sent in [
        (("/rpc", "/rpc/", "", "/"), body),
        (("/rest/message:send", "/rest/message:send/"), body["params"]),
    ]:
        answers = [await http.post(way.url + p, json=sent, headers=headers(way)) for p in paths]
        assert {each.status_code for each in answers} == {200}
        assert all(each.json() == answers[0].json() for each in answers)


async def test_both_card_paths_are_served(way, http):
    new, old = [await http.get(way.url + path) for path in (CARD_PATH, OLD_CARD_PATH)]
    assert new.raise_for_status().content == old.content


async def test_the_client_falls_back_on_the_old_card_path(started):
    async with (
        proxy(hides=CARD_PATH) as front,
        started(public_url=front.url) as front.target,
        Client(front.url) as client,
    ):
        assert (await client.send("hi")).text == "hi"


async def test_versions_are_chosen_by_header_or_query(way, http):
    url, body = f"{way.url}/rpc", rpc("SendMessage")
    refused = (await http.post(url, json=body, headers=headers(way, "2.0"))).json()["error"]
    assert refused["code"] == -32009 and "1.0 or 0.3" in refused["message"]
    answer = await http.post(f"{url}?A2A-Version=2.0", json=body, headers=headers(way, ""))
    assert answer.json()["error"] == refused
    answer = await http.post(f"{url}?A2A-Version=1.0", json=body, headers=headers(way, ""))
    assert answer.json()["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_every_signature_on_a_served_card_verifies(way, http):
    card = (await http.get(way.url + CARD_PATH)).json()
    assert len(card["signatures"]) >= 2
    for signature in card["signatures"]:
        alone = verify_card(card | {"signatures": [signature]}, way.jwks["keys"])
        assert alone.document["supportedInterfaces"] == card["supportedInterfaces"]


async def test_each_event_is_flushed_while_the_task_runs(way, http):
    body = rpc("SendStreamingMessage", "wait 600")
    async with http.stream("POST", f"{way.url}/rpc", json=body, headers=headers(way)) as answer:
        assert answer.headers["content-type"].startswith("text/event-stream")
        lines = answer.aiter_lines()

        async def chunk_arrived():
            return "artifactUpdate" in await anext(lines)

        await eventually(chunk_arrived)


async def test_a_quiet_agent_lives_and_a_silent_one_times_out(monkeypatch):
    monkeypatch.setenv("MOOT_IDLE_TIMEOUT", "1.5")
    monkeypatch.setenv("MOOT_RECONNECT_TIMEOUT", "0")
    async with serve(agent, keep_alive=0.05) as client:
        assert (
            fold([e async for e in client.stream("wait 1.8")]).artifacts[0].text == "waiting done"
        )
    async with serve(agent, keep_alive=600) as client:
        with pytest.raises(TimedOut, match="idle_timeout"):
            [event async for event in client.stream("wait 600")]


async def test_a_callers_budget_reaches_the_agent(way):
    async with Client(way.url, token=way.token) as client:
        reply = await client.send("wait 600", budget={"seconds": 0.05})
        assert reply.state is t.TaskState.FAILED and "deadline" in reply.text
        with pytest.raises(UsageError, match="did you mean 'seconds'"):
            await client.send("hi", budget={"second": 1})


@pytest.mark.parametrize("allowed", [[], ["https://app.test"]])
async def test_cors_is_an_opt_in(started, http, allowed):
    async with started(cors_origins=allowed, auth=True) as local:
        for origin in ("https://app.test", "https://other.test"):
            asking = {
                "origin": origin,
                "access-control-request-method": "POST",
                "access-control-request-headers": "authorization, a2a-version, content-type",
            }
            answer = await http.options(f"{local}/rpc", headers=asking)
            granted = answer.headers.get("access-control-allow-origin")
            assert granted == (origin if origin in allowed else None)
