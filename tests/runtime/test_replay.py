"""A rerun repeats no recorded work. An answer reruns a handler just as a crash does."""

import asyncio
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pytest

from moot import Agent, Context, Failed
from moot import TaskState as S
from moot.testing import serve
from tests.support.subject import output

agent = Agent("replay")
ran = Counter()


@pytest.fixture(scope="module")
async def client():
    async with serve(agent) as client:
        yield client


async def converse(client, skill, *answers):
    ran.clear()
    reply = await client.send("go", skill=skill)
    for answer in answers:
        assert reply.state is S.INPUT_REQUIRED, reply
        reply = await client.send(answer, task_id=reply.task_id)
    assert reply.state is S.COMPLETED, reply
    return reply, await client.get(reply.task_id)


def count(name):
    ran[name] += 1
    return f"{name}{ran[name]}"


@agent.skill
async def swapped(ctx: Context):
    ran["runs"] += 1
    names = ["a", "b", "b"] if ran["runs"] == 1 else ["b", "b", "a"]
    results = await asyncio.gather(*(ctx.step("work", count, name) for name in names))
    await ctx.ask("?")
    return [[name, result[0]] for name, result in zip(names, results, strict=True)]


async def test_results_follow_their_arguments_whatever_the_order(client):
    reply, _ = await converse(client, "swapped", "ok")
    assert reply.data == [["b", "b"], ["b", "b"], ["a", "a"]]
    assert ran == {"runs": 2, "a": 1, "b": 2}


@dataclass
class Point:
    x: int


@agent.skill
async def typed(ctx: Context):
    return repr(await ctx.step("make", lambda: (Point(1), {2: 2**70})))


async def test_a_value_keeps_its_type(client):
    reply, _ = await converse(client, "typed")
    assert reply.text == repr((Point(1), {2: 2**70}))


