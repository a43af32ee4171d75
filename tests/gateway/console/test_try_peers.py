"""The Try page with a model agent, and with another vendor's agent."""

import asyncio

from playwright.async_api import expect

from moot_agents import ModelAgent
from tests.agents.model.office import over_http, seen
from tests.gateway.console.steps import answer, press, say, sign_in
from tests.support.model_server import Calls, ModelServer, Says
from tests.support.sdk_agent import sdk_agent


async def test_a_model_agent_asks_for_each_approval_and_streams(page, mesh):
    go_on = asyncio.Event()
    calls = [Calls(("pay", {"label": label})) for label in ("try-rent", "try-yacht")]
    words = Says("I paid **one** bill of two.", hold=go_on, held=3)
    async with ModelServer(*calls, words) as model, over_http() as url:
        tools = {"office": {"url": url, "tools": ["pay"]}}
        agent = ModelAgent("payer", "Pays.", model=model.entry(), mcp=tools, approve=["pay"])
        running = await mesh.add(agent)
        await sign_in(page, mesh, "#/try?agent=payer")
        await say(page, "pay my bills")
        await expect(answer(page).locator(".question")).to_contain_text("try-rent")
        await page.get_by_role("button", name="Approve").dblclick()
        await expect(answer(page).locator(".question")).to_contain_text("try-yacht")
        await press(page, "Deny")
        await expect(answer(page).locator(".prose")).to_have_text("I paid one")
        go_on.set()
        await expect(answer(page).locator(".prose")).to_have_text("I paid one bill of two.")
        await expect(answer(page).locator(".status")).to_have_text("Completed")
        await running.aclose()
    assert (seen["try-rent"], seen["try-yacht"]) == (["paid"], [])


async def test_another_vendors_agent_asks_streams_and_is_cancelled(page, mesh):
    with sdk_agent(bindings=["JSONRPC"], versions=["0.3"]) as vendor:
        body = {"url": vendor.url, "allow_unsigned": True}
        (await mesh.post("/registry/foreign", body)).raise_for_status()
        await sign_in(page, mesh, "#/try?agent=sdk-echo")
        await say(page, "ask")
        await expect(answer(page).locator(".question")).to_have_text("Which one?")
        await page.reload()
        await expect(answer(page).locator(".question")).to_have_text("Which one?")
        await say(page, "chunks 3")
        await expect(answer(page).locator(".prose")).to_have_text("0 1 2")
        await say(page, "hang")
        await expect(answer(page).locator(".status")).to_have_text("Working")
        await page.reload()
        await press(page, "Cancel task")
        await expect(answer(page).locator(".status")).to_have_text("Canceled")
        await expect(page.locator(".asked")).to_have_count(3)
        await expect(page.locator(".prose").last).to_have_text("0 1 2")
        await say(page, "message hello")
        await expect(answer(page)).to_contain_text("echo: hello")
