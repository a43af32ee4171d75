import asyncio

from moot import TaskState
from moot.testing import serve
from tests.agents.teams.mesh import member, team


async def test_a_team_that_reaches_its_deadline_keeps_the_finished_work():
    async def kept(kind):
        stuck = member("stuck", lambda ctx: asyncio.Event().wait())
        async with serve(team(kind, ["quick", "stuck"]), member("quick"), stuck, deadline=3) as at:
            reply = await at.send("go")
            assert reply.state is TaskState.FAILED and "deadline" in reply.text
            return [(each.name, each.text) for each in (await at.get(reply.task_id)).artifacts]

    lead, pipeline, debate = await asyncio.gather(*map(kept, ("lead", "pipeline", "debate")))
    [(name, report)] = lead
    assert name == "result" and report.startswith("quick was here [1]") and "Missing:" in report
    assert pipeline == [("stage 1", "quick was here")]
    assert debate == [("quick", "quick was here")]
