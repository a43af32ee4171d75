"""What real servers put on the wire: odd replies, changing lists, ended tokens and private CAs."""

import asyncio
import json
import ssl
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from moot.tools.schemas import check_schema, schema_errors
from moot.tools.types import CutOff, ToolError
from moot.trust.authority import Authority
from tests.tools.scripted import Script, tool
from tests.tools.servers import HERE, opened, until


class HttpScript(Script):
    """Serves the script as JSON at /json, as events at /events, and over HTTP+SSE at /sse."""

    def __init__(self):
        super().__init__()
        self.token, self.issued, self.calls = None, 0, 0
        self.listeners = []

    async def post(self, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "subscriptions/listen":
            return await self.listen(request, message)
        self.calls += message["method"] == "tools/call"
        body = self.reply(message)
        if body.isdigit():
            return web.Response(status=int(body))
        if request.path == "/messages":
            await self.events.write(b"data: %b\n\n" % body)
            return web.Response(status=202)
        if request.path == "/events":
            return web.Response(body=b"data: %b\r\n\r\n" % body, content_type="text/event-stream")
        response = web.Response(body=body, content_type="application/json")
        response.enable_compression(web.ContentCoding.gzip)
        return response

    async def listen(self, request, message):
        stream, notices = await open_events(request), asyncio.Queue()
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        params = {"_meta": meta, "notifications": message["params"]["notifications"]}
        notices.put_nowait("subscriptions/acknowledged")
        self.listeners.append(notices)
        while name := await notices.get():
            notice = {"jsonrpc": "2.0", "method": f"notifications/{name}", "params": params}
            await stream.write(f"data: {json.dumps(notice)}\n\n".encode())
        return stream

    async def sse(self, request):
        self.events = await open_events(request)
        await self.events.write(b"event: endpoint\ndata: /messages\n\n")
        await asyncio.Event().wait()

    async def grant(self, request):
        self.issued += 1
        return web.json_response({"access_token": f"token-{self.issued}", "expires_in": 3600})

    def entry(self, path="json", **keys):
        return {"url": f"{self.url}/{path}", **({"type": "sse"} if path == "sse" else {}), **keys}


async def open_events(request):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    return stream


@asynccontextmanager
async def serving(**options):
    script, app = HttpScript(), web.Application()
    app.add_routes([web.get("/sse", script.sse), web.post("/token", script.grant)])
    app.add_routes([web.post("/{path}", script.post)])
    server = TestServer(app)
    await server.start_server(shutdown_timeout=0.01, **options)
    script.url = str(server.make_url(""))
    try:
        yield script
    finally:
        await server.close()


@pytest.fixture
async def script():
    async with serving() as served:
        yield served


@pytest.fixture(params=["stdio", "json", "events", "sse"])
async def box(request, script):
    stdio = {"command": sys.executable, "args": ["-S", str(HERE / "scripted.py")]}
    entry = stdio if request.param == "stdio" else script.entry(request.param)
    async with opened({"s": entry}, tool_timeout=10) as toolbox:
        toolbox.transport = request.param
        yield toolbox


def result(*content, **keys):
    body = json.dumps({"content": content, "resultType": "complete", **keys})
    return f'{{"jsonrpc": "2.0", "id": <ID>, "result": {body}}}'


def text(said):
    return result({"type": "text", "text": said})


async def say(box, raw):
    return await box.call("say", {"raw": raw})


async def names(box):
    return [each.name for each in await box.tools()]


async def test_a_broken_character_does_not_cost_the_result(box):
    assert (await say(box, text("😀 \ud83d"))).text == "😀 �"
    assert (await say(box, text("a?").replace("?", "\xf0\x9f"))).text == "a�"
    assert (await say(box, result(structuredContent={"\udc00": 1}))).data == {"�": 1}


async def test_an_unreadable_reply_fails_its_call_at_once(box):
    whole = text("hello")
    for raw in (
        whole[:-9],
        whole.replace("hello", "a\tb"),
        "Loading..." + whole,
        '{"result": {"content": [',
        '{"jsonrpc": "2.0", "id": <ID>, "result": null}',
        '{"id": <ID>, "result": {"content": []}}',
    ):
        with pytest.raises(CutOff) as caught:
            await say(box, raw)
        assert "tool_timeout" not in str(caught.value)
        assert (await say(box, whole)).text == "hello"
    if box.transport == "stdio":
        logged = f'Sending {whole}\n{{"level": "info", "id": <ID>, "result": "ok"}}\n{whole}'
        assert (await say(box, logged)).text == "hello"


@pytest.mark.parametrize("path", ["json", "sse"])
async def test_only_a_refusal_says_that_a_tool_has_not_acted(script, path):
    declined = '{"jsonrpc": "2.0", "id": <ID>, "error": {"code": -32603, "message": "declined"}}'
    sent = ["504", "429", "500", declined, result(isError=True), result({"type": "unheard of"})]
    async with opened({"s": script.entry(path)}) as box:
        errors = await asyncio.gather(*(say(box, raw) for raw in sent), return_exceptions=True)
    assert list(map(type, errors)) == [CutOff, ToolError, CutOff, ToolError, ToolError, CutOff]
    assert all(f"HTTP {raw}" in str(error) for raw, error in zip(sent[:3], errors, strict=False))
    assert "HTTP" not in str(errors[3])


async def test_base64_is_read_in_either_alphabet_or_refused(script):
    async with opened({"s": script.entry()}) as box:
        for data in ("-_-_AQID", "+/+/\nAQID", "data:image/png;base64,+/+/AQID"):
            image = {"type": "image", "data": data, "mimeType": "image/png"}
            blob = {"type": "resource", "resource": {"uri": "file:///a", "blob": data}}
            parts = (await say(box, result(image, blob))).parts
            assert [part.bytes.hex() for part in parts] == ["fbffbf010203"] * 2
        assert (await say(box, result({**image, "data": "AQ"}))).parts[0].bytes == b"\x01"
        with pytest.raises(ToolError, match="not valid base64"):
            await say(box, result({**image, "data": "no base64!"}))


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Žofie", "4"),
        (r"^[\p{Script=Greek}\d]+$", "Ω1", "O"),
        (r"^(?<twice>.)\k<twice>\u{1F600}[^]$", "aa😀\n", "ab😀\n"),
        (r"^(?P<word>\w+)$", "José", "a b"),
    ],
)
def test_a_pattern_may_be_ecmascripts_or_pythons(pattern, good, bad):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"inner-": {"$ref": "#"}},
        "patternProperties": {pattern: {"pattern": pattern}},
        "additionalProperties": False,
    }
    check_schema(schema, "schema")
    assert not schema_errors({"inner-": {good: good}}, schema)
    assert "does not match" in schema_errors({"inner-": {good: bad}}, schema)
    assert "not allowed" in schema_errors({bad: good}, schema)


