"""The inbox, an operator's acts on tasks, and usage."""

import asyncio
import shlex
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest
from playwright.async_api import expect

from moot import Agent, Context, Failed
from tests.cli.command import moot
from tests.gateway.console.agents import MARKUP
from tests.gateway.console.steps import expect_problems, poll_until, press, sign_in, tab_to
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually

RULES = {
    "policy": {"groups": {"managers": ["max", "mia"]}, "agents": {"*": {}}},
    "quotas": {"daily": {"user": "spender*", "per": "day", "tasks": 2, "cost": 10}},
}
AMOUNT = {"properties": {"amount": {"type": "integer", "maximum": 50}}, "required": ["amount"]}
prices, runs, broken = {}, Counter(), set()


def shop():
    agent = Agent("shop", "Sells things.")

    @agent.skill()
    async def refund(ctx: Context):
        """Ask the managers."""
        schema = AMOUNT if ctx.text == "How much?" else None
        week = timedelta(days=7, minutes=30)
        answer = await ctx.ask(ctx.text, to="group:managers", schema=schema, timeout=week)
        return f"{answer.sender}: {answer.data or answer.text}"

    @agent.skill()
    async def order(ctx: Context):
        """Ask the caller twice."""
        await ctx.step("price", str, prices.get(ctx.text))
        return [(await ctx.ask("Size?")).text, (await ctx.ask("PIN?", auth=True)).text]

    @agent.skill()
    async def remind(ctx: Context):
        """Sleep."""
        await ctx.sleep(timedelta(days=2, minutes=30))

    @agent.skill()
    async def ship(ctx: Context):
        """Take three steps."""

        def take(step):
            runs[ctx.text, step] += 1
            if step == "post" and ctx.text in broken:
                raise Failed("The post office is shut")

        if ctx.text == "urn":
            await ctx.undo("put back", str)
        for step in "pick", "pack", "post":
            await ctx.step(step, take, step)
        return "Shipped"

    @agent.skill()
    async def spend(ctx: Context):
        """Use a model."""
        await ctx.spend(tokens=1500, cost=0.1, model=ctx.text)
        return "Spent"

    return agent


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, shop(), config=RULES, auth=True) as running:
        yield running


async def listed(mesh, count, **filters):
    """Wait until this many tasks pass the filters, and return them."""

    async def found():
        page = (await mesh.get("/admin/tasks", limit=100, **filters)).json()
        return len(page["tasks"]) == count and page

    return (await eventually(found, what=f"{count} tasks with {filters}"))["tasks"]


async def start(mesh, skill, user, *texts):
    def message(text):
        said = {"messageId": f"{user} {text}", "role": "ROLE_USER", "parts": [{"text": text}]}
        return {**said, "metadata": {"skill": skill}}

    for text in texts:
        body = {"message": message(text), "configuration": {"returnImmediately": True}}
        url = f"{mesh.url}/agents/shop/rest/message:send"
        headers = {**mesh.headers(user), "a2a-version": "1.0"}
        (await mesh.http.post(url, json=body, headers=headers)).raise_for_status()


async def by_keyboard(page, name, role="button"):
    await tab_to(page, page.get_by_role(role, name=name, exact=True))
    await page.keyboard.press("Enter")


async def test_a_manager_works_through_the_inbox(page, mesh):
    await start(mesh, "refund", "ann", f"Refund *{MARKUP}*?", "Second?", "Third?", "How much?")
    await listed(mesh, 4, user="ann", status="suspended")
    await page.clock.install()
    await sign_in(page, mesh, caller="max")
    await by_keyboard(page, "Inbox 4 waiting", "link")
    cards = page.locator(".inbox > li")
    first, second, third, form = (
        cards.filter(has_text=text) for text in (f"*{MARKUP}*", "Second?", "Third?", "How much?")
    )
    await expect(first).to_contain_text("For ann, to group:managers")
    await expect(first).to_contain_text("7 days left")

    await form.get_by_label("amount").fill("51")
    place = await second.evaluate("card => card.offsetTop")
    await first.get_by_role("button", name="Yes").dblclick(delay=100)
    await expect(first).to_contain_text("You answered “yes”.")
    await expect(page.locator(".badge")).to_have_text("3 waiting")
    assert await second.evaluate("card => card.offsetTop") == place
    await tab_to(page, second.get_by_role("button", name="No"))
    await page.keyboard.press("Enter")
    await page.keyboard.press("Enter")
    await expect(second).to_contain_text("You answered “no”.")

    waiting = (await mesh.get("/inbox", "mia")).json()["questions"]
    (taken,) = [each["id"] for each in waiting if each["question"] == "Third?"]
    await mesh.post(f"/inbox/{taken}", {"text": "yes"}, "mia")
    await poll_until(page, partial(expect(third).to_contain_text, "This question has closed"))
    await expect(third.get_by_role("button", name="Yes")).to_be_disabled()

    await form.get_by_label("amount").press("Enter")  # What was typed has outlasted the polls.
    await expect(form.locator(".mistake")).to_contain_text("50")
    await form.get_by_label("amount").fill("40")
    await page.keyboard.press("Enter")
    await expect(page.locator(".badge")).to_be_hidden()
    results = set()
    for task in await listed(mesh, 4, user="ann", status="completed"):
        detail = (await mesh.get(f"/admin/tasks/{task['id']}/detail")).json()
        results.add(detail["task"]["artifacts"][0]["parts"][0]["text"])
    assert results == {"max: yes", "max: no", "mia: yes", "max: {'amount': 40}"}


