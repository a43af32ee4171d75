"""The CrewAI and AutoGen examples, each from its own environment, against the stand-in model."""

import shutil
from pathlib import Path

import pytest

from moot import Reply, TaskState
from moot.protocol.extensions import BUDGET
from tests.support.model_server import ModelServer
from tests.support.peers import Peer
from tests.support.services import ROOT

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


@pytest.fixture
def start(services, tmp_path):
    async def start(example, name, server):
        folder = (ROOT / example).parent
        Peer(folder.name)
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        (tmp_path / ".venv").symlink_to(ROOT / ".venvs" / folder.name)
        return await services.agent(
            f"moot.toml:{name}",
            OPENAI_BASE_URL=server.url,
            OPENAI_API_KEY="none",
            MODEL="stand-in",
            HOME=tmp_path,  # CrewAI keeps files there.
            PYTHONPATH=Path(__file__).with_name("loopback_only"),
            HOSTS_LOG=tmp_path / "hosts",
        )

    yield start
    assert set((tmp_path / "hosts").read_text().split()) == {"127.0.0.1"}


async def follow(client, *arguments, **options):
    events = [event async for event in client.stream(*arguments, **options)]
    said = [each.status.message.text for each in events if each.status and each.status.message]
    chunks = [each.artifact_update.artifact.text for each in events if each.artifact_update]
    return Reply.of(await client.get(events[0].task.id), ""), said, chunks


async def test_crewai(start):
    async with ModelServer("Bees dance.", "Bees talk by dancing.") as server:
        service = await start("examples/crewai/moot.toml", "crew", server)
        async with service.client() as client:
            asked = await client.send(" ")
            assert asked.state is TaskState.INPUT_REQUIRED
            reply, said, _ = await follow(client, "bees {and} wasps", task_id=asked.task_id)
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "Bees talk by dancing.")
    assert said[-2:] == ["The researcher has finished", "The writer has finished"]
    assert reply.metadata[BUDGET]["tokens"] == 20
    assert "bees {and} wasps" in str(server.requests[0])
    assert "Bees dance." in str(server.requests[1])


async def test_autogen(start):
    async with ModelServer("A draft.", "Too short.", "The final text.") as server:
        service = await start("examples/autogen/moot.toml", "editors", server)
        async with service.client() as client:
            reply, said, chunks = await follow(client, "Write about bees")
    assert (reply.state, chunks) == (TaskState.COMPLETED, ["The", " final", " text."])
    assert said == [f"The {role} has finished" for role in ("writer", "critic", "editor")]
    assert reply.metadata[BUDGET]["tokens"] == 30
    assert "Too short." in str(server.requests[2])
