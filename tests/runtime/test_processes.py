"""Handlers that combine waits, branches, retries and undos, as a long process does."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from moot import Agent, Context, Failed, Rejected, retry
from moot import TaskState as S
from moot.protocol.errors import InvalidParams
from moot.testing import serve
from tests.support.runtime import serving, skip
from tests.support.waiting import eventually

DAY = 86400


def agent_of(handler, name="a"):
    agent = Agent(name)
    agent.skill(handler)
    return agent


@pytest.mark.parametrize("how", ["wait", "shield", "sibling"])
async def test_a_rerun_times_out_as_often_as_the_first_run_around_one_wait(how):
    reminded = []

    async def remind(ctx, waiting):
        day = 0
        while True:
            with suppress(TimeoutError):
                if how == "shield":
                    await asyncio.wait_for(asyncio.shield(waiting), DAY)
                else:
                    await asyncio.wait([waiting], timeout=DAY)
            if waiting.done():
                return day
            await ctx.step("remind", reminded.append, day)
            day += 1

    async def handler(ctx):
        waiting = asyncio.ensure_future(ctx.sleep(3.5 * DAY))
        reminding = remind(ctx, waiting)
        days = await (asyncio.ensure_future(reminding) if how == "sibling" else reminding)
        await ctx.sleep(DAY)
        return str(days)

    async with serve(agent_of(handler)) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(5 * DAY)
        assert ((await client.result(task_id)).text, reminded) == ("3", [0, 1, 2])


@pytest.mark.parametrize(("days", "reminders"), [(0.5, "0"), (1.5, "1"), (2.5, "2")])
async def test_a_wait_that_beat_its_time_out_during_downtime_does_so_on_a_rerun(days, reminders):
    async def handler(ctx):
        waiting, count = asyncio.ensure_future(ctx.sleep(days * DAY)), 0
        while not (await asyncio.wait([waiting], timeout=DAY))[0]:
            count += 1
            await ctx.step("remind", str, count)
        await ctx.step("pay", str, count)
        await ctx.sleep(DAY)
        return str(count)

    async with serving(agent_of(handler)) as served:
        client = served.client
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(int(days) * DAY + 60)
        skip(served, days=9)  # In one leap, as if no replica had run.
        await client.skip(2 * DAY)
        assert (await client.result(task_id)).text == reminders


async def test_a_step_inside_a_retried_step_or_an_undo_keeps_its_idempotency_key():
    keys = []

    async def handler(ctx):
        def post():
            keys.append(ctx.idempotency_key)
            if len(keys) % 2:
                raise ConnectionError

        async def pay():
            await ctx.step("post", post)

        await ctx.step("pay", retry(pay, delay=0.01))
        await ctx.undo("pay", pay)
        raise Failed("no")

    async with serve(agent_of(handler)) as client:
        await client.send("go")
    assert keys[0] == keys[1] != keys[2] == keys[3]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_step_that_ends_after_another_branch_has_failed_is_undone(crash):
    held, refused, released = set(), asyncio.Event(), []

    async def reserve(item):
        await refused.wait()
        held.add(item)

    async def handler(ctx):
        async def hold(item):
            await ctx.step("reserve", reserve, item)
            await ctx.undo("release", released.append, item)
            await ctx.step("ship", held.add, "shipped")

        async def check():
            await ctx.step("check", str)
            asyncio.get_running_loop().call_later(0.1, refused.set)
            raise Rejected("no")

        await asyncio.gather(hold("a"), hold("b"), check())

    async with serve(agent_of(handler)) as client:
        if crash:
            client.crash("reserve", after=True)
        assert (await client.send("go")).state is S.REJECTED
    assert sorted(held) == sorted(released) == ["a", "b"]


async def test_a_failure_after_a_crash_lets_every_parallel_step_end_and_be_undone():
    held, released = set(), []

    async def reserve(item, seconds):
        await asyncio.sleep(seconds)
        held.add(item)

    async def handler(ctx):
        async def hold(item, seconds):
            await ctx.step("reserve", reserve, item, seconds)
            await ctx.undo("reserve", released.append, item)

        async def check():
            raise Rejected("no")

        await ctx.step("begin", str)
        await asyncio.gather(hold("a", 0), hold("b", 0.1), check())

    async with serve(agent_of(handler)) as client:
        client.crash("begin")
        await client.send("go")
    assert sorted(held) == sorted(released) == ["a", "b"]


async def test_an_undo_counts_on_a_rerun_though_its_branch_is_cancelled_at_that_line():
    runs, released = [], []

    async def handler(ctx):
        runs.append(None)  # What the undo captures differs between runs.

        async def hold():
            await ctx.undo("hold", lambda: released.append(len(runs)))

        async def check():
            raise ValueError

        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(check())
                group.create_task(hold())
        await ctx.sleep(DAY)
        raise Rejected("no")

    async with serve(agent_of(handler), replay=False) as client:
        await client.send("go", wait=False)
        await client.skip(2 * DAY)
    assert len(released) == 1


async def test_a_deadline_that_comes_during_a_rerun_runs_all_the_undos_in_order():
    runs, released = [], []

    async def handler(ctx):
        runs.append(None)
        await ctx.undo("first", released.append, 1)
        await asyncio.sleep(1.1 if runs[1:] else 0)
        await ctx.undo("second", released.append, 2)
        await ctx.sleep(DAY)

    async with serve(agent_of(handler), deadline=1, replay=False) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(DAY)
        assert "deadline" in (await client.result(task_id)).text
    assert released == [2, 1]


async def test_an_undo_that_a_finally_registered_at_the_deadline_runs_after_a_crash():
    released = []

    async def handler(ctx):
        await ctx.undo("first", released.append, 1)
        try:
            await ctx.step("hold", asyncio.Event().wait)
        finally:
            await ctx.undo("second", released.append, 2)

    async with serve(agent_of(handler), deadline=0.5, replay=False) as client:
        client.crash("second")
        await client.send("go")
    assert released == [2, 1]


async def test_what_ended_while_a_cancelled_step_cleaned_up_is_not_lost_on_a_rerun():
    cleaning, registered, released = asyncio.Event(), asyncio.Event(), []

    async def slow_to_stop():
        try:
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await registered.wait()

    async def handler(ctx):
        async def hold():
            await ctx.step("hold", cleaning.wait)
            await ctx.undo("hold", released.append, "table")
            registered.set()

        async def check():
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("slow", slow_to_stop))
                group.create_task(ctx.step("check", int, "no"))

        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(hold())
                group.create_task(check())
        await ctx.sleep(DAY)
        raise Rejected("no")

    async with serve(agent_of(handler)) as client:
        await client.send("go", wait=False)
        await client.skip(DAY)
    assert released == ["table"]


async def test_a_branch_that_outlives_the_handler_on_a_rerun_gets_to_all_its_undos():
    runs, released, held = [], [], asyncio.Event()

    async def handler(ctx):
        runs.append(None)  # What the undos capture differs between runs.

        async def hold():
            await asyncio.sleep(0.1)
            for item in range(40):
                await ctx.undo("hold", lambda item: runs and released.append(item), item)
            held.set()

        async def check():
            await held.wait()
            raise Rejected("no")

        await asyncio.gather(hold(), check())

    async with serve(agent_of(handler), replay=False) as client:
        client.crash("hold")
        await client.send("go")
    assert released == [*reversed(range(40))]


@pytest.mark.parametrize("seats", [1, 3])
async def test_a_branch_that_overspends_on_a_rerun_lets_the_others_get_to_their_undos(seats):
    released, booked = [], asyncio.Event()

    async def handler(ctx):
        async def release(seat):
            await ctx.sleep(0.6 if seat == seats - 1 else 0)  # The task is suspended, and reruns.
            released.append(seat)

        async def book():
            for seat in range(seats):
                await ctx.undo("book", release, seat)
            booked.set()
            await ctx.sleep(3600)

        async def book_all():
            await asyncio.gather(book())

        async def spend():
            await booked.wait()  # A rerun passes this at once, as it does the charge's commit.
            await ctx.spend(tokens=10**9)

        async with asyncio.TaskGroup() as group:
            group.create_task(spend())
            group.create_task(book_all())

    async with serving(agent_of(handler), replay=False) as served:
        await served.client.send("go", wait=False)
        await eventually(lambda: len(released) == seats)
    assert released == [*reversed(range(seats))]


async def test_an_undo_runs_if_a_cancel_comes_while_it_is_being_recorded():
    released = []

    async def handler(ctx):
        await asyncio.sleep(0.1)
        await ctx.undo("hold", released.append, "table")

    async with serving(agent_of(handler)) as served:

        async def cancel_first(task_id, key, work):
            served.runtime.intercept = None
            await served.worker.runs[task_id].journal.sync()
            await served.client.cancel(task_id)

        served.runtime.intercept = cancel_first
        await served.client.result((await served.client.send("go")).task_id)
    assert released == ["table"]


async def test_an_undo_waits_for_a_plain_function_that_was_cut_off():
    did = []

    def reserve():
        did.append("began")
        time.sleep(0.3)  # Long enough for an undo that does not wait.
        did.append("reserved")

    async def handler(ctx):
        await ctx.undo("release", did.append, "released")
        await ctx.step("reserve", reserve)

    async with serve(agent_of(handler)) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await eventually(lambda: did)
        await client.cancel(task_id)
        await eventually(lambda: len(did) == 3)
    assert did == ["began", "reserved", "released"]


async def test_the_time_out_of_a_call_counts_only_the_work_of_the_callee():
    async def child(ctx):
        await ctx.sleep(DAY)
        await asyncio.sleep(float((await ctx.ask("How long?")).text))

    async def parent(ctx):
        await ctx.call("go", agent="child", timeout=2)

    async with serve(agent_of(parent), agent_of(child, "child"), replay=False) as client:
        states = {"0": S.COMPLETED, "60": S.FAILED}
        tasks = {answer: (await client.send("go", wait=False)).task_id for answer in states}
        await client.skip(2 * DAY)
        for answer, task_id in tasks.items():
            await client.send(answer, task_id=task_id, wait=False)
        assert {key: (await client.result(each)).state for key, each in tasks.items()} == states


class Claim(BaseModel):
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Line:
    id: UUID = field(default_factory=uuid4)


async def by_model(ctx: Context, claims: list[Claim]):
    await ctx.step("note", repr, claims)
    await ctx.sleep(DAY)


async def by_dataclass(ctx: Context, claims: list[Line]):
    await by_model(ctx, claims)


@pytest.mark.parametrize("handler", [by_model, by_dataclass])
async def test_a_default_that_a_factory_made_is_the_same_on_a_rerun(handler):
    async with serve(agent_of(handler)) as client:
        task_id = (await client.send({"claims": [{}]}, wait=False)).task_id
        await client.skip(DAY + 1)
        assert (await client.result(task_id)).state is S.COMPLETED


@dataclass
class Decision:
    amount: Decimal
    day: date


async def test_an_answer_with_an_impossible_amount_or_date_is_refused():
    async def handler(ctx):
        return (await ctx.ask("How much?", schema=Decision)).data

    good = {"amount": "9.90", "day": "2027-02-28"}
    async with serve(agent_of(handler)) as client:
        task_id = (await client.send("go")).task_id
        for name, value in ("amount", "all"), ("amount", "NaN"), ("day", "2027-02-30"):
            with pytest.raises(InvalidParams, match=name):
                await client.send({**good, name: value}, task_id=task_id)
        assert (await client.send(good, task_id=task_id)).data == good


async def test_a_short_sleep_does_not_win_on_a_rerun_against_a_step_whose_captures_changed():
    winners = []

    async def handler(ctx):
        runs = len(winners)

        async def quote():
            return runs

        step = asyncio.create_task(ctx.step("quote", quote))
        nap = asyncio.create_task(asyncio.sleep(0.2))
        await asyncio.wait([step, nap], return_when=asyncio.FIRST_COMPLETED)
        winners.append("step" if step.done() else "sleep")
        nap.cancel()
        await step
        await ctx.sleep(3600)

    async with serve(agent_of(handler), replay=False) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(3600)
        await client.result(task_id)
    assert winners == [winners[0]] * 2