async def test_an_answer_cannot_reach_the_next_question_of_its_task(page, mesh):
    asking = await mesh.send("boots", "shop", "bob", skill="order")
    await page.clock.install()
    await sign_in(page, mesh, "#/inbox", "bob")
    await page.get_by_label("Your answer").fill("late")
    answered = asyncio.Event()

    async def answer_elsewhere_first(route):
        await mesh.post(f"/inbox/{asking.task_id}", {"text": "44"}, "bob")
        await listed(mesh, 1, user="bob", status="auth-required")
        await route.continue_()
        answered.set()

    await page.route("**/inbox/*", answer_elsewhere_first, times=1)
    await page.keyboard.press("Enter")
    await answered.wait()
    await expect(page.get_by_label("Credential")).to_have_attribute("type", "password")
    await expect(page.locator(".outcome").first).to_contain_text(
        "closed. Your answer was not taken"
    )
    await page.get_by_label("Credential").fill("1234")
    await page.keyboard.press("Enter")
    await expect(page.locator(".outcome").last).to_have_text("You answered.")
    await listed(mesh, 1, user="bob", status="completed")
    detail = await mesh.get(f"/admin/tasks/{asking.task_id}/detail")
    assert '"late"' not in detail.text
    expect_problems(page, "status of 4")


async def test_an_operator_finds_and_cancels_waiting_tasks(page, mesh):
    await start(mesh, "remind", "cat", "water the ferns", "water the roses", "feed the fish")
    await start(mesh, "remind", "dan", "water the lawn")
    await start(mesh, "refund", "dan", "May I?")
    await listed(mesh, 2, user="dan", status="suspended")
    await sign_in(page, mesh, "#/tasks?user=dan")
    rows = page.locator("tbody tr")
    await expect(rows.filter(has_text="May I?")).to_contain_text("answer from group:managers until")
    await expect(rows.filter(has_text="lawn")).to_contain_text("(2 days left)")
    await press(page, "May I?", "link")
    await expect(page.locator(".waits")).to_contain_text("Waiting for an answer from group:")
    await page.get_by_role("button", name="Cancel task").dblclick()
    await press(page, "Cancel 1 task")
    await expect(page.locator(".heading .status")).to_have_text("Canceled")

    await page.locator(".back").click()
    await expect(page.get_by_label("User")).to_have_value("dan")
    await page.get_by_label("User").fill("cat")
    await expect(page.locator("#user-names option[value=cat]")).to_be_attached()
    await page.get_by_label("Words of the request").fill("water")
    await expect(rows.get_by_role("link")).to_have_text(["water the roses", "water the ferns"])
    await by_keyboard(page, "Cancel all…")
    await expect(page.get_by_role("button", name="Go back")).to_be_focused()
    await start(mesh, "remind", "cat", "water the palm")  # It is not among those confirmed.
    await page.get_by_role("button", name="Cancel 2 tasks").dblclick()
    await expect(page.get_by_role("dialog")).to_contain_text("2 tasks were cancelled.")
    left = await listed(mesh, 3, status="suspended")
    assert {each["title"] for each in left} == {"feed the fish", "water the lawn", "water the palm"}


async def test_an_operator_resumes_held_tasks(page, mesh):
    for item in "hat", "cap":
        asking = await mesh.send(item, "shop", "eve", skill="order")
        prices[item] = 2
        await mesh.post(f"/inbox/{asking.task_id}", {"text": "small"}, "eve")
    await listed(mesh, 2, status="held")
    await sign_in(page, mesh, "#/tasks?state=held")
    await expect(page.locator(".wait").first).to_contain_text("price")
    await press(page, "hat", "link")
    await expect(page.locator(".heading .status")).to_have_text("Held")
    await expect(page.get_by_role("treeitem").first).to_contain_text("Held")
    await by_keyboard(page, "Resume")
    await by_keyboard(page, "Resume 1 task")
    await expect(page.get_by_role("alert")).to_contain_text("It is still held")

    await page.go_back()
    await press(page, "Resume all…")
    await page.get_by_label("If a step still differs").select_option("use-record")
    await press(page, "Resume 2 tasks")
    await expect(page.get_by_role("dialog")).to_contain_text("2 tasks were resumed.")
    await listed(mesh, 2, user="eve", status="auth-required")


