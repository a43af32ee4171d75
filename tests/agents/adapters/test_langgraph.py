import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt
from pydantic import BaseModel

from moot import Part, Reply, TaskState
from moot.protocol.errors import UsageError
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_langgraph, langgraph_tools
from tests.agents.adapters.helpers import ended, expert, job
from tests.support.model_server import Calls, Chunks, ModelServer, Refuses, Says, chunk, results
from tests.support.waiting import eventually


class State(TypedDict):
    topic: str
    log: Annotated[list, operator.add]


def model(server):
    return ChatOpenAI(
        model="stand-in", base_url=server.url, api_key="none", stream_usage=True, max_retries=0
    )


def looping(server, only=None, **options):
    """The usual loop of a model and its tools."""
    tools = langgraph_tools(only)
    bound = model(server).bind_tools(tools)

    async def think(state):
        return {"messages": [await bound.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools))
    graph.add_edge(START, "think").add_edge("tools", "think")
    return from_langgraph(graph.add_conditional_edges("think", tools_condition), "loop", **options)


def chain(*nodes, state=State):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__)


async def test_a_chat_graph_streams_remembers_and_is_charged():
    hold = asyncio.Event()
    script = Says("Hello there, reader.", hold=hold, held=1), Says("Again.", tokens=None)
    async with ModelServer(*script) as server, serve(looping(server)) as client:
        chunks = []
        async for event in client.stream("Hi"):
            if event.artifact_update:
                chunks.append(event.artifact_update.artifact.text)
                hold.set()
                first = event.artifact_update
        assert chunks == ["Hello", " there,", " reader."]
        assert (await client.get(first.task_id)).metadata[BUDGET]["tokens"] == 10

        second = await client.send("More", context_id=first.context_id)
        assert second.text == "Again."
        assert second.metadata[BUDGET]["tokens"] > 0  # estimated
        said = [each["content"] for each in server.requests[1]["messages"]]
        assert said == ["Hi", "Hello there, reader.", "More"]


async def test_parallel_and_plain_nodes_do_not_mix_their_text():
    async with ModelServer(otherwise="one two three four") as server:
        llm = model(server)

        async def left(state):
            await llm.ainvoke("left")

        def right(state):  # runs in a thread
            llm.invoke("right")

        async def hidden(state):
            get_stream_writer()("sorting")
            await llm.ainvoke("hidden")

        graph = StateGraph(State)
        for node in (left, right, hidden):
            graph.add_node(node).add_edge(START, node.__name__)
        agent = from_langgraph(graph, "g", stream=["left", "right"], output=lambda state: None)
        async with serve(agent) as client:
            events = [event async for event in client.stream("x")]
            reply = Reply.of(await client.get(events[0].task.id), "g")
    assert reply.text == "one two three four\n\none two three four"
    assert reply.metadata[BUDGET]["tokens"] == 30
    assert "sorting" in [e.status.message.text for e in events if e.status and e.status.message]


async def test_input_and_output_follow_the_graphs_state():
    def note(state):
        return {"log": [state["topic"]]}

    def answer(state):
        return {"messages": [AIMessage("No model wrote this.")]}

    async with serve(from_langgraph(chain(note), "g")) as client:
        assert (await client.send("bees")).data == {"topic": "bees", "log": ["bees"]}
        assert (await client.send({"topic": "a", "log": [1]})).data["log"] == [1, "a"]
        assert (await client.send({"topik": "a"})).state is TaskState.REJECTED

    class Typed(BaseModel):
        count: int = 1
        word: str

    def repeat(state):
        return {"word": state.word * state.count}

    async with serve(from_langgraph(chain(repeat, state=Typed), "g")) as client:
        assert (await client.send([Part(text="ab"), Part(data={"count": 2})])).data[
            "word"
        ] == "abab"
    async with serve(from_langgraph(chain(answer, state=MessagesState), "g")) as client:
        assert (await client.send("x")).text == "No model wrote this."


