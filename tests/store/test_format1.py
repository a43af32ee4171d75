"""A mesh's keys and stores as the first release left them. Every later version must open them.

The files in format1/ are never made again. Their keys and tokens guard nothing but this sample.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import httpx
import pytest

from moot import Part
from moot import TaskState as S
from moot.client.retry import ConnectionLost
from moot.protocol.errors import TaskNotFound, Unauthenticated
from moot.runtime.operations.child import NotRunning
from moot.runtime.operations.tool import OutcomeUnknown
from moot.store.urls import sqlite_path
from moot.tools.types import CutOff
from moot_agents.model.errors import ModelError
from moot_agents.model.schemas import SchemaMismatch
from tests.support.postgres import run_sql
from tests.support.subject import settled

SAMPLE = Path(__file__).with_name("format1")
# What the exceptions that historian.py raised are called today.
RECORDED = [OutcomeUnknown, NotRunning, ConnectionLost, ModelError, SchemaMismatch, CutOff]


async def restore(store_url):
    """Load the sample into an empty store, and give what is known of it."""
    path = sqlite_path(store_url)
    kind = "sqlite" if path else "postgres"
    script = (SAMPLE / f"{kind}.sql").read_text("utf-8")
    if path:
        with closing(sqlite3.connect(path)) as store:
            store.executescript(script)
    else:
        await run_sql(store_url, f"DO $sample$ BEGIN EXECUTE $dump${script}$dump$; END $sample$")
    return json.loads((SAMPLE / f"{kind}.json").read_text())


async def test_format_1_opens_whole(services, store_url):
    shutil.copytree(SAMPLE / "state", services.state)
    known = await restore(store_url)
    gateway = await services.gateway("--auth", store=store_url)
    await services.agent(SAMPLE / "archivist.py", join=gateway, store=store_url, ERA="now")
    replayed = ["then", "then", "then", "then", "now"]

    async with gateway.client("archivist", token=known["token"]) as client:
        assert {task.id async for task in client.tasks()} == set(known["tasks"].values())
        again = await client.send("keep this", skill="keep", message_id="first")
        assert again.task_id == known["tasks"]["kept"]
        assert again.parts == [
            Part(data={"era": "then", "note": "then", "big": 2**70, "history": 0}),
            Part(bytes=b"\x00\xff", filename="raw.bin"),
        ]
        later = await client.send("and this", skill="keep", context_id=again.context_id)
        assert later.data == {"era": "now", "note": "then", "big": 2**70, "history": 2}

        answered = await client.send("yes", task_id=known["tasks"]["waiting"])
        assert (answered.text, answered.data) == ("wrote then;", [*replayed, "yes"])
        crashed = await settled(client, known["tasks"]["crashed"])
        assert crashed.status.state is S.COMPLETED
        assert [artifact.text or artifact.parts[0].data for artifact in crashed.artifacts] == [
            "wrote then;",
            replayed,
        ]

    async with gateway.client("archivist", token=known["api_key"]) as other:
        with pytest.raises(TaskNotFound):
            await other.get(known["tasks"]["kept"])
    async with gateway.client("archivist", token=known["revoked"]) as revoked:
        with pytest.raises(Unauthenticated, match="revoked"):
            await revoked.get(known["tasks"]["kept"])

    async with httpx.AsyncClient(base_url=gateway.url, timeout=60) as http:
        http.headers["authorization"] = f"Bearer {known['token']}"
        path = f"/agents/archivist/rest/tasks/{known['tasks']['kept']}/pushNotificationConfigs"
        (config,) = (await http.get(path)).json()["configs"]
        assert (config["id"], config["token"]) == ("hook", "shared")
        assert (await http.get(f"/traces/{known['tasks']['waiting']}")).text.count("keep") == 1


async def insert(store_url, table, rows):
    columns = list(rows[0])
    values = [
        [row[name].encode() if name in ("body", "origin") else row[name] for name in columns]
        for row in rows
    ]
    marks = ", ".join(f"${number + 1}" for number in range(len(columns)))
    statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
    if path := sqlite_path(store_url):
        with closing(sqlite3.connect(path)) as store, store:
            store.executemany(statement.replace("$", "?"), values)
    else:
        connection = await asyncpg.connect(store_url)
        await connection.executemany(statement, values)
        await connection.close()


async def test_unfinished_tasks_finish_with_no_step_repeated(services, store_url):
    await restore(store_url)
    sample = json.loads((SAMPLE / "unfinished.json").read_text())
    for table, rows in sample["rows"].items():
        await insert(store_url, table, rows)
    historian = await services.agent(SAMPLE / "historian.py", store=store_url, ERA="now")
    tasks = sample["tasks"]
    shapes = [
        [["then a", "then a"], ["then b", "then b"]],
        ["then 1", "then 1"],
        ["then", "then"],
        ["then 0", "then 1", "then 2"],
        "timed out",
    ]

    async with historian.client() as client:
        parallel = await client.send("yes", task_id=tasks["parallel"])
        assert parallel.data == [*shapes, "yes", "now"]
        twice = await client.send("two", task_id=tasks["twice"])
        assert (twice.text, twice.data) == ("one;\ntwo;\nthree;", ["one", "then", "two"])
        running = await settled(client, tasks["running"])
        assert running.artifacts[0].parts[0].data == [*shapes, ["now cut", "then whole"]]

        caught = await client.send("yes", task_id=tasks["exceptions"])
        assert caught.data == [[kind.__module__, kind.__name__, "then"] for kind in RECORDED]
