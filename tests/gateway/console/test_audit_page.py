"""The Audit page finds what is in the trail, and says who did it."""

import time
from contextlib import aclosing
from datetime import datetime

from playwright.async_api import expect

from moot.server.audit import AuditEntry
from moot.store.connect import connect
from moot.store.documents import Trail
from moot.trust.tokens import issue
from tests.gateway.console.steps import expect_problems, go, press, sign_in, tab_to

DAY = 86_400


async def test_filters_reach_old_entries_and_fill_each_page(page, mesh):
    now, rows = time.time(), page.locator("tbody tr")
    [store] = mesh.folder.rglob("gateway.db")
    async with aclosing(await connect(f"sqlite:///{store}")) as database:
        trail = Trail(database, "audit/gateway", list[AuditEntry])
        await trail.append([AuditEntry(now - 3 * DAY, "gateway", "GetTask", "ok", "rare")])
        for number in range(300):
            caller = "often" if number % 3 else "seldom"
            await trail.append([AuditEntry(now - 7200, "gateway", "GetTask", "ok", caller)])
    await sign_in(page, mesh, "#/audit")
    await page.keyboard.press("/")
    await page.keyboard.type("seldom")
    await expect(rows.filter(has_text="seldom")).to_have_count(50)
    await tab_to(page, page.get_by_label("Next page"))
    await page.keyboard.press("Enter")
    await expect(page.locator(".pager")).to_contain_text("Page 2")
    await expect(rows).to_have_count(50)
    await expect(page.get_by_label("Next page")).to_be_disabled()

    await page.get_by_label("Caller").fill("rare")
    await expect(rows).to_have_count(1)
    await page.get_by_label("Period").select_option(label="Last 24 hours")
    await expect(page.locator(".empty")).to_contain_text("No entries match")
    await page.get_by_label("Caller").fill("")
    await page.get_by_label("Period").select_option(label="Between…")
    until = f"{datetime.fromtimestamp(now - DAY):%Y-%m-%dT%H:%M}"
    await page.get_by_label("Until").fill(until)
    await expect(rows).to_have_count(1)
    await page.reload()
    await expect(page.get_by_label("Until")).to_have_value(until)
    await expect(rows).to_contain_text(["rare"])
    await page.get_by_label("From").fill(f"{datetime.fromtimestamp(now):%Y-%m-%dT%H:%M}")
    await expect(page.locator(".empty")).to_contain_text("must be later")


async def test_a_link_and_a_revoked_caller_are_recorded_by_name(page, mesh):
    async def link(headers):
        return (await mesh.http.post(f"{mesh.url}/console/api/links", headers=headers)).json()

    leaver = {"authorization": f"Bearer {issue(mesh.folder, 'leaver', operator=True, lifetime=60)}"}
    dead = await link(leaver)
    (await mesh.post("/admin/revocations", {"what": "leaver"})).raise_for_status()
    await page.goto(dead["url"])
    await expect(page.get_by_role("alert")).to_contain_text("revoked")
    await page.goto((await link(mesh.headers()))["url"])
    await expect(page.get_by_role("navigation")).to_be_visible()
    await go(page, "#/audit?event=console-sign-in")
    await expect(page.locator("tbody td:nth-child(3)")).to_have_text(["operator", "leaver"])
    await expect(page.locator("tbody .status")).to_have_text(["Done", "Credentials revoked"])
    await press(page, "console-sign-in")
    await expect(page.get_by_role("dialog")).to_contain_text("Credential id")
    expect_problems(page, "401")
