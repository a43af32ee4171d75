from moot import Failed, Part
from moot.testing import serve
from tests.agents.teams.mesh import member, outcome, step, team
from tests.support.model_server import ModelServer


def debater(name, **by_step):
    def answer(ctx):
        said = by_step.get(step(ctx.message), by_step["answer"])
        if isinstance(said, Exception):
            raise said
        return said

    return member(name, answer)


async def test_members_answer_alone_then_see_each_other_and_the_dissent_is_kept():
    a = debater("a", answer="Lyon", criticise="b is right.\n**Answer:** Paris.")
    b, c = debater("b", answer="paris"), debater("c", answer="Nice")
    reply, record = await outcome([team("debate", ["a", "b", "c"]), a, b, c], "Capital?")
    assert a.heard[0].text == "Capital?"
    assert "Answer 2, from b: paris" in a.heard[1].text
    assert len(a.heard) == 2  # A majority agreed, so no ballots were needed.
    assert (record["winner"], record["dissent"]) == ("a", {"c": "Nice"})
    assert "by 2 of 3 vote(s)." in reply.text and "Dissent from c: Nice" in reply.text


async def test_ballots_decide_between_answers_that_differ():
    a = member("a", lambda ctx: ballot if step(ctx.message) == "vote" else "x")
    async with serve(team("debate", ["a", "b"], rounds=0), a, debater("b", answer="y")) as client:
        for ballot in ("Not 1.\nVOTE: 2", {"vote": "b"}):
            assert "of b was chosen by 2 of 2" in (await client.send("go")).text, ballot
        ballot = "VOTE: 7"
        assert "of a was chosen by 1 of 2 vote(s), as the first" in (await client.send("go")).text


async def test_one_agent_can_take_opposed_roles_before_a_judge():
    lawyer = member("lawyer", lambda ctx: ctx.message.metadata["team"]["role"])
    sides = [
        {"agent": "lawyer", "name": n, "role": f"Argue the {n}"} for n in ("attack", "defence")
    ]
    debate = team("debate", sides, judge="judge", rounds=2)
    reply, record = await outcome([debate, lawyer, member("judge", "It held.\nVOTE: 2")])
    assert reply.text.startswith("Argue the defence") and "It held." in reply.text
    assert record["dissent"] == {"attack": "Argue the attack"}
    assert len(lawyer.heard) == 6
    assert all(said.text.startswith("Your role: Argue") for said in lawyer.heard)


async def test_it_goes_on_without_a_member_or_the_judge_and_names_them():
    a, b = debater("a", answer="x", vote="2"), debater("b", answer="y", criticise=Failed("gone"))
    reply, record = await outcome([team("debate", ["a", "b"], judge="ghost", rounds=3), a, b])
    assert record["winner"] == "b"
    assert len(b.heard) == 2
    assert "b failed: gone" in reply.text and "'ghost'" in reply.text


async def test_a_model_is_the_judge_where_no_agent_is():
    async with ModelServer({"reason": "It cites more.", "best": 2}) as model:
        debate = team("debate", ["a", "b"], model=model.entry())
        _, record = await outcome([debate, member("a"), member("b")])
    assert (record["winner"], record["reason"]) == ("b", "It cites more.")


async def test_the_same_words_with_other_data_are_dissent_and_silence_is_no_answer():
    a, b = (member(n, [Part(text="See attached."), Part(data={"by": n})]) for n in "ab")
    debate = team("debate", ["mute", "a", "b"], rounds=0)
    reply, record = await outcome([debate, member("mute", lambda ctx: None), a, b])
    assert (record["winner"], record["dissent"]) == ("a", {"b": 'See attached.\n{"by":"b"}'})
    assert "mute gave an empty answer" in reply.text
    assert a.heard[1].parts[0].text.endswith('{"by":"b"}\n\n')


async def test_the_dissent_of_an_inner_debate_is_not_taken_for_its_answer():
    said = {"a": "So.\nANSWER: x\nVOTE: 2", "b": "So.\nANSWER: x", "c": "No.\nANSWER: y\nVOTE: 1"}
    outer = team("debate", ["c", "jury", "b"], rounds=0, judge="jury")
    jury = team("debate", list(said), name="jury", rounds=0)
    _, record = await outcome([outer, jury, *(member(*each) for each in said.items())])
    assert (record["winner"], list(record["dissent"])) == ("jury", ["c"])


async def test_whole_numbers_agree_however_they_are_written():
    said = {"a": {"n": 3, "v": "1"}, "b": {"v": "1", "n": 3.0}, "c": {"n": 3, "v": "1.0"}}
    debate = team("debate", list(said), rounds=0)
    _, record = await outcome([debate, *(member(*each) for each in said.items())])
    assert list(record["dissent"]) == ["c"]


async def test_the_role_that_failed_is_named():
    sides = ["a", {"agent": "b", "name": "attack"}]
    b = debater("b", answer=Failed("gone"))
    _, record = await outcome([team("debate", sides), member("a"), b])
    assert record["missing"] == ["attack: b failed: gone"]


async def test_a_debate_that_runs_out_of_calls_keeps_the_last_answers():
    members = debater("a", answer="x"), debater("b", answer="y")
    async with serve(team("debate", ["a", "b"]), *members, max_calls=2) as client:
        reply = await client.send("go")
        kept = (await client.get(reply.task_id)).artifacts
    assert "calls limit" in reply.text
    assert sorted((each.name, each.text) for each in kept) == [("a", "x"), ("b", "y")]
