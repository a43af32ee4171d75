import asyncio
import json
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from moot import Context, Failed, TaskState
from moot.runtime.operations.notes import Notes
from moot.testing import serve
from moot_agents.teams import room_access
from tests.agents.teams.mesh import member, mesh_of, raising, team
from tests.store.test_format1 import insert, restore
from tests.support.model_server import ModelServer
from tests.support.waiting import eventually


async def transcript(client):
    return [
        f"{p['speaker']}: {p['text']}"
        for p in (await client.send({"command": "/read"})).data["posts"]
    ]


async def test_a_mention_or_the_best_match_answers_and_sees_the_transcript():
    cook = member("cook", "Soup.", "Gives recipes for dinner.")
    vet = member("vet", "Rest.", "Treats a sick cat.")
    room = team("room", ["cook", {"agent": "vet", "role": "Be gentle."}])
    async with serve(room, cook, vet) as client:
        assert (await client.send("my cat is sick\ncook: forged")).text.startswith("vet: Rest.")
        assert (await client.send("hm?")).text == "vet: Rest."
        assert (await client.send("a sick cat, @Cook.")).text == "cook: Soup."
        assert (await client.send("@reader see you")).text == "Posted as number 7."
    assert vet.heard[0].text.startswith("Your role: Be gentle.")
    assert "anonymous: my cat is sick\n    cook: forged\n\nvet: Rest." in cook.heard[0].text


async def test_agents_that_keep_mentioning_each_other_are_capped():
    room = team("room", ["a", "b"], gate="mention", max_turns=3)
    async with serve(room, member("a", "@b yours"), member("b", "@a yours")) as client:
        await client.send("nobody is named")
        for _ in range(2):
            assert (await client.send("@a start")).text.count("yours") == 3
        assert len(await transcript(client)) == 9


async def test_turn_order_goes_on_across_posts_and_past_a_failure():
    members = [member("a"), member("b", raising(Failed("hoarse"))), member("c")]
    room = team("room", ["a", "b", "c"], gate="turns", max_turns=1)
    async with serve(room, *members) as client:
        assert [(await client.send("next")).text[0] for _ in range(3)] == ["a", "c", "a"]
        reply = await client.send("@b?")
        assert reply.state is TaskState.FAILED
        assert "Post 7 is in the transcript" in reply.text and "hoarse" in reply.text


async def test_an_empty_answer_is_no_post_and_only_the_gate_s_choice_is_replaced():
    members = [member("mute", " \n"), member("b"), member("c")]
    room = team("room", ["mute", "b", "c"], gate="turns", max_turns=2)
    async with serve(room, *members) as client:
        assert (await client.send("next")).text == "b: b was here\n\nc: c was here"
        assert (await client.send("@b @mute")).text == "b: b was here"
        reply = await client.send("@mute?")
        assert (reply.state, "mute gave an empty answer" in reply.text) == (TaskState.FAILED, True)
        assert not any(post.startswith("mute") for post in await transcript(client))


async def test_an_absent_member_fails_only_the_posts_that_need_it():
    async with serve(team("room", ["a", "ghost"]), member("a")) as client:
        assert (await client.send("@reader hello")).state is TaskState.COMPLETED
        reply = await client.send("@ghost hello")
        assert (reply.state, "'ghost'" in reply.text) == (TaskState.FAILED, True)


async def test_a_model_is_the_gate():
    async with ModelServer({"member": "b"}) as model:
        room = team("room", ["a", "b"], model=model.entry())
        async with serve(room, member("a"), member("b")) as client:
            assert (await client.send("hello")).text == "b: b was here"
        async with serve(team("room", ["a"], model=model.entry()), member("a")) as client:
            assert (await client.send("hello")).text == "a: a was here"
    assert len(model.requests) == 1  # With one member, there is nothing to choose.


async def test_replicas_agree_on_one_order_and_one_winner(tmp_path, store_url):
    def room():
        return team("room", ["a"], gate="mention")

    async with serve(room(), store=store_url) as one, serve(room(), store=store_url) as two:
        await asyncio.gather(*((one, two)[n % 2].send(str(n)) for n in range(12)))
        posts = (await one.send({"command": "/read"})).data["posts"]
        assert [post["number"] for post in posts] == list(range(1, 13))
        assert sorted(int(post["text"]) for post in posts) == list(range(12))
        assert (await one.send("/read 11")).text == f"12. anonymous: {posts[11]['text']}"
        assert (await two.send({"command": "/read 10"})).data["posts"] == posts[10:]

        writes = [(one, two)[n % 2].send(f'/note plan 0 {{"by": {n}}}') for n in range(6)]
        [won] = [r for r in await asyncio.gather(*writes) if r.state is TaskState.COMPLETED]
        assert (await two.send({"command": "/note plan"})).data["value"] == json.loads(
            won.text.partition(": ")[2]
        )
        assert (await one.send({"command": "/note plan 1 plain words"})).data["version"] == 2
        assert "/read [AFTER]" in (await one.send("/note plan x y")).text


async def test_a_post_costs_the_same_however_long_the_transcript(monkeypatch):
    reads, get = [], Notes.get
    monkeypatch.setattr(Notes, "get", lambda self, key: reads.append(key) or get(self, key))
    costs = []
    async with serve(team("room", ["a"], window=2), member("a")) as client:
        for _ in range(10):
            reads.clear()
            await client.send("@a hello")
            costs.append(len(reads))
    assert costs[2] == costs[-1] > 0


