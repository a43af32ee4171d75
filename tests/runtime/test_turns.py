"""A skill's key, concurrency and rate decide when its tasks start."""

import asyncio
import threading
import time
from collections import defaultdict
from datetime import timedelta
from itertools import pairwise

import httpx
import pytest

from moot import Agent, Context, Failed
from moot import TaskState as S
from moot.protocol.errors import InvalidParams, UsageError
from moot.server.tasks.stored import StoredTasks
from moot.store.listing import TaskQuery
from tests.agents.teams.mesh import mesh_of
from tests.support.runtime import crash, serving
from tests.support.subject import settled, task_when
from tests.support.waiting import eventually


class Desk:
    """An agent whose tasks note their start, and then do what their `act` says."""

    def __init__(self):
        self.started, self.times, self.undone = [], [], []
        self.gates = defaultdict(asyncio.Event)
        self.running, self.most = defaultdict(int), defaultdict(int)

    def agent(self, **limits):
        agent = Agent("desk")

        @agent.skill(**limits)
        async def work(ctx: Context, who: str, n: int, act: str = ""):
            await ctx.step("start", self.start, who, n, act)
            if act == "ask":
                await ctx.ask("Go on?")
            elif act == "sleep":
                await ctx.sleep(3600)
            elif act == "undo":
                await ctx.undo("undo", self.undo, n)
                raise Failed("no")
            return "done"

        return agent

    async def start(self, who, n, act):
        self.started.append((who, n))
        self.times.append(time.monotonic())
        self.running[who] += 1
        self.most[who] = max(self.most[who], self.running[who])
        try:
            await (self.gates[n].wait() if act == "block" else asyncio.sleep(0.01))
        finally:
            self.running[who] -= 1

    async def undo(self, n):
        self.undone.append(n)
        await self.gates[n].wait()


def by_customer(ctx):
    return ctx.data["who"]


async def submit(served, who, n, act=""):
    return (await served.client.send({"who": who, "n": n, "act": act}, wait=False)).task_id


async def test_tasks_of_a_key_start_in_order_across_replicas(store_url):
    desk = Desk()
    async with (
        serving(desk.agent(key=by_customer), store=store_url) as one,
        serving(desk.agent(key=by_customer), store=store_url) as two,
    ):
        ids = [await submit((one, two)[n % 2], who, n) for n in range(8) for who in "ab"]
        for task_id in ids:
            await settled(one.client, task_id)
    assert [[n for who, n in desk.started if who == key] for key in "ab"] == [[*range(8)]] * 2
    assert desk.most == {"a": 1, "b": 1}


@pytest.mark.parametrize("limits", [{"key": lambda ctx: ("one", 1)}, {}])
async def test_concurrency_holds_when_replicas_race(store_url, limits):
    desk = Desk()
    async with (
        serving(desk.agent(concurrency=3, **limits), store=store_url) as one,
        serving(desk.agent(concurrency=3, **limits), store=store_url) as two,
    ):
        ids = await asyncio.gather(*(submit((one, two)[n % 2], "a", n, "block") for n in range(12)))
        await eventually(lambda: len(desk.started) == 3)
        for n in range(12):
            desk.gates[n].set()
        for task_id in ids:
            await settled(one.client, task_id)
    assert desk.most == {"a": 3} and len(desk.started) == 12


