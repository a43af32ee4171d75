"""The console in a real browser, against a real mesh."""

import asyncio
import json
import os
import re
import time

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from tests.gateway.console import agents
from tests.gateway.console.agents import MARKUP
from tests.gateway.console.steps import answer, expect_problems, go, press, say, sign_in
from tests.gateway.mesh import running_mesh

FAULTS = """({
    elements: document.querySelectorAll("main :is(img, script, [href^=javascript])").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
})"""


async def test_from_the_link_through_a_chat_to_its_trace(page, mesh):
    link = (await mesh.post("/console/api/links", None)).json()["url"]
    await page.goto(link)
    await expect(page.locator(".agent")).to_have_count(4)
    assert "code" not in page.url
    assert await page.context.cookies() == []

    await page.keyboard.press("/")
    await page.keyboard.type("trav")
    await expect(page.locator(".agent h2")).to_have_text(["travel"])

    await press(page, "Try", "link")
    await say(page, "book a flight to Rome")
    await expect(page.locator(".question")).to_have_text("Window or aisle?")
    await expect(page.locator(".decision .chosen")).to_have_text(re.compile(r"travel.*0\.\d\d"))
    await page.keyboard.type("window\n")
    await expect(answer(page).locator(".prose p")).to_have_text("A window seat")
    await expect(answer(page).locator(".status")).to_have_text("Working")
    agents.go_on.set()
    await expect(answer(page).locator(".prose p")).to_have_text("A window seat for 89 EUR.")
    await expect(answer(page).locator(".status")).to_have_text("Completed")

    await press(page, "Show as text")
    await expect(answer(page)).to_contain_text("A **window** seat")

    await press(page, "Trace", "link")
    await expect(page.locator("h1")).to_have_text("book a flight to Rome")
    rows = page.get_by_role("treeitem")
    await expect(rows).to_contain_text(["travel", "ask", "fares", "look_up"])
    await press(page, "Events", "tab")
    await page.get_by_role("slider").press("Home")
    await expect(page.locator(".stepper .status")).to_have_text("Submitted")
    await expect(page.locator(".stepper .artifact")).to_have_count(0)
    await page.keyboard.press("End")
    async with page.expect_download() as saving:
        await press(page, "Download result.md")
    saved = (await (await saving.value).path()).read_text()
    assert saved == "## Booked\n\nA **window** seat for 89 EUR."
    await rows.first.press("End")
    await press(page, "Show its result")
    await expect(page.locator(".inspector pre")).to_have_text('"89 EUR"')

    await press(page, "Map", "link")
    await expect(page.locator(".edge title")).to_have_text(["operator → travel", "travel → fares"])
    await press(page, "Audit", "link")
    await press(page, "console-link")
    await expect(page.get_by_role("dialog")).to_contain_text("operator")

    second = await page.context.new_page()
    await second.goto(f"{mesh.url}/console/#/tasks")
    await press(second, "Continue as operator (full access)")
    await expect(second.get_by_role("link", name="book a flight to Rome")).to_be_visible()
    await press(second, "Sign out")
    await expect(page.locator("h1")).to_have_text("Sign in")
    await page.goto(link)
    await expect(page.get_by_role("alert")).to_contain_text("has been used")
    expect_problems(page, "401")


async def test_markup_stays_text_on_every_page_of_a_narrow_screen(page, mesh):
    async def shows_it(selector):
        await expect(page.locator(selector).first).to_contain_text(MARKUP.partition("/")[0])
        assert await page.evaluate(FAULTS) == {"elements": 0, "overflows": False}

    await page.set_viewport_size({"width": 360, "height": 700})
    await mesh.send("hello", "marked-up", caller=MARKUP)
    await sign_in(page, mesh, "#/agents?text=marked")
    await shows_it(".agent .about")
    await press(page, "marked-up", "link")
    await shows_it(".skills h2")
    for tab, selector in ("Instances", "tbody"), ("Card", "pre"), ("History", ".skills"):
        await press(page, tab, "tab")
        await shows_it(selector)

    await press(page, "Try it", "link")
    await shows_it(".fields")
    await say(page, MARKUP)
    for selector in ".notice", ".asked", ".prose", ".artifact header", ".file":
        await shows_it(selector)
    async with page.expect_download() as saving:
        await page.locator(".file button").first.click()
    download = await saving.value
    assert (await download.path()).read_bytes() == agents.PAGE
    assert "/" not in download.suggested_filename
    assert len(page.context.pages) == 1

    await press(page, "Trace", "link")
    for selector in "h1", ".spans", ".inspector .notice", ".said":
        await shows_it(selector)
    await press(page, "Events", "tab")
    await shows_it(".events")
    for name in "Tasks", "Map", "Audit":
        await page.get_by_role("navigation").get_by_text(name).click()
        await expect(page.locator("h1")).to_have_text(name)
        await shows_it("tbody")

    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")
    expect_problems(page, "TrustedHTML")


