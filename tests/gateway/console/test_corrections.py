"""An operator corrects the router from Try and from a task's page, and removes the corrections."""

from playwright.async_api import expect

from tests.gateway.console.steps import answer, go, press, say, sign_in
from tests.gateway.mesh import payroll, running_mesh, weather

WRONG = "is my <b>rainy day</b> bonus forecast to arrive?"


async def test_the_router_is_corrected_and_the_correction_removed(page, tmp_path):
    async with running_mesh(tmp_path, weather(), payroll(), auth=True) as mesh:
        await sign_in(page, mesh, "#/try")
        await say(page, WRONG)
        await expect(answer(page)).to_contain_text("Completed")
        await press(page, "Wrong route")
        await page.get_by_role("dialog").get_by_role("combobox").first.select_option("payroll")
        await press(page, "Correct the router")
        await expect(page.get_by_role("dialog")).to_contain_text("go to payroll (payslip)")
        reply = await mesh.send(WRONG)
        assert reply.metadata["agent"] == "payroll"

        await go(page, f"#/tasks/{reply.task_id}")
        await expect(page.locator("h1")).to_contain_text("rainy day")
        await press(page, "Wrong route")
        await press(page, "Correct the router")
        await press(page, "See all corrections", "link")
        await expect(page.locator("tbody tr")).to_contain_text([f"{WRONG}no agent"])
        await press(page, "Remove")
        await press(page, "Remove it")
        await expect(page.locator(".empty")).to_contain_text("No corrections")
        assert (await mesh.send(WRONG)).metadata["agent"] == "weather"
