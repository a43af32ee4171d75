"""A task's tree of calls, rebuilt from the agents' records."""

import asyncio
import json
import os
import socket
from datetime import datetime

import pytest
from msgspec.structs import replace

from moot import Client
from moot.server.agent_app import running_agent
from moot.store.identity import unbind
from moot.trust.tokens import MESH
from moot_cli.commands.trace import trace
from tests.cli.command import moot
from tests.gateway.mesh import running_mesh
from tests.support.waiting import eventually
from tests.telemetry.office import SECRET, clerk, manager, outline, tree, walk

DELEGATED = [
    "task manager delegate completed",
    "  step plan completed",
    "    model stand-in completed",
    "  call clerk completed",
    "    task clerk count completed",
]


async def delegate(mesh, text, **options):
    return (await mesh.send(text, "manager", skill="delegate", **options)).task_id


async def once(mesh, task_id, line, **query):
    """The tree, as soon as it has this line."""

    async def has_line():
        root = await tree(mesh, task_id, **query)
        return line in map(str.strip, outline(root)) and root

    return await eventually(has_line, what=line)


@pytest.fixture(scope="module")
async def coped(mesh):
    return (await mesh.send("go", "manager", skill="cope")).task_id


async def test_the_tree_has_each_agent_with_its_times_and_tokens(mesh):
    root = await tree(mesh, await delegate(mesh, "clerk count"))
    assert outline(root) == DELEGATED
    assert [node["tokens"] for node in walk(root)] == [125, 100, 100, 20, 20]
    *_, child = walk(root)
    assert (root["attempts"], child["attempts"]) == (1, 1)
    assert child["traceId"] == root["traceId"]
    assert child["parent"] == {"agent": "manager", "taskId": root["taskId"]}
    for node in walk(root):
        for inner in node["children"]:
            moments = node["start"], inner["start"], inner["end"], node["end"]
            times = [datetime.fromisoformat(each) for each in moments]
            assert times == sorted(times)


async def test_a_task_that_was_sent_straight_to_an_agent_is_found(mesh):
    async with Client(mesh.urls["manager"], token=mesh.token("caller-a")) as client:
        task_id = (await client.send("clerk count", skill="delegate")).task_id
    assert outline(await tree(mesh, task_id)) == DELEGATED
    assert outline(await tree(mesh, task_id, "caller-a")) == DELEGATED
    assert (await mesh.get(f"/traces/{task_id}", "caller-b")).status_code == 404


async def test_an_operator_reads_reasons_events_and_results(mesh, coped):
    root = await tree(mesh, coped)
    _, step, call, child = walk(root)
    assert step["reason"] == f"ConnectionError: cannot log in with {SECRET}"
    assert (call["state"], child["reason"]) == ("failed", "the books are closed")

    path = f"/traces/{child['taskId']}/events"
    page = (await mesh.get(path, agent="clerk")).json()
    assert [(each["position"], *each["event"]) for each in page["events"]] == [
        (1, "task"),
        (2, "statusUpdate"),
        (3, "statusUpdate"),
    ]
    rest = (await mesh.get(path, agent="clerk", after=2)).json()
    assert rest == {"events": page["events"][2:], "more": False}

    root = await tree(mesh, await delegate(mesh, "clerk count"))
    assert SECRET not in json.dumps(root)
    path = f"/traces/{root['taskId']}/results/{root['children'][0]['key']}"
    assert (await mesh.get(path)).json() == {"result": SECRET}
    assert (await mesh.get(path, "caller-a")).status_code == 403


