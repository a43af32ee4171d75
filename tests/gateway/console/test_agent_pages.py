"""The pages of agents tell the truth about those that stop, change and come back."""

import asyncio

import pytest
from playwright.async_api import expect

from moot import Agent, Context
from moot.match.embedder import load
from moot.protocol.errors import UsageError
from moot.settings import LIGHT_MODEL
from tests.gateway.console.steps import go, poll_until, press, sign_in, tab_to
from tests.gateway.mesh import payroll, running_mesh, travel, weather
from tests.support.waiting import eventually

LONG = "Keeps the books. " * 40
VAGUE = {"lexical": "is it in", "semantic": "holiday"}


def ledger(version):
    is_new = version == "1.1.0"
    agent = Agent("ledger", LONG + ("Now in euros." if is_new else "In pounds."), version=version)

    @agent.skill()
    async def balance(ctx: Context):
        """Give the balance."""

    if is_new:

        @agent.skill(tags=["money"], examples=["refund order 7"])
        async def refund(ctx: Context, order: int, reason: str = ""):
            """Refund an order."""

    return agent


@pytest.mark.parametrize("model", ["none", LIGHT_MODEL])
async def test_search_shows_a_stopped_agent_and_marks_what_is_unsure(page, tmp_path, model):
    async def found(text):
        return (await mesh.get("/console/api/agents", text=text)).json()

    async def has_model():
        return (await found(""))["method"] == method

    method = "lexical" if model == "none" else "semantic"
    try:
        if method == "semantic":
            await asyncio.to_thread(load, model, None)
    except UsageError as error:
        pytest.skip(str(error))
    need, names = "will it snow in Oslo tomorrow?", page.locator(".agent h2")
    async with running_mesh(tmp_path, travel(), payroll(), search_model=model, auth=True) as mesh:
        await (await mesh.add(weather())).aclose()
        assert (await found(need))["agents"][0]["name"] == "weather"
        await mesh.restart()
        await eventually(has_model)
        assert "weather" not in await mesh.find(text=need)
        await sign_in(page, mesh)
        await page.keyboard.press("/")
        await page.keyboard.type(need)
        await expect(names).to_have_text(["weather"])
        await expect(page.locator(".agent .status")).to_have_text("Down")
        await expect(page.get_by_text("Unsure match")).to_have_count(0)
        await tab_to(page, names.get_by_role("link"))
        await page.keyboard.press("Enter")
        await expect(page.locator("h1")).to_have_text("weather")
        await page.locator(".back").press("Enter")
        await expect(page.get_by_role("searchbox")).to_have_value(need)

        await page.get_by_role("searchbox").fill("qzx vbnm wrtp")
        await expect(page.locator(".empty")).to_contain_text("No agent matches")
        await page.get_by_role("searchbox").fill(VAGUE[method])
        await expect(page.locator(".notice")).to_contain_text("No agent is a sure match")
        await expect(page.get_by_text("Unsure match")).to_have_count(await names.count())

        await mesh.http.delete(f"{mesh.url}/registry/foreign/weather", headers=mesh.headers())
        assert "weather" not in [each["name"] for each in (await found(need))["agents"]]
        await page.close()


async def test_history_shows_a_rollback_and_each_change_in_full(page, tmp_path):
    revisions = page.locator(".skills > li")
    await page.clock.install()
    async with running_mesh(tmp_path, auth=True) as mesh:
        for version in "1.0.0", "1.0.0", "1.1.0":
            await (await mesh.add(ledger(version))).aclose()
        running = await mesh.add(ledger("1.0.0"))
        await sign_in(page, mesh, "#/agents/ledger")
        await tab_to(page, page.get_by_role("tab", name="Skills"))
        await page.keyboard.press("End")
        versions = ["Version 1.0.0", "Version 1.1.0", "Version 1.0.0"]
        await expect(revisions.locator("h2")).to_have_text(versions)
        await expect(revisions.first).to_contain_text("back to an earlier card")
        await expect(revisions.first).to_contain_text("Skill refund (removed)")
        await expect(page.get_by_text("on 1 instance")).to_have_count(1)
        upgrade = revisions.nth(1)
        await expect(upgrade).to_contain_text(LONG + "Now in euros.")
        await expect(upgrade.locator("mark")).to_have_text(["In pounds.", "Now in euros."])
        await expect(upgrade).to_contain_text("Description: Refund an order.")
        await expect(upgrade).to_contain_text("Input order: (type: integer, required: yes)")
        await expect(upgrade).not_to_contain_text("{")

        await running.aclose()
        await poll_until(
            page, lambda **wait: expect(revisions.locator(".lit")).to_have_count(0, **wait)
        )
        await expect(page.get_by_role("tab", name="History")).to_be_focused()
        await page.goto("about:blank")
        await mesh.restart()
        await page.goto(f"{mesh.url}/console#/agents/ledger")
        await expect(page.locator(".facts dd")).to_contain_text(["Verified", "1.0.0", "0"])
        await expect(page.locator(".skills h2")).to_have_text(["Balance"])
        await press(page, "History", "tab")
        await expect(revisions.locator("h2")).to_have_text(versions)
        await go(page, "#/agents?show=unverified")
        await expect(page.locator(".empty")).to_contain_text("No agent matches")
        await page.close()