async def test_an_operator_retries_from_a_step_and_for_a_list(page, mesh):
    broken.update(["vase", "lamp"])
    await start(mesh, "ship", "fay", "vase", "lamp")
    await listed(mesh, 2, user="fay", status="failed")
    broken.clear()
    await sign_in(page, mesh, "#/tasks?user=fay&state=failed")
    await press(page, "vase", "link")
    await page.get_by_role("treeitem").filter(has_text="pack").click()
    await by_keyboard(page, "Retry from here")
    await expect(page.locator("dialog li")).to_contain_text(
        ["pick is reused", "pack runs again", "post runs again"]
    )
    await page.get_by_role("button", name="Retry 1 task").dblclick()
    await expect(page.locator(".heading .status")).to_have_text("Completed")

    await page.locator(".back").click()
    await press(page, "Retry all…")
    await press(page, "Retry 2 tasks")
    await expect(page.get_by_role("dialog")).to_contain_text("1 task was retried.")
    await expect(page.get_by_role("dialog")).to_contain_text("has been retried already")
    await listed(mesh, 2, user="fay", status="completed")
    assert [runs["vase", step] for step in ("pick", "pack", "post")] == [1, 2, 2]
    assert [runs["lamp", step] for step in ("pick", "pack", "post")] == [1, 1, 2]


async def test_a_retry_that_needs_an_option_says_how_to_give_it(page, mesh):
    broken.add("urn")
    await start(mesh, "ship", "flo", "urn")
    (failed,) = await listed(mesh, 1, user="flo", status="failed")
    broken.clear()
    await sign_in(page, mesh, f"#/tasks/{failed['id']}")
    await press(page, "Retry")
    said = await page.get_by_role("dialog").get_by_role("alert").inner_text()
    command = said.partition(": moot ")[2].replace("UNDO=STEP", "'put back='")
    token = mesh.token("operator")
    await asyncio.to_thread(moot, mesh.folder, *shlex.split(command), "--token", token)
    await listed(mesh, 1, user="flo", status="completed")
    expect_problems(page, "400")


async def test_a_later_page_keeps_its_rows_as_they_change(page, mesh):
    await start(mesh, "remind", "gus", *(f"note {n}" for n in range(27)))
    tasks = await listed(mesh, 27, user="gus", status="suspended")
    await page.clock.install()
    await sign_in(page, mesh, "#/tasks?state=suspended", "gus")
    await expect(page.locator(".pager")).to_contain_text("1–25 of 27")
    await expect(page.get_by_role("button", name="Cancel all…")).to_have_count(0)
    await press(page, "Next page")
    await expect(page.locator(".pager")).to_contain_text("26–27 of 27")
    for task in tasks[-2:]:
        await mesh.post("/admin/tasks/cancel", {"id": task["id"]})
    states = expect(page.locator("tbody .status"))
    await poll_until(page, partial(states.to_have_text, ["Canceled"] * 2))
    await expect(page.locator(".pager")).to_contain_text("Page 2 · 25 tasks")
    await page.reload()
    await states.to_have_text(["Canceled"] * 2)

    await press(page, tasks[-1]["title"], "link")
    await page.locator(".back").click()
    await expect(page.get_by_label("State")).to_have_value("suspended")


async def test_usage_is_charted_and_held_against_quotas(page, mesh):
    for user, model in ("spender", "big-4.5"), ("spender", MARKUP), ("spender-b", "big-4.5"):
        await mesh.send(model, "shop", user, skill="spend")
    await sign_in(page, mesh, "#/usage?days=7")
    await expect(page.locator(".chart li")).to_have_text(["spender", "spender-b"])
    tall, short = [await bar.bounding_box() for bar in await page.locator(".chart rect").all()]
    assert tall["height"] == pytest.approx(2 * short["height"], abs=1)
    assert short["y"] + short["height"] == pytest.approx(tall["y"], abs=1)
    await expect(page.locator(".quotas > li").first).to_contain_text("Used up2 of 2 tasks a day")

    await page.get_by_label("Measure").select_option("cost")
    await page.get_by_label("Split").select_option("model")
    await expect(page.locator(".chart li")).to_have_text(["big-4.5", MARKUP])
    await page.get_by_text("The chart as a table").press("Enter")
    await expect(page.locator(".daily thead th")).to_have_text(["Day", "big-4.5", MARKUP])
    await expect(page.locator(".daily tbody tr")).to_have_count(7)
    await expect(page.locator(".daily td", has_not_text="0.00")).to_have_text(["0.20", "0.10"])
    await by_keyboard(page, MARKUP, "link")
    await expect(page.locator(".chart li")).to_have_text(["spender"])

    await press(page, "Sign out")
    await expect(page.get_by_label("Or paste a token")).to_be_visible()
    await sign_in(page, mesh, "#/usage", "spender-b")
    await expect(page.locator(".total")).to_have_text(["1,500", "0.10", "1"])
    await expect(page.locator(".chart li")).to_have_text(["shop"])
