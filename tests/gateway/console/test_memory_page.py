"""The Memory page shows a user's memories as text, and forgets them."""

from playwright.async_api import expect

from tests.gateway.console.agents import MARKUP
from tests.gateway.console.steps import press, sign_in
from tests.gateway.mesh import running_mesh
from tests.memory.keeper import Keeper, agent


async def test_a_user_finds_and_forgets_memories(page, tmp_path):
    async with running_mesh(tmp_path, agent, auth=True) as mesh:
        async with mesh.client("keeper", "ana") as ana, mesh.client("keeper", "bo") as bo:
            paris = await Keeper(ana).add("I live in Paris")
            await Keeper(ana).add("Speaks French", cites=[paris])
            await Keeper(ana).add(MARKUP, supersedes=[paris])
            await Keeper(bo).add("I live in Rome")
        shown, cards = page.locator(".memories .remembered"), page.locator(".memories > li")
        await sign_in(page, mesh, "#/memory", caller="ana")
        await expect(shown).to_have_text([MARKUP, "Speaks French", "I live in Paris"])
        await expect(cards.last).to_contain_text("Superseded")
        await page.get_by_label("Search memories").fill("french")
        await expect(shown.first).to_have_text("Speaks French")
        await page.get_by_label("Search memories").fill("")
        await cards.filter(has_text="Paris").get_by_role("button").click()
        await page.get_by_role("dialog").get_by_role("button", name="Forget").click()
        await expect(shown).to_have_text([MARKUP])
        await press(page, "Forget everything")
        await page.get_by_role("dialog").get_by_role("button", name="Forget").click()
        await expect(page.locator(".empty")).to_contain_text("Nothing is remembered")
        assert (await mesh.get("/memories", "bo")).json()["total"] == 1
        await page.goto("about:blank")
