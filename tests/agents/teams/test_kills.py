"""SIGKILL in mid-task. Each team has `steady`, which has finished by then, and `victim`."""

import asyncio
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from moot import Failed, TaskState
from moot.client.reply import Reply
from moot.protocol.errors import Retryable
from moot.protocol.lifecycle import ENDED
from tests.agents.teams.host import KINDS
from tests.agents.teams.mesh import member, mesh_of
from tests.support.services import ROOT, environment
from tests.support.waiting import eventually


class Rig:
    def __init__(self):
        self.released, self.processes = asyncio.Event(), {}
        self.steady, self.brake = member("steady", self._steady), member("brake", self._brake)
        self.spare = member("spare")
        self.steady.bid(lambda: 9)
        self.spare.bid(lambda: 0)

    def _steady(self, ctx):
        if ctx.message.metadata["team"]["name"] == "auction":
            raise Failed("It wins and fails, so that the victim gets the award")
        return "ANSWER: done by steady"

    async def _brake(self, ctx):
        await self.released.wait()
        return "by the victim\nANSWER: done by steady"

    def start(self, which, timeout=60):
        arguments = [self.mesh.state, self.mesh.url, which, str(timeout)]
        self.processes[which] = subprocess.Popen(
            [sys.executable, "-m", "tests.agents.teams.host", *arguments],
            cwd=ROOT,
            env=environment(),
            stdin=subprocess.PIPE,
        )

    def kill(self, which):
        with self.processes.pop(which) as process:
            process.kill()

    async def interrupt(self, which, restart=True, **options):
        """Give every team a task, kill a process when all wait on the victim, and see them end."""
        self.released.clear()
        self.steady.heard.clear()
        self.brake.heard.clear()
        clients = {kind: self.mesh.client(kind) for kind in KINDS}
        begun = {kind: await client.send("go", wait=False) for kind, client in clients.items()}
        await eventually(lambda: len(self.brake.heard) == len(self.steady.heard) == len(KINDS))
        self.kill(which)
        self.released.set()
        if restart:
            self.start(which, **options)

        async def ended(kind):
            try:
                task = await clients[kind].get(begun[kind].task_id)
            except Retryable:
                return None
            return task.status.state in ENDED and Reply.of(task, kind)

        replies = {kind: await eventually(lambda kind=kind: ended(kind)) for kind in KINDS}
        runs = Counter(said.metadata["team"]["name"] for said in self.steady.heard)
        runs.update(said.text for said in self.brake.heard)
        posts = (await clients["room"].send({"command": "/read"})).data["posts"]
        return SimpleNamespace(replies=replies, runs=runs, speakers=[p["speaker"] for p in posts])


@pytest.fixture(scope="module")
async def kills(tmp_path_factory):
    rig, state = Rig(), tmp_path_factory.mktemp("kills")
    members = rig.steady, rig.brake, rig.spare
    async with mesh_of(state, *members, later=[*KINDS, "victim"]) as rig.mesh:
        try:
            rig.start("teams")
            rig.start("victim")
            await rig.mesh.listed("victim", *KINDS)
            yield {
                "a member": await rig.interrupt("victim"),
                "the team": await rig.interrupt("teams", timeout=8),
                "a member for good": await rig.interrupt("victim", restart=False),
            }
        finally:
            for which in list(rig.processes):
                rig.kill(which)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("killed", ["the team", "a member"])
async def test_it_finishes_and_repeats_no_member_s_work(kills, killed, kind):
    reply = kills[killed].replies[kind]
    assert reply.state is TaskState.COMPLETED, reply.text
    assert "Missing" not in reply.text
    assert reply.text.count("2 of 2" if kind == "debate" else "by the victim") == 1
    assert kills[killed].runs[kind] == 2  # once for each member


async def test_the_transcript_has_each_post_once(kills):
    assert kills["the team"].speakers == ["caller-a", "steady", "victim"] * 2


@pytest.mark.parametrize(
    ("kind", "state", "words"),
    [
        ("lead", TaskState.COMPLETED, "Missing:\n- victim did not finish within 8 s"),
        ("pipeline", TaskState.FAILED, "Stage 2 of 2 stopped: victim did not finish within 8 s"),
        ("debate", TaskState.COMPLETED, "Missing: victim did not finish within 8 s"),
        ("auction", TaskState.FAILED, "The work was cut off, and the outcome is unknown"),
        ("room", TaskState.COMPLETED, "steady: "),
    ],
)
async def test_a_member_that_never_comes_back(kills, kind, state, words):
    reply = kills["a member for good"].replies[kind]
    assert (reply.state, words in reply.text) == (state, True), reply.text
    assert reply.outcome_unknown
