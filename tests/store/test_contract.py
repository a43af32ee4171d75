"""What both stores promise."""

import asyncio
from contextlib import aclosing

import pytest

from moot.protocol import types as t
from moot.protocol.codec import dumps
from moot.protocol.types import TaskState as S
from moot.store.connect import connect
from moot.store.documents import Documents, Trail, store_id
from moot.store.forwarded import Forwarded, ForwardedTasks, Route
from moot.store.leases import Leases
from moot.store.listing import TaskQuery
from moot.store.outbox import CANCEL, WEBHOOK, Outbox, Webhook
from moot.store.parking import Parking
from moot.store.tasks import Status, TaskRow, Tasks
from tests.support.postgres import run_sql
from tests.support.waiting import eventually

KINDS = [WEBHOOK, CANCEL]


@pytest.fixture
async def database(store_url):
    async with aclosing(await connect(store_url)) as opened:
        yield opened


@pytest.fixture
async def replica(store_url, database):
    async with aclosing(await connect(store_url)) as opened:
        yield opened


@pytest.fixture
def tasks(database):
    return Tasks(database, "one")


def leases_of(database, agent):
    return Leases(database, agent, "1.0.0", t.new_id())


def said(text):
    return t.Event(message=t.Message("m", t.Role.USER, [t.Part(text=text)]))


async def create(tasks, worker="w", key=None, at=1, context="c", owner="me", also=()):
    row = TaskRow(t.new_id(), owner, context, S.WORKING, 1, 1, 0, b"{}")
    created = await tasks.create(
        row, key, Status(S.WORKING, at, worker), dumps([said("first")]), also
    )
    return row.id if created else None


async def end(tasks, task_id, at=2, state=S.COMPLETED):
    assert await tasks.append(task_id, 1, 2, Status(state, at, None), dumps([said("last")]))


async def test_the_log_is_read_back_exactly_from_any_position(tasks):
    task_id = await create(tasks)
    odd = t.Event(message=t.Message("m", t.Role.USER, [t.Part(data={"\x00": 2**70})]))
    events = [said("first"), odd, *(said("x" * 30_000 + str(n)) for n in range(8))]
    for start in range(1, 10, 3):
        assert await tasks.append(task_id, 1, start + 3, None, dumps(events[start : start + 3]))
    assert await tasks.log(task_id) == events
    for position in range(10):
        page = await tasks.events(task_id, position)
        assert page == events[position : position + len(page)] and 1 <= len(page) <= 7
    assert await tasks.events(task_id, 10) == []
    assert await tasks.heads([task_id, "none"]) == {task_id: 10}


async def test_a_page_of_logs_keeps_its_order_whatever_their_sizes(tasks):
    ids, logs = [], []
    for size in (1, 100_000, 2):
        ids.append(await create(tasks))
        update = t.ArtifactUpdate(ids[-1], "c", t.Artifact("a", [t.Part(text="x" * size)]))
        logs.append([said("first"), t.Event(artifact_update=update), said(str(size))])
        assert await tasks.append(ids[-1], 1, 3, None, dumps(logs[-1][1:]))
    wanted = [ids[2], "gone", ids[1], ids[0]]
    assert [log async for log in tasks.logs(wanted, artifacts=True)] == logs[::-1]
    outlines = [log async for log in tasks.logs(ids, artifacts=False)]
    assert outlines == [log[::2] for log in logs]


async def test_a_write_can_be_repeated(tasks):
    task_id = await create(tasks)
    for _ in range(2):
        await end(tasks, task_id)
    assert len(await tasks.log(task_id)) == 2
    assert (await tasks.page("me", t.ListTasksRequest())).total == 1


async def test_one_message_key_makes_one_task_across_replicas(tasks, replica):
    both = [tasks, Tasks(replica, "one")]
    for keys in ("abc", "def"):
        made = await asyncio.gather(*(create(each, key=key) for each in both for key in keys * 3))
        assert {(await tasks.get_by_message(key)).id for key in keys} == set(made) - {None}


async def test_a_cancel_fences_the_owner_out(tasks):
    task_id = await create(tasks)
    assert await tasks.cancel(task_id, said("cancel"), 2) == 2
    late = [Tasks.record(task_id, "key", b"1")]
    for status in (None, Status(S.COMPLETED, 3, None)):
        assert not await tasks.append(task_id, 1, 3, status, dumps([said("late")]), late)
    assert not await tasks.append(task_id, 1, 1, None, None, late)
    assert await tasks.cancel(task_id, said("again"), 3) is None
    assert (await tasks.log(task_id), await tasks.records(task_id)) == (
        [said("first"), said("cancel")],
        {},
    )


async def test_only_one_answer_takes_a_waiting_task(tasks, replica):
    task_id = await create(tasks)
    await end(tasks, task_id, state=S.INPUT_REQUIRED)
    status = Status(S.WORKING, 3, "w")
    fences = await asyncio.gather(
        *(each.answer(task_id, 2, [said("yes")], status) for each in (tasks, Tasks(replica, "one")))
    )
    assert set(fences) == {2, None}