async def test_a_form_and_a_file_arrive_alike_from_the_page_and_from_its_curl(page, mesh):
    await sign_in(page, mesh, "#/try?agent=clerk&skill=fill_in")
    await say(page, "no copies")
    await expect(page.get_by_label("copies")).to_have_accessible_description("Fill this in.")
    await expect(page.get_by_label("Message")).to_have_value("no copies")
    expect_problems(page, "400")

    await page.get_by_label("copies").fill("9007199254740993")
    await page.get_by_label("paper").select_option(label="letter")
    await page.get_by_label("stapled").select_option(label="true")
    await page.get_by_label("names").fill("a\nb")
    await page.get_by_label("extra").fill('{"tabs": 2}')
    file = {"name": "it's.txt", "mimeType": "text/plain", "buffer": b"within"}
    await page.locator("input[type=file]").set_input_files(file)
    await expect(page.locator(".composer .chip")).to_have_text("it's.txt")
    text = 'it\'s $HOME `id` "so" \\ !! \x9b\nline two'
    await say(page, text)
    data = {"copies": 9007199254740993, "paper": "letter", "stapled": True, "names": ["a", "b"]}
    wanted = {"data": {**data, "extra": {"tabs": 2}}, "text": text, "files": {"it's.txt": "within"}}
    assert json.loads(await answer(page).locator("pre").text_content()) == wanted

    await press(page, "Copy as curl")
    command = await page.locator("dialog pre").text_content()
    assert "eyJ" not in await page.content()  # as every token begins
    assert command.replace("\n", "").isprintable()
    variables = {"PATH": os.environ["PATH"], "MOOT_TOKEN": mesh.token("operator")}
    pipe = asyncio.subprocess.PIPE
    shell = await asyncio.create_subprocess_shell(command, stdout=pipe, env=variables)
    printed = (await shell.communicate())[0].decode()
    [line] = [each for each in printed.split("\n") if "artifactUpdate" in each]
    assert json.loads(line[5:])["artifactUpdate"]["artifact"]["parts"][0]["data"] == wanted


async def test_a_file_too_large_for_a_message_is_uploaded_and_can_be_downloaded(page, mesh):
    await sign_in(page, mesh, "#/try?agent=clerk&skill=shred")
    content = b"0123456789" * 1_400_000
    file = {"name": "scan.html", "mimeType": "text/html", "buffer": content}
    await page.locator("input[type=file]").set_input_files(file)
    await expect(page.locator(".composer .chip")).to_have_text("scan.html")
    await say(page, "this")
    async with page.expect_download() as started:
        await page.get_by_label("Download scan.html").click()
    download = await started.value
    assert download.suggested_filename == "scan.html"
    assert (await download.path()).read_bytes() == content


async def test_each_kind_of_question_and_cancelling(page, mesh):
    waiting = await mesh.send("it", "clerk", caller="operator", skill="shred")
    await sign_in(page, mesh, f"#/tasks/{waiting.task_id}")
    await press(page, "Answer", "link")
    await expect(page.locator(".question pre")).to_contain_text(r"a\u202eb")
    await press(page, "Approve")
    await expect(answer(page)).to_contain_text("Shredded")
    await page.get_by_label("Skill").select_option("shred")
    await say(page, "it")
    await press(page, "Deny")
    await expect(answer(page)).to_contain_text("Kept")

    await page.get_by_label("Skill").select_option("stamp")
    await say(page, "it")
    await page.get_by_label("times").fill("3")
    await page.keyboard.press("Enter")
    await expect(answer(page).locator("pre")).to_contain_text("- blank\n+ 3 stamps")

    await page.get_by_label("Skill").select_option("wait")
    await say(page, "now")
    await expect(answer(page)).to_contain_text("Waiting in line")
    await press(page, "Cancel task")
    await expect(answer(page).locator(".status")).to_have_text("Canceled")

    await page.get_by_label("Skill").select_option("unlock")
    await say(page, "open")
    await page.get_by_label("Credential").fill("sesame")
    await page.keyboard.press("Enter")
    await expect(answer(page)).to_contain_text("6 letters")
    assert "sesame" not in await page.content()
    await press(page, "Trace", "link")
    await expect(page.locator(".inspector")).to_contain_text("6 letters")
    assert "sesame" not in await page.content()


async def test_a_caller_sees_less_and_an_agent_that_is_down_leaves_a_gap(page, mesh):
    running = await mesh.add(agents.fares("old-fares"))
    asked = {"skill": "quote", "metadata": {"ask": "old-fares"}}
    reply = await mesh.send("Oslo", "travel", caller="caller-b", **asked)
    await running.aclose()
    await sign_in(page, mesh, caller="caller-b")
    names = ["clerk", "marked-up", "travel", "old-fares"]
    await expect(page.locator(".agent h2")).to_have_text(names)
    await expect(page.locator(".agent .status").last).to_have_text("Down")
    sections = ["Agents", "Map", "Try", "Inbox", "Tasks", "Memory", "Usage", "Grants"]
    await expect(page.locator("nav a")).to_contain_text(sections)
    await expect(page.locator("nav a")).to_have_count(len(sections))
    await go(page, f"#/tasks/{reply.task_id}")
    await expect(page.locator(".span.gap")).to_contain_text("Agent is down")
    await expect(page.locator(".inspector")).to_contain_text("89 EUR")
    await go(page, "#/try")
    await say(page, "xylophone")
    await expect(answer(page)).to_contain_text("No sure match")
    await answer(page).get_by_role("button", name="travel").click()
    await expect(answer(page).locator("strong").first).to_have_text("travel")
    await go(page, "#/audit")
    await expect(page.get_by_role("alert")).to_contain_text("Not allowed")
    expect_problems(page, "403")


