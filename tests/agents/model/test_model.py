"""Asking a model, through the real client and a stand-in endpoint."""

import asyncio
import socket

import pytest

from moot import Agent, Context, MootError, TaskState
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents.model import Model
from tests.agents.model.talking import reason
from tests.support.model_server import Calls, Chunks, Refuses, Says, chunk
from tests.support.waiting import eventually

KEY = "sk-not-a-real-key-0123456789"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SOON = {"retry-after": "0"}


def asker():
    """An agent that asks whichever model its request describes."""
    agent = Agent("asker")

    @agent.skill
    async def ask(ctx: Context, entry: dict, options: dict):
        model = Model.from_entry(entry, "model")
        done = await model.complete(ctx, [{"role": "user", "content": "Hello"}], **options)
        if done.calls:
            return done.message
        return None if options.get("stream") else done.data or done.text

    return agent


@pytest.fixture(scope="module")
async def client():
    async with serve(asker()) as started:
        yield started


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("moot_agents.model.exchange._FIRST_DELAY", 0.01)


def asking(entry, **options):
    return {"entry": entry, "options": options}


async def shown(client, task_id):
    return "".join(artifact.text for artifact in (await client.get(task_id)).artifacts)


async def test_text_is_shown_before_the_reply_ends(client, server):
    go_on = asyncio.Event()
    server.script = [Says("one two three", tokens=42, hold=go_on, held=2)]
    task_id = (await client.send(asking(server.entry(), stream=True), wait=False)).task_id

    async def has_begun():
        return await shown(client, task_id) == "one two"

    await eventually(has_begun)
    go_on.set()
    async for _ in client.subscribe(task_id):
        pass
    assert await shown(client, task_id) == "one two three"
    assert (await client.get(task_id)).metadata[BUDGET]["tokens"] == 42


@pytest.mark.parametrize("streams", [True, False])
async def test_parallel_calls_are_put_together(client, server, streams):
    server.script = [Calls(("add", {"a": 1, "b": 2}), ("say", {"text": "é"}))]
    reply = await client.send(asking(server.entry(stream=streams)))
    assert [call["function"] for call in reply.data["tool_calls"]] == [
        {"name": "add", "arguments": '{"a": 1, "b": 2}'},
        {"name": "say", "arguments": '{"text": "\\u00e9"}'},
    ]
    assert server.requests[0].get("stream", False) is streams


async def test_calls_without_indexes_or_ids(client, server):
    first = {"id": "a", "function": {"name": "f", "arguments": {"x": 1}}, "extra_content": {"s": 1}}
    second = {"id": "b", "function": {"name": "g", "arguments": "{}"}}
    third = {"index": 2, "function": {"name": "h", "arguments": "{broken"}}
    thought = chunk(reasoning_content="Hm.")
    server.script = [Chunks([thought, chunk(tool_calls=[first, second, third]), chunk("stop")])]
    message = (await client.send(asking(server.entry()))).data
    calls = message["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == ['{"x":1}', "{}", "{}"]
    assert len({call["id"] for call in calls} - {""}) == 3
    assert (calls[0]["extra_content"], message["reasoning_content"]) == ({"s": 1}, "Hm.")


async def test_an_emoji_split_across_chunks(client, server):
    server.script = [Chunks([chunk(content="a\ud83d"), chunk("stop", content="\ude00 \udc00")])]
    assert (await client.send(asking(server.entry(), stream=True))).text == "a😀 \ufffd"


async def test_rate_limits_and_outages_are_retried_and_cost_nothing(client, server):
    overloaded = Chunks([{"error": {"message": "overloaded"}}])
    server.script = [Refuses(429, headers=SOON), Refuses(503), overloaded, "fine"]
    reply = await client.send(asking(server.entry()))
    assert (reply.text, reply.metadata[BUDGET]["tokens"], len(server.requests)) == ("fine", 10, 4)


async def test_no_retry_waits_beyond_the_deadline(server):
    server.script = [Refuses(429, "slow down", headers={"retry-after": "50"})]
    async with serve(asker(), deadline=45) as client:
        reply = await client.send(asking(server.entry()))
    assert "HTTP 429 (slow down)" in reason(reply)


async def test_a_cut_stream_is_finished_and_shows_nothing_twice(client, server):
    server.script = [Says("one two three four", cut=2), Says("one two three four", cut=1)]
    server.script += [Chunks([chunk(content="\none t"), chunk("stop", content="wo three four")])]
    reply = await client.send(asking(server.entry(), stream=True))
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "one two three four")
    assert server.requests[2]["messages"][1] == {"role": "assistant", "content": "one two"}


