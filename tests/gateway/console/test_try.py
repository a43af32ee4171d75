"""The Try page loses no work, and does nothing that its user did not see."""

import pytest
from playwright.async_api import expect

from tests.gateway.console import try_agents
from tests.gateway.console.steps import answer, expect_problems, press, say, sign_in
from tests.gateway.mesh import running_mesh

FOLD = """async (events) => {
    const { apply, standingOf } = await import("/console/static/lib/lifecycle.js");
    let task = null;
    return events.map((event) => {
        task = apply(task, event);
        return [standingOf(task), task.artifacts.map((each) => each.artifactId).join("")];
    });
}"""


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    async with running_mesh(folder, try_agents.office(), auth=True) as running:
        yield running


async def test_a_stale_answer_is_refused_and_the_current_question_shown(page, mesh):
    asked = await mesh.send("all", "office", caller="operator", skill="purge")
    await sign_in(page, mesh, f"#/try?agent=office&task={asked.task_id}")
    await expect(answer(page).locator(".question")).to_contain_text('"a"')
    await mesh.send("no", "office", caller="operator", task_id=asked.task_id)
    await press(page, "Approve")
    await expect(answer(page).locator(".question")).to_contain_text('"b"')
    await expect(answer(page)).to_contain_text("Your answer was not used")
    await press(page, "Deny")
    await expect(answer(page)).to_contain_text("Deleted []")
    expect_problems(page, "400")


async def test_pauses_are_named_and_withdrawn_artifacts_dropped(page, mesh):
    await sign_in(page, mesh, "#/try?agent=office&skill=nap")
    await say(page, "now")
    await expect(answer(page).locator(".status")).to_have_text("Suspended")
    await press(page, "Cancel task")
    await expect(answer(page).locator(".status")).to_have_text("Canceled")

    status = {"state": "TASK_STATE_WORKING"}
    gone = {"artifactId": "b", "metadata": {"urn:moot:ext:withdrawn:v1": True}}
    events = [
        {"task": {"status": status, "artifacts": [{"artifactId": "a"}, {"artifactId": "b"}]}},
        {"statusUpdate": {"status": status, "metadata": {"held": {"reason": "version"}}}},
        {"statusUpdate": {"status": status, "metadata": {"held": None}}},
        {"artifactUpdate": {"artifact": gone}},
    ]
    wanted = [["working", "ab"], ["held", "ab"], ["working", "ab"], ["working", "a"]]
    assert await page.evaluate(FOLD, events) == wanted
