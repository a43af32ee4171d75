"""Tasks that wait for time, that retry, and that undo their work."""

import asyncio
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from moot import Agent, Context, Failed, Part, Rejected, retry
from moot import TaskState as S
from moot.protocol.errors import UnsupportedOperation, UsageError
from moot.protocol.extensions import BUDGET
from tests.support.runtime import crash, resume, serving, skip
from tests.support.subject import output, settled, task_when
from tests.support.waiting import eventually

agent, child = Agent("waits"), Agent("child")
did = []
DAY = timedelta(days=1)


@pytest.fixture(scope="module")
async def served():
    async with serving(agent, child, replay=False) as found:
        yield found


@pytest.fixture
def client(served):
    did.clear()
    return served.client


async def parked(served, task_id, how="suspended"):
    async def check():
        return (await served.runtime.tasks.get(task_id)).parked == how

    await eventually(check, what=f"the task to be {how}")
    return await served.client.get(task_id)


async def start(client, skill, text="go", **options):
    return (await client.send(text, skill=skill, wait=False, **options)).task_id


@child.skill
@agent.skill
async def nap(ctx: Context):
    await ctx.write("before;")
    await ctx.status("about to sleep")
    await ctx.step("note", did.append, "slept")
    await ctx.sleep(30 * DAY if ctx.text == "go" else float(ctx.text))
    await ctx.write("after")


async def test_a_sleeping_task_holds_nothing_and_repeats_no_output(served, client):
    stream = client.stream("go", skill="nap")
    task = await parked(served, (await anext(stream)).task.id)
    assert task.status.state is S.WORKING and "Sleeping until" in task.status.message.text
    assert task.metadata["waiting"]["kind"] == "sleep" and not served.worker.runs
    assert datetime.fromisoformat(task.metadata["waiting"]["until"]) > datetime.now(UTC) + 29 * DAY
    skip(served, days=30)
    events = [event async for event in stream]
    chunks = [each.artifact_update.artifact.text for each in events if each.artifact_update]
    notes = [each.status.message.text for each in events if each.status and each.status.message]
    assert (chunks, notes.count("about to sleep"), did) == (["before;", "after"], 1, ["slept"])
    task = await client.get(task.id)
    assert len(task.artifacts) == 1 and "waiting" not in task.metadata


@agent.skill
async def parent(ctx: Context):
    try:
        async with asyncio.timeout(86400 if ctx.text == "impatient" else None):
            return await ctx.call(ctx.data or "go", agent="child", skill="nap", timeout=600)
    except TimeoutError:
        return "too late"


async def test_a_sleep_uses_no_deadline_of_its_task_or_of_a_parent(client):
    content = [Part(text="go"), Part(data="2.5")]
    reply = await client.send(content, skill="parent", budget={"seconds": 2})
    assert (reply.state, reply.text) == (S.COMPLETED, "before;after")


@pytest.mark.parametrize("how", ["patient", "impatient"])
async def test_a_parent_is_suspended_with_its_child(served, client, how):
    task = await parked(served, await start(client, "parent", how))
    assert task.metadata["waiting"]["kind"] == "call" and not served.worker.runs
    skip(served, days=30 if how == "patient" else 2)
    expected = "before;after" if how == "patient" else "too late"
    assert output(await settled(client, task.id)) == expected


@agent.skill
async def reminds(ctx: Context):
    async def remind():
        await asyncio.sleep(0.01)
        await ctx.sleep(2 * DAY)
        await ctx.step("remind", did.append, "reminded")

    reminder = asyncio.create_task(remind())
    try:
        if ctx.text == "timeout":
            return (await ctx.ask("Approve?", timeout=5 * DAY)).text
        async with asyncio.timeout((5 * DAY).total_seconds()):
            return (await ctx.ask("Approve?")).text
    except TimeoutError:
        await ctx.sleep(DAY)
        return "gave up"
    finally:
        reminder.cancel()


@pytest.mark.parametrize("limit", ["timeout", "asyncio"])
@pytest.mark.parametrize("answer_after", [0, 3, 6])
async def test_remind_after_two_days_and_give_up_after_five(served, client, limit, answer_after):
    asked = await client.send(limit, skill="reminds")
    if answer_after:
        skip(served, days=3)
        await eventually(lambda: did)
        task = await parked(served, asked.task_id, "asking")
        assert task.status.state is S.INPUT_REQUIRED and len(task.history) == 2
    if answer_after == 6:
        skip(served, days=3)
        await parked(served, asked.task_id)
        with pytest.raises(UnsupportedOperation, match="too late"):
            await client.send("yes", task_id=asked.task_id)
        skip(served, days=1)
    else:
        await client.send("yes", task_id=asked.task_id)
    assert output(await settled(client, asked.task_id)) == (
        "gave up" if answer_after == 6 else "yes"
    )
    assert did == ["reminded"] * bool(answer_after)