@pytest.mark.parametrize("second", ["one other thing", "one"])
async def test_a_second_reply_that_differs_is_not_spliced_on(client, server, second):
    server.script = [Says("one two three", cut=2), second]
    reply = await client.send(asking(server.entry(), stream=True))
    assert "cut short" in reason(reply)
    assert await shown(client, reply.task_id) == "one two"


async def test_a_reply_that_is_always_cut_is_paid_for_three_times_at_most(client, server):
    server.otherwise = Chunks([chunk(content="half")])
    reply = await client.send(asking(server.entry()))
    assert "cut short: the stream ended early, after 3 attempts" in reason(reply)
    assert len(server.requests) == 3
    assert reply.metadata[BUDGET]["tokens"] > 0


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Refuses(401, f"Wrong key {KEY[:12]}..."), "refused the key (HTTP 401); check `key`"),
        (Refuses(404, "No such model"), "does not know it (No such model); check `name`"),
        (Refuses(400, f"Bad\x1b[31m {KEY}"), "HTTP 400 (Bad ***)"),
        (Refuses(400, "Too much", "context_length_exceeded"), "lower `context_tokens`"),
        (Refuses(429, "Pay up", "insufficient_quota"), "HTTP 429 (Pay up)"),
        (Refuses(307, headers={"location": "/v1/chat/completions"}), "redirected"),
        (Says("a long", finish="length"), "cut short by the limit on its output"),
        (Chunks([chunk(refusal="No."), chunk("stop")]), "declined to answer (No)"),
        (Chunks([{"choices": 3}]), "not a chat completion"),
    ],
)
async def test_lasting_errors_are_named_at_once(client, server, monkeypatch, answer, expected):
    monkeypatch.setenv("STAND_IN_KEY", KEY)
    server.script = [answer]
    text = reason(await client.send(asking(server.entry(key="${STAND_IN_KEY}"))))
    assert text.startswith("The model stand-in failed: ")
    assert expected in text
    assert KEY[:12] not in text
    assert [headers["authorization"] for headers in server.headers] == [f"Bearer {KEY}"]


async def test_a_missing_key_is_named(client, server):
    reply = await client.send(asking(server.entry(key="${STAND_IN_KEY}")))
    assert "STAND_IN_KEY is not set" in reason(reply)
    assert not server.requests