async def test_a_bad_token_is_refused_and_a_revoked_one_ends_the_session(page, mesh):
    await page.goto(f"{mesh.url}/console")
    await page.get_by_label("Or paste a token").fill("nonsense")
    await press(page, "Sign in")
    await expect(page.get_by_role("alert")).to_be_visible()
    await sign_in(page, mesh, "#/tasks", caller="leaver")
    await expect(page.locator(".empty")).to_contain_text("No tasks yet")
    (await mesh.post("/admin/revocations", {"what": "leaver"})).raise_for_status()
    await go(page, "#/map")
    await expect(page.get_by_role("alert")).to_contain_text("revoked")
    await expect(page.locator("h1")).to_have_text("Sign in")
    expect_problems(page, "401")


async def test_an_open_gateway_under_a_prefix_that_restarts_in_mid_answer(page, tmp_path):
    async with running_mesh(tmp_path) as mesh:
        base = f"{mesh.url}/under/here"
        mesh.settings = replace(mesh.settings, public_url=base)
        await mesh.restart()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        for ending in "/", "":
            await page.goto(f"{base}/console{ending}")
            await expect(page.locator(".empty")).to_contain_text("No agents yet")
        mesh.settings = replace(mesh.settings, public_url="")  # The agent has its own address.
        await mesh.add(agents.clerk())
        mesh.settings = replace(mesh.settings, public_url=base)
        await go(page, "#/try?agent=clerk&skill=wait")
        await say(page, "now")
        await expect(answer(page)).to_contain_text("Waiting in line")
        async with page.expect_request(re.compile(":subscribe$")):
            await mesh.restart()
        await press(page, "Cancel task")
        await expect(answer(page).locator(".status")).to_have_text("Canceled")
        assert [url for url in asked if not url.startswith(f"{base}/")] == []
    expect_problems(page, "net::ERR_", "503")


MARKDOWN = {
    "# A\ntext\nmore": "<h3>A</h3><p>text\nmore</p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    "`*d*` ~~e~~": "<p><code>*d*</code> <del>e</del></p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*": "<p>snake_case_name, 2 * 3 * 4, *a*</p>",
    r"C:\_x\*.txt \\pc\_a\b **\d+\.x**": r"<p>C:\_x\*.txt \\pc\_a\b <strong>\d+\.x</strong></p>",
    "- a\n  1. b": "<ul><li><p>a</p><ol><li><p>b</p></li></ol></li></ul>",
    "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
    "a|b\n-|-\n1|2\\|3": "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>1</td><td>2|3</td></tr></tbody></table>",
    "````\n```\n# a": "<pre><code>```\n# a</code></pre>",
    "[a](https://example.org/x_(y)) https://example.org.": "<p><a>a</a> <a>https://example.org</a>.</p>",
    "[a](data:text/html,b) <b>c</b>": "<p><span>a</span> &lt;b&gt;c&lt;/b&gt;</p>",
}
RENDER = """async (texts) => {
    const { markdown } = await import("/console/static/lib/markdown.js");
    return texts.map((text) => markdown(text).innerHTML);
}"""
LAY_OUT = """async (pairs) => {
    const { layOut } = await import("/console/static/map/layout.js");
    const { nodes } = layOut(pairs.map(([caller, callee]) => ({ caller, callee, outside: false })));
    return nodes.map(({ name, column, y }) => [name, column, y]);
}"""


async def test_markdown_and_the_layout_of_a_map(page, mesh):
    await page.goto(f"{mesh.url}/console")
    shown = await page.evaluate(RENDER, list(MARKDOWN))
    noise = r"<button.*?</button>|</?div[^>]*>| [\w-]+=\"[^\"]*\""
    assert [re.sub(noise, "", each) for each in shown] == list(MARKDOWN.values())

    began = time.monotonic()
    unclosed = ["*a ", "[", "[a](", "`a``", "> ", "- ", "|", " ", "_a ", "http://", "\\"]
    assert all(await page.evaluate(RENDER, [mark * 10_000 + "." for mark in unclosed]))
    assert time.monotonic() - began < 30

    placed = await page.evaluate(LAY_OUT, ["ab", "bc", "ca", "cc", "ac", "ad"])
    assert {name: column for name, column, _ in placed} == {"a": 0, "b": 1, "c": 2, "d": 1}
    assert len({(column, y) for _, column, y in placed}) == 4
