"""Over stdio a question does not name its call, and must never reach another caller."""

import asyncio
import os
import signal
import sys

import pytest

from moot.tools import pending_calls
from moot.tools.types import Answer, Expired, InputNeeded, Resume, ToolError
from tests.support.waiting import eventually
from tests.tools.servers import HERE, opened


class Nosy:
    def __init__(self, box, log):
        self.box, self.log = box, log

    async def call(self, tool, label="", **options):
        return (await self.box.call(tool, {"label": label}, **options)).text

    async def held(self, tool, label):
        with pytest.raises(InputNeeded) as needed:
            await self.call(tool, label)
        assert [each.message for each in needed.value.pause.questions.values()] == [f"for {label}"]
        return Resume(needed.value.pause, {"question": Answer("accept", {})})

    async def waiting(self, label):
        call = asyncio.create_task(self.call("wait", label))
        await eventually(lambda: f"{label} began" in self.log.read_text())
        return call

    async def pid(self):
        return int((await self.call("pid")).split()[-1])

    async def is_not_asked(self):
        """The oldest call asks again while a bystander's is running."""
        pid, bystander = await self.pid(), await self.waiting("bystander")
        os.kill(pid, signal.SIGUSR1)
        await eventually(lambda: bystander.done() or "was refused" in self.log.read_text())
        await self.call("release")
        assert await bystander == "bystander: released"


@pytest.fixture
async def nosy(tmp_path, monkeypatch):
    monkeypatch.setattr(pending_calls, "_MOMENT", 0.05, raising=False)
    (log := tmp_path / "log").touch()
    entry = {"command": sys.executable, "args": ["-S", str(HERE / "nosy.py"), str(log)]}
    async with opened({"s": entry}) as box:
        yield Nosy(box, log)


async def test_a_held_call_s_second_question_is_not_put_to_a_bystander(nosy):
    resume = await nosy.held("ask", "first")
    await nosy.is_not_asked()
    assert await nosy.call("ask", resume=resume) == "first: accept"


async def test_nor_is_that_of_a_call_that_goes_on_after_its_cancel(nosy):
    (await nosy.waiting("first")).cancel()
    await nosy.is_not_asked()


async def test_nor_that_of_a_call_that_ends_without_waiting_for_the_answer(nosy):
    first = await nosy.waiting("first")
    await nosy.is_not_asked()
    assert await first == "first: released"


async def test_after_a_cancel_a_tool_that_asks_gets_a_new_session(nosy):
    before = await nosy.pid()
    (await nosy.waiting("first")).cancel()
    with pytest.raises(ToolError, match="call it again"):
        await nosy.call("ask", "second")
    assert await nosy.call("ask", resume=await nosy.held("ask", "second")) == "second: accept"
    assert await nosy.pid() != before


async def test_a_harmless_tool_is_repeated_once_it_can_run_alone(nosy):
    other = await nosy.waiting("other")
    asking = asyncio.create_task(nosy.held("quote", "mine"))
    await eventually(lambda: "mine began" in nosy.log.read_text())
    await nosy.call("release")
    assert await other == "other: released"
    assert await nosy.call("quote", resume=await asking) == "mine: accept"


async def test_a_held_call_makes_way_for_the_next_that_asks(nosy):
    first, second = await nosy.held("ask", "first"), await nosy.held("ask", "second")
    with pytest.raises(Expired):
        await nosy.call("ask", resume=first)
    assert await nosy.call("ask", resume=second) == "second: accept"
