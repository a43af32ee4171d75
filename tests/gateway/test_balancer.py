import asyncio
import time
from collections import Counter
from itertools import pairwise

import pytest

from moot import Agent, Client, Context, TaskState
from moot.protocol.errors import NotFound, TooLarge
from moot.protocol.types import new_id
from moot_gateway.registry.models import version_order
from tests.gateway.mesh import running_mesh
from tests.support.scripted import dead_port, hang_up, respond, result, scripted, task
from tests.support.waiting import eventually

ANSWER = result({"task": task("COMPLETED", "scripted")})


def worker(label, runs=None, gate=None, **options):
    agent = Agent("worker", "Works.", **options)

    @agent.skill
    async def work(ctx: Context):
        """Work."""
        if ctx.text == "ask":
            await ctx.ask("Sure?")
        if runs is not None:
            runs.append(label)
        if ctx.text == "hold":
            await gate.wait()
        return label

    return agent


async def post(mesh, message_id, agent="worker", **more):
    """One try, with none of the client's retries."""
    message = {"messageId": message_id, "role": "ROLE_USER", "parts": [{"text": "go"}], **more}
    return await mesh.post(f"/agents/{agent}/rest/message:send", {"message": message}, "caller-a")


@pytest.fixture
async def empty(tmp_path):
    async with running_mesh(tmp_path) as mesh:
        yield mesh


async def test_load_goes_to_the_least_busy_and_a_shared_store_serves_any_task(empty):
    runs, gate = [], asyncio.Event()
    instances = {label: await empty.add(worker(label, runs, gate)) for label in "ab"}
    async with empty.client("worker") as client:
        assert Counter([(await client.send("go")).text for _ in range(4)]) == {"a": 2, "b": 2}
        held = asyncio.create_task(client.send("hold"))
        await eventually(lambda: len(runs) == 5)
        busy = runs[-1]
        (free,) = {(await client.send("go")).text for _ in range(4)}
        assert free != busy
        asked = await client.send("ask")
        gate.set()
        assert (await held).text == busy
        await instances[free].aclose()
        assert (await client.send("yes", task_id=asked.task_id)).text == busy


async def test_with_separate_stores_tasks_conversations_and_repeats_keep_to_one(empty):
    runs = []
    await empty.add(worker("a", runs), "a")
    early = await empty.send("go", "worker", message_id="early")
    second = await empty.add(worker("b", runs), "b")
    async with empty.client("worker") as client:
        assert (await client.send("go", message_id="early")).task_id == early.task_id
        copies = await asyncio.gather(*(client.send("go", message_id="m") for _ in range(6)))
        assert len({each.task_id for each in copies}) == 1
        assert len(runs) == 2
        for context in (early.context_id, "chosen-by-the-caller"):
            turns = await asyncio.gather(*(client.send("go", context_id=context) for _ in range(6)))
            assert len({each.text for each in turns}) == 1
        asked = [await client.send("ask") for _ in range(2)]
    await empty.restart()
    async with empty.client("worker") as client:
        for _ in range(2):
            assert (await client.send("go", message_id="m")).task_id == copies[0].task_id
        done = [await client.send("yes", task_id=each.task_id) for each in asked]
        contexts = {each.text: each.context_id for each in done}
        assert contexts.keys() == {"a", "b"}
        async with Client(second.url, token=empty.token("caller-a")) as direct:
            unseen = await direct.send("go")
        for _ in range(2):
            assert (await client.get(unseen.task_id)).id == unseen.task_id
        await second.aclose()
    assert (await post(empty, "late", contextId=contexts["b"])).status_code == 503


async def test_a_send_that_never_left_goes_to_another_store(empty):
    with dead_port() as port:
        url = f"http://127.0.0.1:{port}"
        await empty.pretend(worker("dead"), url, "gone")
        assert (await post(empty, "m")).status_code == 503
        assert await empty.find() == {}
        await empty.add(worker("a"))
        await empty.pretend(worker("dead"), url, "gone-too")
        for message_id in "mnop":
            assert (
                (await post(empty, message_id))
                .json()["task"]["status"]["state"]
                .endswith("COMPLETED")
            )


async def test_a_conversation_goes_on_elsewhere_once_its_store_is_long_gone(tmp_path):
    async with running_mesh(tmp_path, registration_lease=1) as mesh:
        first = await mesh.add(worker("a"), "a")
        context = (await mesh.send("go", "worker")).context_id
        await mesh.add(worker("b"), "b")
        await first.aclose()
        assert (await mesh.send("go", "worker", context_id=context)).text == "b"


@pytest.mark.parametrize(
    ("store", "dedupe", "moves"), [("one", True, True), ("two", True, False), ("one", False, False)]
)
async def test_a_cut_send_moves_only_where_it_cannot_run_twice(empty, store, dedupe, moves):
    async with scripted(hang_up) as cutting, scripted(ANSWER) as working:
        await empty.pretend(worker("", dedupe=dedupe), cutting.url, "one")
        await empty.pretend(worker("", dedupe=dedupe), working.url, store)
        answer = await post(empty, "m")
        assert (answer.status_code, len(working.requests)) == ((200, 1) if moves else (503, 0))
        assert cutting.url.removeprefix("http://") not in answer.text
        if store == "two":  # Nor does its retry move.
            assert (await post(empty, "m")).status_code == 503
            assert not working.requests


