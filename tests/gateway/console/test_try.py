"""The Try page loses no work, and does nothing that its user did not see."""

import asyncio
import json
import os
import re

import pytest
from playwright.async_api import expect

from tests.gateway.console import try_agents
from tests.gateway.console.steps import answer, expect_problems, go, press, say, sign_in
from tests.gateway.mesh import running_mesh

FOLD = """async (events) => {
    const { apply, standingOf } = await import("/console/static/lib/lifecycle.js");
    let task = null;
    return events.map((event) => {
        task = apply(task, event);
        return [standingOf(task), task.artifacts.map((each) => each.artifactId).join("")];
    });
}"""


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, try_agents.office(), try_agents.diner(), auth=True) as running:
        yield running


async def test_a_stale_answer_is_refused_and_the_current_question_shown(page, mesh):
    asked = await mesh.send("all", "office", caller="operator", skill="purge")
    await sign_in(page, mesh, f"#/try?agent=office&task={asked.task_id}")
    await expect(answer(page).locator(".question")).to_contain_text('"a"')
    await mesh.send("no", "office", caller="operator", task_id=asked.task_id)
    await press(page, "Approve")
    await expect(answer(page).locator(".question")).to_contain_text('"b"')
    await expect(page.get_by_role("alert")).to_contain_text("Your answer was not used")
    await press(page, "Deny")
    await expect(answer(page)).to_contain_text("Deleted []")
    expect_problems(page, "400")


async def test_pauses_are_named_and_withdrawn_artifacts_dropped(page, mesh):
    await sign_in(page, mesh, "#/try?agent=office&skill=nap")
    await say(page, "now")
    await expect(answer(page).locator(".status")).to_have_text("Suspended")
    await press(page, "Cancel task")
    await expect(answer(page).locator(".status")).to_have_text("Canceled")

    status = {"state": "TASK_STATE_WORKING"}
    gone = {"artifactId": "b", "metadata": {"urn:moot:ext:withdrawn:v1": True}}
    events = [
        {"task": {"status": status, "artifacts": [{"artifactId": "a"}, {"artifactId": "b"}]}},
        {"statusUpdate": {"status": status, "metadata": {"held": {"reason": "version"}}}},
        {"statusUpdate": {"status": status, "metadata": {"held": None}}},
        {"artifactUpdate": {"artifact": gone}},
    ]
    wanted = [["working", "ab"], ["held", "ab"], ["working", "ab"], ["working", "a"]]
    assert await page.evaluate(FOLD, events) == wanted


async def test_a_conversation_comes_back_after_a_reload_and_from_the_list(page, mesh):
    await sign_in(page, mesh, "#/try?agent=office&skill=story", caller="reader")
    await say(page, "a story")
    await expect(page.get_by_label("Credential")).to_be_focused()
    await page.keyboard.type("sesame\n")
    await expect(answer(page)).to_contain_text("About whom?")
    await page.get_by_label("Message").fill("Ada")
    await page.reload()
    await expect(answer(page)).to_contain_text("About whom?")
    await expect(page.get_by_label("Message")).to_have_value("Ada")
    await page.keyboard.press("Enter")
    await expect(answer(page).locator(".prose")).to_have_text("Once Ada")
    address = page.url

    async with page.expect_response(lambda response: response.url.endswith(":subscribe")):
        await page.reload()
    await expect(page.get_by_role("button", name="Cancel task")).to_be_visible()
    try_agents.go_on.set()
    await expect(answer(page).locator(".prose")).to_have_text("Once Ada won.")
    asked = ["a story", "Answer sent, and not shown", "Ada"]
    await expect(page.locator(".asked")).to_have_text(asked)
    assert "sesame" not in await page.content() + await page.evaluate(
        "JSON.stringify(sessionStorage)"
    )

    await press(page, "New conversation")
    await expect(page.locator(".turn")).to_have_count(0)
    await page.get_by_label("Message").fill("a private draft")
    await go(page, "#/map")
    await press(page, "Try", "link")
    await expect(page.get_by_label("Message")).to_have_value("a private draft")
    await page.get_by_role("button", name="Earlier").press("Enter")
    await expect(page.get_by_role("link", name="a story")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.locator(".asked")).to_have_text(asked)
    assert page.url.partition("context=")[2] == address.partition("context=")[2] != ""
    await press(page, "Sign out")
    await expect(page.locator("h1")).to_have_text("Sign in")
    assert "private" not in await page.evaluate("JSON.stringify(sessionStorage)")


async def click_again(page, target):
    """Give the second click of a double click, once the page has put `target` under the pointer."""
    await target.hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)


async def run_curl(page, mesh):
    await press(page, "Copy as curl")
    command = await page.locator("dialog pre").text_content()
    await page.keyboard.press("Escape")
    variables = {"PATH": os.environ["PATH"], "MOOT_TOKEN": mesh.token("operator")}
    pipe = asyncio.subprocess.PIPE
    shell = await asyncio.create_subprocess_shell(command, stdout=pipe, env=variables)
    return (await shell.communicate())[0].decode()


async def test_a_double_click_approves_one_call_and_curl_repeats_the_answers(page, mesh):
    await sign_in(page, mesh, "#/try?agent=office&skill=purge")
    await say(page, "it's all")
    await press(page, "Approve")
    await expect(answer(page).locator(".question")).to_contain_text('"b"')
    approve = page.get_by_role("button", name="Approve")
    await expect(approve).to_be_enabled()
    await click_again(page, approve)
    await page.get_by_role("button", name="Deny").press("Enter")
    await expect(answer(page)).to_contain_text("Deleted [a]")
    assert "Deleted [a]" in await run_curl(page, mesh)