async def test_a_task_keeps_its_key_until_it_has_no_work_left(store_url):
    desk = Desk()
    async with serving(desk.agent(key=by_customer), store=store_url, max_running=1) as served:
        client, acts = served.client, ["ask", "sleep", "block", "undo", "", ""]
        ids = [await submit(served, "a", n, act) for n, act in enumerate(acts)]

        async def have_started(count):
            await eventually(lambda: len(desk.started) >= count)
            await served.worker.wake(ids[5])
            await asyncio.sleep(0.05)
            assert desk.started == [("a", n) for n in range(count)]

        await have_started(1)
        assert (await client.send({"who": "b", "n": 9})).text == "done"
        desk.started.remove(("b", 9))
        waiting = await task_when(client, ids[4], lambda task: True)
        assert waiting.status.state is S.SUBMITTED
        assert waiting.metadata == {"waiting": {"kind": "turn"}}
        (listed,) = (await StoredTasks(served.worker).page(TaskQuery(id=ids[4]))).tasks
        assert listed.advice == f"It is behind task {ids[0]}."
        await client.cancel(ids[4])
        await client.send("yes", task_id=ids[0])
        await have_started(2)
        await client.cancel(ids[1])
        await have_started(3)
        await crash(served.worker, ids[2])
        await eventually(lambda: desk.started[3:] == [("a", 2)])
        desk.started.pop()
        await client.cancel(ids[2])
        await eventually(lambda: desk.undone)
        await have_started(4)
        desk.gates[3].set()
        assert "waiting" not in (await settled(client, ids[5])).metadata
        assert desk.started[4:] == [("a", 5)]


@pytest.mark.parametrize(
    ("ending", "is_plain", "has_undo"),
    [
        ("cancel", True, False),
        ("cancel", False, True),
        ("deadline", False, False),
        ("timeout", True, False),
    ],
)
async def test_a_step_that_is_cut_off_ends_before_its_undo_and_the_next_task(
    store_url, ending, is_plain, has_undo
):
    seen, may_end, agent = [], threading.Event(), Agent("desk")

    def pay_in_thread():
        seen.append("began")
        may_end.wait(30)
        seen.append("ended")

    async def pay():
        seen.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            await eventually(may_end.is_set)  # As a rollback would take its time.
            seen.append("ended")

    @agent.skill(key=by_customer)
    async def work(ctx: Context, who: str, n: int, act: str):
        if n:
            seen.append("next")
            return
        if has_undo:
            await ctx.undo("pay", seen.append, "undone")
        async with asyncio.timeout(0.1 if ending == "timeout" else None):
            await ctx.step("pay", pay_in_thread if is_plain else pay)

    options = {"store": store_url, "lease": 2, "deadline": 0.5 if ending == "deadline" else 60}
    async with serving(agent, **options) as one:
        first, second = await submit(one, "a", 0), await submit(one, "a", 1)
        await eventually(lambda: seen)
        async with serving(agent, **options) as two:
            if ending == "cancel":
                await two.client.cancel(first)
            await settled(two.client, first)
            await eventually(lambda: first not in one.worker.runs)
            await asyncio.sleep(0.1)  # Long enough for a wrong start.
            may_end.set()
            await settled(two.client, second)
    assert seen == ["began", "ended", *["undone"] * has_undo, "next"]


async def test_a_rate_spaces_starts_and_waiting_uses_no_deadline(store_url):
    desk, options = Desk(), {"store": store_url, "deadline": 0.5}
    async with serving(desk.agent(rate=timedelta(hours=1)), **options) as slow:
        ids = [await submit(slow, "a", n) for n in range(5)]
        await settled(slow.client, ids[0])
    async with (
        serving(desk.agent(rate=5), **options) as one,
        serving(desk.agent(rate=5), **options),
    ):
        assert (await settled(one.client, ids[-1])).status.state is S.COMPLETED
    assert desk.started == [("a", n) for n in range(5)]
    assert min(later - earlier for earlier, later in pairwise(desk.times)) > 0.1


@pytest.mark.parametrize("keeps_skill", [True, False])
async def test_a_deploy_that_removes_the_key_or_the_skill_strands_nothing(store_url, keeps_skill):
    desk, other = Desk(), Agent("desk")
    other.skill(id="other")(lambda ctx: "other")
    async with serving(desk.agent() if keeps_skill else other, store=store_url, lease=2) as new:
        async with serving(desk.agent(key=by_customer), store=store_url) as old:
            await settled(old.client, await submit(old, "a", 0, "ask"))
            waiting = await submit(old, "a", 1)
            await eventually(lambda: new.worker.queue.awaiting_turn)
            # As after an outage of the store, when the other has yet to renew its lease.
            new.worker._lease._lenient_until = time.monotonic() + 0.5
            await old.runtime.database.write(("end_lease", {"worker": old.worker.id}))
            await new.worker.admission._recount()
            assert (await old.runtime.tasks.get(waiting)).parked == "turn"
        task = await settled(new.client, waiting)
        assert task.status.state is (S.COMPLETED if keeps_skill else S.FAILED)