async def test_a_caller_sees_the_shape_of_its_own_tree_and_no_more(mesh, coped):
    whole, own = await tree(mesh, coped), await tree(mesh, coped, "caller-a")
    assert outline(own) == outline(whole)
    assert [(node["reason"], node["readable"]) for node in walk(own)][1:] == [("", False)] * 3
    assert (await mesh.get(f"/traces/{coped}/events", "caller-a")).status_code == 200

    *_, child = walk(whole)
    for base, audience in ((mesh.url, MESH), (mesh.urls["manager"], "manager")):
        owner, other = mesh.headers("caller-a", audience), mesh.headers("caller-b", audience)
        mine = await mesh.http.get(f"{base}/traces/{coped}", headers=owner)
        assert mine.status_code == 200 and SECRET not in mine.text
        assert (await mesh.http.get(f"{base}/traces/{coped}")).status_code == 401
        for path in (coped, f"{coped}/events"):
            url = f"{base}/traces/{path}?agent=manager"
            assert (await mesh.http.get(url, headers=other)).status_code == 404
    for path in (child["taskId"], f"{child['taskId']}/events"):
        assert (await mesh.get(f"/traces/{path}", "caller-a", agent="clerk")).status_code == 404
    url = f"{mesh.urls['manager']}/traces/{coped}/records"
    assert (await mesh.http.get(url, headers=owner)).status_code == 403


async def test_an_open_agent_keeps_callers_apart_and_exceptions_to_itself(mesh):
    settings = replace(mesh.settings, auth=False, store=f"sqlite:///{mesh.folder}/open.db")
    unbind(settings.folder, "manager")
    async with running_agent(manager(), settings) as host:
        url = host.addresses.local.url
        for token, status in ((None, 200), (mesh.token("caller-a"), 404)):
            async with Client(url, token=token) as client:
                task_id = (await client.send("go", skill="cope")).task_id
            got = await mesh.http.get(f"{url}/traces/{task_id}")
            assert got.status_code == status and SECRET not in got.text
            assert (await mesh.http.get(f"{url}/traces/{task_id}/records")).status_code == 401


async def test_an_agent_that_policy_hides_is_not_named(tmp_path):
    rules = {"manager": {}, "clerk": {"callers": ["caller-a via manager"]}}
    config = {"policy": {"agents": rules}}
    async with running_mesh(tmp_path, manager(), clerk(), config=config, auth=True) as mesh:
        task_id = await delegate(mesh, "clerk count")
        assert outline(await tree(mesh, task_id)) == DELEGATED
        own = await tree(mesh, task_id, "caller-a")
    assert outline(own)[3:] == ["  call completed", "    task completed hidden"]
    assert "clerk" not in json.dumps(own)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("no-such-task", 404),
        ("%00", 404),
        ("%2E%2E", 404),
        ("x" * 300, 404),
        ("x?agent=nobody", 404),
        ("x/events", 400),
        ("x/events?agent=clerk&after=-1", 400),
        ("x/results/y?agent=clerk", 404),
    ],
)
async def test_bad_input_is_refused(mesh, path, status):
    got = await mesh.http.get(f"{mesh.url}/traces/{path}", headers=mesh.headers())
    assert got.status_code == status, got.text


async def test_a_question_shows_until_it_is_answered(mesh):
    task_id = await delegate(mesh, "clerk query")
    assert outline(await tree(mesh, task_id))[3:] == [
        "  call clerk input-required",
        "    task clerk query input-required",
        "      ask input-required",
        "    ask input-required",
    ]
    await mesh.send("1999", "manager", task_id=task_id)
    root = await tree(mesh, task_id)
    assert {node["state"] for node in walk(root)} == {"completed"}
    assert (len(outline(root)), root["attempts"], root["tokens"]) == (7, 1, 105)


async def test_sent_messages_lead_to_their_tasks(mesh):
    task_id = (await mesh.send("clerk absent", "manager", skill="notify")).task_id
    root = await once(mesh, task_id, "task clerk count completed")
    assert outline(root)[1:] == [
        "  send clerk completed",
        "    task clerk count completed",
        "  send absent completed",
        "    task absent count unknown pending",
    ]
    assert root["tokens"] == 20  # What was spent, not what the receivers were allowed.