@agent.skill
async def alarms(ctx: Context):
    async def ring(days):
        await ctx.sleep(days * DAY)
        return days

    return [await each for each in asyncio.as_completed(map(ring, (3, 1, 2)))]


async def test_timers_that_fell_due_during_downtime_end_in_their_order(served, client):
    task = await parked(served, await start(client, "alarms"))
    skip(served, days=9)
    assert (await settled(client, task.id)).artifacts[0].parts[0].data == [1, 2, 3]


@agent.skill
async def busy(ctx: Context):
    async def poll():
        while True:
            await ctx.step("poll", asyncio.sleep, 0.05)

    poller = asyncio.create_task(poll())
    answer = await ctx.ask("Stop?")
    poller.cancel()
    return answer.text


async def test_a_branch_that_never_rests_keeps_out_neither_question_nor_answer(client):
    asked = await client.send("go", skill="busy")
    assert (await client.send("yes", task_id=asked.task_id)).text == "yes"


BAD_TIMES = {
    "negative": -1,
    "NaN": float("nan"),
    "no time zone": datetime(2030, 1, 1),
    "'1h'": "1h",
}


@agent.skill
async def mistimed(ctx: Context):
    await ctx.sleep(BAD_TIMES[ctx.text])


@pytest.mark.parametrize("problem", BAD_TIMES)
async def test_a_bad_time_fails_at_the_call(client, problem):
    reply = await client.send(problem, skill="mistimed")
    assert reply.state is S.FAILED and problem in reply.text and "ctx.sleep" in reply.text


@agent.skill
async def retries(ctx: Context):
    @retry(attempts=3, on=httpx.TransportError, delay=DAY)
    async def pay():
        did.append(ctx.idempotency_key)
        if ctx.text == "other":
            raise Failed("declined")
        if len(did) < 3 or ctx.text == "always":
            raise httpx.ConnectError("refused")
        return "paid"

    return await ctx.step("pay", pay)


@pytest.mark.parametrize(
    ("how", "state", "tries"),
    [("go", S.COMPLETED, 3), ("always", S.FAILED, 3), ("other", S.FAILED, 1)],
)
async def test_a_step_is_retried_across_suspensions(served, client, how, state, tries):
    task_id = await start(client, "retries", how)
    for attempt in range(1, tries):
        await eventually(lambda: len(did) == attempt)  # noqa: B023
        assert "'pay' again" in (await parked(served, task_id)).status.message.text
        skip(served, days=1)
    assert (await settled(client, task_id)).status.state is state
    assert did == did[:1] * tries
    async with httpx.AsyncClient() as http:
        (step,) = (await http.get(f"{client.url.rstrip('/')}/traces/{task_id}")).json()["children"]
    assert [each["kind"] for each in step["children"]].count("attempt") == tries


@pytest.mark.parametrize("options", [{"attempts": 0}, {"on": "x"}, {"delay": -1}])
def test_a_bad_retry_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        retry(print, **options)


broken = set()


@agent.skill
async def saga(ctx: Context):
    async def release(name):
        if name in broken:
            raise ConnectionError
        if ctx.text == "crash" and name == "a" and "crash" not in did:
            did.append("crash")
            await asyncio.Event().wait()
        did.append(f"release {name}")

    for name in "ab":
        await ctx.step("reserve", did.append, f"reserve {name}")
        await ctx.undo("release", release, name)
    await ctx.undo("tell", ctx.call, "0", agent="child", skill="nap")
    match ctx.text:
        case "fail" | "crash":
            raise Failed("no")
        case "reject":
            raise Rejected("no")
        case "budget":
            await ctx.spend(tokens=10**9)
        case "ask":
            await ctx.ask("?")
        case "sleep":
            await ctx.sleep(DAY)
        case "deadline" | "work":
            await ctx.status("working")
            await asyncio.Event().wait()


UNDONE = ["reserve a", "reserve b", "slept", "release b", "release a"]


