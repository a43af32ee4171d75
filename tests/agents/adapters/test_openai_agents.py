import asyncio
import json
import subprocess
import sys

import httpx2
import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel

import agents as sdk
from moot import TaskState
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_openai_agent, openai_agent_tools
from tests.agents.adapters.helpers import expert, job
from tests.support.model_server import Calls, Chunks, ModelServer, Refuses, Says, chunk, results
from tests.support.services import ROOT
from tests.support.waiting import eventually

KEY = "sk-not-a-real-key"


class Traces(sdk.TracingProcessor):
    def __init__(self):
        self.seen = []

    def note(self, item=None):
        self.seen.append(item)

    on_trace_start = on_trace_end = on_span_start = on_span_end = shutdown = force_flush = note


@pytest.fixture(autouse=True)
def traces():
    """Takes the place of the SDK's uploader."""
    sdk.set_trace_processors([kept := Traces()])
    return kept.seen


def assistant(server, name="Help Desk", **options):
    client = AsyncOpenAI(base_url=server.url, api_key=KEY, max_retries=0)
    return sdk.Agent(name, model=sdk.OpenAIChatCompletionsModel("stand-in", client), **options)


async def test_it_streams_remembers_and_is_charged(traces):
    hold = asyncio.Event()
    script = Says("Hello there, reader.", hold=hold, held=1), Says("Again.", tokens=None)
    async with ModelServer(*script) as server:
        agent = from_openai_agent(assistant(server, instructions="Be kind."))
        async with serve(agent) as client:
            chunks = []
            async for event in client.stream("Hi"):
                if event.artifact_update:
                    chunks.append(event.artifact_update.artifact.text)
                    hold.set()
                    first = event.artifact_update
            assert chunks == ["Hello", " there,", " reader."]
            assert (await client.get(first.task_id)).metadata[BUDGET]["tokens"] == 10
            second = await client.send("More", context_id=first.context_id)
    assert (agent.name, second.text) == ("help-desk", "Again.")
    assert second.metadata[BUDGET]["tokens"] > 0  # estimated
    said = [each["content"] for each in server.requests[1]["messages"]]
    assert said == ["Be kind.", "Hi", "Hello there, reader.", "More"]
    assert server.requests[0]["stream_options"] == {"include_usage": True}
    assert not traces


async def test_tracing_is_there_for_those_who_ask(traces):
    async with (
        ModelServer("Hi.") as server,
        serve(from_openai_agent(assistant(server), tracing=True)) as client,
    ):
        await client.send("Hi")
    assert traces


async def test_approvals_and_handoffs_repeat_no_call(traces):
    ran = []

    @sdk.function_tool
    def look(run: sdk.RunContextWrapper[str]) -> dict:
        ran.append("look")
        return {"for": run.context}

    @sdk.function_tool(needs_approval=True)
    def pay(run: sdk.RunContextWrapper[str], amount: int) -> str:
        ran.append(f"pay {amount} for {run.context}")
        return "paid"

    script = [
        Calls(("look", {}), ("reader", {"input": "read it"})),
        "Read.",
        Calls(("transfer_to_billing", {})),
        Calls(("transfer_to_till", {})),
        Calls(("pay", {"amount": 1})),
        Calls(("pay", {"amount": 2})),
        "Settled.",
    ]
    async with ModelServer(*script) as server:
        till = assistant(server, "till", tools=[pay])
        billing = assistant(server, "billing", handoffs=[sdk.handoff(till)])
        reader = assistant(server, "reader").as_tool("reader", "Reads.")
        desk = assistant(server, tools=[look, reader], handoffs=[billing])
        billing.handoffs.append(desk)
        async with serve(from_openai_agent(desk, context=lambda ctx: ctx.caller.user)) as client:
            reply = await client.send("go")
            for amount, answer in (1, "perhaps"), (1, "No"), (2, "yes"):
                assert reply.state is TaskState.INPUT_REQUIRED
                assert "pay" in reply.text and f'"amount":{amount}' in reply.text
                reply = await client.send(answer, task_id=reply.task_id)
    assert reply.text == "Settled."
    assert ran == ["look", "pay 2 for anonymous"]
    assert results(server.requests[-1])[:2] == ["{'for': 'anonymous'}", "Read."]
    assert len(server.requests) == 7 and reply.metadata[BUDGET]["tokens"] == 70
    assert not traces


