"""`ctx.memory` on a served agent."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import numpy as np
import pytest

from moot import Agent, Context, Memory, TaskState
from moot.protocol.errors import Unavailable
from moot.protocol.extensions import PUBLIC
from moot.runtime.execution.dry_run import dry_run
from moot.runtime.journal import halt
from moot.store.memories import PAGE
from tests.memory.keeper import Keeper, agent, call, texts
from tests.support.runtime import serving


@asynccontextmanager
async def keeping(served_agent=agent, **settings):
    async with serving(served_agent, **{"search_model": "none", **settings}) as served:
        served.anyone = Keeper(served.client)
        served.ana, served.bo = (Keeper(served.client.as_user(each)) for each in ("ana", "bo"))
        yield served


@pytest.fixture(scope="module")
async def served():
    async with keeping() as served:
        yield served


@pytest.fixture
def user(served, request):
    return Keeper(served.client.as_user(f"user-{abs(hash(request.node.name))}"))


async def test_memories_belong_to_their_user_and_shared_ones_to_their_name(served):
    tea = await served.ana.add("I drink green tea")
    await served.anyone.add("Anyone on this machine drinks water")
    await Keeper(served.ana.client, "ana").add("The office has tea")

    assert await served.bo.search("green tea") == await served.bo.list() == []
    assert await served.bo.forget(tea) is False
    assert await Keeper(served.bo.client, "ana").list() == ["The office has tea"]
    assert await Keeper(served.bo.client, "other").list() == []
    assert await served.ana.search("tea") == ["I drink green tea"]
    assert await served.anyone.list() == ["Anyone on this machine drinks water"]


async def test_a_public_request_reaches_only_shared_memories(user):
    await user.add("I have asthma")
    for each in (call("list"), call("search", "asthma"), call("add", "x"), call("forget", "x")):
        reply = await user.client.send({"calls": [each]}, metadata={PUBLIC: True})
        assert reply.state is TaskState.FAILED and "other people will see" in reply.text
    asked = {"calls": [call("list")], "shared": "empty"}
    assert (await user.client.send(asked, metadata={PUBLIC: True})).data == {"results": [[]]}


async def test_a_task_that_adds_or_lists_too_much_names_the_limit_and_keeps_its_adds():
    busy = Agent("busy", "Uses its memory without end.")

    @busy.skill
    async def use(ctx: Context, verb: str):
        """Add, list or count."""
        while verb != "count":
            await (ctx.memory.add("tea") if verb == "add" else ctx.memory.list())
        return str(len(await ctx.memory.list()))

    async with keeping(busy, max_steps=40, max_task_size=20_000) as served:
        texts = [(await served.client.send({"verb": v})).text for v in ("add", "list", "count")]
    assert "steps limit (40)" in texts[0] and "max_task_size" in texts[1] and texts[2] == "40"


async def test_anonymous_callers_have_no_memory_where_others_can_connect():
    async with keeping(trusted_proxies=["127.0.0.1"]) as served:
        for each in (call("add", "tea"), call("search", "tea"), call("list"), call("forget", "x")):
            reply = await served.anyone.send(each)
            assert reply.state is TaskState.FAILED and "moot token" in reply.text
        await served.ana.add("tea")
        await Keeper(served.client, "menu").add("tea")


async def test_a_memory_keeps_its_time_source_task_and_importance(user):
    given = {"when": "2023-05-08T13:56:00+02:00", "source": "diary", "importance": 7}
    reply = await user.send(call("add", "now\0 ü"), call("add", "then", **given), call("list"))

    new, old, (first, second) = reply.data["results"]
    assert first == {
        **{"id": old, "text": "then", "when": "2023-05-08T11:56:00Z", "source": "diary"},
        **{"importance": 7, "task_id": reply.task_id, "cites": [], "supersedes": []},
    }
    assert (second["id"], second["text"], second["source"]) == (new, "now\0 ü", reply.context_id)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (call("add", " "), "some text"),
        (call("add", 7), "must be text"),
        (call("add", "é" * 8193), "max_memory_size"),
        (call("add", "x", when="yesterday"), "`when`"),
        (call("add", "x", when=1e30), "`when`"),
        (call("add", "x", importance=11), "from 0 to 10"),
        (call("add", "x", source="s" * 300), "at most 256"),
        (call("add", "x", cites="abc"), "a list"),
        (call("add", "x", cites=["abc"]), "no memory 'abc'"),
        (call("search", "x", -1), "whole number"),
        (call("forget", None), "must be text"),
    ],
)
async def test_bad_input_names_its_cause_and_stores_nothing(user, bad, reason):
    reply = await user.send(bad)
    assert reply.state is TaskState.FAILED and reason in reply.text
    assert await user.list() == []


async def test_a_full_memory_refuses_more_even_from_parallel_adds():
    crowd = Agent("crowd", "Adds at once.")

    @crowd.skill
    async def fill(ctx: Context):
        adds = (ctx.memory.add(f"note {number}") for number in range(5))
        results = await asyncio.gather(*adds, return_exceptions=True)
        await ctx.memory.forget(results[0])
        await ctx.memory.add("after")
        return [str(results[3]), *(each.text for each in await ctx.memory.list())]

    async with keeping(crowd, max_memories=3) as served:
        refusal, *kept = (await served.client.send("go")).data
    assert "max_memories" in refusal and kept == ["note 1", "note 2", "after"]


async def test_a_crash_before_the_record_adds_nothing_twice():
    async with keeping() as served:

        async def crash_once(task_id, key, work):
            await work()
            served.runtime.intercept = None
            served.worker.cut_off(task_id)
            await halt()

        served.runtime.intercept = crash_once
        await served.ana.add("once")
        assert served.runtime.intercept is None
        assert await served.ana.list() == ["once"]


async def test_a_rerun_sees_the_same_and_forgotten_text_goes_when_no_task_needs_it(store_url):
    async with keeping(store=store_url) as served:
        ana, cache = served.ana, served.runtime.memories
        secret = await ana.add("the code is 4711")
        waiting = await ana.send(call("search", "code"), call("add", "kept"), call("ask"))
        unread = await ana.add("the other code is 1234")
        assert await ana.forget(secret) and await ana.forget(unread)
        await cache.wipe(age=0)

        stored = cache.stored(user="ana")
        assert [row.id for row in await stored.get([secret, unread])] == [secret]
        assert await ana.search("code") == ["kept"]
        ended = await ana.client.send("yes", task_id=waiting.task_id)
        assert texts(ended.data["results"][0]) == ["the code is 4711"]
        assert await ana.list() == ["kept"]

        await served.client._mesh.until_quiet()
        await cache.wipe(age=0)
        assert await stored.get([secret]) == []
        records = await served.runtime.tasks.records(waiting.task_id)
        assert b"the code" not in b"".join(records.values())


async def test_a_dry_run_changes_nothing(served, user):
    reply = await user.send(call("add", "tea"), call("list"))
    await user.forget(reply.data["results"][0])
    row = await served.runtime.tasks.get(reply.task_id)
    assert (await dry_run(served.runtime, row)).outcome == "fits"
    assert await user.list() == []


async def test_replicas_follow_each_others_adds_forgets_and_erasures(store_url):
    async with keeping(store=store_url) as one, keeping(store=store_url) as two:
        first, second = one.anyone, two.anyone
        paris = await first.add("I live in Paris")
        assert await second.search("live") == ["I live in Paris"]
        insight = await second.add("Lives in France", cites=[paris])
        await first.add("Speaks French", cites=[insight])
        berlin = await first.add("I live in Berlin", supersedes=[paris, insight])
        assert await second.list() == ["Speaks French", "I live in Berlin"]

        await second.forget(berlin)
        assert await first.list() == ["I live in Paris", "Lives in France", "Speaks French"]
        await second.add("I have a cat")
        await second.forget(paris)
        assert await first.search("France French Paris") == ["I have a cat"]

        await two.runtime.memories.stored(user="anonymous").delete()
        await second.do(*(call("add", f"new {number}") for number in range(9)))
        assert await first.list() == [f"new {number}" for number in range(9)]


async def test_a_fact_stays_superseded_when_the_one_between_is_forgotten(user):
    paris = await user.add("Paris")
    berlin = await user.add("Berlin", supersedes=[paris])
    await user.add("Rome", supersedes=[berlin])
    await user.forget(berlin)
    assert await user.list() == ["Rome"]


async def test_other_work_gets_many_turns_while_a_large_set_is_read(served):
    cache, pages, turns = served.runtime.memories, 10, 0
    stored, now = cache.stored(user="collector"), datetime.now(UTC)
    memories = [Memory(str(n), f"stamp {n}", now, "", 1, "") for n in range(pages * PAGE)]
    await served.runtime.database.write(*(s for m in memories for s in stored.add(m, "", None)))
    reading = asyncio.create_task((indexed := cache.get(stored)).follow())
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(indexed.index.rows) == len(memories) and turns > 3 * pages


async def test_the_indexes_of_many_users_stay_within_their_limit():
    async with keeping(max_memory_cache=40_000) as served:
        users = [Keeper(served.client.as_user(f"user{number}")) for number in range(12)]
        for number, each in enumerate(users):
            await each.add(f"mine is {number}")
        assert 0 < served.runtime.memories.size <= 40_000
        assert await users[0].search("mine") == ["mine is 0"]


class Topics:
    """An embedder with one dimension for each group of words."""

    def __init__(self, *groups):
        self.groups, self.texts, self.is_down = groups, [], False
        self.identity, self.size = "/".join(groups), len(groups)

    def vectors(self, texts, *, queries):
        if self.is_down:
            raise Unavailable("down")
        self.texts += texts
        return np.array([[text in each.split() for each in self.groups] for text in texts], float)


async def test_a_change_of_embedder_embeds_again_and_mixes_nothing(store_url, monkeypatch):
    drinks, pets, sports = "tea beverage", "cat animal", "tennis game"
    models = {"a": Topics(drinks, pets, sports), "b": Topics(sports, drinks, pets)}
    monkeypatch.setattr("moot.match.embedder.load", lambda name, *_, **__: models[name])
    async with keeping(store=store_url, search_model="a") as served:
        await served.ana.do(*(call("add", each, source=each) for each in ("tea", "cat")))
        models["a"].is_down = True
        await served.ana.add("tennis")
        assert await served.ana.search("tea", 1) == ["tea"]
    for _ in range(2):
        async with keeping(store=store_url, search_model="b") as served:
            found = [await served.ana.search(each, 1) for each in ("beverage", "animal", "game")]
        assert found == [["tea"], ["cat"], ["tennis"]]
        assert models["b"].texts.count("tea") == 1
