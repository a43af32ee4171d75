"""The `model` kind, with a stand-in endpoint, a real MCP server and other agents."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from moot import Agent, Context, MootError, Part
from moot.kit import OutcomeUnknown
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_entry
from moot_agents.model.completion import estimate_tokens
from tests.agents.model import office
from tests.agents.model.talking import answer, question, reason, result
from tests.support.model_server import Calls, ModelServer, results

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def driven(server, name="helper", folder=Path(), model=(), **keys):
    return from_entry(name, {"model": server.entry(**dict(model)), **keys}, folder)


def offered(request):
    return [tool["function"]["name"] for tool in request.get("tools", ())]


def echo(body):
    return " | ".join(results(body))


def counter():
    agent = Agent("counter", "Counts the words in a text.")

    @agent.skill
    async def count_words(ctx: Context) -> str:
        """Count the words in a text."""
        files = [part.filename for part in ctx.message.parts if part.filename]
        return " ".join([f"{len(ctx.text.split())} words", *files])

    return agent


@pytest.fixture(scope="module")
async def shared(office_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    listed = {"mcpServers": {"office": {"type": "http", "url": office_url, "autoApprove": []}}}
    (folder / "mcp.json").write_text(json.dumps(listed))
    async with ModelServer() as server:
        skills = {
            "chat": {"description": "Talks.", "instructions": "Be kind."},
            "count": {"description": "Counts.", "output": COUNT},
        }
        keys = {"instructions": "Be brief.", "mcp": "mcp.json", "approve": ["pay"], "max_turns": 4}
        agent = driven(server, "helper", folder, {"context_tokens": 3000}, skills=skills, **keys)
        async with serve(agent, counter()) as client:
            yield client, server


@pytest.fixture
def chat(shared):
    """Script the model, and send one message."""
    client, server = shared
    server.requests.clear()

    async def send(*script, content="Hello", skill="chat", **options):
        server.script = list(script)
        return await client.send(content, skill=skill, **options)

    send.client, send.requests = client, server.requests
    return send


async def test_skills_and_instructions(chat):
    assert [skill.id for skill in (await chat.client.card()).skills] == ["chat", "count"]
    assert result(await chat("Hello there.")) == "Hello there."
    assert chat.requests[0]["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Hello"},
    ]
    assert {"add", "find_agents", "call_agent", "hand_over"} < set(offered(chat.requests[0]))


async def test_tools_run_in_parallel(chat):
    both = Calls(("meet", {"label": "a"}), ("meet", {"label": "b"}), text="One moment.")
    reply = await chat(both, echo)
    assert result(reply) == "One moment.\n\nmet a | met b"
    assert reply.metadata[BUDGET]["tokens"] == 20


async def test_a_tool_that_may_have_acted_is_not_left_to_any_model_above_it(office_url):
    down = Calls(("call_agent", {"agent": "clerk", "message": "Go"}))
    async with ModelServer() as server:
        server.script = [down, Calls(("nap", {"label": "too slow"})), "Again?", "Again?"]
        clerk = driven(server, "clerk", mcp={"url": office_url})
        async with serve(driven(server), clerk, tool_timeout=0.2) as client:
            assert "tool_timeout (0.2 s); its outcome is unknown" in reason(await client.send("Go"))
    assert len(server.requests) == 2


@pytest.mark.parametrize("tool", ["call_agent", "hand_over"])
async def test_an_unknown_outcome_of_a_completed_call_is_passed_on(tool):
    payer = Agent("payer", "Pays.")

    def transfer():
        raise OutcomeUnknown("The bank did not answer")

    @payer.skill
    async def pay(ctx: Context):
        with suppress(OutcomeUnknown):
            await ctx.step("transfer", transfer)
        return "Perhaps paid"

    async with ModelServer() as server:
        server.script = [Calls((tool, {"agent": "payer", "message": "Pay"})), "Done"]
        async with serve(driven(server), payer) as client:
            reply = await client.send("Go")
    assert (reply.state.label, reply.outcome_unknown) == ("completed", True)


async def test_mistakes_go_back_to_the_model(chat):
    calls = [("add", '{"a": 1,'), ("add", {"a": "x"}), ("add", "[]"), ("ad", {}), ("refuse", "")]
    calls += [("call_agent", {"agent": "nobody", "message": "Hi"}), ("add", {"a": 1, "b": 2})]
    assert result(await chat(Calls(*calls), "Sorry.")) == "Sorry."
    expected = [
        "Bad arguments for add: it is not JSON",
        "$.a: 'x' is not of type 'integer'",
        "is not of type 'object'",
        "unknown tool 'ad'; did you mean 'add'?",
        "out of paper",
        "No running agent is named 'nobody'",
        "3",
    ]
    for wanted, given in zip(expected, results(chat.requests[1]), strict=True):
        assert wanted in given


async def test_checked_output_after_a_tool(chat):
    reply = await chat(Calls(("add", {"a": 1, "b": 2})), "It is 3.", {"n": 3}, skill="count")
    assert reply.parts == [Part(data={"n": 3})]
    assert ["response_format" in request for request in chat.requests] == [False, False, True]
    assert "hand_over" not in offered(chat.requests[0])


async def test_it_remembers_as_much_of_its_context_as_fits(chat):
    context = (await chat("Noted.", content="first " * 700)).context_id
    await chat("Noted too.", content="second", context_id=context)
    await chat("Yes.", content="third " * 700, context_id=context)
    await chat("Who?", content="elsewhere")
    said = [[m["content"][:6] for m in request["messages"][1:]] for request in chat.requests]
    assert said[1:] == [["first ", "Noted.", "second"], ["second", "Noted ", "third "], ["elsewh"]]


async def test_only_the_answer_of_an_earlier_task_is_remembered(chat):
    first = await chat(Calls(("add", {"a": 1, "b": 1})), "Two.")
    await chat("Yes.", context_id=first.context_id)
    assert [m["content"] for m in chat.requests[2]["messages"][1:]] == ["Hello", "Two.", "Hello"]


async def test_a_long_result_is_cut_and_a_long_request_refused(chat):
    assert result(await chat(Calls(("ramble", {})), "Long.")) == "Long."
    assert 1500 < estimate_tokens(chat.requests[1]["messages"]) < 3000
    assert results(chat.requests[1])[0].endswith("does not fit.]")
    assert "too long for the model" in reason(await chat(content="word " * 3000))


async def test_data_and_files_reach_the_model(chat):
    parts = [
        Part(data={"n": 1}),
        Part(bytes=b"a,b", filename="t.csv"),
        Part(bytes=b"\x89PNG", media_type="image/png"),
    ]
    await chat("Seen.", content=parts)
    text, image = chat.requests[0]["messages"][1]["content"]
    assert text["text"] == '{"n":1}\n[File t.csv]\na,b\n[File image/png, 4 bytes]'
    assert image["image_url"]["url"] == "data:image/png;base64,iVBORw=="


async def test_the_cap_on_turns_keeps_what_was_said(chat):
    reply = await chat(*[Calls(("add", {"a": 1, "b": 1}), text="More.")] * 9)
    assert reason(reply) == "The max_turns limit (4) was reached"
    assert len(chat.requests) == 4
    assert (await chat.client.get(reply.task_id)).artifacts[0].text == "More.\n\n" * 4


async def test_an_empty_answer_fails(chat):
    assert "empty answer" in reason(await chat(" "))


async def test_it_finds_an_agent_and_calls_it(chat):
    def call_first(body):
        best = json.loads(results(body)[0])[0]
        job = {"agent": best["agent"], "skill": best["skills"][0]["id"], "message": "a b c"}
        return Calls(("call_agent", job))

    reply = await chat(Calls(("find_agents", {"query": "count the words"})), call_first, echo)
    assert result(reply).endswith("| 3 words")


async def test_it_hands_over_with_the_files(chat):
    content = [Part(text="Count"), Part(bytes=b"x", filename="x.txt")]
    reply = await chat(
        Calls(("hand_over", {"agent": "counter", "message": "a b"})), content=content
    )
    assert (result(reply), len(chat.requests)) == ("2 words x.txt", 1)


async def test_approvals_and_questions_within_one_round(chat):
    calls = [("pay", {"label": "gas"}), ("pay", {"label": "boat"})]
    calls += [("reserve", {"label": "out"}), ("reserve", {"label": "back"})]
    reply = await chat(Calls(*calls, text="Paying."), echo)
    assert '"gas"' in question(reply)
    reply = await answer(chat.client, reply, "yes")
    assert '"boat"' in question(reply)
    reply = await answer(chat.client, reply, "no, too dear")
    for _ in range(2):
        row = 1 if "for out?" in question(reply) else 2
        reply = await answer(chat.client, reply, {"side": "aisle", "row": row})
    assert result(reply) == (
        "Paying.\n\n\npaid gas | Error: The call to pay was not approved: too dear"
        " | out: aisle 1 | back: aisle 2"
    )
    assert (office.seen["gas"], office.seen["boat"]) == (["paid"], [])
    assert office.seen["out"] == office.seen["back"] == ["began", "resumed"]
    assert (len(chat.requests), reply.metadata[BUDGET]["tokens"]) == (2, 20)


async def test_only_the_agents_named_can_be_called(server):
    server.script = [Calls(("call_agent", {"agent": "counter", "message": "a"})), echo]
    async with serve(driven(server, agents=["other"]), counter()) as client:
        assert "'counter' is not one of ['other']" in result(await client.send("Hi"))


async def test_a_limit_reached_below_does_not_go_back_to_the_model(server):
    server.otherwise = Calls(("call_agent", {"agent": "helper", "message": "You do it."}))
    async with serve(driven(server), max_depth=2) as client:
        assert "The depth limit was reached" in reason(await client.send("Hi"))
    assert len(server.requests) == 3


async def test_a_fan_out_stops_at_the_limit_on_calls(server):
    server.otherwise = Calls(*[("call_agent", {"agent": "counter", "message": "a"})] * 50)
    async with serve(driven(server), counter(), max_calls=5) as client:
        assert reason(await client.send("Hi")) == "The calls limit (5) was reached"
    assert len(server.requests) == 1


async def test_tools_of_one_name_get_names_that_endpoints_take(server, office_url):
    entry = {"url": office_url, "tools": ["add"]}
    server.script = [Calls(("b_2_add", {"a": 1, "b": 1})), echo]
    async with serve(driven(server, mcp={"a": entry, "b 2": entry}, agents=False)) as client:
        assert result(await client.send("Hi")) == "2"
    assert offered(server.requests[0]) == ["a_add", "b_2_add"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"instruction": "x"}, "did you mean 'instructions'"),
        ({"output": {"type": "thing"}}, "output: $.type"),
        ({"skills": {"a": {"output": {"required": 1}}}}, "skills.a: output"),
        ({"max_turns": 0}, "max_turns"),
        ({"approve": "pay"}, "approve: expected `object | array`"),
    ],
)
def test_mistakes_in_an_entry(keys, expected):
    entry = {"model": {"name": "m", "url": "http://127.0.0.1/v1"}, **keys}
    with pytest.raises(MootError, match=r"^agents\.a") as raised:
        from_entry("a", entry, Path())
    assert expected in str(raised.value)


async def test_two_texts_that_are_handed_over_stay_apart(server):
    other = Agent("other")

    @other.skill
    async def work(ctx: Context):
        await ctx.write("one")
        return "two"

    server.script = [Calls(("hand_over", {"agent": "other", "message": "Go"}))]
    async with serve(driven(server), other) as client:
        assert result(await client.send("Hello")) == "one\ntwo"
