import asyncio

from moot import Failed, Part, TaskState
from moot.testing import serve
from tests.agents.teams.mesh import member, outcome, raising, team
from tests.support.model_server import Calls, ModelServer, Refuses
from tests.support.waiting import eventually


async def test_workers_run_at_once_and_each_claim_has_its_sources():
    together = asyncio.Barrier(2)

    def says(content):
        async def answer(ctx):
            await together.wait()
            return content

        return answer

    chart = Part(bytes=b"\x89PNG", filename="chart.png")
    a = member("a", says("Tea is hot.\n\nIce is cold."))
    b = member("b", says([Part(text="ice is  cold.\n\nRain is wet."), chart]))
    reply, record = await outcome([team("lead", [{"skill": "work"}]), a, b], "facts?")
    assert reply.text == (
        "Tea is hot. [1]\n\nIce is cold. [1][2]\n\nRain is wet. [2]\n\nSources:\n[1] a\n[2] b"
    )
    assert chart in reply.parts
    assert [each["taskId"] for each in record["sources"]] == [
        a.heard[0].task_id,
        b.heard[0].task_id,
    ]
    assert a.heard[0].text == "facts?"
    assert a.heard[0].context_id != b.heard[0].context_id


async def test_the_answer_names_what_is_missing():
    workers = [member("a"), member("broken", raising(Failed("no disk")))]
    reply, record = await outcome([team("lead", ["a", "broken", "ghost"]), *workers])
    assert reply.state is TaskState.COMPLETED
    assert record["missing"] == [
        "No running agent has the name or skill 'ghost'",
        "broken failed: no disk",
    ]
    assert all(each in reply.text for each in ["a was here", *record["missing"]])


async def test_with_no_answer_at_all_it_fails_and_says_why():
    slow = member("slow", lambda ctx: asyncio.sleep(600))
    reply, _ = await outcome([team("lead", ["slow", "ghost"], timeout=0.1), slow])
    assert reply.state is TaskState.FAILED
    assert "slow did not finish within 0.1 s" in reply.text
    assert "'ghost'" in reply.text


async def test_a_model_plans_within_the_cap_goes_another_round_and_merges():
    def plan(*jobs):
        return {"subtasks": [{"member": who, "task": task} for who, task in jobs]}

    a, b = (member(name, lambda ctx: f"on {ctx.text}") for name in "ab")
    async with ModelServer(
        plan(("a", "cost"), ("b", " Cost"), ("b", "speed"), ("a", "over the cap")),
        plan(("b", "cost"), ("a", "risk")),
        {"claims": [{"text": "Unfounded.", "sources": [9]}]},
        {"claims": [{"text": "Cheap but risky.", "sources": [1, 3]}]},
    ) as model:
        lead = team("lead", ["a", "b"], model=model.entry(), max_subtasks=2)
        reply, _ = await outcome([lead, a, b], "Should we?")
    assert reply.text == (
        "Cheap but risky. [1][3]\n\nSources:\n[1] a: cost\n[2] b: speed\n[3] a: risk"
    )
    assert [said.text for said in a.heard + b.heard] == ["cost", "risk", "speed"]
    assert "on speed" in model.requests[1]["messages"][-1]["content"]


async def test_empty_answers_and_subtasks_beyond_the_last_cap_are_missing_and_claims_are_tidied():
    jobs = [("a", "cost"), ("mute", "speed"), ("a", "risk")]
    claims = [("Cheap.", [1.0, 1]), (" ", [1]), ("cheap.", [1])]
    async with ModelServer(
        {"subtasks": [{"member": who, "task": task} for who, task in jobs]},
        {"claims": [{"text": text, "sources": sources} for text, sources in claims]},
    ) as model:
        lead = team("lead", ["a", "mute"], model=model.entry(), max_subtasks=2, rounds=1)
        reply, record = await outcome([lead, member("a"), member("mute", " ")])
    assert reply.text.startswith("Cheap. [1]\n\nSources:\n[1] a: cost\n\n")
    assert record["missing"] == [
        "Left undone (max_subtasks): risk",
        "mute gave an empty answer",
        "mute left undone: speed",
    ]


async def test_when_the_model_fails_the_plain_rules_take_over():
    async with ModelServer(Refuses(400, "no such model"), Calls(("f", {}))) as model:
        reply, _ = await outcome([team("lead", ["a"], model=model.entry()), member("a")])
    assert reply.text.startswith("a was here [1]")
    assert "no such model" in reply.text and "it called a tool" in reply.text


async def test_a_merge_without_words_does_not_lose_the_answers():
    async with ModelServer({"subtasks": []}, {"claims": [{"text": "", "sources": [1]}]}) as model:
        reply, _ = await outcome([team("lead", ["a"], model=model.entry()), member("a")])
    assert reply.text.startswith("a was here [1]") and "no claims" in reply.text


async def test_a_question_travels_up_through_nested_teams_and_a_cancel_down():
    stopped = []

    async def curious(ctx):
        if (answer := (await ctx.ask("Which?")).text) != "wait":
            return answer
        try:
            stopped.append(False)
            await asyncio.sleep(600)
        finally:
            stopped.append(True)

    a, inner = member("a"), team("pipeline", ["curious"], "inner")
    async with serve(team("lead", ["a", "inner"]), a, inner, member("curious", curious)) as client:
        asked = await client.send("go")
        assert asked.text == "Which?"
        assert "that one [2]" in (await client.send("that one", task_id=asked.task_id)).text
        assert len(a.heard) == 1

        asked = await client.send("go")
        await client.send("wait", task_id=asked.task_id, wait=False)
        await eventually(lambda: stopped)
        await client.cancel(asked.task_id)
        await eventually(lambda: stopped == [False, True])


async def test_a_lead_that_runs_out_of_calls_keeps_the_answers_so_far():
    async with serve(team("lead", list("abc")), *map(member, "abc"), max_calls=2) as client:
        reply = await client.send("go")
        task = await client.get(reply.task_id)
    assert (reply.state, reply.text) == (TaskState.FAILED, "The calls limit (2) was reached")
    assert task.artifacts[0].parts[0].text.count("was here") == 2