async def test_the_responses_api_is_replayed_as_it_came():
    @sdk.function_tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    thought = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "opaque"}
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": "pay", "arguments": "{}"}
    text = {"type": "output_text", "text": "Paid.", "annotations": []}
    outputs = [thought, call], [{"type": "message", "role": "assistant", "content": [text]}]
    requests = []

    def answer(request):
        usage = {"input_tokens": 6, "output_tokens": 1, "total_tokens": 7}
        response, kind = (
            {"id": "x", "output": outputs[len(requests) % 2], "usage": usage},
            "completed",
        )
        if len(requests) == 2:
            response["incomplete_details"], kind = {"reason": "max_output_tokens"}, "incomplete"
        requests.append(json.loads(request.content))
        event = json.dumps({"type": f"response.{kind}", "response": response})
        return httpx2.Response(200, text=f"data: {event}\n\n")

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    client = AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key=KEY, http_client=http)
    config = sdk.RunConfig(model_provider=sdk.OpenAIProvider(openai_client=client))
    agent = from_openai_agent(sdk.Agent("a", model="stand-in", tools=[pay]), run_config=config)
    async with serve(agent) as client:
        reply = await client.send("yes", task_id=(await client.send("go")).task_id)
        assert "cut short by the limit on its output" in (await client.send("again")).text
    assert (reply.text, reply.metadata[BUDGET]["tokens"]) == ("Paid.", 14)
    assert requests[1]["input"][1:3] == [thought, call]


async def test_an_approval_inside_an_agent_tool_is_refused_not_skipped():
    @sdk.function_tool(needs_approval=True)
    def pay() -> str:
        raise AssertionError

    async with ModelServer(Calls(("till", {"input": "x"})), Calls(("pay", {}))) as server:
        till = assistant(server, "till", tools=[pay]).as_tool("till", "Pays.")
        async with serve(from_openai_agent(assistant(server, tools=[till]))) as client:
            reply = await client.send("go")
    assert reply.state is TaskState.FAILED and "pay needs approval inside" in reply.text


async def test_typed_output_is_data_and_guarded_text_is_held_back():
    class Verdict(BaseModel):
        good: bool

    @sdk.output_guardrail
    def discreet(run, agent, output):
        return sdk.GuardrailFunctionOutput(None, "secret" in output)

    async with ModelServer({"good": True}, "The secret is out.", "Fine.") as server:
        async with serve(from_openai_agent(assistant(server, output_type=Verdict))) as client:
            reply = await client.send("go")
            assert (reply.text, reply.data) == ("", {"good": True})
        guarded = assistant(server, output_guardrails=[discreet])
        async with serve(from_openai_agent(guarded)) as client:
            reply = await client.send("go")
            assert reply.text == "The guardrail discreet refused the answer"
            assert not (await client.get(reply.task_id)).artifacts
            assert (await client.send("go")).text == "Fine."


async def test_mesh_tools_carry_questions_failures_and_the_budget():
    calls = []
    script = [
        Calls(job("where"), job("ask")),
        Calls(job("fail"), ("call_agent", "{oops")),
        "Done.",
        Calls(job("hang")),
    ]
    async with ModelServer(*script) as server:
        agent = from_openai_agent(assistant(server, tools=openai_agent_tools(["expert"])))
        async with serve(agent, expert(calls)) as client:
            asked = await client.send("go")
            assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "Which volcano?")
            reply = await client.send("Hekla", task_id=asked.task_id)
            *answers, failure, mistake = results(server.requests[-1])
            assert answers == ["Etna", "Hekla"] and "no idea" in failure and "JSON" in mistake
            assert sorted(calls) == ["ask", "fail", "where"]
            assert (reply.text, reply.metadata[BUDGET]) == ("Done.", {"calls": 3, "tokens": 45})

            started = await client.send("go", wait=False)
            await eventually(lambda: "hang" in calls)
            await client.cancel(started.task_id)
            await eventually(lambda: "canceled" in calls)


