"""What a person does in the console."""

from playwright.async_api import expect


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
