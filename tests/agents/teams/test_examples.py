"""Each example, as its moot.toml gives it, with the requests that its comments suggest."""

import re
from contextlib import asynccontextmanager

from moot_cli import config, loader
from moot_cli.supervisor import plan
from tests.agents.teams.mesh import mesh_of, record_of
from tests.support.services import ROOT
from tests.support.waiting import eventually


@asynccontextmanager
async def example(name, state):
    path = ROOT / "examples" / name / "moot.toml"
    plan.make(path, state)
    file, text = config.read(path), path.read_text()
    agents = [loader.from_config(file, agent) for agent in file.entries]
    async with mesh_of(state, *agents, toml=text) as mesh:
        yield mesh, re.findall(r'moot send .*"(.*)"', text)


async def test_research(tmp_path):
    async with example("research", tmp_path) as (mesh, [question]):
        reply = await mesh.send("research", question)
    assert "35 days. [1]" in reply.text and "no alert fired. [2]" in reply.text
    assert reply.text.endswith("[1] handbook\n[2] incidents")


async def test_software(tmp_path):
    async with example("software", tmp_path) as (mesh, [request]):
        client = mesh.client("software")
        reply = await client.send(request)
        assert len((await record_of(client, reply))["stages"][1]["sentBack"]) == 1
    assert reply.parts[1].filename == "square.py"
    assert reply.parts[1].bytes == b"def square(x):\n    return 1 * x**2 + 0\n"


async def test_support(tmp_path):
    async with example("support", tmp_path) as (mesh, [refund, fault]):
        router = mesh.client()
        reply = await router.send(fault)
        assert (await record_of(router, reply))["winner"] == "network"
        asked = await router.send(refund)
        assert "A-17 will be refunded" in (await router.send("A-17", task_id=asked.task_id)).text

        async def booked():
            return (await mesh.send("accounts", "?", skill="total")).text == "1 booked so far."

        await eventually(booked)


async def test_room(tmp_path):
    async with example("room", tmp_path) as (mesh, [draft, question]):
        both = "editor: Cut: really, very.\n\nproofreader: Written twice: to."
        assert (await mesh.send("workshop", draft, "operator")).text == both
        assert (
            await mesh.send("workshop", question, "operator")
        ).text == "proofreader: Written twice: this."