async def test_a_result_is_checked_as_far_as_its_schema_can_be_followed(script):
    def expect(name):
        schema = {"type": "object", "properties": {"name": name}}
        script.pages[None] = {"tools": [tool("say", outputSchema=schema)]}

    expect({"pattern": r"^\p{L}+$"})
    async with opened({"s": script.entry()}) as box:
        assert (await say(box, result(structuredContent={"name": "Zoë"}))).data == {"name": "Zoë"}
        with pytest.raises(ToolError, match=r"does not fit its outputSchema: \$\.name"):
            await say(box, result(structuredContent={"name": "4"}))
        for unusable in ({"pattern": "("}, {"$ref": "#/nowhere"}, {"minLength": "two"}):
            expect(unusable)
            assert (await say(box, result(structuredContent={"name": "4"}))).data == {"name": "4"}


async def test_an_empty_cursor_leads_on_unless_the_list_starts_again(script):
    script.pages = {None: {"tools": [tool("a")], "nextCursor": ""}, "": {"tools": [tool("b")]}}
    async with opened({"s": script.entry()}) as box:
        assert await names(box) == ["a", "b"]
        del script.pages[""]
        assert await names(box) == ["a"]


async def test_a_list_holds_until_its_time_is_up_or_a_change_is_announced(script):
    async def has(name):
        return name in await names(box)

    script.ttl = 3_600_000
    async with opened({"s": script.entry()}) as box:
        await until(lambda: script.listeners)
        script.pages[None]["tools"].append(tool("announced"))
        script.listeners[0].put_nowait("tools/list_changed")
        await until(lambda: has("announced"))

        script.pages[None]["tools"].append(tool("missed"))
        script.listeners[0].put_nowait(None)
        await until(lambda: has("missed"))
        listings = script.listings
        await say(box, text("hello"))
        assert script.listings == listings

        script.ttl = 50
        script.pages[None]["tools"].append(tool("unannounced"))
        assert (await box.find("unannounced")).server == "s"
        script.pages[None]["tools"].append(tool("late"))
        await until(lambda: has("late"))


@pytest.mark.parametrize("path", ["json", "sse"])
async def test_a_refused_token_is_renewed_once_for_all_calls(script, path, monkeypatch):
    monkeypatch.setenv("SECRET", "not-a-real-secret")
    oauth = {"token_url": f"{script.url}/token", "client_id": "c", "client_secret": "${SECRET}"}
    async with opened({"s": script.entry(path, credentials=oauth)}, tool_timeout=10) as box:
        for number in (2, 3):
            script.token = f"token-{number}"
            replies = await asyncio.gather(*(say(box, text("hello")) for _ in range(3)))
            assert [each.text for each in replies] == ["hello"] * 3
        assert (script.issued, script.calls) == (3, 6)
        script.token = "never-issued"
        for _ in range(3):
            with pytest.raises(ToolError, match="HTTP 401; check its `credentials`"):
                await say(box, text("hello"))
        assert script.issued == 4


async def test_a_refused_header_is_read_from_its_file_again(script, tmp_path):
    (file := tmp_path / "token").write_text("first")
    entry = script.entry(headers={"Authorization": f"Bearer ${{file:{file}}}"})
    async with opened({"s": entry}) as box:
        script.token = "second"
        file.write_text("second")
        assert (await say(box, text("hello"))).text == "hello"


async def test_tls_ca_is_trusted(tmp_path):
    authority, key = Authority(tmp_path), ec.generate_private_key(ec.SECP256R1())
    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    chain = authority.for_service("tools", key.public_key(), ["127.0.0.1"])
    (tmp_path / "server.pem").write_text(chain + secret.decode())
    (tmp_path / "trusted.pem").write_text(authority.pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    async with serving(ssl=context) as script:
        async with opened({"s": script.entry()}, tls_ca=str(tmp_path / "trusted.pem")) as box:
            assert (await say(box, text("hello"))).text == "hello"
        async with opened({"s": script.entry()}) as box:
            with pytest.raises(ToolError, match=r"(?i)certificate"):
                await box.tools()