async def test_cancelling_all_tasks_starts_none_that_wait(tmp_path):
    desk = Desk()
    async with mesh_of(tmp_path, desk.agent(key=by_customer)) as mesh:
        client = mesh.client("desk")
        sends = ({"who": "a", "n": n, "act": "ask"} for n in range(6))
        ids = [(await client.send(each, wait=False)).task_id for each in sends]
        await settled(client, ids[0])
        await client.send("yes", task_id=ids[0])
        await settled(client, ids[1])  # It has changed last, and so is first in the list.
        query, cancelled = {"status": "unfinished", "limit": 1}, []
        while query.get("cursor") != "":
            page = (await mesh.operate("POST", "/admin/tasks/cancel", json=query)).json()
            cancelled += [each["task"]["id"] for each in page["outcomes"]]
            query["cursor"] = page["next"]
    assert cancelled == ids[:0:-1] and len(desk.started) == 2


async def refusal(url):
    """Moot's own client would try again."""
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": {"who": "a", "n": 0}}]}
    body = {"message": message, "configuration": {"returnImmediately": True}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": body}
    async with httpx.AsyncClient(headers={"a2a-version": "1.0"}) as http:
        return (await http.post(f"{url}/rpc", json=request)).text


async def test_waiting_tasks_count_as_queued_but_leave_room_for_others():
    desk = Desk()
    async with serving(desk.agent(key=by_customer), max_queued=10) as served:
        await settled(served.client, await submit(served, "a", 0, "ask"))
        for n in range(9):
            await submit(served, "a", n)
        assert "too many tasks" in await refusal(served.client.url)
        await served.client.as_user("bob").send({"who": "a", "n": 0}, wait=False)
        assert (await served.client.send({"who": "b", "n": 0})).text == "done"


async def test_a_parent_is_suspended_while_its_child_waits_its_turn():
    desk, parent = Desk(), Agent("parent")

    @parent.skill
    async def both(ctx: Context, n: int):
        return await ctx.call({"who": "a", "n": n, "act": "block"}, agent="desk")

    async with serving(parent, desk.agent(key=by_customer)) as served:
        await served.client.send({"n": 0}, wait=False)
        await eventually(lambda: desk.started)
        second = (await served.client.send({"n": 1}, wait=False)).task_id
        await task_when(served.client, second, lambda task: "waiting" in task.metadata)
        desk.gates[0].set()
        desk.gates[1].set()
        assert (await settled(served.client, second)).status.state is S.COMPLETED


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (lambda ctx: ctx.data["customer"], "KeyError: 'customer'"),
        (lambda ctx: ctx.data.get("customer"), "not None"),
        (lambda ctx: ctx.notes, "has no task"),
    ],
)
async def test_an_error_in_the_key_refuses_the_message(key, cause):
    async with serving(Desk().agent(key=key)) as served:
        with pytest.raises(InvalidParams, match=cause):
            await submit(served, "a", 0)
        assert await served.runtime.parking.counts() == []


@pytest.mark.parametrize(
    "limits",
    [
        *({"key": each} for each in ("customer", lambda: 1)),
        *({"concurrency": each} for each in (0, -1, 1.5, True, "2")),
        *({"rate": each} for each in (0, -1, float("nan"), float("inf"), "5/s", timedelta(0))),
    ],
)
def test_bad_limits_are_refused_when_the_skill_is_declared(limits):
    with pytest.raises(UsageError, match=f"skill work: `{next(iter(limits))}`"):
        Desk().agent(**limits)