async def test_work_under_way_an_agent_that_is_down_and_a_second_attempt(mesh, monkeypatch):
    running = await mesh.add(clerk("temp"))
    task_id = await delegate(mesh, "temp ponder", wait=False)
    await once(mesh, task_id, "step ponder working")
    store = (await mesh.find(name="temp"))["temp"]["instances"][0]["store"]

    await running.aclose()
    *_, gap = walk(await tree(mesh, task_id))
    assert (gap["agent"], gap["gap"], gap["reason"]) == ("temp", "down", "temp is not running")

    with socket.create_server(("127.0.0.1", 0)) as hung, monkeypatch.context() as patch:
        await mesh.pretend(clerk("temp"), f"http://127.0.0.1:{hung.getsockname()[1]}", store)
        patch.setattr("moot_gateway.tasks.stores.RECORDS_TIMEOUT", 0.3)
        root = await once(mesh, task_id, "task temp ponder unknown down")
        assert list(walk(root))[-1]["reason"] == "temp does not answer"
        patch.undo()
        await mesh.add(clerk("temp"))
        *_, child, _ = walk(await once(mesh, task_id, "step ponder working"))
        assert child["attempts"] == 2

    async with mesh.client("manager") as client:
        await client.cancel(task_id)
    assert outline(await tree(mesh, task_id))[3] == "  call temp canceled"


async def test_another_vendors_task_is_a_gap_with_its_state(mesh, tmp_path):
    alone = replace(mesh.settings, state=str(tmp_path), auth=False)
    async with running_agent(clerk("outsider"), alone) as host:
        body = {"url": host.addresses.local.url, "allow_unsigned": True}
        (await mesh.post("/registry/foreign", body)).raise_for_status()
        root = await tree(mesh, await delegate(mesh, "outsider count"))
        assert outline(root)[-1] == "    task outsider count completed foreign"
        *_, gap = walk(root)
        (only,) = (await mesh.get(f"/traces/{gap['taskId']}/events")).json()["events"]
        assert only["event"]["task"]["id"] == gap["taskId"]


async def test_a_large_tree_is_cut_with_a_mark(mesh, monkeypatch):
    task_id = await delegate(mesh, "clerk count")
    monkeypatch.setattr("moot_gateway.traces.walk.MOST_NODES", 3)
    assert outline(await tree(mesh, task_id))[-1] == "    task clerk count completed more"
    monkeypatch.setattr("moot.runtime.inspection.call_tree.MOST_NODES", 2)
    assert outline(await tree(mesh, task_id)) == [*DELEGATED[:3], "  task unknown more"]


async def test_records_on_postgres(mesh, postgres, tmp_path):
    settings = replace(mesh.settings, store=postgres, join=mesh.url)
    agent = manager()
    agent.name = "deputy"
    async with running_agent(agent, settings):
        await eventually(lambda: mesh.find(name="deputy"))
        sent = await mesh.send("absent", "deputy", skill="notify")
        root = await once(mesh, sent.task_id, "task absent count unknown pending")
        got = await mesh.get(f"/traces/{sent.task_id}/results/{root['children'][0]['key']}")
        assert got.json() == {"result": None}


async def test_the_command_prints_the_tree_and_the_reasons(mesh, coped, tmp_path):
    arguments = "trace", coped, "--gateway", mesh.url, "--token", mesh.token("operator")
    done = await asyncio.to_thread(moot, tmp_path, *arguments)
    assert done.returncode == 0, done.stderr
    header, *rows = done.stdout.splitlines()
    assert header.split() == ["CALLS", "STATE", "AT", "TOOK", "ATTEMPTS", "TOKENS", "TASK"]
    assert [row[: header.index("AT ")].split() for row in rows[:4]] == [
        ["manager/cope", "completed"],
        ["├─", "step", "log", "in_[2J", "failed"],
        ["└─", "call", "clerk", "failed"],
        ["└─", "clerk/refuse", "failed"],
    ]
    assert done.stdout.count("the books are closed") == 1


async def test_the_command_asks_an_agent_that_has_no_gateway(mesh, coped, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    for name, url in mesh.urls.items():
        (tmp_path / "run" / f"{name}.json").write_text(json.dumps({"pid": os.getpid(), "url": url}))
    for agent in (None, "manager", mesh.urls["manager"]):
        await asyncio.to_thread(trace, coped, agent, token=mesh.token("caller-a"), state=tmp_path)
        assert "unknown [elsewhere]" in capsys.readouterr().out
