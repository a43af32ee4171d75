import pytest

from moot import Exhausted, Failed, Part, Rejected, TaskState
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from tests.agents.teams.mesh import member, outcome, raising, step, team
from tests.support.model_server import ModelServer, Refuses


def drafts(*texts):
    remaining = list(texts)
    return member("writer", lambda ctx: remaining.pop(0))


async def test_every_artifact_is_the_next_stage_s_input():
    file, data = Part(bytes=b"\0\xff", filename="a.bin"), Part(data={"big": 2**53 + 1})

    async def first(ctx):
        await ctx.write("one ")
        await ctx.write("two")
        await ctx.artifact(file)
        return data

    last = member("last", lambda ctx: ctx.message.parts[1:], id="finish")
    reply, _ = await outcome([team("pipeline", ["first", "finish"]), member("first", first), last])
    assert last.heard[0].parts == [Part(text="one two"), file, data]
    assert reply.parts == [file, data]


async def test_a_stage_follows_one_conversation_and_no_other():
    counter = member("counter", lambda ctx: str(len(ctx.history)))
    async with serve(team("pipeline", ["counter"]), counter) as client:
        first = await client.send("a")
        assert (await client.send("b", context_id=first.context_id)).text == "2"
        assert (await client.send("c")).text == "0"


async def test_a_stage_may_wait_for_an_approval_for_longer_than_the_timeout():
    async def refund(ctx):
        return (await ctx.ask("Refund?", to="max")).text

    async with serve(team("pipeline", ["refund"]), member("refund", refund)) as client:
        task_id = (await client.send("go", wait=False)).task_id
        await client.skip(3 * 86400)
        await client.answer(task_id, "yes", user="max")
        assert (await client.result(task_id)).text == "yes"


async def test_a_missing_member_is_named_before_any_work():
    a = member("a")
    reply, _ = await outcome([team("pipeline", ["a", {"agent": "ghost", "check": "phantom"}]), a])
    assert reply.state is TaskState.FAILED
    assert "'ghost'" in reply.text and "'phantom'" in reply.text
    assert not a.heard


async def test_a_schema_sends_work_back_and_turns_text_into_data():
    writer = drafts("prose", {"n": "1"}, '```json\n{"n": 1}\n```')
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    reply, record = await outcome(
        [team("pipeline", [{"agent": "writer", "schema": schema}]), writer]
    )
    assert reply.parts == [Part(data={"n": 1})]
    assert [step(said) for said in writer.heard] == ["work", "revise", "revise"]
    assert "$.n" in writer.heard[2].text
    assert len(record["stages"][0]["sentBack"]) == 2


async def test_only_a_clear_approval_lets_work_through():
    verdicts = ["OK, but too short", {"approved": "no"}, Rejected("rude"), "**Approved.**\nNice."]

    def check(ctx):
        if isinstance(verdict := verdicts.pop(0), Exception):
            raise verdict
        return verdict

    writer, checker = drafts("1", "2", "3", "4"), member("checker", check)
    stages = [{"agent": "writer", "check": "checker", "retries": 3}]
    reply, _ = await outcome([team("pipeline", stages), writer, checker])
    assert reply.text == "4"
    assert [said.parts[-1].text for said in checker.heard] == ["1", "2", "3", "4"]
    assert "too short" in writer.heard[1].text and "rude" in writer.heard[3].text


@pytest.mark.parametrize(
    ("check", "reason", "tries"),
    [("Wrong sum", "in 2 attempt(s): Wrong sum", 2), (raising(Failed("oops")), "oops", 1)],
)
async def test_unchecked_work_does_not_flow_on(check, reason, tries):
    stages = [{"agent": "writer", "check": "checker", "retries": 1}, "last"]
    writer, last = member("writer"), member("last")
    reply, _ = await outcome([team("pipeline", stages), writer, member("checker", check), last])
    assert reply.state is TaskState.FAILED
    assert reply.text.startswith("Stage 1 of 2") and reason in reply.text
    assert (len(writer.heard), last.heard) == (tries, [])


async def test_a_model_checks_criteria_and_its_failure_approves_nothing():
    no, yes = {"approved": False, "feedback": "Rhyme!"}, {"approved": True, "feedback": ""}
    async with ModelServer(no, yes, Refuses(400)) as model:
        stages = [{"agent": "writer", "criteria": "It rhymes."}]
        writer = drafts("1", "2", "3")
        async with serve(team("pipeline", stages, model=model.entry()), writer) as client:
            assert (await client.send("go")).text == "2"
            assert "could not be checked" in (await client.send("go")).text
    assert "Rhyme!" in writer.heard[1].text


@pytest.mark.parametrize("kind", ["pipeline", "auction"])
async def test_two_texts_stay_two_in_the_result(kind):
    async def both(ctx):
        await ctx.artifact("Title")
        return "Body"

    reply, _ = await outcome([team(kind, ["a"]), member("a", both)])
    assert reply.parts == [Part(text="Title"), Part(text="Body")]


async def test_a_model_checks_the_files_and_data_as_well_as_the_words():
    work = [Part(text="See attached."), Part(bytes=b"x = 1", filename="a.py"), Part(data={"n": 7})]
    async with ModelServer({"approved": False, "feedback": " "}) as model:
        stages = [{"agent": "a", "criteria": "It is right.", "retries": 0}]
        reply, _ = await outcome([team("pipeline", stages, model=model.entry()), member("a", work)])
    assert reply.text.endswith("it was not approved")
    shown = model.requests[0]["messages"][-1]["content"]
    assert "x = 1" in shown and '{"n":7}' in shown


@pytest.mark.parametrize("kind", ["pipeline", "lead"])
async def test_a_member_s_limit_reaches_the_caller_as_a_limit(kind):
    capped = member("capped", raising(Exhausted.of("max_turns", 2)))
    reply, _ = await outcome([team(kind, ["capped"]), capped])
    assert "The max_turns limit (2) was reached" in reply.text
    assert reply.metadata[BUDGET]["exhausted"] is True


@pytest.mark.parametrize(
    "verdict",
    [
        {"problems": ["too long"]},
        {"approved": False, "reason": "too long"},
        [Part(text="It is too long."), Part(data={"approved": False})],
    ],
)
async def test_a_checker_s_reason_goes_back_in_whatever_form_it_came(verdict):
    writer = member("writer")
    pipeline = team("pipeline", [{"agent": "writer", "check": "checker", "retries": 1}])
    await outcome([pipeline, writer, member("checker", verdict)])
    assert "too long" in writer.heard[1].metadata["team"]["feedback"]


async def test_a_pipeline_that_runs_out_of_calls_keeps_its_finished_stages():
    members = drafts("a draft"), member("editor")
    async with serve(team("pipeline", ["writer", "editor"]), *members, max_calls=1) as client:
        reply = await client.send("go")
        [kept] = (await client.get(reply.task_id)).artifacts
    assert reply.state is TaskState.FAILED and "calls limit" in reply.text
    assert (kept.name, kept.text) == ("stage 1", "a draft")