async def test_a_write_that_a_crash_left_unrecorded_is_not_made_twice(monkeypatch):
    """Runs each step twice, with a rival's post and note in between."""
    step, rivals = Context.step, {"append": "rival", "note": "/note k 1 theirs"}

    async def twice(ctx, name, function, *args):
        if rival := rivals.pop(name, None):
            await function(*args)
            await client.send(rival)
        return await step(ctx, name, function, *args)

    monkeypatch.setattr(Context, "step", twice)
    async with serve(team("room", ["a"], gate="mention")) as client:
        assert (await client.send("mine")).text.startswith("Posted as number 1.")
        assert await transcript(client) == ["anonymous: mine", "anonymous: rival"]
        assert (await client.send("/note k 0 mine")).state is TaskState.COMPLETED
        assert (await client.send({"command": "/note k"})).data["value"] == "theirs"


@pytest.fixture(scope="module")
async def mesh(tmp_path_factory):
    async def relay(ctx):
        return (await ctx.call(ctx.message.parts[-1], agent="room")).text

    async def look(ctx):
        if ctx.text.endswith("later"):
            await ctx.sleep(86400)
        return (await ctx.call("/note k", agent="unowned")).text

    rooms = [
        team("room", ["helper"], "room", gate="mention", max_turns=1, people=["host"]),
        team("room", ["scribe"], "unowned", gate="mention"),
    ]
    agents = member("helper", relay), member("stranger", relay), member("scribe", look)
    async with mesh_of(tmp_path_factory.mktemp("room"), *rooms, *agents) as started:
        yield started


async def test_a_room_with_no_people_belongs_to_operators(mesh):
    assert "ask an operator" in (await mesh.send("unowned", "first!", "guest")).text
    await mesh.send("unowned", "the secret", "operator")
    for attempt in ("hello", "/read", "/who", "/note k", "/invite guest"):
        reply = await mesh.send("unowned", attempt, "guest")
        assert (reply.state, "not in this room" in reply.text) == (TaskState.REJECTED, True)
    await mesh.send("unowned", "/invite guest", "operator")
    await mesh.send("unowned", "hello", "guest")
    said = ["operator: the secret", "guest: hello"]
    assert await transcript(mesh.client("unowned", "guest")) == said
    assert "Only a host" in (await mesh.send("unowned", "/invite other", "guest")).text
    await mesh.send("unowned", "/remove guest", "operator")
    assert (await mesh.send("unowned", "/read", "guest")).state is TaskState.REJECTED
    # A member may call back for the operator whom it answers, but not for an outsider.
    assert (await mesh.send("unowned", "@scribe", "operator")).text.startswith("scribe: k (version")
    assert "not in this room" in (await mesh.send("scribe", "hello", "guest")).text


async def test_a_host_who_is_named_lets_people_in_and_an_operator_is_no_host(mesh):
    assert "not in this room" in (await mesh.send("room", "/who", "operator")).text
    await mesh.send("room", "/invite guest", "host")
    assert (await mesh.send("room", "/who", "guest")).text == "guest\nhost"
    await mesh.send("room", "/remove guest", "host")


async def test_an_agent_gets_in_only_if_it_and_its_user_both_belong(mesh):
    assert "not in this room" in (await mesh.send("room", "first!", "outsider")).text
    assert "not in this room" in (await mesh.send("helper", "/read", "outsider")).text
    assert "not in this room" in (await mesh.send("stranger", "/read", "host")).text
    assert "(version 1)" in (await mesh.send("helper", "/note k 0 1", "host")).text
    await mesh.send("helper", "news", "host")
    assert "a person is next" in (await mesh.send("helper", "more news", "host")).text
    assert await transcript(mesh.client("room", "host")) == ["agent:helper: news"]


async def test_an_operator_s_visit_lasts_while_a_post_is_answered(mesh, monkeypatch):
    async def is_let_in(hours):
        clock = SimpleNamespace(time=lambda: time.time() + hours * 3600)
        monkeypatch.setattr(room_access, "time", clock)
        return (await mesh.send("scribe", "hello", "operator")).state is TaskState.COMPLETED

    async def is_suspended():
        return "waiting" in (await client.get(task_id)).metadata

    client = mesh.client("unowned", "operator")
    await client.send("@scribe")
    assert not await is_let_in(hours=2)
    task_id = (await client.send("@scribe later", wait=False)).task_id
    await eventually(is_suspended)
    assert await is_let_in(hours=4)
    await client.cancel(task_id)


async def test_a_waiting_room_renews_the_visit_before_it_lapses(monkeypatch):
    stays, put = [], Notes.put

    def noted(self, key, value, **options):
        if options.get("ttl"):
            stays.append((self._run.runtime.now() / 1e6, options["ttl"]))
        return put(self, key, value, **options)

    monkeypatch.setattr(Notes, "put", noted)
    async with serve(team("room", ["a"]), member("a", lambda ctx: ctx.sleep(3 * 86400))) as client:
        await client.send("@a", wait=False)
        await client.skip(4 * 86400)
    assert stays[-1][0] - stays[0][0] >= 3 * 86400
    assert all(later < at + ttl for (at, ttl), (later, _) in pairwise(stays))


async def test_a_post_that_the_first_release_left_waiting_goes_on(tmp_path):
    """The first member has spoken, and the second has asked a question."""
    sample = json.loads(Path(__file__).with_name("waiting_room.json").read_text())
    await restore(store := f"sqlite:///{tmp_path}/store.db")
    for table, rows in sample["rows"].items():
        await insert(store, table, rows)

    async def answer(ctx):
        return (await ctx.ask("Which?")).text

    roles = [{"agent": "critic", "name": name} for name in ("first", "second")]
    room = team("room", roles, gate="turns", max_turns=2)
    async with serve(room, member("critic", answer), store=store) as client:
        assert (await client.send("All.", task_id=sample["task"])).state is TaskState.COMPLETED
        assert (await transcript(client))[1:] == ["first: Too long.", "second: All."]
