"""What a person does in the console."""

from contextlib import suppress

from playwright.async_api import expect

from tests.support.waiting import eventually


async def sign_in(page, mesh, place="", caller="operator"):
    await page.goto(f"{mesh.url}/console{place}")
    await page.get_by_label("Or paste a token").fill(mesh.token(caller))
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("navigation")).to_be_visible()


async def go(page, place):
    await page.evaluate("place => { location.hash = place }", place)


async def say(page, text):
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def press(page, name, role="button"):
    await page.get_by_role(role, name=name, exact=True).last.click()


def answer(page):
    return page.locator(".answer").last


def expect_problems(page, *failures):
    """The browser logs each request that fails, even where the page deals with it."""
    page.problems[:] = [each for each in page.problems if not any(f in each for f in failures)]


async def paste_token(page, url, token):
    await page.goto(url)
    await page.get_by_label("Or paste a token").fill(token)
    await page.keyboard.press("Enter")


async def tab_to(page, target):
    """Reach a control with the Tab key alone."""
    await expect(target).to_be_visible()
    for _ in range(80):
        if await target.evaluate("each => each === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError(f"The Tab key does not reach {target}")


async def poll_until(page, condition):
    """Skip to the page's next polls until an `expect` passes. It needs `page.clock.install`."""

    async def passes():
        await page.clock.fast_forward(5000)
        with suppress(AssertionError):
            await condition(timeout=500)
            return True

    await eventually(passes)