@pytest.mark.parametrize("how", ["fail", "reject", "budget", "deadline", "complete"])
async def test_undos_run_in_reverse_before_a_task_ends_badly(client, how):
    reply = await client.send(how, skill="saga", budget={"seconds": 1 if how == "deadline" else 60})
    assert reply.state is {"reject": S.REJECTED, "complete": S.COMPLETED}.get(how, S.FAILED)
    assert did == (UNDONE[:2] if how == "complete" else UNDONE)
    assert reply.metadata[BUDGET].get("exhausted", False) == (how in ("budget", "deadline"))


@pytest.mark.parametrize("how", ["ask", "sleep", "work"])
async def test_undos_run_when_a_task_is_cancelled(served, client, how):
    task_id = await start(client, "saga", how)
    await task_when(client, task_id, lambda task: task.status.message)
    assert (await client.cancel(task_id)).status.state is S.CANCELED

    async def undone():
        return (await served.runtime.tasks.get(task_id)).undo == 2

    await eventually(undone)
    assert did == UNDONE and (await client.get(task_id)).status.state is S.CANCELED


async def test_a_crash_repeats_no_undo_that_had_ended(served, client):
    task_id = await start(client, "saga", "crash")
    await eventually(lambda: "crash" in did)
    await crash(served.worker, task_id)
    assert (await settled(client, task_id)).status.message.text == "no"
    assert did == [*UNDONE[:4], "crash", "release a"]


async def test_an_undo_that_keeps_failing_is_shown_and_holds_up_no_other(served, client):
    broken.add("b")
    reply = await client.send("fail", skill="saga")
    held = (await parked(served, reply.task_id, "held")).metadata["held"]
    assert (reply.state, held["reason"], held["operation"]) == (S.FAILED, "undo", "undo 'release'")
    assert did[-1] == "release a"
    broken.clear()
    await resume(served.worker, reply.task_id)
    await task_when(client, reply.task_id, lambda task: "held" not in task.metadata)
    await eventually(lambda: did[-1] == "release b")
    assert Counter(did) == Counter(UNDONE)


async def test_a_timer_wakes_once_on_any_replica(store_url):
    did.clear()
    settings = {"store": store_url, "replay": False}
    async with serving(agent, **settings) as first:
        task_ids = [await start(first.client, "nap", "1.5") for _ in range(10)]
        for task_id in task_ids:
            await parked(first, task_id)
    began = time.monotonic()
    async with serving(agent, **settings) as a, serving(agent, **settings):
        for task_id in task_ids:
            assert output(await settled(a.client, task_id)) == "before;after"
    assert did == ["slept"] * 10 and time.monotonic() - began < 30


@child.skill
async def gives_up(ctx: Context):
    asking, timer = asyncio.create_task(ctx.ask("Which?")), asyncio.create_task(ctx.sleep(DAY))
    await asyncio.wait([asking, timer], return_when=asyncio.FIRST_COMPLETED)
    asking.cancel()
    return "gave up"


@agent.skill
async def relays(ctx: Context):
    return await ctx.call("go", agent="child", skill="gives_up")


async def test_a_parent_stops_asking_when_its_child_does(served, client):
    asked = await client.send("go", skill="relays")
    assert asked.text == "Which?"
    skip(served, days=1)
    task = await task_when(client, asked.task_id, lambda task: task.status.state is S.COMPLETED)
    assert output(task) == "gave up"


@asynccontextmanager
async def for_a_day():
    async with asyncio.timeout(86400):
        yield


@agent.skill
async def loses_patience(ctx: Context):
    nap = asyncio.create_task(ctx.sleep(30 * DAY))
    for number in range(2):
        await asyncio.wait([nap], timeout=86400)
        await ctx.step("remind", did.append, number)
    with suppress(TimeoutError):
        async with for_a_day():
            await asyncio.shield(nap)
    with suppress(TimeoutError):
        for each in asyncio.as_completed([nap], timeout=86400):
            await each
    return "napped" if nap.done() else "gave up"


async def test_timeouts_that_are_set_after_a_wait_began_wake_its_task(client):
    task_id = await start(client, "loses_patience")
    await client.skip(1.5 * DAY)
    assert did == [0]
    await client.skip(2 * DAY)
    assert did == [0, 1] and (await client.result(task_id)).state is S.WORKING
    await client.skip(DAY)
    assert (await client.result(task_id)).text == "gave up"