async def test_each_interrupt_is_a_question_and_no_finished_node_runs_again():
    ran = []

    def first(state):
        ran.append("first")
        return {"log": [b"\xff", {1, 2}]}  # not JSON

    def twice(state):
        return {"log": [interrupt("Next?"), interrupt("Next?")]}

    def inner(state):
        ran.append("inner")

    def nested(state):  # A plain node: the subgraph reaches the store from a thread.
        return {"log": subgraph.invoke({"topic": ""})["log"]}

    subgraph = chain(inner, twice).compile()
    agent = from_langgraph(chain(first, twice, nested), "g", output=lambda s: repr(s["log"]))
    async with serve(agent) as client:
        reply = await client.send("go")
        for answer in ("a", {"b": 1}, "c", "d"):
            assert (reply.state, reply.text) == (TaskState.INPUT_REQUIRED, "Next?")
            reply = await client.send(answer, task_id=reply.task_id)
    assert reply.text == repr([b"\xff", {1, 2}, "a", {"b": 1}, "c", "d"])
    assert ran == ["first", "inner"]


async def test_parallel_interrupts_are_asked_in_turn_and_a_schema_is_checked():
    class Order(BaseModel):
        count: int

    def name(state):
        return {"log": [interrupt("Name?")]}

    def order(state):
        return {"log": [interrupt("Order?", response_schema=Order)]}

    graph = StateGraph(State).add_node(name).add_node(order)
    graph.add_edge(START, "name").add_edge(START, "order")
    async with serve(from_langgraph(graph, "g")) as client:
        reply = await client.send("go")
        for asked, answer in ("Name?", "Ada"), ("Order?", "many"), ("not fit", '{"count": 2}'):
            assert asked in reply.text
            reply = await client.send(answer, task_id=reply.task_id)
    assert reply.data["log"] == ["Ada", {"count": 2}]


async def test_a_breakpoint_needs_a_yes():
    def pay(state):
        return {"log": ["paid"]}

    async with serve(from_langgraph(chain(pay).compile(interrupt_before=["pay"]), "g")) as client:
        one, other = await client.send("go"), await client.send("go")
        assert "Go on with pay?" in one.text
        assert (await client.send("yes", task_id=one.task_id)).data["log"] == ["paid"]
        assert (await client.send("no", task_id=other.task_id)).state is TaskState.FAILED


async def test_the_functional_api():
    ran = []

    @task
    def shout(text):
        ran.append(text)
        return text.upper()

    @entrypoint()
    async def workflow(text):
        return await shout(text) + interrupt("And?")

    async with serve(from_langgraph(workflow, "g")) as client:
        asked = await client.send("a")
        assert (await client.send("b", task_id=asked.task_id)).text == "Ab"
    assert ran == ["a"]


async def test_mesh_tools_carry_questions_failures_and_the_budget():
    calls = []
    script = [Calls(job(text)) for text in ("where", "ask", "where", "fail")]
    async with ModelServer(*script, "Done.") as server:
        agent = looping(server, ["expert"])
        async with serve(agent, expert(calls)) as client:
            asked = await client.send("go")
            assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "Which volcano?")
            reply = await client.send("Hekla", task_id=asked.task_id)
    assert reply.text == "Done."
    *answers, failure = results(server.requests[-1])
    assert answers == ["Etna", "Hekla", "Etna"] and "no idea" in failure
    assert calls == ["where", "ask", "where", "fail"]
    assert reply.metadata[BUDGET] == {"calls": 4, "tokens": 5 * 10 + 4 * 5}


async def test_cancel_reaches_a_called_agent():
    calls = []
    async with (
        ModelServer(Calls(job("hang"))) as server,
        serve(looping(server, ["expert"]), expert(calls)) as client,
    ):
        started = await client.send("go", wait=False)
        await eventually(lambda: calls)
        await client.cancel(started.task_id)
        await eventually(lambda: "canceled" in calls)
        assert (await ended(client, started.task_id)).status.state is TaskState.CANCELED


@pytest.mark.parametrize(
    ("settings", "config", "reason"),
    [
        ({"max_tokens": 150}, {}, "The tokens limit (150) was reached"),
        ({"max_calls": 1}, {}, "The calls limit (1) was reached"),
        ({}, {"recursion_limit": 3}, "The graph's recursion_limit was reached"),
    ],
)
async def test_an_endless_loop_stops_at_a_limit(settings, config, reason):
    async with ModelServer(otherwise=Calls(job("where"), tokens=100)) as server:
        agent = looping(server, ["expert"], config=config)
        async with serve(agent, expert([]), **settings) as client:
            reply = await client.send("go")
    assert (reply.state, reply.text) == (TaskState.FAILED, reason)
    assert len(server.requests) == 2
    assert reply.metadata[BUDGET]["exhausted"] is True


