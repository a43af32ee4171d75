import pytest

from moot import Agent, Context, TaskState
from moot.protocol.errors import Unavailable
from moot.runtime.operations.child import Child
from moot.testing import serve
from tests.agents.teams.mesh import member, mesh_of
from tests.support.waiting import eventually


async def publish(ctx):
    return await ctx.publish(ctx.text, topic="orders")


async def test_each_subscriber_gets_one_task_even_if_it_is_down(tmp_path):
    async def publish_then_ask(ctx):
        names = await publish(ctx)
        await ctx.ask("The answer runs this again.")
        return names

    coded, away = (member(name, topics=["orders"]) for name in ("coded", "away"))
    listed, unborn, other = member("listed"), member("unborn"), member("other", topics=["news"])
    toml = 'topics.orders = ["coded", "listed", "unborn", {agent = "unborn", skill = "work"}]'
    agents = member("shop", publish_then_ask), coded, listed, other
    async with mesh_of(tmp_path, *agents, toml=toml, later=["away", "unborn"]) as mesh:
        await (await mesh.start(away)).aclose()
        asked = await mesh.send("shop", "one tea")
        reply = await mesh.send("shop", "go on", task_id=asked.task_id)
        assert reply.data == ["away", "coded", "listed", "unborn"]
        await mesh.start(away, unborn)
        subscribers = coded, listed, away, unborn
        await eventually(lambda: all(each.heard for each in subscribers))
    for each in subscribers:
        assert [(m.text, m.metadata["topic"]) for m in each.heard] == [("one tea", "orders")]
    assert not other.heard


async def test_an_unlisted_skill_subscribes_even_if_it_is_down_when_the_gateway_starts(tmp_path):
    hidden, shop = member("hidden", topics=["orders"], listed=False), member("shop", publish)
    async with mesh_of(tmp_path, hidden, shop) as mesh:
        assert (await mesh.send("shop", "tea")).data == ["hidden"]
        await eventually(lambda: hidden.heard)
    async with mesh_of(tmp_path, shop) as mesh:
        assert (await mesh.send("shop", "tea")).data == ["hidden"]
    async with serve(shop, hidden) as client:
        assert (await client.send("tea")).data == ["hidden"]


async def test_a_delivery_that_is_repeated_opens_one_task(monkeypatch):
    post, posts = Child.post, []

    async def lose_the_first_answer(self, request):
        await post(self, request)
        posts.append(request)
        if len(posts) == 1:
            raise Unavailable

    monkeypatch.setattr(Child, "post", lose_the_first_answer)
    a = member("a", topics=["orders"])
    async with serve(member("shop", publish), a) as client:
        await client.send("one tea")
        await eventually(lambda: len(posts) == 2 and a.heard)
    assert len(a.heard) == 1


async def test_a_broadcast_reaches_every_other_agent_with_the_tag():
    async def broadcast(ctx):
        return [await ctx.publish(str(n), tag="ops") for n in range(10)][-1]

    a, b, c = member("a", tags=["ops"]), member("b", tags=["ops"]), member("c")
    async with serve(member("siren", broadcast, tags=["ops"]), a, b, c) as client:
        assert (await client.send("go")).data == ["a", "b"]
        await eventually(lambda: len(a.heard) == len(b.heard) == 10)
    assert not c.heard


async def test_a_broadcast_never_runs_a_skill_without_the_tag():
    ran, cache = [], Agent("cache")

    async def note(ctx: Context):
        ran.append(ctx.skill)

    cache.skill(id="reload", tags=["ops"])(note)
    cache.skill(id="flush", tags=["ops"])(note)
    cache.skill(id="wipe", examples=["wipe the disk"])(note)
    siren = member("siren", lambda ctx: ctx.publish("wipe the disk", tag="ops"))
    async with serve(siren, cache) as client:
        await client.send("go")
        assert await eventually(lambda: ran) in (["reload"], ["flush"])


async def test_publishing_is_charged_to_the_budget():
    a, b = (member(name, topics=["orders"]) for name in "ab")
    async with serve(member("shop", publish), a, b, max_calls=1) as client:
        reply = await client.send("one tea")
    assert (reply.state, reply.text) == (TaskState.FAILED, "The calls limit (1) was reached")


def accounts(*skills, version="1"):
    """Its `book` subscribes. `.heard` has the texts that it got."""
    agent = Agent("accounts", version=version)
    agent.heard = []
    for skill in skills:
        topics = ["orders"] if skill == "book" else []
        agent.skill(id=skill, topics=topics)(lambda ctx: agent.heard.append(ctx.text))
    return agent


@pytest.mark.parametrize(("old_skill", "version"), [("other", "1"), ("book", "2")])
async def test_during_a_deploy_messages_and_calls_go_to_the_new_code(tmp_path, old_skill, version):
    async def publish_and_call(ctx):
        for n in range(5):
            await ctx.publish(f"published {n}", topic="orders")
            await ctx.call(f"called {n}", agent="accounts", skill="book")

    old, new = accounts(old_skill), accounts("book", version=version)
    async with mesh_of(tmp_path, old, member("shop", publish_and_call)) as mesh:
        await mesh.start(new)
        assert (await mesh.send("shop", "go")).state is TaskState.COMPLETED
        await eventually(lambda: len(old.heard + new.heard) == 10)
    assert not old.heard


async def test_a_message_waits_for_a_skill_that_a_deploy_has_yet_to_bring(tmp_path):
    toml, new = 'topics.orders = [{agent = "accounts", skill = "book"}]', accounts("book")
    async with mesh_of(tmp_path, accounts("other"), member("shop", publish), toml=toml) as mesh:
        task_id = (await mesh.send("shop", "tea")).task_id

        async def was_refused():
            return "unknown skill" in (await mesh.operate("GET", f"/traces/{task_id}")).text

        await eventually(was_refused)
        await mesh.start(new)
        await eventually(lambda: new.heard)
    assert new.heard == ["tea"]


async def test_an_operator_finds_a_message_that_was_given_up_and_sends_it_again(
    tmp_path, store_url
):
    up, down = member("up", topics=["orders"]), member("down")
    options = {"toml": 'topics.orders = ["down"]', "store": store_url, "delivery_attempts": 1}
    async with mesh_of(tmp_path, up, member("shop", publish), later=["down"], **options) as mesh:
        query = {"status": "undelivered"}

        async def undelivered():
            return (await mesh.operate("GET", "/admin/tasks", params=query)).json()["tasks"]

        task_id = (await mesh.send("shop", "tea")).task_id
        (listed,) = await eventually(undelivered)
        assert listed["id"] == task_id
        assert listed["problem"] == "A message to down was given up: down is not running"
        await mesh.start(down)
        await mesh.operate("POST", "/admin/tasks/resume", json=query)
        await eventually(lambda: down.heard)
        assert not await undelivered()
    assert [[each.text for each in agent.heard] for agent in (up, down)] == [["tea"], ["tea"]]
