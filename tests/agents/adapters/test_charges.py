"""The model layer and both adapters charge a reply alike, whatever its endpoint reports."""

from pathlib import Path

import pytest
from langgraph.graph import MessagesState

from moot import TaskState
from moot.protocol.extensions import BUDGET
from moot.testing import serve
from moot_agents import from_entry, from_langgraph, from_openai_agent
from tests.agents.adapters.test_langgraph import chain, looping, model
from tests.agents.adapters.test_openai_agents import assistant, traces  # noqa: F401
from tests.support.model_server import Chunks, ModelServer, Says, chunk

TEXT = "word " * 600
ESTIMATE = pytest.approx(1025, abs=25)  # The reply is a thousand, and the prompts differ.
KINDS = {
    "model": lambda server: from_entry(
        "own", {"model": server.entry(retry_for=0), "agents": False}, Path()
    ),
    "langgraph": looping,
    "openai": lambda server: from_openai_agent(assistant(server)),
}


def counting(count):
    usage = {"prompt_tokens": count, "completion_tokens": count, "total_tokens": 2 * count}
    ending = chunk("stop") | {"usage": usage}
    return Chunks([chunk(role="assistant", content=TEXT), ending])


@pytest.mark.parametrize("kind", KINDS)
async def test_a_cut_reply_and_impossible_counts_are_charged_by_one_estimate(kind, caplog):
    script = Says(TEXT, cut=600), counting(-5), counting(10**15), counting("many")
    async with ModelServer(*script) as server, serve(KINDS[kind](server)) as client:
        cut, negative, huge, words = replies = [await client.send("Hi") for _ in script]
    assert [each.metadata[BUDGET]["tokens"] for each in replies] == [ESTIMATE] * 4
    assert (cut.state, negative.text, huge.text) == (TaskState.FAILED, TEXT, TEXT)
    assert "impossible token counts" in caplog.text
    assert kind == "model" or "token counts that are not whole numbers" in words.text


async def test_a_graph_says_when_its_endpoint_does_not_stream():
    class Plain(ModelServer):
        async def _next(self, body):
            body["stream"] = False
            return Says("Hello.")

    async def think(state):
        chat = model(server)
        chat.disable_streaming = state["messages"][-1].text == "whole"
        return {"messages": [await chat.ainvoke(state["messages"])]}

    agent = from_langgraph(chain(think, state=MessagesState), "graph")
    async with Plain() as server, serve(agent) as client:
        assert "no stream; if it cannot stream" in (await client.send("streamed")).text
        assert (await client.send("whole")).text == "Hello."