async def test_an_endpoints_failure_is_named_without_its_words(caplog):
    async with (
        ModelServer(Refuses(401, "Incorrect key sk-not-real"), Says("a b c", cut=2)) as server,
        serve(looping(server)) as client,
    ):
        assert (await client.send("go")).text == "The model's endpoint refused the key (HTTP 401)"
        assert "cut its reply short" in (await client.send("go")).text
    assert "sk-not-real" not in caplog.text


async def test_a_graph_may_go_on_after_an_unfinished_reply_but_not_end_on_one():
    cut = Says("The answer is", finish="length")
    refusal = Says(finish="refusal")
    async with ModelServer(cut, refusal, cut, "Whole.", "Whole.", cut) as server:

        async def first(state):
            return {"log": [(await model(server).ainvoke("go")).text]}

        async def second(state):
            return await first(state)

        async with serve(looping(server, stream=False)) as client:
            assert "cut short by the limit on its output" in (await client.send("go")).text
            assert (await client.send("go")).text == "The model declined to answer"
        async with serve(from_langgraph(chain(first, second), "twice")) as client:
            assert (await client.send("go")).state is TaskState.COMPLETED
            assert "cut short by the limit on its output" in (await client.send("go")).text


@pytest.mark.parametrize("ending", [[], [chunk("length")]])
async def test_half_of_a_tool_call_does_not_reach_the_next_node(ending):
    half = {"index": 0, "id": "a", "function": {"name": "refund", "arguments": '{"amount": 1'}}
    calls = []
    async with ModelServer(Chunks([chunk(role="assistant", tool_calls=[half]), *ending])) as server:

        async def ask(state):
            calls.extend((await model(server).ainvoke("go")).tool_calls)
            return {"log": ["done"]}

        async with serve(from_langgraph(chain(ask), "refunds")) as client:
            assert "cut short" in (await client.send("go")).text
    assert not calls


@pytest.mark.parametrize("stream", [True, False])
async def test_only_a_known_good_ending_is_success(stream):
    refusal = Chunks([chunk(role="assistant", refusal="I will not."), chunk("stop")])
    endings = [
        (refusal, "The model declined to answer"),
        (Chunks([chunk(role="assistant", content="Refund 1")]), "its stream ended early"),
        (Chunks([{"error": {"message": "overloaded"}}]), "reported an error"),
        (Says("Half an", finish="content_filter: RECITATION"), "content filter"),
        (Says(finish="function_call_filter: MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
    ]
    async with ModelServer() as server:

        async def note(state):
            return {"log": [(await model(server).ainvoke("go")).text]}

        async def copy(state):
            return {"messages": [AIMessage((await model(server).ainvoke("go")).text)]}

        for agent in (
            looping(server, stream=stream),
            from_langgraph(chain(note), "g", stream=stream),
            from_langgraph(chain(copy, state=MessagesState), "g", stream=stream),
        ):
            async with serve(agent) as client:
                for server.otherwise, reason in endings:
                    reply = await client.send("go")
                    assert reply.state is TaskState.FAILED and reason in reply.text


@pytest.mark.parametrize("stream", [True, False])
async def test_half_an_emoji_is_joined_or_replaced(stream):
    halves = [chunk(role="assistant", content="a\ud83d"), chunk("stop", content="\ude00 \ud83d")]
    async with (
        ModelServer(Chunks(halves)) as server,
        serve(looping(server, stream=stream)) as client,
    ):
        reply = await client.send("go")
    assert (reply.state, reply.text) == (TaskState.COMPLETED, "a😀 �")


def test_mistakes_are_named():
    def draft(state):
        pass

    with pytest.raises(UsageError, match="takes a graph, not function"):
        from_langgraph(draft, "g")
    with pytest.raises(UsageError, match="did you mean 'draft'"):
        from_langgraph(chain(draft), "g", stream="drafts")
    with pytest.raises(UsageError, match="only in a graph served by from_langgraph"):
        langgraph_tools(["expert"])[0].invoke({"query": "x"})