@pytest.mark.parametrize(
    ("settings", "turns", "reason"),
    [
        ({"max_tokens": 150}, 9, "The tokens limit (150) was reached"),
        ({"max_calls": 1}, 9, "The calls limit (1) was reached"),
        ({}, 2, "The max_turns limit (2) was reached"),
    ],
)
async def test_an_endless_loop_stops_at_a_limit(settings, turns, reason):
    async with ModelServer(otherwise=Calls(job("where"), tokens=100)) as server:
        looping = assistant(server, tools=openai_agent_tools(["expert"]))
        agent = from_openai_agent(looping, max_turns=turns)
        async with serve(agent, expert([]), **settings) as client:
            reply = await client.send("go")
    assert (reply.state, reply.text) == (TaskState.FAILED, reason)
    assert len(server.requests) == 2
    assert reply.metadata[BUDGET]["exhausted"] is True


async def test_an_endpoints_failure_is_named_without_the_key(caplog, monkeypatch):
    failures = {
        "refused the key (HTTP 401)": Refuses(401, f"Incorrect key {KEY}"),
        "does not know the model": Refuses(404),
        "answered HTTP 429": Refuses(429),
        "cut short": Says("one two three", cut=2),
        "was cut short": Chunks([chunk(role="assistant", content="Refund 1")]),
        "reply was cut short": Chunks([]),
        "declined to answer": Says(finish="content_filter"),
        "the limit on its output": Says(finish="length"),
        "its output or its context": Says("The answer is", finish="length"),
        "content filter": Says("The answer is", finish="content_filter"),
    }
    async with ModelServer(*failures.values()) as server:
        agent = from_openai_agent(assistant(server))
        async with serve(agent) as client:
            for reason in failures:
                reply = await client.send("go")
                assert reply.state is TaskState.FAILED and reason in reply.text
    async with serve(agent) as client:
        assert "could not be reached" in (await client.send("go")).text
    assert KEY not in caplog.text

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    async with serve(from_openai_agent(sdk.Agent("keyless"))) as client:
        assert "set OPENAI_API_KEY" in (await client.send("go")).text


def test_no_framework_is_imported_until_it_is_used_and_a_missing_one_is_named():
    # Without the SDK, the checkout's own agents/ folder is imported in its place.
    code = """
import sys, types, moot_agents
print([name for name in ("langgraph", "langchain_core", "agents", "openai") if name in sys.modules])
sys.modules.update(langchain_core=None, agents=types.ModuleType("agents"))
sys.modules["agents"].__path__ = ["agents"]
for name in "from_langgraph", "openai_agent_tools":
    try: getattr(moot_agents, name)
    except ImportError as error: print(error)
"""
    ran = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    loaded, first, second = ran.stdout.splitlines()
    assert loaded == "[]", ran.stderr
    assert '".[langgraph]"' in first and '".[openai-agents]"' in second


async def test_only_a_known_good_ending_is_success_and_half_an_emoji_is_no_bad_one():
    endings = [
        (Says("Half an", finish="content_filter: RECITATION"), "content filter"),
        (Says(finish="function_call_filter: MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        (Chunks([chunk(refusal="I will not."), chunk("stop")]), "declined to answer"),
    ]
    async with ModelServer() as server, serve(from_openai_agent(assistant(server))) as client:
        for server.otherwise, reason in endings:
            reply = await client.send("go")
            assert reply.state is TaskState.FAILED and reason in reply.text
        server.otherwise = Chunks([chunk(content="a\ud83d"), chunk("stop", content="\ude00\ud83d")])
        reply = await client.send("go")
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "a😀�")
