"""The console keeps a person's place, and what matters in sight."""

import asyncio
from itertools import combinations

from playwright.async_api import expect

from tests.gateway.console import agents
from tests.gateway.console.steps import answer, expect_problems, go, press, say, sign_in

SELECTED = "getSelection().toString()"
IS_INSIDE = """(inner, selector) =>
    inner.getBoundingClientRect().right <= inner.closest(selector).getBoundingClientRect().right"""
LABELS = """async (pairs) => {
    const { graph } = await import("/console/static/map/graph.js");
    const edges = pairs.map(([caller, callee]) => ({ caller, callee, calls: 12, failed: 3 }));
    const health = Object.fromEntries([..."abcd"].map((name) => [name, "healthy"]));
    document.body.replaceChildren(graph(edges, health, new Set(), String));
    return [...document.querySelectorAll(".edge text")].map((each) => {
        const { x, y, width, height } = each.getBBox();
        return [x, y, x + width, y + height];
    });
}"""


async def redrawn(page, selector):
    old = await page.locator(selector).first.element_handle()
    await page.wait_for_function("old => !old.isConnected", arg=old)


async def test_a_list_keeps_its_page_and_the_focus(page, mesh):
    await asyncio.gather(*(mesh.send("Rome", "fares") for _ in range(26)))
    await sign_in(page, mesh, "#/tasks?agent=fares")
    await page.get_by_label("Next page").press("Enter")
    await expect(page.locator(".pager")).to_contain_text("26–26 of 26")
    await expect(page.get_by_label("Next page")).to_be_focused()
    await press(page, "Rome", "link")
    await expect(page.get_by_role("tree")).to_be_visible()
    await page.go_back()
    await expect(page.locator(".pager")).to_contain_text("26–26 of 26")

    await go(page, "#/agents?offset=480")
    await expect(page.locator(".agent h2").first).to_have_text("clerk")


async def test_a_live_page_keeps_the_selection_and_the_focus(page, mesh):
    waiting = await mesh.send("Rome", "travel", caller="operator", skill="book_flight")
    await sign_in(page, mesh, f"#/tasks/{waiting.task_id}")
    await page.get_by_text(waiting.task_id).click()
    await redrawn(page, ".facts")
    assert await page.evaluate(SELECTED) == waiting.task_id

    await mesh.send("hello", "marked-up", caller="first")
    await mesh.send("hello", "marked-up", caller="second")
    await go(page, "#/map?around=marked-up")
    links = page.locator("tbody a")
    await expect(links).to_have_count(2)
    await links.last.focus()
    await mesh.send("hello", "marked-up", caller="first")
    await expect(page.locator("tbody")).to_contain_text("2 (100%)")
    await expect(links.last).to_be_focused()

    await go(page, "#/try?agent=clerk&skill=wait")
    await say(page, "now")
    await expect(answer(page)).to_contain_text("Waiting in line")
    await page.get_by_role("button", name="Copy as curl").press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("moot token operator")
    await page.get_by_text("Cancel task").dispatch_event("click")
    await expect(answer(page).locator(".status")).to_have_text("Canceled")
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("button", name="Copy as curl")).to_be_focused()


async def test_choosing_an_agent_and_sending_a_form_by_keyboard(page, mesh):
    await sign_in(page, mesh, "#/try")
    await page.get_by_label("Agent", exact=True).focus()
    for name in "clerk", "fares":
        await page.keyboard.press("ArrowDown")
        await expect(page.locator(".opening h2")).to_have_text(f"Talk to {name}")

    await go(page, "#/try?agent=clerk&skill=label")
    await page.get_by_label("town").press_sequentially("Rome\n")
    await expect(answer(page)).to_contain_text("To [Rome]")
    await page.get_by_label("Skill").select_option("tidy")
    await say(page, "")
    await expect(answer(page)).to_contain_text("Tidied")
    await page.get_by_label("Skill").select_option("fill_in")
    await page.get_by_label("names").press_sequentially("a\nb")
    await expect(page.get_by_label("names")).to_have_value("a\nb")


async def test_a_file_shows_what_it_is(page, mesh):
    await sign_in(page, mesh, "#/try?agent=clerk&skill=enclose")
    await say(page, "them")
    shown = [r"bill\u202efdp.exe", "a.png", "https://example.org/elsewhere"]
    await expect(page.locator(".file")).to_contain_text(shown)
    await expect(page.locator(".picture")).to_be_hidden()


async def test_a_page_opened_during_an_outage_loads_by_itself(page, mesh):
    await sign_in(page, mesh, "#/map")
    await page.route("**/console/api/agents?*", lambda route: route.abort(), times=1)
    await go(page, "#/try")
    await expect(page.get_by_role("alert")).to_contain_text("did not answer")
    await expect(page.get_by_label("Message")).to_be_visible()
    expect_problems(page, "net::ERR_")


async def test_long_names_push_nothing_out_of_sight(page, mesh):
    name = "w" * 64
    running = await mesh.add(agents.fares(name))
    failed = await mesh.send("Atlantis", name, caller="c" * 64)
    await sign_in(page, mesh)
    for place, selector, box in [
        (f"#/tasks/{failed.task_id}", ".span .flag", ".label"),
        (f"#/tasks?agent={name}", "td .status", ".panel"),
        (f"#/map?around={name}", "td .toned", ".panel"),
        (f"#/audit?agent={name}", "td .status", ".panel"),
    ]:
        await go(page, place)
        for width in 1280, 800, 390:
            await page.set_viewport_size({"width": width, "height": 700})
            assert await page.locator(selector).first.evaluate(IS_INSIDE, box), (place, width)
    await running.aclose()


async def test_no_count_on_the_map_covers_another(page, mesh):
    await sign_in(page, mesh)
    boxes = await page.evaluate(LABELS, ["ac", "ad", "bc", "bd"])
    assert len(boxes) == 4
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