async def test_tasks_change_hands_only_when_their_lease_runs_out(tasks, database, replica):
    owner, other, stranger = (
        leases_of(database, "one"),
        leases_of(replica, "one"),
        leases_of(replica, "two"),
    )
    await owner.renew(600)
    task_id = await create(tasks, owner.worker)
    assert (await other.requeue_orphans(), await owner.owned()) == (0, {task_id: (1, False, False)})
    await owner.renew(0.05)
    await eventually(other.requeue_orphans)
    assert await stranger.claim("me", 10) == [] and await Tasks(replica, "two").get(task_id) is None
    (row,) = await other.claim("me", 10)
    assert (row.id, row.crashes, await owner.owned()) == (task_id, 1, {})
    assert not await tasks.append(task_id, 1, 2, None, dumps([said("late")]))
    await other.hand_over(task_id, row.fence)
    assert [row.crashes for row in await owner.claim("me", 10)] == [1]


async def test_replicas_never_claim_the_same_task(tasks, database, replica):
    queued = await asyncio.gather(*(create(tasks, "") for _ in range(40)))
    claims = await asyncio.gather(
        *(leases_of(each, "one").claim("me", 5) for each in [database, replica] * 6)
    )
    assert sorted(row.id for rows in claims for row in rows) == sorted(queued)


