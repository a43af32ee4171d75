"""Reruns of handlers that give up on their own work: time-outs, races and task groups."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from moot import Agent, Context, Failed
from moot import TaskState as S
from moot.protocol.extensions import BUDGET
from moot.runtime.worker import Worker
from moot.testing import fake_agent, serve
from tests.support.subject import output, settled
from tests.support.waiting import eventually

agent, helper = Agent("impatient"), Agent("helper")
ran = Counter()


@pytest.fixture(scope="module")
def runners():
    found, start = {}, Worker.start

    def note(runner):
        found[runner.runtime.name] = runner
        return start(runner)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "start", note)
        yield found


@pytest.fixture(scope="module")
async def mesh(runners):
    async with serve(agent, helper, replay=False) as client:
        yield client


@pytest.fixture
def client(mesh):
    ran.clear()
    return mesh


async def asked(client, skill, text="go", **options):
    reply = await client.send(text, skill=skill, **options)
    assert reply.state is S.INPUT_REQUIRED, reply
    return reply.task_id


async def answered(client, task_id):
    return await client.send("ok", task_id=task_id), await client.get(task_id)


@agent.skill
async def retries(ctx: Context):
    async def pay():
        ran["pay"] += 1
        await ctx.spend(tokens=5)
        if ran["pay"] == 1:
            await asyncio.Event().wait()
        return ran["pay"]

    for attempt in (1, 2):
        try:
            async with asyncio.timeout(0.05 if attempt == 1 else None):
                paid = await ctx.step("pay", pay)
            break
        except TimeoutError:
            await ctx.write("retrying;")
    await ctx.write("paid;")
    await ctx.ask("?")
    return [attempt, paid]


async def test_a_step_that_timed_out_times_out_again_without_running(client):
    reply, task = await answered(client, await asked(client, "retries"))
    assert (reply.data, ran["pay"]) == ([2, 2], 2)
    assert task.artifacts[0].text == "retrying;paid;"
    assert reply.metadata[BUDGET]["tokens"] == 10


@agent.skill
async def relents(ctx: Context):
    ran["runs"] += 1

    async def work():
        await asyncio.sleep(60 if ran["runs"] == 1 else 0)
        return "done"

    try:
        async with asyncio.timeout(0.05 if ran["runs"] == 1 else None):
            return await ctx.step("work", work)
    except TimeoutError:
        await ctx.ask("?")


async def test_a_step_that_the_rerun_does_not_give_up_on_is_run(client):
    reply, _ = await answered(client, await asked(client, "relents"))
    assert reply.text == "done"


@helper.skill
async def hang(ctx: Context):
    await ctx.spend(tokens=7)
    ran["hanging"] += 1
    try:
        await asyncio.Event().wait()
    finally:
        ran["stopped"] += 1


@agent.skill
async def hedges(ctx: Context):
    async def fail():
        await eventually(lambda: ran["hanging"])
        raise Failed("no")

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call("x", skill="hang"))
            group.create_task(ctx.step("fail", fail))
    except* Failed:
        await ctx.write("gave up;")
    await ctx.ask("?")


async def test_a_call_that_the_handler_gives_up_is_cancelled_and_paid_for(client):
    task_id = await asked(client, "hedges")
    await eventually(lambda: ran["stopped"], timeout=10, what="the callee to stop")
    reply, task = await answered(client, task_id)
    assert (reply.state, output(task), ran["hanging"]) == (S.COMPLETED, "gave up;", 1)
    assert reply.metadata[BUDGET]["calls"] == 1


@helper.skill
async def curious(ctx: Context):
    await ctx.ask("Which?")
    ran["answered"] += 1
    await eventually(lambda: ran["released"])


@agent.skill
async def relays(ctx: Context):
    await ctx.write("before;")
    await ctx.call("x", skill="curious")
    await ctx.write("after;")


async def test_no_output_is_lost_to_a_restart_just_after_an_answer_was_passed_on(client, runners):
    task_id = await asked(client, "relays")
    await client.send("ok", task_id=task_id, wait=False)
    await eventually(lambda: ran["answered"])
    runners["impatient"].runs[task_id].journal.abandon()
    ran["released"] += 1
    assert output(await settled(client, task_id)) == "before;after;"


@agent.skill
async def grouped(ctx: Context):
    async def fail():
        raise LookupError({"code": [7]})

    async def both():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    try:
        await ctx.step("both", both)
    except* LookupError as group:
        found = group.exceptions[0].args[0]
    await ctx.ask("?")
    return found


async def test_an_exception_group_is_raised_again_with_its_members(client):
    reply, _ = await answered(client, await asked(client, "grouped"))
    assert reply.data == {"code": [7]}


@agent.skill
async def overspends(ctx: Context):
    async def work():
        try:
            await ctx.spend(tokens=10**9)
        except Failed:
            return "wrapped up"

    await ctx.step("work", work)
    await ctx.ask("?")


async def test_a_used_up_budget_is_still_used_up_on_the_rerun(client):
    reply, _ = await answered(client, await asked(client, "overspends"))
    assert reply.state is S.FAILED and "tokens limit" in reply.text


@agent.skill
async def runs_dry(ctx: Context):
    await ctx.step("first", next, iter(()))


async def test_a_plain_function_that_raises_stop_iteration_fails_its_task(client):
    reply = await asyncio.wait_for(client.send("go", skill="runs_dry"), 10)
    assert reply.state is S.FAILED


@agent.skill
async def odd_arguments(ctx: Context):
    loop = []
    loop.append(loop)
    return [await ctx.step("size", len, each) for each in ({(1, 2): 3}, {1, "a"}, {None: 1}, loop)]


async def test_any_argument_can_be_given_to_a_step(client):
    assert (await client.send("go", skill="odd_arguments")).data == [1, 2, 1, 1]


@agent.skill
async def calls_too_early(ctx: Context):
    await getattr(ctx, ctx.text)("size", len("text"))


@pytest.mark.parametrize("method", ["step", "undo"])
async def test_a_result_in_place_of_a_function_is_named_as_the_mistake(client, method):
    reply = await client.send(method, skill="calls_too_early")
    assert reply.text == f"ctx.{method}('size') needs a function, and not its result"


@pytest.mark.parametrize("ending", [S.COMPLETED, S.FAILED])
@pytest.mark.parametrize("work", ["call", "tool"])
async def test_work_that_outlasts_its_task_has_an_unknown_outcome(work, ending):
    hasty, began = Agent("hasty"), asyncio.Event()

    async def pay() -> str:
        began.set()
        await asyncio.Event().wait()

    async def fail():
        await began.wait()
        raise Failed("no stock")

    @hasty.skill
    async def order(ctx: Context):
        paying = ctx.call("go", agent="bank") if work == "call" else ctx.tool("pay", {})
        with suppress(*[Failed] * (ending is S.COMPLETED)):
            await asyncio.gather(paying, ctx.step("reserve", fail))

    bank = fake_agent("bank", lambda ctx: pay())
    async with serve(hasty, bank, tools={"pay": pay}, replay=False) as client:
        reply = await client.send("go")
    assert reply.state is ending and reply.outcome_unknown
