"""The call tree shows every kind of operation, on a phone too."""

from playwright.async_api import expect

from moot import Agent, Context, Failed, retry
from moot.tools.form import confirm
from tests.gateway.console.steps import go, sign_in, tab_to

IS_WHOLE = "all => all.length > 0 && all.every((each) => each.scrollWidth <= each.clientWidth)"


def booking():
    agent, tries = Agent("reservations-and-ticketing", "Books seats."), []

    @retry(delay=0.01)
    def reserve():
        tries.append(1)
        if len(tries) == 1:
            raise OSError("The line is busy")

    @agent.skill()
    async def book_a_connecting_flight(ctx: Context):
        """Book, and fail."""
        await ctx.now()
        await ctx.uuid()
        await ctx.step("reserve_a_seat_by_the_window", reserve)
        await ctx.undo("release_the_seat", str)
        await ctx.call("Rome", agent="fares")
        raise Failed("The card was declined")

    @agent.skill()
    async def remind(ctx: Context):
        """Sleep for a day."""
        await ctx.sleep(86_400)

    @agent.skill()
    async def erase(ctx: Context):
        """Ask for leave."""
        await confirm(ctx.ask, "Allow?", "erase", {"path": "/srv/" + "archive/" * 30})

    return agent


async def test_each_kind_of_operation_reads_well_on_a_phone(page, mesh):
    name, rows = booking().name, page.get_by_role("treeitem")
    await mesh.add(booking())
    failed = await mesh.send("go", name, "operator", skill="book_a_connecting_flight")
    await page.set_viewport_size({"width": 360, "height": 700})
    await sign_in(page, mesh, f"#/tasks/{failed.task_id}")
    await expect(rows.locator(".label")).to_contain_text(
        [
            name,
            "nowthe time",
            "uuida random id",
            "stepreserve_a_seat_by_the_window",
            "attemptno. 1Failed",
            "sleep",
            "attemptno. 2Completed",
            "undorelease_the_seatRegistered",
            "faresprice",
            "compensaterelease_the_seatUndone",
        ]
    )
    assert await page.locator(".label .clip").evaluate_all(IS_WHOLE)
    await tab_to(page, rows.first)
    for _ in range(4):
        await page.keyboard.press("ArrowDown")
    await expect(page.locator(".inspector .notice")).to_contain_text("The line is busy")
    await page.keyboard.press("End")
    await expect(page.locator(".inspector")).to_contain_text("This runs an undo")

    async def with_a_new_kind(route):
        tree = await (await route.fetch()).json()
        tree["children"][0] |= {"kind": "constructor", "name": "later"}
        await route.fulfill(json=tree)

    await page.route(f"**/traces/{failed.task_id}", with_a_new_kind)
    await page.reload()
    await expect(rows.nth(1)).to_contain_text("constructorlaterCompleted")

    asleep = await mesh.send("go", name, "operator", skill="remind", wait=False)
    await go(page, f"#/tasks/{asleep.task_id}")
    await expect(rows.last).to_contain_text("sleepSleeping")

    waiting = await mesh.send("go", name, "operator", skill="erase")
    await go(page, f"#/try?agent={name}&task={waiting.task_id}")
    await expect(page.locator(".question pre")).to_contain_text("archive")
    assert await page.locator(".question pre").evaluate_all(IS_WHOLE)
