"""`moot task retry`: what a new task reuses of an old one, and what it does again."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

import httpx
import pytest
from msgspec.structs import replace

import moot
from moot import Agent, Context, Failed
from moot.kit import OutcomeUnknown
from moot.protocol.errors import InvalidParams, UnsupportedOperation
from moot.protocol.extensions import BUDGET, OUTCOME_UNKNOWN
from moot.protocol.lifecycle import ENDED, is_held
from moot.protocol.types import TaskState, new_id
from moot.runtime.intake.opening import Opener
from moot.runtime.operations import call
from moot.runtime.retries.opening import RetryRequest, retry
from tests.agents.model import office
from tests.support.runtime import serving, skip
from tests.support.subject import settled
from tests.support.waiting import eventually


class Work:
    """Steps that count their runs, note their idempotency keys and fail while they are broken."""

    def __init__(self, *broken):
        self.runs, self.keys, self.broken = Counter(), defaultdict(list), set(broken)

    async def step(self, ctx, name, *args):
        async def perform(*args):
            self.runs[name] += 1
            self.keys[name].append(ctx.idempotency_key)
            if name in self.broken:
                raise ValueError(name)
            return f"{name}-{self.runs[name]}"

        return await ctx.step(name, perform, *args)


def agent_of(handler, name="worker"):
    agent = Agent(name, "Works.")
    handler.__doc__ = "Work."
    agent.skill()(handler)
    return agent


async def start(served):
    return (await served.client.send("go", wait=False)).task_id


async def ended(served, task_id):
    async def look():
        task = await served.client.get(task_id)
        row = await served.runtime.tasks.get(task_id)
        return ((task.status.state in ENDED and row.undo != 1) or is_held(task)) and task

    return await eventually(look)


async def first(served):
    return await ended(served, await start(served))


async def ask(served, task_id, step="", dry_run=False, request_id="", **undone):
    asked = RetryRequest(step, dry_run, request_id or new_id(), undone=undone)
    return await retry(served.runtime, Opener(served.worker).open_retry, task_id, asked)


async def again(served, task, step="", **undone):
    return await ended(served, (await ask(served, task.id, step, **undone)).task.id)


def as_another_vendors(served, name):
    instances = served.client._mesh.registry.listings[name].instances
    instances[0] = replace(instances[0], store="")


def text(task):
    return "".join(artifact.text for artifact in task.artifacts)


async def test_only_the_failed_step_runs_again_and_nothing_is_charged_twice():
    work = Work("caught", "broken")

    async def run(ctx: Context):
        async def costly():
            work.runs["costly"] += 1
            await ctx.write("Thinking. ")
            await ctx.spend(tokens=100)

        await ctx.step("costly", costly)
        with suppress(ValueError):
            await work.step(ctx, "caught")
        await ctx.sleep(3600)
        await ctx.write(f"{(await ctx.ask('Colour?')).text} ")
        try:
            await ctx.write(await work.step(ctx, "broken"))
        except ValueError:
            await work.step(ctx, "apologise")
            raise

    async with serving(agent_of(run), replay=False) as served:
        task_id = await start(served)
        await eventually(lambda: parked(served, task_id, "suspended"))
        skip(served, hours=2)
        await eventually(lambda: parked(served, task_id, "asking"))
        await served.client.send("red", task_id=task_id, wait=False)
        old = await ended(served, task_id)
        plan = await ask(served, old.id, dry_run=True)
        assert plan.task is None
        assert [(each.name, each.reused) for each in plan.operations] == [
            *((name, True) for name in ("costly", "caught", "sleep", "ask")),
            ("broken", False),
            ("apologise", False),
        ]
        work.broken.clear()
        new = await again(served, old)
        assert await served.client.get(old.id) == old
    assert (new.status.state, text(new)) == (TaskState.COMPLETED, "Thinking. red broken-2")
    assert work.runs == {"costly": 1, "caught": 1, "broken": 2, "apologise": 1}
    assert len(set(work.keys["broken"])) == 1
    assert (old.metadata[BUDGET]["tokens"], new.metadata[BUDGET]["tokens"]) == (100, 0)
    assert (new.metadata["retryOf"], new.context_id) == (old.id, old.context_id)


async def parked(served, task_id, why):
    return (await served.runtime.tasks.get(task_id)).parked == why


async def test_an_error_outside_any_operation_reuses_every_record():
    work, bugs = Work("caught"), [1]

    async def run(ctx: Context):
        await work.step(ctx, "one")
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05):
                await ctx.step("slow", asyncio.sleep, 60)
        with suppress(ValueError):
            await work.step(ctx, "caught")
        assert not bugs

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        bugs.clear()
        assert (await again(served, old)).status.state is TaskState.COMPLETED
    assert work.runs == {"one": 1, "caught": 1}


async def test_undone_steps_and_what_followed_them_run_again_under_new_keys():
    work, released = Work("ship"), []

    async def run(ctx: Context):
        await work.step(ctx, "research")
        seat = await work.step(ctx, "reserve")
        await work.step(ctx, "log")
        await ctx.undo("release", lambda seat: released.append((seat, ctx.idempotency_key)), seat)
        return await work.step(ctx, "ship", await work.step(ctx, "label", seat))

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        with pytest.raises(UnsupportedOperation, match=r"not undone: log, label\. .* 'reserve'"):
            await ask(served, old.id, release=["reserve"])
        second = await again(served, old, "reserve", release=["reserve"])
        work.broken.clear()
        third = await again(served, old, "reserve", release=["reserve"])
    assert (third.metadata["retryOf"], text(third)) == (second.id, "ship-3")
    assert work.runs == {"research": 1, "reserve": 3, "log": 3, "label": 3, "ship": 3}
    assert len(set(work.keys["reserve"])) == len(set(work.keys["log"])) == 3
    assert [seat for seat, _ in released] == ["reserve-1", "reserve-2"]
    assert released[0][1] != released[1][1]


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("undo", ["book", "cancel"])
async def test_only_its_name_or_the_operator_says_what_an_undo_took_back(
    undo, is_before, is_parallel
):
    work = Work("ship")

    async def run(ctx: Context):
        async def book(what):
            if is_before:
                await ctx.undo(undo, len, receipt)
            await work.step(ctx, "book", what)
            if not is_before:
                await ctx.undo(undo, len, receipt)

        receipt = await work.step(ctx, "pay")
        bookings = [book("flight"), book("hotel")]
        for each in [asyncio.gather(*bookings)] if is_parallel else bookings:
            await each
        await work.step(ctx, "ship")

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        with pytest.raises(UnsupportedOperation, match=rf"took back: {undo}\. .* book#2, ship"):
            await ask(served, old.id, "ship")
        with pytest.raises(InvalidParams, match="no step 'boko'"):
            await ask(served, old.id, **{undo: ["boko"]})
        for names, reused in ([], 3), (["book#2"], 2):
            plan = await ask(served, old.id, dry_run=True, **{undo: names})
            assert sum(each.reused for each in plan.operations) == reused
        work.broken.clear()
        assert (await again(served, old, **{undo: ["book"]})).status.state is TaskState.COMPLETED
    assert work.runs == {"pay": 1, "book": 4, "ship": 2}
    assert (len(set(work.keys["book"])), len(set(work.keys["ship"]))) == (4, 1)


async def test_an_undo_is_not_matched_by_counting_the_steps_of_its_name():
    flight, hotel = Work(), Work("book")

    async def run(ctx: Context):
        await flight.step(ctx, "book", "flight")
        await ctx.undo("book", len, "hotel")
        await hotel.step(ctx, "book", "hotel")

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        for said in {}, {"book": ["book"]}:
            with pytest.raises(UnsupportedOperation, match=r"took back: book\. "):
                await ask(served, old.id, **said)
        hotel.broken.clear()
        assert (await again(served, old, book=["book#2"])).status.state is TaskState.COMPLETED
    assert (flight.runs["book"], len(set(hotel.keys["book"]))) == (1, 2)


@pytest.mark.parametrize(("undo", "distinct"), [("book", 2), ("pay", 1)])
async def test_a_step_that_was_cut_off_gets_a_new_key_only_if_it_was_undone(undo, distinct):
    work, keys = Work(), []

    async def run(ctx: Context):
        async def book():
            keys.append(ctx.idempotency_key)
            await asyncio.sleep(0 if keys[1:] else 60)

        await work.step(ctx, "pay")
        await ctx.undo(undo, list)
        await ctx.step("book", book)

    async with serving(agent_of(run), replay=False) as served:
        task_id = await start(served)
        await eventually(lambda: keys)
        await served.client.cancel(task_id)
        new = await again(served, await ended(served, task_id))
    assert new.status.state is TaskState.COMPLETED
    assert (len(set(keys)), work.runs["pay"]) == (distinct, 3 - distinct)


async def test_from_a_step_of_a_finished_task():
    work = Work()

    async def run(ctx: Context):
        return " ".join([await work.step(ctx, name) for name in ("a", "b", "a", "c")])

    async with serving(agent_of(run)) as served:
        old = await first(served)
        with pytest.raises(InvalidParams, match="no step 'z'; its steps are: a, b, a#2, c"):
            await ask(served, old.id, "z")
        new = await again(served, old, "a#2")
        assert (await ask(served, old.id, "a#2")).task.id == new.id
        assert text(await again(served, new, "c")) == "a-1 b-1 a-3 c-3"
    assert text(new) == "a-1 b-1 a-3 c-2"
    assert len(set(work.keys["a"])) == len(set(work.keys["c"])) == 3


async def test_a_step_that_was_cut_off_keeps_its_key_and_a_repeat_opens_nothing():
    keys, go_on = [], asyncio.Event()

    async def run(ctx: Context):
        async def pay():
            keys.append(ctx.idempotency_key)
            await go_on.wait()

        await ctx.step("pay", pay)

    async with serving(agent_of(run)) as served:
        task_id = await start(served)
        await eventually(lambda: keys)
        with pytest.raises(UnsupportedOperation, match="has not ended"):
            await ask(served, task_id)
        await served.client.cancel(task_id)
        retries = await asyncio.gather(*(ask(served, task_id) for _ in range(3)))
        (new,) = {each.task.id for each in retries}
        go_on.set()
        await ended(served, new)
        assert (await ask(served, task_id)).task.id == new
    assert keys == [keys[0]] * 2


async def test_a_request_that_is_sent_again_opens_nothing_even_if_its_retry_failed():
    work = Work("a")

    async def run(ctx: Context):
        await work.step(ctx, "a")

    async with serving(agent_of(run)) as served:
        old = await first(served)
        new = await ended(served, (await ask(served, old.id, request_id="r")).task.id)
        assert (await ask(served, old.id, request_id="r")).task.id == new.id


async def test_other_arguments_hold_the_retry_unless_they_are_the_failed_steps():
    work, given = Work("b"), {"a": 1, "b": 1}

    async def run(ctx: Context):
        return [await work.step(ctx, name, value) for name, value in given.items()]

    async with serving(agent_of(run), replay=False) as served:
        one, other = await first(served), await first(served)
        work.broken.clear()
        given["b"] = 2
        assert (await again(served, one)).status.state is TaskState.COMPLETED
        given["a"] = 2
        assert is_held(await again(served, other))
    assert work.runs == {"a": 2, "b": 3}


async def test_parallel_work_and_work_inside_a_failed_step_are_reused():
    work = Work("b2", "flaky")

    async def run(ctx: Context):
        async def branch(name):
            return [await work.step(ctx, f"{name}{number}") for number in (1, 2, 3)]

        async def outer():
            await work.step(ctx, "inner")
            await ctx.step("tried", moot.retry(work.step, attempts=2, delay=0), ctx, "flaky")

        found = await asyncio.gather(*map(branch, "abc"), return_exceptions=True)
        if any(isinstance(each, Exception) for each in found):
            raise Failed("Some failed")
        await ctx.step("outer", outer)

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        work.broken = {"flaky"}
        second = await again(served, old)
        work.broken.clear()
        assert (await again(served, second)).status.state is TaskState.COMPLETED
    assert {name: runs for name, runs in work.runs.items() if runs > 1} == {"b2": 2, "flaky": 3}


async def test_a_finished_step_that_runs_again_because_of_a_failure_keeps_its_key():
    work = Work("flaky")

    async def run(ctx: Context):
        async def settle():
            await work.step(ctx, "pay")
            await work.step(ctx, "flaky")

        try:
            await ctx.step("settle", moot.retry(settle, attempts=2, delay=0))
        finally:
            await work.step(ctx, "fee")

    async with serving(agent_of(run), replay=False) as served:
        second = await again(served, await first(served))
        assert (work.runs["pay"], work.runs["fee"]) == (4, 2)
        assert len(set(work.keys["pay"])) == len(set(work.keys["fee"])) == 1
        await again(served, second, "pay#2")
    assert work.keys["pay"][3] != work.keys["pay"][4] == work.keys["pay"][5]
    assert len(set(work.keys["fee"])) == 2


async def test_a_limit_that_ended_a_task_is_fresh_in_its_retry():
    async def run(ctx: Context):
        async def think(number):
            await ctx.spend(tokens=40)

        for number in range(3):
            await ctx.step("think", think, number)

    async with serving(agent_of(run), max_tokens=100, replay=False) as served:
        old = await first(served)
        new = await again(served, old)
    assert (old.status.state, new.status.state) == (TaskState.FAILED, TaskState.COMPLETED)
    assert new.metadata[BUDGET]["tokens"] == 40


async def test_a_retry_goes_down_the_tree_to_the_child_that_failed():
    work = Work("deep")

    async def top(ctx: Context):
        done = await ctx.call("fine", agent="leaf")
        await ctx.send("sent", agent="leaf")
        return f"{done.text} {(await ctx.call('go', agent='middle')).text}"

    async def middle(ctx: Context):
        await work.step(ctx, "middle")
        return await ctx.call("deep", agent="leaf")

    async def leaf(ctx: Context):
        await work.step(ctx, f"before {ctx.text}")
        said = (await ctx.ask("Sure?")).text if ctx.text == "deep" else ""
        return said + await work.step(ctx, ctx.text)

    agents = agent_of(top, "top"), agent_of(middle, "middle"), agent_of(leaf, "leaf")
    async with serving(*agents) as served:
        asking = await served.client.send("go")
        await served.client.send("yes ", task_id=asking.task_id, wait=False)
        old = await ended(served, asking.task_id)
        assert (await again(served, old)).status.state is TaskState.FAILED
        work.broken.clear()
        assert text(await again(served, old)) == "fine-1 yes deep-3"
        await eventually(lambda: work.runs["sent"])
    assert {name: runs for name, runs in work.runs.items() if runs > 1} == {"deep": 3}


async def test_a_call_whose_task_id_never_came_back_goes_on_from_that_task(monkeypatch):
    work, store = Work("ship"), call._store

    async def cut_off(run, key, intent):
        await (asyncio.Event().wait() if intent.target.task_id else store(run, key, intent))

    async def top(ctx: Context):
        return await ctx.call("go", agent="leaf")

    async def leaf(ctx: Context):
        await work.step(ctx, "pay")
        return await work.step(ctx, "ship")

    async with serving(agent_of(top, "top"), agent_of(leaf, "leaf"), replay=False) as served:
        monkeypatch.setattr(call, "_store", cut_off)
        task_id = await start(served)
        for tries in (1, 2):
            await eventually(lambda tries=tries: work.runs["ship"] == tries)
            await served.client.cancel(task_id)
            if tries == 2:
                monkeypatch.undo()
                work.broken.clear()
            task_id = (await ask(served, task_id)).task.id
        assert text(await ended(served, task_id)) == "ship-3"
    assert work.runs["pay"] == 1


@pytest.mark.parametrize("has_undo", [False, True])
async def test_a_call_after_a_step_that_runs_again_does_not_repeat_its_work(has_undo):
    work = Work("ship" if has_undo else "reserve")

    async def top(ctx: Context):
        try:
            await work.step(ctx, "reserve")
            await ctx.undo("reserve", list)
        finally:
            await ctx.call("go", agent="leaf")

    async def leaf(ctx: Context):
        await work.step(ctx, "pay")
        await work.step(ctx, "ship")

    async with serving(agent_of(top, "top"), agent_of(leaf, "leaf"), replay=False) as served:
        old = await first(served)
        work.broken.clear()
        assert (await again(served, old)).status.state is TaskState.COMPLETED
    assert (work.runs["reserve"], work.runs["pay"]) == (2, 1)


async def test_a_callback_that_came_is_reused_and_one_that_did_not_gets_a_new_url():
    work, urls = Work("last"), []

    async def run(ctx: Context):
        await work.step(ctx, "first")
        callback = await ctx.callback()
        await ctx.step("order", urls.append, callback.url)
        came = await callback.wait(timeout=3600)
        return f"{came.text} {await work.step(ctx, 'last')}"

    async with serving(agent_of(run), replay=False) as served:
        task_id = await start(served)
        await eventually(lambda: parked(served, task_id, "suspended"))
        skip(served, hours=2)
        await ended(served, task_id)
        with pytest.raises(UnsupportedOperation, match="not undone: order"):
            await ask(served, task_id)
        task_id = (await ask(served, task_id, "callback")).task.id
        await eventually(lambda: len(set(urls)) == 2)
        async with httpx.AsyncClient() as http:
            posted = await http.post(
                urls[1], content="paid", headers={"content-type": "text/plain"}
            )
        assert posted.is_success
        second = await ended(served, task_id)
        work.broken.clear()
        assert text(await again(served, second)) == "paid last-2"
    assert (work.runs["first"], len(urls)) == (1, 2)


async def test_a_user_is_charged_only_for_the_work_that_runs_again():
    work = Work("last")

    async def run(ctx: Context):
        async def inside():
            await ctx.spend(tokens=100)

        await ctx.step("inside", inside)
        for name in ("one", "two", "last"):
            await work.step(ctx, name)
            await ctx.spend(tokens=1)

    async with serving(agent_of(run), replay=False) as served:
        old = await first(served)
        await again(served, old)
        work.broken.clear()
        await again(served, old, "two")
        rows = await served.runtime.tasks.usage.rows()
    assert sum(row.tokens for row in rows) == 100 + sum((1, 2, 1))


@pytest.fixture(scope="module")
async def office_url():
    async with office.over_http() as url:
        yield url


async def test_tools_and_messages_after_the_error_happen_once_unless_renewed(office_url):
    work, label = Work("ship"), new_id()
    shop = Agent("shop", "Sells.", mcp={"office": {"url": office_url}})

    @shop.skill
    async def sell(ctx: Context):
        try:
            await work.step(ctx, "ship")
        finally:
            paid = await ctx.tool("pay", {"label": label})
            await ctx.send("receipt", agent="post")
        return paid

    async def post(ctx: Context):
        pass

    async with serving(shop, agent_of(post, "post"), replay=False) as served:
        old = await again(served, await first(served))
        plan = await ask(served, old.id, dry_run=True)
        assert [each.reused for each in plan.operations] == [False, True, True]
        work.broken.clear()
        new = await again(served, old)
        assert (text(new), office.seen[label]) == (f"paid {label}", ["paid"])
        assert old.metadata[BUDGET]["calls"] == new.metadata[BUDGET]["calls"] == 0
        renewed = await again(served, new, "pay")
    assert (office.seen[label], renewed.metadata[BUDGET]["calls"]) == (["paid", "paid"], 1)


async def test_a_spared_result_counts_once_towards_the_size_of_a_task():
    work = Work("ship")

    async def sell(ctx: Context):
        try:
            await work.step(ctx, "ship")
        finally:
            await ctx.tool("pay")
        await ctx.ask("Go on?")
        return "done"

    tools = {"pay": lambda: "x" * 60_000}
    async with serving(agent_of(sell), tools=tools, max_task_size=100_000, replay=False) as served:
        old = await first(served)
        work.broken.clear()
        new = (await ask(served, old.id)).task.id
        await settled(served.client, new)
        assert (await served.client.send("yes", task_id=new)).text == "done"


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_tool_that_may_have_acted_runs_again_only_if_it_is_named(office_url, is_cancelled):
    label, shop = new_id(), Agent("shop", "Sells.", mcp={"office": {"url": office_url}})

    @shop.skill
    async def sell(ctx: Context):
        await ctx.tool("nap", {"label": label})

    async with serving(shop, replay=False, tool_timeout=60 if is_cancelled else 0.5) as served:
        task_id = await start(served)
        if is_cancelled:
            await eventually(lambda: office.seen[label])
            await served.client.cancel(task_id)
        await ended(served, task_id)
        with pytest.raises(UnsupportedOperation, match=r"may have acted.*--from 'nap'") as refusal:
            await ask(served, task_id)
        assert refusal.value.field == "from"
        assert not (await ask(served, task_id, "nap", dry_run=True)).operations[0].reused


async def test_a_retry_has_an_unknown_outcome_for_as_long_as_it_reuses_one():
    work = Work("ship")

    async def bank(ctx: Context):
        if work.broken:
            raise OutcomeUnknown("The line went dead")

    async def sell(ctx: Context):
        async def pay():
            with suppress(Failed):
                await ctx.call("pay", agent="bank")

        await ctx.step("pay", pay)
        await work.step(ctx, "ship")

    async with serving(agent_of(sell), agent_of(bank, "bank"), replay=False) as served:
        old = await first(served)
        work.broken.clear()
        new = await again(served, old)
        renewed = await again(served, new, "pay")
    assert [OUTCOME_UNKNOWN in each.metadata for each in (old, new, renewed)] == [True, True, False]


async def test_a_step_inside_an_undo_gets_a_new_key_in_a_retry():
    work = Work("ship")

    async def run(ctx: Context):
        await work.step(ctx, "charge")
        await ctx.undo("charge", work.step, ctx, "refund")
        await work.step(ctx, "ship")

    async with serving(agent_of(run)) as served:
        await again(served, await first(served))
    assert len(set(work.keys["charge"])) == len(set(work.keys["refund"])) == 2


async def test_a_failure_inside_a_step_runs_again_though_a_clean_up_followed_it():
    work = Work("pay")

    async def run(ctx: Context):
        async def order():
            try:
                return await work.step(ctx, "pay")
            finally:
                await work.step(ctx, "log")

        return await ctx.step("order", order)

    async with serving(agent_of(run)) as served:
        old = await first(served)
        work.broken.clear()
        assert text(await again(served, old)) == "pay-2"
    assert len(set(work.keys["pay"])) == len(set(work.keys["log"])) == 1


async def test_the_failure_of_a_task_that_was_cancelled_during_its_undos_runs_again():
    work = Work("ship")

    async def run(ctx: Context):
        async def hold():
            await work.step(ctx, "hold")
            await ctx.undo("hold", ctx.sleep, 3600)

        await asyncio.gather(hold(), work.step(ctx, "ship"))

    async with serving(agent_of(run), replay=False) as served:
        task_id = await start(served)
        await served.client.skip(60)
        old = await served.client.cancel(task_id)
        await served.client.skip(3600)
        work.broken.clear()
        assert (await again(served, old)).status.state is TaskState.COMPLETED


async def test_a_step_that_caught_a_limit_keeps_its_key():
    keys = []

    async def run(ctx: Context):
        async def pay():
            keys.append(ctx.idempotency_key)
            with suppress(moot.Exhausted):
                await ctx.spend(tokens=100 if len(keys) == 1 else 1)

        await ctx.step("pay", pay)

    async with serving(agent_of(run), max_tokens=10, replay=False) as served:
        assert (await again(served, await first(served))).status.state is TaskState.COMPLETED
    assert keys[0] == keys[1]


@pytest.mark.parametrize("is_bug", [False, True], ids=["step", "handler"])
async def test_a_call_that_a_task_group_cut_off_goes_on_from_its_task(is_bug):
    work, paid = Work("check"), asyncio.Event()

    async def bank(ctx: Context):
        await work.step(ctx, "pay")
        paid.set()
        if work.broken:
            await ctx.sleep(3600)

    async def run(ctx: Context):
        async def check():
            await ctx.step("wait", paid.wait)
            if is_bug and work.broken:
                raise ValueError
            await work.step(ctx, "check")

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call("go", agent="bank"))
            group.create_task(check())

    async with serving(agent_of(run), agent_of(bank, "bank"), replay=False) as served:
        old = await first(served)
        work.broken.clear()
        plan = await ask(served, old.id, dry_run=True)
        assert [each.reason for each in plan.operations if each.kind == "call"] == ["was cut off"]
        assert (await again(served, old)).status.state is TaskState.COMPLETED
    assert work.runs["pay"] == 1


async def test_the_loser_of_a_race_runs_again_if_the_winner_does():
    work = Work("ship")

    async def run(ctx: Context):
        racers = map(asyncio.ensure_future, (work.step(ctx, "hold"), ctx.sleep(3600)))
        _, (loser,) = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        await ctx.undo("hold", str)
        await work.step(ctx, "ship")

    async with serving(agent_of(run)) as served:
        plan = await ask(served, (await first(served)).id, dry_run=True)
    assert not any(each.reused for each in plan.operations)


async def test_a_step_that_was_cut_off_just_as_it_finished_is_reused():
    work = Work("check")

    async def run(ctx: Context):
        async def order():
            async with asyncio.TaskGroup() as group:
                group.create_task(work.step(ctx, "check"))
                group.create_task(work.step(ctx, "pay"))

        await ctx.step("order", order)

    async with serving(agent_of(run)) as served:
        old = await first(served)
        work.broken.clear()
        assert (await again(served, old)).status.state is TaskState.COMPLETED
    assert work.runs == {"check": 2, "pay": 1}


@pytest.mark.parametrize("is_external", [False, True])
async def test_a_call_that_is_no_longer_given_up_does_not_repeat_its_work(is_external):
    work, paid = Work("ship"), asyncio.Event()

    async def bank(ctx: Context):
        await work.step(ctx, "pay")
        paid.set()
        if work.broken:
            await asyncio.Event().wait()

    async def run(ctx: Context):
        call = asyncio.ensure_future(ctx.call("go", agent="bank"))
        await ctx.step("wait", paid.wait)
        if work.broken:
            call.cancel()
        await asyncio.wait([call])
        await work.step(ctx, "ship")
        call.result()

    async with serving(agent_of(run), agent_of(bank, "bank"), replay=False) as served:
        if is_external:
            as_another_vendors(served, "bank")
        old = await first(served)
        work.broken.clear()
        new = await again(served, old)
    assert new.status.state is (TaskState.FAILED if is_external else TaskState.COMPLETED)
    assert work.runs["pay"] == 1


async def test_steps_that_failed_side_by_side_all_run_again_in_one_retry():
    work = Work("a", "b", "c", "optional")

    async def run(ctx: Context):
        with suppress(ValueError):
            await work.step(ctx, "optional")
        steps = [asyncio.ensure_future(work.step(ctx, name)) for name in "abc"]
        await asyncio.wait(steps)
        try:
            return " ".join(await asyncio.gather(*steps))
        finally:
            await work.step(ctx, "log")

    async with serving(agent_of(run)) as served:
        old = await first(served)
        work.broken.clear()
        assert text(await again(served, old)) == "a-2 b-2 c-2"
    assert work.runs["optional"] == 1


@pytest.mark.parametrize("is_external", [False, True])
async def test_a_retry_of_a_retry_does_not_repeat_the_calls_that_the_first_reused(is_external):
    work = Work("check", "ship")

    async def bank(ctx: Context):
        await work.step(ctx, "pay")

    async def run(ctx: Context):
        (checked,) = await asyncio.gather(work.step(ctx, "check"), return_exceptions=True)
        await ctx.call("go", agent="bank")
        await work.step(ctx, "ship")
        if isinstance(checked, Exception):
            raise checked

    async with serving(agent_of(run), agent_of(bank, "bank")) as served:
        if is_external:
            as_another_vendors(served, "bank")
        old = await first(served)
        work.broken.clear()
        assert (await again(served, await again(served, old))).status.state is TaskState.COMPLETED
    assert work.runs["pay"] == 1


async def test_a_retry_does_not_guess_which_call_to_an_agent_an_undo_took_back():
    work = Work("confirm")

    async def bank(ctx: Context):
        await work.step(ctx, ctx.text)
        if ctx.text == "pay":
            await work.step(ctx, "confirm")

    async def run(ctx: Context):
        await ctx.call("quote", agent="bank")
        await ctx.undo("bank", str)
        await ctx.call("pay", agent="bank")

    async with serving(agent_of(run), agent_of(bank, "bank")) as served:
        old = await first(served)
        work.broken.clear()
        with pytest.raises(UnsupportedOperation, match="not known what these undos took back"):
            await ask(served, old.id)
        await again(served, old, bank=["bank#2"])
    assert work.runs["quote"] == 1
    assert len(set(work.keys["pay"])) == 2