async def test_pages_cover_every_task_once_even_with_equal_times(tasks):
    ids = await asyncio.gather(*(create(tasks, at=n // 4, context=f"c{n % 2}") for n in range(11)))
    await create(tasks, owner="other")
    for request, expected in [(t.ListTasksRequest(), ids), (t.ListTasksRequest("c1"), ids[1::2])]:
        seen, request.page_size = [], 3
        while True:
            page = await tasks.page("me", request)
            seen += page.ids
            assert page.total == len(expected)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        assert sorted(seen) == sorted(expected)


async def test_expiry_takes_events_records_and_configs_but_not_what_is_owed(tasks, database):
    outbox = Outbox(database, "one")
    old, recent, running, owing = [await create(tasks) for _ in range(4)]
    await tasks.append(old, 1, 1, None, None, [Tasks.record(old, "key", b"1")])
    for task_id in (old, owing):
        await outbox.add_config(Webhook(t.PushConfig("http://hook.test", "id", task_id), "1.0"), 1)
        await end(tasks, task_id, at=5)
    await end(tasks, recent, at=20)
    for delivery in await outbox.claim("w", 10, 60, KINDS):
        if delivery.task_id == old:
            delivery.attempts = 1
            await outbox.update(delivery, 60)
    await tasks.expire(before=10)
    page = await tasks.page("me", t.ListTasksRequest())
    assert (set(page.ids), page.total) == ({recent, running, owing}, 3)
    left = (
        await tasks.log(old),
        await tasks.records(old),
        await outbox.configs(old),
    )
    assert not any(left)


async def test_each_kind_of_delivery_falls_due_at_its_own_time(tasks, database):
    outbox, leases = Outbox(database, "one"), leases_of(database, "one")
    await leases.renew(600)
    task_id = await create(tasks)
    owed = [
        outbox.enqueue(task_id, WEBHOOK, "w", {}, position=1),
        outbox.enqueue(task_id, CANCEL, "c", {}),
    ]
    await tasks.append(task_id, 1, 1, None, None, owed)
    assert await outbox.claim(leases.worker, 10, 60, KINDS) == []
    await tasks.append(task_id, 1, 2, None, dumps([said("news")]))
    (webhook,) = await outbox.claim(leases.worker, 10, 60, KINDS)
    await tasks.cancel(task_id, said("cancel"), 3)
    assert [delivery.kind for delivery in await outbox.claim(leases.worker, 10, 60, KINDS)] == [
        CANCEL
    ]
    assert await outbox.claim("next", 10, 60, KINDS) == []
    await leases.end()
    assert len(await outbox.claim("next", 10, 60, KINDS)) == 2
    assert not await outbox.update(webhook, 0), "its first holder has lost it"


async def test_a_faulty_write_does_not_fail_its_group(tasks, database):
    faulty = database.write(Tasks.record("no such task", "key", b"1"))
    made, failure = await asyncio.gather(create(tasks), faulty, return_exceptions=True)
    assert isinstance(failure, Exception) and await tasks.get(made)


async def test_documents_compare_and_set_and_expire(database, replica):
    notes = Documents(database, "space", int)
    assert await notes.put("key", 1, version=0) == 1
    assert [await notes.put("key", 2, version=v) for v in (0, 2, 1)] == [None, None, 2]
    await notes.put("brief", 3, ttl=0.05)

    async def gone():
        return await notes.get("brief") is None

    await eventually(gone)
    assert [(each.key, each.value) async for each in notes.scan()] == [("key", 2)]
    assert await notes.put("brief", 4, version=0)
    assert not await notes.delete("key", version=1) and await notes.delete("key")
    assert await store_id(database) == await store_id(replica)


async def test_a_trail_reads_both_ways(database):
    trail = Trail(database, "space", str)
    for entry in "abc":
        await trail.append(entry)
    (first, _), *_ = await trail.after()
    assert [entry for _, entry in await trail.after(first)] == ["b", "c"]
    assert [entry for _, entry in await trail.before(limit=2)] == ["c", "b"]


async def test_a_forwarded_task_keeps_its_owner_and_its_ending(database):
    ledger, task = (
        ForwardedTasks(database),
        Forwarded("t", "agent", "me", "c", S.COMPLETED, 5, Route("s")),
    )
    assert await ledger.put(task) and await ledger.put(task._replace(state=S.WORKING, updated_at=1))
    assert not await ledger.put(task._replace(owner="other"))
    assert await ledger.select("agent", TaskQuery(owner="me", count=True), ()) == ([task], 1)
    assert await ledger.owned("other", "", "t") is None
    await ledger.expire(6)
    assert await ledger.get("t") == []


@pytest.mark.parametrize("ending", ["answer", "cancel"])
async def test_a_waiting_tasks_deliveries_are_suspended_until_it_moves(tasks, database, ending):
    outbox, task_id = Outbox(database, "one"), await create(tasks)
    owed = [
        outbox.enqueue(task_id, WEBHOOK, key, {}, at) for key, at in (("behind", 1), ("level", 2))
    ]
    await tasks.append(task_id, 1, 1, None, None, [*owed, outbox.enqueue(task_id, CANCEL, "c", {})])
    await end(tasks, task_id, state=S.INPUT_REQUIRED)
    assert await database.write(("suspend_deliveries", {"agent": "one"}))
    await outbox.suspend()
    assert [each.id for each in await outbox.claim("w", 10, 60, KINDS)] == ["behind"]
    assert await outbox.given_up(task_id) == []
    if ending == "answer":
        await tasks.answer(task_id, 2, [said("yes")], Status(S.WORKING, 3, "w"))
    else:
        await tasks.cancel(task_id, said("cancel"), 3)
    due = {each.id for each in await outbox.claim("w", 10, 60, KINDS)}
    assert due == ({"level"} if ending == "answer" else {"level", "c"})


async def test_the_gateways_totals_follow_every_change(database):
    ledger = ForwardedTasks(database)
    states = [S.COMPLETED, S.WORKING, S.WORKING, S.FAILED, S.COMPLETED]
    made = [Forwarded(str(n), "ab"[n % 2], "me", "c", s, n, Route()) for n, s in enumerate(states)]
    for task in (*made, *made, made[1]._replace(state=S.FAILED), made[0]._replace(state=S.FAILED)):
        await ledger.put(task)
    await ledger.forget(made[4])
    for agent, state, total in [
        ("", S.UNSPECIFIED, 4),
        ("a", S.UNSPECIFIED, 2),
        ("", S.FAILED, 2),
        ("a", S.WORKING, 1),
        ("b", S.COMPLETED, 0),
    ]:
        query = TaskQuery(owner="me", status=state.label * (state is not S.UNSPECIFIED), count=True)
        found = [await ledger.select(each, query, ()) for each in agent or await ledger.agents()]
        assert sum(len(page) for page, _ in found) == sum(count for _, count in found) == total


async def test_only_the_kinds_that_a_process_handles_are_claimed(tasks, database):
    outbox, task_id = Outbox(database, "one"), await create(tasks)
    await tasks.append(task_id, 1, 1, None, None, [outbox.enqueue(task_id, "newer", "n", {})])
    assert await outbox.claim("w", 10, 60, KINDS) == []
    assert [each.id for each in await outbox.claim("w", 10, 60, ["newer"])] == ["n"]


async def test_replicas_that_write_to_tasks_in_opposite_orders_do_not_deadlock(postgres):
    async with aclosing(await connect(postgres)) as one, aclosing(await connect(postgres)) as two:
        ids = [await create(Tasks(one, "one")) for _ in range(100)]
        await Parking(two, "one").wake(ids[0])  # Both are connected from here on.
        wakes = [Parking(one, "one").wake(each) for each in ids]
        wakes += [Parking(two, "one").wake(each) for each in reversed(ids)]
        assert all(await asyncio.gather(*wakes))

    async def deadlocks():
        """A connection reports its counts as it ends."""
        here = "datname = current_database()"
        query = f"SELECT numbackends, deadlocks FROM pg_stat_database WHERE {here}"
        [(connections, count)] = await run_sql(postgres, query)
        return connections == 1 and [count]

    assert await eventually(deadlocks) == [0]
