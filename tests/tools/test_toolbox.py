"""One behaviour over each transport, against a server on the official library."""

import asyncio

import pytest

from moot.protocol.types import Part
from moot.tools.types import ToolError
from tests.tools.servers import WORKSHOP, HttpWorkshop, opened, until


@pytest.fixture(scope="module")
def http():
    with HttpWorkshop() as server:
        yield server


@pytest.fixture(scope="module", params=["stdio", "http", "sse"])
async def box(request, http):
    entries = {"stdio": WORKSHOP, "http": http.entry(), "sse": http.entry("/sse", type="sse")}
    async with opened({"shop": entries[request.param]}) as box:
        yield box


async def has_seen(box, key, count):
    return (await box.call("state", {})).data[key] == count


async def test_a_tool_is_described(box):
    tool = await box.find("shop.shout")
    assert (tool.name, tool.server, tool.read_only) == ("shout", "shop", True)
    assert tool.description == "Repeat a text in capital letters."
    assert tool.input_schema["required"] == ["text"]


async def test_text_stays_text(box):
    reply = await box.call("shout", {"text": "é\u2028語\n"})
    assert (reply.parts, reply.agent) == ([Part(text="É\u2028語\n")], "shop")


async def test_each_kind_of_result_keeps_its_form(box):
    text, image, blob, link, data = (await box.call("gallery", {})).parts
    assert text == Part(text="one\ntwo")
    assert image == Part(bytes=b"\x89PNG", media_type="image/png")
    assert (blob.bytes, blob.filename) == (b"\x00\x01\xff", "b c.bin")
    assert link == Part(url="https://example.com/r.pdf", filename="r.pdf")
    assert data == Part(data={"big": 2**53 + 1})


async def test_progress_arrives_in_order_in_the_callers_task(box):
    seen, caller = [], asyncio.current_task()

    async def progress(text):
        await asyncio.sleep(0)
        seen.append((text, asyncio.current_task() is caller))

    await box.call("count", {"to": 3}, progress=progress)
    assert seen == [("1 of 3", True), ("2 of 3", True), ("nearly there", True)]


async def test_a_tools_error_gives_its_reason_on_one_line(box):
    with pytest.raises(ToolError, match=r"no stock left$"):
        await box.call("refuse", {"reason": "no \x1b[31mstock\nleft"})


async def test_an_unknown_tool_gets_a_suggestion(box):
    with pytest.raises(ToolError, match="did you mean 'shout'"):
        await box.call("shuot", {})


async def test_meta_reaches_the_server(box):
    assert (await box.call("state", {}, meta={"user": "reader"})).data["user"] == "reader"


async def test_calls_overlap_and_cancelling_reaches_the_server(box):
    before = (await box.call("state", {})).data
    naps = [asyncio.create_task(box.call("nap", {})) for _ in range(3)]
    await until(lambda: has_seen(box, "started", before["started"] + 3))
    for nap in naps:
        nap.cancel()
    await until(lambda: has_seen(box, "cancelled", before["cancelled"] + 3))
    assert all(nap.cancelled() for nap in naps)


async def test_a_slow_tool_times_out(http):
    async with opened({"shop": http.entry()}, tool_timeout=0.2) as box:
        with pytest.raises(ToolError, match=r"nap took longer than tool_timeout \(0.2 s\)"):
            await box.call("nap", {})


async def test_a_header_comes_from_the_environment_and_is_never_shown(http, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "open-sesame")
    entry = http.entry(headers={"Authorization": "Bearer ${SHOP_KEY}"})
    async with opened({"shop": entry}) as box:
        with pytest.raises(ToolError, match=r"bad key \*\*\*$"):
            await box.call("refuse", {"reason": "bad key open-sesame"})


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"headers": {}}, "HTTP 401; check its `headers`"), ({"path": "/x"}, "404; check its `url`")],
)
async def test_a_refusal_over_http_says_what_to_check(http, keys, reason):
    async with opened({"shop": http.entry(**keys)}) as box:
        with pytest.raises(ToolError, match=reason):
            await box.tools()


async def test_an_answer_over_http_is_bounded(http):
    async with opened({"shop": http.entry()}, max_body=50_000) as box:
        with pytest.raises(ToolError, match="max_body"):
            await box.call("shout", {"text": "x" * 60_000})
        assert (await box.call("shout", {"text": "x"})).text == "X"


async def test_a_remote_server_may_go_and_come_back(http):
    async with opened({"new": http.entry(), "old": http.entry("/sse", type="sse")}) as early:
        http.kill()
        with pytest.raises(ToolError, match=f"cannot connect to 127.0.0.1:{http.port}"):
            await early.call("new.add", {"a": 1, "b": 2})
        async with opened({"new": http.entry()}) as late:
            http.start()
            for box, name in [(early, "new.add"), (early, "old.shout"), (late, "add")]:
                reply = await box.call(name, {"a": 1, "b": 2, "text": "3"})
                assert "3" in reply.text