async def test_a_failing_instance_is_ejected_and_tried_again_later(empty):
    async with scripted(hang_up, ANSWER) as flaky, scripted(ANSWER) as steady:
        for server in (flaky, steady):
            await empty.pretend(worker(""), server.url)
        began = time.monotonic()

        async def is_back():
            assert (await post(empty, new_id())).status_code == 200
            return len(flaky.requests) > 2

        await eventually(is_back)
        assert time.monotonic() - began > 1


async def test_versions_have_a_history_and_can_be_pinned(empty):
    await empty.add(worker("new", version="1.10.0"))
    old = await empty.add(worker("old", version="1.9.0"))
    assert {(await empty.send("go", "worker")).text for _ in range(3)} == {"new"}
    async with empty.client("worker@1.9.0") as pinned:
        assert (await pinned.card()).version == "1.9.0"
        assert {(await pinned.send("go")).text for _ in range(3)} == {"old"}
        asked = await pinned.send("ask")
        assert (await empty.send("yes", "worker", task_id=asked.task_id)).text == "old"
        await old.aclose()
    assert (await post(empty, "late", "worker@1.9.0")).status_code == 503
    with pytest.raises(NotFound):
        await empty.send("go", "worker@3")
    await empty.restart()
    history = (await empty.get("/agents/worker/history")).json()
    assert [(each["card"]["version"], each["instances"]) for each in history] == [
        ("1.9.0", 0),
        ("1.10.0", 1),
    ]


def test_versions_are_ordered_by_their_numbers():
    ordered = ["latest", "1.9", "v1.10", "2.0.0-beta", "2.0.0"]
    assert all(version_order(a) < version_order(b) for a, b in pairwise(ordered))


@pytest.mark.parametrize("returns", [True, False])
async def test_a_blocking_send_outlasts_its_agents_stop(tmp_path, returns):
    runs, gate = [], asyncio.Event()
    async with running_mesh(tmp_path, reconnect_timeout=30 if returns else 0.2) as mesh:
        old = await mesh.add(worker("old", runs, gate))
        sending = asyncio.create_task(post(mesh, "m", parts=[{"text": "hold"}]))
        await eventually(lambda: runs)
        await old.aclose()
        if returns:
            gate.set()
            await mesh.add(worker("new", runs, gate))
        got = (await sending).raise_for_status().json()["task"]
        assert got["status"]["state"].endswith("COMPLETED" if returns else "WORKING")
        listed = (await mesh.get("/agents/worker/rest/tasks", "caller-a")).json()["tasks"]
        assert [each["id"] for each in listed] == [got["id"]]


async def test_a_message_cannot_refer_to_another_callers_task(empty):
    await empty.add(worker("a"))
    own, other = [await empty.send("go", "worker", each) for each in ("caller-a", "caller-b")]
    assert (await post(empty, "m", referenceTaskIds=[own.task_id])).status_code == 200
    assert (await post(empty, "n", referenceTaskIds=[other.task_id])).status_code == 404


async def test_a_task_can_be_listed_and_canceled_while_its_send_blocks(empty):
    runs = []
    await empty.add(worker("a", runs, asyncio.Event()))
    sending = asyncio.create_task(empty.send("hold", "worker"))
    await eventually(lambda: runs)
    async with empty.client() as router, empty.client(caller="caller-b") as other:
        assert not [each async for each in other.tasks()]
        (listed,) = [each async for each in router.tasks()]
        await router.cancel(listed.id)
    assert (await sending).state is TaskState.CANCELED


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_stopping_gateway_lets_sends_finish_or_says_to_try_again(tmp_path, finishes):
    runs, gate = [], asyncio.Event()
    async with running_mesh(tmp_path, grace=30 if finishes else 0) as mesh:
        await mesh.add(worker("a", runs, gate))
        message = {"messageId": "s", "role": "ROLE_USER", "parts": [{"text": "hold"}]}
        streaming = mesh.post("/agents/worker/rest/message:stream", {"message": message})
        replies = asyncio.gather(post(mesh, "m", parts=message["parts"]), streaming)
        await eventually(lambda: len(runs) == 2)
        restarting = asyncio.create_task(mesh.restart())
        if finishes:

            async def is_draining():
                return (await mesh.get("/readyz")).status_code == 503

            await eventually(is_draining)
            assert "shutting down" in (await post(mesh, "late")).text
            gate.set()
        sent, streamed = await replies
        await restarting
    assert sent.status_code == (200 if finishes else 503)
    for reply in (sent, streamed):
        assert ("COMPLETED" if finishes else "gateway is shutting down") in reply.text


async def test_a_request_that_grows_too_large_on_its_way_says_so(tmp_path):
    async with (
        running_mesh(tmp_path, worker("a"), max_body=20_000) as mesh,
        mesh.client("worker", binding="GRPC") as client,
    ):
        with pytest.raises(TooLarge, match="bytes in base64"):
            await client.send(bytes(18_000))


async def test_a_cancel_whose_answer_is_lost_still_succeeds(empty):
    async def ended(peer):
        error = {"code": -32002, "message": "The task has already ended as canceled"}
        await respond({"jsonrpc": "2.0", "id": peer.body["id"], "error": error})(peer)

    async with scripted(hang_up, ended, result(task("CANCELED"))) as peer:
        for _ in range(2):
            await empty.pretend(worker("a"), peer.url)
        async with empty.client("worker") as client:
            assert (await client.cancel("t")).status.state is TaskState.CANCELED
    assert [each.method for each in peer.requests] == ["CancelTask", "CancelTask", "GetTask"]
