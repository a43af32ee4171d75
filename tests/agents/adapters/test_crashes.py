"""What each kind of agent does after kill -9. Every task here is cut off by the same one."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from moot import Reply
from moot.protocol.extensions import BUDGET
from tests.agents.adapters.helpers import FAMILY, all_end, ended, first_output
from tests.support.model_server import Calls, ModelServer, Says
from tests.support.waiting import eventually

ASKING = """
count = len(request["answers"])
open("runs", "a").write(str(count))
if count < 2: say(ask="More?", state=[*(request["state"] or []), count])
else: say(data=[request["state"], [each["text"] for each in request["answers"]]])
"""
ONCE = "import os\nif os.path.exists('once'): print('again'); sys.exit()\nopen('once', 'w')"


def stuck():
    return Says("Never finished", hold=asyncio.Event(), held=1)


@pytest.fixture(scope="module")
async def after(shared_services):
    async with (
        ModelServer("First.", stuck(), "Second.") as graph,
        ModelServer(Calls(("tool", {}), text="First."), stuck(), "Second.") as sdk,
    ):
        urls = {"GRAPH_URL": graph.url, "SDK_URL": sdk.url, "OPENAI_API_KEY": "none"}
        target = Path(__file__).with_name("crashing.py")
        service = await shared_services.agent(target, lease=1, **urls)
        async with service.client() as client:
            tasks = {}
            for skill in "graph", "sdk":
                tasks[skill] = (await client.send("go", skill=skill, wait=False)).task_id

                async def cut_point(task_id=tasks[skill]):
                    return "Never" in "".join(a.text for a in (await client.get(task_id)).artifacts)

                await eventually(cut_point)
            tasks["paused"] = (await client.send("Hello", skill="paused")).task_id
            tasks["asking"] = (await client.send(ASKING, skill="careful")).task_id
            assert (await client.send("first", task_id=tasks["asking"])).text == "More?"
            family = FAMILY.replace("sys.stdout.write(", "say(text=")
            tasks["careful"], pids = await first_output(client, family, skill="careful")
            tasks["bold"], more_pids = await first_output(client, ONCE + FAMILY, skill="bold")

            await service.crash_and_restart()

            async def result(name, answer=None):
                if answer:
                    return await client.send(answer, task_id=tasks[name])
                return Reply.of(await ended(client, tasks[name]), name)

            yield SimpleNamespace(
                result=result,
                pids=f"{pids} {more_pids}",
                read=lambda name: (shared_services.folder / name).read_text(),
                graph=graph,
                sdk=sdk,
            )


async def test_programs_and_their_children_end(after):
    await all_end(after.pids)


async def test_a_program_is_run_again_only_with_resume(after):
    assert "not safe to run again" in (await after.result("careful")).text
    assert (await after.result("bold")).text == "again\n"


async def test_a_programs_question_survives(after):
    assert (await after.result("asking", "second")).data == [[0, 1], ["first", "second"]]
    assert after.read("runs") == "012"


async def test_a_graph_goes_on_from_the_node_that_was_cut_off(after):
    reply = await after.result("graph")
    assert (reply.text, reply.metadata[BUDGET]["tokens"]) == ("First.\n\nSecond.", 20)
    assert after.read("ran").count("quick") == 1
    _, cut, repeated = after.graph.requests
    assert cut == repeated


async def test_an_interrupt_survives(after):
    assert (await after.result("paused", "reader")).text == "Hello reader"
    assert after.read("ran").count("before") == 1


async def test_an_sdk_agent_repeats_only_the_call_that_was_cut_off(after):
    reply = await after.result("sdk")
    assert (reply.text, reply.metadata[BUDGET]["tokens"]) == ("First.\n\nSecond.", 20)
    assert after.read("ran").count("tool") == 1
    _, cut, repeated = after.sdk.requests
    assert cut == repeated