async def test_each_mistake_is_at_its_field_and_a_form_is_sent_once(page, mesh):
    async def says(**mistakes):
        await page.get_by_role("button", name="Send").press("Enter")
        for name, words in mistakes.items():
            await expect(page.get_by_label(name)).to_have_accessible_description(words)
        await expect(page.locator(".mistake:visible")).to_have_count(len(mistakes))
        await expect(page.get_by_label(next(iter(mistakes)))).to_be_focused()

    await sign_in(page, mesh, "#/try?agent=diner")
    await page.get_by_label("day").press_sequentially("02302030")
    for name, value in {"guests": "0", "name": "A", "phone": "x", "floors": '[1, "b"]'}.items():
        await page.get_by_label(name).fill(value)
    await says(
        day="Enter a whole date that exists.",
        guests="Enter more than 0.",
        name="Use at least 2 characters.",
        phone=r"Write this in the expected form: ^\d+$",
        floors="Item 2: Enter a whole number.",
    )
    for name, value in {"day": "2030-05-17", "guests": "2", "name": "Cy", "floors": ""}.items():
        await page.get_by_label(name).fill(value)
    await page.get_by_label("phone").fill("é")  # Only the agent can judge this one.
    await says(phone="Write this in the expected form.")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await page.get_by_label("phone").fill("5")
    await press(page, "Send")
    await expect(answer(page).locator(".status")).to_have_text("Completed")
    await click_again(page, page.get_by_role("button", name="Send"))
    await page.get_by_label("Message").press("Enter")
    await expect(page.locator(".turn")).to_have_count(1)
    assert try_agents.bookings.count("Cy") == 1
    expect_problems(page, "400")


async def test_the_routers_question_and_an_agents_are_forms(page, mesh):
    await sign_in(page, mesh, "#/try?router=1")
    await say(page, "book a table for dinner")
    await expect(page.get_by_label("day")).to_be_focused()
    await page.keyboard.type("05172030")
    await page.get_by_label("guests").fill("4")
    await page.reload()
    await page.get_by_label("name").press_sequentially("Di\n")
    await expect(answer(page)).to_contain_text("Table for 4 on 2030-05-17 for Di")
    await page.reload()
    await expect(page.locator(".asked")).to_contain_text(["book a table", '"Di"'])
    assert "Table for 4 on 2030-05-17 for Di" in await run_curl(page, mesh)

    await go(page, "#/try?agent=office&skill=poll")
    await say(page, "me")
    await page.get_by_label("answer").press_sequentially("6\n")
    await expect(page.locator(".mistake")).to_have_text("Enter 5 or less.")
    await page.keyboard.press("Backspace")
    await page.keyboard.type("0\n")
    await expect(answer(page)).to_contain_text("Rated 0")


async def test_parts_stay_apart_and_each_has_its_own_download(page, mesh):
    async def saved(name):
        async with page.expect_download() as saving:
            await press(page, f"Download {name}")
        return json.loads((await (await saving.value).path()).read_text())

    await sign_in(page, mesh, "#/try?agent=office&skill=report")
    await say(page, "it")
    texts = ["I made the report.", r"See C:\dir\_x\*.txt"]
    await expect(answer(page).locator(".prose")).to_have_text(texts)
    assert await saved("report.json") == {"ok": True}
    assert [await saved(f"rows-{n}.json") for n in (1, 7)] == [{"n": 0}, {"n": 6}]
    await press(page, "Trace", "link")
    await expect(page.locator(".inspector")).to_contain_text(texts[0])
    assert await saved("report.json") == {"ok": True}


async def test_a_cancel_waits_for_an_agent_that_is_down(page, mesh):
    running = await mesh.add(try_agents.office("annex"))
    await sign_in(page, mesh, "#/try?agent=annex&skill=drone")
    await say(page, "speak")
    await expect(answer(page).locator(".prose")).to_have_text("one two")
    await running.aclose()
    await press(page, "Cancel task")
    await expect(answer(page)).to_contain_text("Cancelling as soon as the agent is back")
    await expect(page.get_by_role("button", name="Try again")).to_have_count(0)
    await page.reload()
    await expect(answer(page)).to_contain_text("Cancelling as soon as the agent is back")
    running = await mesh.add(try_agents.office("annex"))
    await expect(answer(page).locator(".status")).to_have_text("Canceled")
    await expect(answer(page).locator(".prose")).to_have_text("one two")
    await running.aclose()
    expect_problems(page, "503", "net::ERR_")


async def test_a_question_that_was_cancelled_elsewhere_blocks_nothing(page, mesh):
    asked = await mesh.send("me", "office", caller="operator", skill="poll")
    await sign_in(page, mesh, f"#/try?agent=office&skill=report&task={asked.task_id}")
    await expect(page).to_have_url(re.compile(asked.context_id))
    await expect(answer(page)).to_contain_text("Stars?")
    async with mesh.client("office", "operator") as client:
        await client.cancel(asked.task_id)
    await say(page, "3")
    await expect(answer(page).locator(".status")).to_have_text("Canceled")
    await expect(page.get_by_label("Message")).to_have_value("3")
    await press(page, "Send")
    await expect(answer(page)).to_contain_text("I made the report.")
    expect_problems(page, "400")
