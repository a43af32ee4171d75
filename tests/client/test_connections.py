"""TLS, proxies, and resuming over gRPC."""

from contextlib import aclosing

import grpc
import httpx
import pytest

from moot.client.cards import fetch_card
from moot.client.credentials import bearer
from moot.client.remote import Remote
from moot.client.transports.pool import open_http, proxy_for
from moot.protocol import errors
from moot.protocol import types as t
from moot.protocol.cards.model import GRPC, Card
from moot.protocol.codec import convert
from moot.protocol.extensions import RESUME
from moot.protocol.operations import SUBSCRIBE
from moot.protocol.wire.dialects import dialect
from moot.protocol.wire.protobuf import SERVICES, with_position
from moot.settings import Settings
from tests.support.scripted import card, chunk, respond, scripted, snapshot, status
from tests.support.self_signed import self_signed

LOG = [convert(e, t.Event) for e in (snapshot("WORKING"), chunk("a"), chunk("b"), status("FAILED"))]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


async def test_https_is_verified_and_never_left(http, tls):
    steps = (respond({"name": "a"}), respond(status=302, location="http://localhost/"))
    async with scripted(*steps, tls=tls.server) as site:
        url = site.url.replace("127.0.0.1", "localhost")
        with pytest.raises(errors.Unreachable, match="cannot trust the certificate"):
            await fetch_card(http, url, settings=Settings())
        async with open_http(Settings(), tls=tls.client) as trusting:
            assert (await fetch_card(trusting, url, settings=Settings())).document == {"name": "a"}
            with pytest.raises(errors.BadCard, match="without TLS"):
                await fetch_card(trusting, url, settings=Settings())


async def test_the_environments_proxy_is_used_except_for_loopback(monkeypatch):
    async with scripted(respond({"by": "proxy"})) as proxy, scripted(respond({})) as site:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.test")
        async with open_http(Settings()) as http:
            assert (await http.get("http://agent.test/card")).json() == {"by": "proxy"}
            assert (await http.get(site.url)).json() == {}
    assert [request.path for request in proxy.requests] == ["http://agent.test/card"]


@pytest.mark.parametrize(
    ("listed", "url", "is_direct"),
    [
        ("other, .corp.test", "https://hub.corp.test:8710", True),
        ("hub:8710", "https://hub:8710", True),
        ("hub:443", "https://hub", True),
        ("hub:8711", "https://hub:8710", False),
        ("other, 10.0.0.0/8", "https://10.1.2.3:8710", True),
        ("10.0.0.0/8, ::/0", "https://11.1.2.3", False),
        ("10.0.0.0/8", "https://hub", False),
        ("fd00::/8", "https://[fd00::1]", True),
        ("[fd00::1]:8710", "https://[fd00::1]:8710", True),
    ],
)
def test_no_proxy_lists_hosts_ports_and_networks(monkeypatch, listed, url, is_direct):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("no_proxy", listed)
    assert proxy_for(httpx.URL(url)) == (None if is_direct else "http://proxy.test:3128")


async def test_grpc_over_tls_resumes_from_the_position_in_the_metadata(http, tls, tmp_path):
    wire, asked = dialect(GRPC, "1.0"), []

    async def one_more(_request, context):
        asked.append(metadata := dict(context.invocation_metadata()))
        at = int(metadata.get("last-event-id", 0))
        for frame in (t.Frame(str(at), LOG[0]), t.Frame(str(at + 1), LOG[at + 1])):
            yield wire.write_response(SUBSCRIBE, with_position(frame))
        await context.abort(grpc.StatusCode.UNAVAILABLE, "going away")

    methods = {SUBSCRIBE.name: grpc.unary_stream_rpc_method_handler(one_more)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICES["1.0"], methods)]
    )
    port = server.add_secure_port("localhost:0", grpc.ssl_server_credentials([tls.pair]))
    await server.start()
    offered = convert(card(f"grpcs://localhost:{port}", binding=GRPC, extensions=[RESUME]), Card)
    (authority := tmp_path / "ca.pem").write_bytes(tls.pair[1])
    settings = Settings(tls_ca=str(authority))
    options = {"credentials": bearer("t"), "origin": "https://localhost"}
    try:
        async with aclosing(Remote(offered, http, settings, **options)) as remote:
            stream = remote.stream(SUBSCRIBE, t.SubscribeRequest("t1"))
            frames = [frame async for batch in stream for frame in batch]
    finally:
        await server.stop(None)
    assert frames == [t.Frame(str(n), event) for n, event in enumerate(LOG)]
    assert [(m["authorization"], m["a2a-version"]) for m in asked] == [("Bearer t", "1.0")] * 3
