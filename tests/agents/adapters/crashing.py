"""One process with a skill of each kind, so that one kill -9 tests them all."""

import os
from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from openai import AsyncOpenAI

import agents as sdk
from moot import Agent
from moot_agents import from_entry, from_langgraph, from_openai_agent
from tests.agents.adapters.helpers import PROGRAM

model = ChatOpenAI(model="stand-in", base_url=os.environ["GRAPH_URL"], stream_usage=True)


def note(word):
    with Path("ran").open("a") as file:
        print(word, file=file)


async def early(state):
    return {"messages": [await model.ainvoke("early")]}


async def quick(state):
    note("quick")
    return {"messages": [("user", "quick")]}


async def late(state):
    return {"messages": [await model.ainvoke(state["messages"])]}


def before(state):
    note("before")


def asking(state):
    return {"messages": [("ai", f"{state['messages'][0].text} {interrupt('Who?')}")]}


@sdk.function_tool
def tool() -> str:
    note("tool")
    return "noted"


graph = StateGraph(MessagesState).add_node(early).add_node(quick).add_node(late)
graph.add_edge(START, "early").add_edge("early", "quick").add_edge("early", "late")
paused = StateGraph(MessagesState).add_sequence([before, asking]).add_edge(START, "before")
chat = sdk.OpenAIChatCompletionsModel("stand-in", AsyncOpenAI(base_url=os.environ["SDK_URL"]))

agent = Agent("crashing")
for _each in (
    from_entry("careful", {"command": [*PROGRAM, "jsonl"], "format": "jsonl"}, Path()),
    from_entry("bold", {"command": PROGRAM, "resume": True}, Path()),
    from_langgraph(graph, "graph"),
    from_langgraph(paused, "paused"),
    from_openai_agent(sdk.Agent("sdk", model=chat, tools=[tool])),
):
    agent._handlers |= _each._handlers