async def test_an_unreachable_endpoint_is_named_without_its_password(client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        entry = {"name": "m", "url": f"http://me:{KEY}@{host}/v1?key={KEY}", "retry_for": 0.1}
        text = reason(await client.send(asking(entry)))
    assert f"the connection to {host} failed" in text
    assert KEY not in text


async def test_a_silent_endpoint_times_out(client, server):
    server.script = [lambda body: asyncio.Event().wait()]
    reply = await client.send(asking(server.entry(timeout=0.05, retry_for=0)))
    assert "did not answer in time" in reason(reply)


async def test_openai_variables_go_only_to_the_endpoint_that_they_name(client, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    server.otherwise = "fine"
    await client.send(asking({"name": "stand-in"}))
    await client.send(asking(server.entry(headers={"api-key": "other"})))
    default, named = server.headers
    assert (default["authorization"], default["openai-organization"]) == (f"Bearer {KEY}", "org-1")
    assert "authorization" not in named
    assert "openai-organization" not in named
    assert named["api-key"] == "other"


async def test_a_schema_mismatch_goes_back_to_be_corrected(client, server):
    server.script = ["Three.", {"n": "3"}, '```json\n{"n": 3}\n```']
    reply = await client.send(asking(server.entry(), schema=COUNT))
    assert reply.data == {"n": 3}
    assert server.requests[0]["response_format"]["json_schema"]["schema"] == COUNT
    assert "$.n: '3' is not of type 'integer'" in server.requests[2]["messages"][-1]["content"]


async def test_an_answer_that_never_fits_fails(client, server):
    server.otherwise = {"m": 1}
    reply = await client.send(asking(server.entry(), schema=COUNT))
    assert "'n' is a required property" in reason(reply)
    assert len(server.requests) == 3


async def test_parameters_that_an_endpoint_refuses_are_dropped(client, server):
    server.script = [Refuses(400, "unknown: stream_options"), Refuses(422, "no response_format")]
    server.script += [Says('{"n": 1}', tokens=None)]
    entry = server.entry(parameters={"temperature": 0})
    reply = await client.send(asking(entry, schema=COUNT))
    assert reply.data == {"n": 1}
    assert set(server.requests[2]) == {"model", "messages", "stream", "temperature"}
    assert reply.metadata[BUDGET]["tokens"] > 20


async def test_the_cache_answers_for_nothing(client, server):
    server.script = ["first answer", "second answer"]
    request = asking(server.entry(cache=600), stream=True)
    replies = [await client.send(request), await client.send(request)]
    assert [(r.text, r.metadata[BUDGET]["tokens"]) for r in replies] == [
        ("first answer", 10),
        ("first answer", 0),
    ]
    other = asking(server.entry(cache=600, parameters={"seed": 1}))
    assert (await client.send(other)).text == "second answer"


async def test_a_schema_mismatch_is_not_cached(client, server):
    server.script = ["no", "no", "no", {"n": 1}]
    request = asking(server.entry(cache=600), schema=COUNT)
    assert "does not fit" in reason(await client.send(request))
    assert (await client.send(request)).data == {"n": 1}


async def test_a_prompt_that_the_budget_cannot_pay_for_is_not_sent(server):
    async with serve(asker(), max_tokens=2) as client:
        reply = await client.send(asking(server.entry()))
    assert "tokens limit" in reason(reply)
    assert not server.requests


async def test_an_endless_reply_stops_at_the_budget(server):
    server.script = [Says("word " * 500, hold=asyncio.Event(), held=499)]
    async with serve(asker(), max_tokens=100) as client:
        reply = await client.send(asking(server.entry(), stream=True))
        assert reason(reply) == "The tokens limit (100) was reached"
        assert 10 < (await shown(client, reply.task_id)).count("word") < 100


async def test_cancel_closes_the_request(client, server):
    server.script = [Says("never ends", hold=asyncio.Event())]
    reply = await client.send(asking(server.entry()), wait=False)
    await eventually(lambda: server.requests)
    await client.cancel(reply.task_id)
    await eventually(lambda: server.abandoned == 1)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"url": "http://127.0.0.1/v1"}, "name: this field is required"),
        (" ", "give the model's name"),
        ({"name": "m", "url": "localhost:8080"}, "expected an address such as"),
        ({"name": "m", "keys": "x"}, "did you mean 'key'"),
        ({"name": "m", "parameters": {"stream": False}}, "`stream` is set for each request"),
        (3, "expected `object`"),
    ],
)
def test_mistakes_in_an_entry(value, expected):
    with pytest.raises(MootError, match=r"^agents\.a\.model: ") as raised:
        Model.from_entry(value, "agents.a.model")
    assert expected in str(raised.value)


@pytest.mark.parametrize("finish", ["model_length", "abort"])
async def test_other_words_for_an_unfinished_reply_fail_too(client, server, finish):
    server.script = [Says("Half of", finish=finish)]
    assert "cut short" in reason(await client.send(asking(server.entry())))


async def test_calls_with_neither_index_nor_id_are_told_apart(client, server):
    pieces = [("add", '{"a":'), ("add", "1}"), ("add", '{"a":2}'), ("now", ""), ("day", "")]
    calls = [{"id": "", "function": {"name": name, "arguments": text}} for name, text in pieces]
    server.script = [Chunks([chunk("stop", tool_calls=calls)])]
    made = (await client.send(asking(server.entry()))).data["tool_calls"]
    assert [tuple(call["function"].values()) for call in made] == [
        ("add", '{"a":1}'),
        ("add", '{"a":2}'),
        ("now", "{}"),
        ("day", "{}"),
    ]


async def test_thoughts_before_a_checked_answer_are_passed_over(client, server):
    server.script = ['<think>Is it ```{"n": 2}```?</think>\n{"n": 3}']
    assert (await client.send(asking(server.entry(), schema=COUNT))).data == {"n": 3}


async def test_a_refused_field_is_named(client, server):
    server.script = [Refuses(422, {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted"}]})]
    assert "(body.seed: Not permitted)" in reason(await client.send(asking(server.entry())))
