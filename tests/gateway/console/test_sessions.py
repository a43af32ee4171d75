"""An open console follows who its user is, and what they may see."""

from functools import partial

from playwright.async_api import expect

from tests.gateway.console import agents
from tests.gateway.console.steps import (
    answer,
    expect_problems,
    go,
    paste_token,
    poll_until,
    press,
    say,
    sign_in,
    tab_to,
)
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually
from tests.trust.mesh import provider


async def test_a_revoked_user_leaves_a_page_that_asks_for_nothing(page, mesh):
    done = await mesh.send("Oslo", "travel", caller="leaver", skill="quote")
    await page.clock.install()
    await sign_in(page, mesh, f"#/tasks/{done.task_id}", caller="leaver")
    await expect(page.locator(".inspector .artifact")).to_be_visible()
    (await mesh.post("/admin/revocations", {"what": "leaver"})).raise_for_status()
    await poll_until(page, partial(expect(page.locator("h1")).to_have_text, "Sign in"))
    await expect(page.get_by_role("alert")).to_contain_text("revoked")
    assert "Oslo" not in await page.content()
    await page.keyboard.type("e")
    await expect(page.get_by_role("alert")).to_have_count(0)
    expect_problems(page, "401")


async def test_a_new_tab_asks_before_it_becomes_another_tabs_user(page, mesh):
    await sign_in(page, mesh)
    second, third = await page.context.new_page(), await page.context.new_page()
    await second.goto(f"{mesh.url}/console")
    await expect(second.get_by_role("button", name="Continue as operator")).to_be_visible()
    assert "eyJ" not in await second.evaluate("JSON.stringify(sessionStorage)")
    await sign_in(second, mesh, caller="caller-a")
    await third.set_viewport_size({"width": 360, "height": 700})
    await third.goto(f"{mesh.url}/console")
    await expect(third.get_by_role("button", name="Continue as")).to_have_count(2)
    await tab_to(third, third.get_by_role("button", name="Continue as caller-a"))
    await third.keyboard.press("Enter")
    await expect(third.locator(".who").get_by_text("caller-a")).to_be_visible()
    await expect(page.locator(".who")).to_contain_text("operator")


async def test_a_page_follows_the_policy_and_its_banners_go_with_their_causes(page, tmp_path):
    async def allow(*callers):
        mesh.config = {"policy": {"agents": {"clerk": {"callers": list(callers)}}}}
        await mesh.restart()

    await page.clock.install()
    async with running_mesh(tmp_path, agents.clerk(), auth=True) as mesh:
        await sign_in(page, mesh, "#/agents/clerk", caller="caller-a")
        health, alert = page.locator(".heading .status"), page.get_by_role("alert")
        await expect(health).to_have_text("Healthy")
        await allow("caller-b")
        await poll_until(page, partial(expect(alert).to_contain_text, "Not found"))
        await expect(page.locator("main")).not_to_contain_text("paperwork")
        await allow("caller-a")
        await poll_until(page, partial(expect(health).to_have_text, "Healthy"))
        await expect(alert).to_have_count(0)

        waiting = await mesh.send("it", "clerk", skill="shred")
        await go(page, f"#/tasks/{waiting.task_id}")
        await expect(page.locator(".said").first).to_be_visible()
        await page.route("**/*", lambda route: route.abort())
        await press(page, "Cancel task")
        await press(page, "Cancel 1 task")
        await expect(alert.first).to_contain_text("not cancelled")
        await expect(alert.last).to_contain_text("could not be loaded")
        await page.unroute("**/*")
        await poll_until(page, partial(expect(page.locator(".notice, .empty")).to_have_count, 0))

        await page.route("**/api/me", lambda route: route.abort(), times=1)
        await page.reload()
        await expect(page.locator(".notice")).to_contain_text("keeps trying")
        await poll_until(page, expect(page.get_by_role("tree")).to_be_visible)

        await allow("caller-b")
        await go(page, "#/agents")
        await expect(page.locator(".empty")).to_contain_text("No agents that you may call")
        await expect(page.locator("main")).not_to_contain_text("moot.toml")
        await page.close()
    expect_problems(page, "net::ERR_", "404", "503")


async def test_a_providers_token_signs_its_user_in(page, tmp_path):
    async with provider() as corp:
        config = {
            "auth": {"oidc": {"corp": {"issuer": corp.url, "audience": "mesh"}}},
            "policy": {"operators": ["corp:chief"]},
        }
        async with running_mesh(tmp_path, agents.fares(), config=config) as mesh:
            place = f"{mesh.url}/console#/try?agent=fares"
            await paste_token(page, place, corp.token("reader", aud="elsewhere"))
            await expect(page.get_by_role("alert")).to_contain_text("aud")
            await paste_token(page, place, corp.token("reader"))
            await expect(page.locator(".who")).to_have_text("corp:readerOwn tasks only")
            await say(page, "Rome")
            await expect(answer(page)).to_contain_text("89 EUR")
            await press(page, "Sign out")
            await expect(page.locator("h1")).to_have_text("Sign in")
            await paste_token(page, f"{mesh.url}/console#/tasks", corp.token("chief"))
            await expect(page.locator("tbody")).to_contain_text("corp:reader")
            await go(page, "#/audit?caller=corp:reader")
            await expect(page.locator("tbody")).to_contain_text("SendStreamingMessage")
            await page.close()
    expect_problems(page, "401")


async def test_two_gateways_on_postgres_show_one_mesh(page, tmp_path, postgres):
    settings = {"store": postgres, "auth": True}
    async with (
        running_mesh(tmp_path, **settings) as one,
        running_mesh(tmp_path, agents.clerk(), **settings) as two,
    ):
        for mesh, version in (one, "1.0.0"), (one, "1.1.0"), (two, "1.0.0"):
            running = await mesh.add(agents.fares(version=version))
            await eventually(partial(serves, version, one, two))
            await running.aclose()
        waiting = await two.send("it", "clerk", caller="operator", skill="shred")
        link = (await two.post("/console/api/links", None)).json()["url"]
        await page.goto(link.replace(two.url, one.url))
        await expect(page.locator(".agent h2")).to_have_text(["clerk", "fares"])
        await go(page, "#/agents/fares?tab=History")
        await expect(page.locator(".skills h2")).to_contain_text(["1.0.0", "1.1.0", "1.0.0"])
        await expect(page.locator(".skills h2")).to_have_count(3)
        await go(page, f"#/tasks/{waiting.task_id}")
        await press(page, "Cancel task")
        await press(page, "Cancel 1 task")
        await expect(page.locator(".heading .status")).to_have_text("Canceled")

        await sign_in(page, two, "#/tasks")
        await expect(page.locator("tbody .status")).to_have_text(["Canceled"])
        await go(page, "#/audit?event=console-sign-in")
        await expect(page.locator("tbody")).to_contain_text("operator")
        await page.close()


async def serves(version, *gateways):
    found = [(await each.find(name="fares")).get("fares") for each in gateways]
    return all(each and each["card"]["version"] == version for each in found)
