import os
import shutil

import pytest

from tests.gateway.console import agents
from tests.gateway.mesh import running_mesh

# Without these, Chromium calls its maker's hosts.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
TIMEOUT = 60_000


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    members = agents.travel(), agents.fares(), agents.clerk(), agents.marked_up()
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, *members, config=agents.POLICY, auth=True) as running:
        yield running


@pytest.fixture(scope="module")
async def browser():
    from playwright.async_api import async_playwright, expect

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    expect.set_options(timeout=TIMEOUT)
    async with async_playwright() as playwright:
        started = await playwright.chromium.launch(executable_path=program, args=QUIET)
        yield started
        await started.close()


@pytest.fixture
async def page(browser):
    """A tab that fails its test if anything is left in `page.problems`."""
    context = await browser.new_context(reduced_motion="reduce")
    context.set_default_timeout(TIMEOUT)
    tab = await context.new_page()
    tab.problems = problems = []
    tab.on("console", lambda said: said.type == "error" and problems.append(said.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("dialog", lambda box: (problems.append(f"alert({box.message})"), box.dismiss())[1])
    yield tab
    await context.close()
    assert problems == []