class Custom(KeyError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def explode():
    raise Custom(code=count("boom"))


@agent.skill
async def failing(ctx: Context):
    try:
        await ctx.step("explode", explode)
    except Custom as error:
        await ctx.ask("?")
        return [error.code, *error.args]


async def test_a_failure_is_recorded_and_raised_again(client):
    reply, _ = await converse(client, "failing", "ok")
    assert (reply.data, ran) == (["boom1", "code boom1"], {"boom": 1})


class Size(pydantic.BaseModel):
    metres: int


MISHAPS = {
    "file": (Path("/no/such/é").read_text, FileNotFoundError, lambda e: e.filename),
    "process": (
        lambda: subprocess.run("echo no; exit 1", shell=True, capture_output=True, check=True),
        subprocess.CalledProcessError,
        lambda e: e.stdout.decode(),
    ),
    "decoding": (b"\xff".decode, UnicodeDecodeError, lambda e: e.reason),
    "key": (lambda: {}[1, 2], KeyError, lambda e: type(e).__name__),
    "model": (lambda: Size(metres="x"), pydantic.ValidationError, lambda e: e.errors()[0]["loc"]),
}


@agent.skill
async def quoting(ctx: Context):
    function, kind, detail = MISHAPS[ctx.text]
    try:
        await ctx.step("try", function)
    except kind as error:
        return (await ctx.ask(f"{error} ({detail(error)}). Go on?")).text


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_question_that_quotes_a_failure_keeps_its_answer(client, mishap):
    asked = await client.send(mishap, skill="quoting")
    reply = await client.send("yes", task_id=asked.task_id)
    assert (reply.state, reply.text) == (S.COMPLETED, "yes")


@agent.skill
async def models(ctx: Context):
    sizes = await ctx.step("measure", lambda: [Size(metres=1)])
    await ctx.notes.put("sizes", [Size(metres=2)])
    return [*sizes, *(await ctx.notes.get("sizes"))[0], Size(metres=3)]


async def test_pydantic_models_count_as_json_at_any_depth(client):
    reply, _ = await converse(client, "models")
    assert reply.data == [{"metres": n} for n in (1, 2, 3)]


@agent.skill
async def meddling(ctx: Context):
    (await ctx.ask("?")).parts.clear()


async def test_a_handler_cannot_change_the_answer_that_its_caller_is_shown(client):
    asked = await client.send("go", skill="meddling")
    events = [event async for event in client.stream("yes", task_id=asked.task_id)]
    assert events[0].task.history[-1].text == "yes"


@agent.skill
async def nested(ctx: Context):
    async def outer():
        return await ctx.step("work", count, "n")

    results = [await ctx.step("outer", outer), await ctx.step("work", count, "n")]
    await ctx.ask("?")
    return results


async def test_a_replayed_step_does_not_shift_the_keys_after_it(client):
    reply, _ = await converse(client, "nested", "ok")
    assert reply.data == ["n1", "n2"]


@agent.skill
async def asks_meanwhile(ctx: Context):
    async def slow():
        await asyncio.sleep(0.2)
        await ctx.write("slow;")
        return count("slow")

    async def branch():
        first = await ctx.step("slow", slow)
        await ctx.write("between;")
        return first + await ctx.step("later", count, "later")

    async def asker(prompt):
        await asyncio.sleep(0.01)
        return (await ctx.ask(prompt)).text

    return await asyncio.gather(branch(), asker("one?"), asker("two?"))


async def test_a_question_waits_for_work_in_flight_and_comes_one_at_a_time(client):
    reply, task = await converse(client, "asks_meanwhile", "1", "2")
    assert reply.data == ["slow1later1", "1", "2"]
    assert [m.text for m in task.history] == ["go", "one?", "1", "two?", "2"]
    assert output(task) == "slow;between;"


@agent.skill
async def chatty(ctx: Context):
    async def inside():
        await ctx.write("a")
        await ctx.write((await ctx.ask("same?")).text)

    await ctx.write(f"<{count('varies')}>")
    await ctx.artifact("x")
    await ctx.step("inside", inside)
    await ctx.write("b")
    await ctx.write((await ctx.ask("same?")).text)
    return "end"


async def test_output_from_before_an_answer_is_not_sent_again(client):
    _, task = await converse(client, "chatty", "1", "2")
    assert [artifact.text for artifact in task.artifacts] == ["<varies1>a", "x", "1b", "2", "end"]


async def after_a_read(ctx, *chunks):
    """A rerun gets an answer at once, and so comes to these chunks only after it."""
    await asyncio.to_thread(time.sleep, 0.02)
    for chunk in chunks:
        await ctx.write(chunk)


@agent.skill
async def beside_a_question(ctx: Context):
    async def ask():
        await ctx.ask("?")

    async def finish():
        await ctx.write(".")
        await ctx.write("!")

    async def handler():
        await ctx.write(".")
        asking = asyncio.create_task(ask())
        await after_a_read(ctx, ".", "a")
        await asking
        await finish()

    async def branch():
        await asyncio.gather(after_a_read(ctx, ".", ".", "a"), ask())
        await finish()

    async def once_asked():
        await ctx.sleep(0.05)
        await after_a_read(ctx, ".", ".", "a")

    async def varying():
        for chunk in ("..a", "b.a")[ran["asked"]]:
            await ctx.write(chunk)
        ran["asked"] = 1
        await asyncio.gather(ask())
        await finish()

    async def same_text():
        await ask()
        await finish()

    match ctx.text:
        case "handler":
            await handler()
        case "step":
            await ctx.step("outer", handler)
        case "branch of a step":
            await ctx.step("outer", branch)
        case "once asked":
            await asyncio.gather(once_asked(), ask())
            await finish()
        case "varying":
            await ctx.step("outer", varying)
        case "same text":
            await asyncio.gather(after_a_read(ctx, ".", ".", "a"), same_text())


@pytest.mark.parametrize(
    "where", ["handler", "step", "branch of a step", "once asked", "varying", "same text"]
)
async def test_output_beside_a_question_is_shown_once(client, where):
    ran.clear()
    asked = await client.send(where, skill="beside_a_question")
    await client.result(asked.task_id)
    assert (await client.send("yes", task_id=asked.task_id)).text == "..a\n.!"


@agent.skill
async def overtaken(ctx: Context):
    async def branch():
        if count("run") == "run1":
            await asyncio.Event().wait()
        await ctx.write("late")

    async def ask():
        await ctx.write(count("varies"))
        await ctx.ask("?")

    await asyncio.gather(branch(), ask())


async def test_output_that_only_the_rerun_reaches_is_shown(client):
    reply, _ = await converse(client, "overtaken", "yes")
    assert reply.text == "varies1\nlate"


@agent.skill
async def slow_to_ask(ctx: Context):
    async def quick():
        return [(await ctx.ask(prompt)).text for prompt in ("a?", "b?")]

    async def slow():
        await after_a_read(ctx)
        return (await ctx.ask("c?", timeout=3600)).text

    return await asyncio.gather(quick(), slow())


async def test_a_record_that_a_busy_branch_has_yet_to_reach_holds_no_task(client):
    reply, _ = await converse(client, "slow_to_ask", "1", "2", "2")
    assert reply.data == [["1", "2"], "2"]


@agent.skill
async def loses(ctx: Context):
    async def loser():
        await after_a_read(ctx, "shown")
        await ctx.sleep(7200)

    losing = asyncio.create_task(loser())
    await ctx.sleep(3600)
    losing.cancel()
    await ctx.sleep(3600)


async def test_the_loser_of_a_race_gets_as_far_on_a_rerun(client):
    task_id = (await client.send("go", skill="loses", wait=False)).task_id
    await client.skip(7200)
    assert (await client.result(task_id)).text == "shown"


@agent.skill
async def swallows(ctx: Context):
    try:
        return (await ctx.ask("?")).text
    except BaseException:
        return "never asked"


async def test_a_question_cannot_be_swallowed(client):
    reply, _ = await converse(client, "swallows", "asked")
    assert reply.text == "asked"


@agent.skill
async def odd_ending(ctx: Context):
    if ctx.text == "group":
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("fail", fail))
    if ctx.text == "unencodable":
        return object()
    raise {"exit": SystemExit, "cancelled": asyncio.CancelledError}[ctx.text]


async def fail():
    raise Failed("from inside")


@pytest.mark.parametrize("how", ["exit", "cancelled", "unencodable", "group"])
async def test_every_way_of_leaving_a_handler_ends_the_task(client, how):
    reply = await client.send(how, skill="odd_ending")
    assert reply.state is S.FAILED
    assert ("from inside" if how == "group" else "log id") in reply.text


@agent.skill
async def tally(ctx: Context):
    while True:
        value, version = await ctx.notes.get("tally")
        if await ctx.notes.put("tally", (value or 0) + 1, version=version):
            return (value or 0) + 1


async def test_notes_compare_and_set(client):
    replies = await asyncio.gather(*(client.send("x", skill="tally") for _ in range(10)))
    assert sorted(reply.data for reply in replies) == list(range(1, 11))
