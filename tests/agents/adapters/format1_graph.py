"""The graph whose waiting tasks are in format1_graph.json. It must stay as it is.

ERA was "then" when the sample was made, so a result shows whether work was replayed or done again.
"""

import operator
import os
from typing import Annotated, TypedDict

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from moot_agents import from_langgraph


class State(TypedDict):
    messages: Annotated[list, add_messages]
    log: Annotated[list, operator.add]


def chain(*nodes):
    return StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)


async def think(state):
    usage = {"input_tokens": 6, "output_tokens": 1, "total_tokens": 7}
    replies = iter([AIMessage(os.environ["ERA"], usage_metadata=usage)])
    reply = await GenericFakeChatModel(messages=replies, disable_streaming=True).ainvoke("go")
    return {"log": [reply.text]}


def twice(state):
    return {"log": [interrupt("Next?"), interrupt("Next?")]}


def plan(state):
    calls = [{"name": "pay", "args": {"name": name}, "id": name} for name in "AB"]
    return {"messages": [AIMessage("", tool_calls=calls)]}


@tool
async def pay(name: str):
    """Pay once it is approved."""
    return f"{name}: {interrupt(f'Pay {name}?')}"


@tool
async def delegate():
    """Run a subgraph."""
    return " ".join((await chain(think, twice).compile().ainvoke({"log": []}))["log"])


def hand_over(state):
    return {"messages": [AIMessage("", tool_calls=[{"name": "delegate", "args": {}, "id": "D"}])]}


def result(state):
    return state["log"] + [each.text for each in state["messages"] if each.type == "tool"]


graph = chain(
    think, twice, plan, ("pay", ToolNode([pay])), hand_over, ("delegate", ToolNode([delegate]))
)
agent = from_langgraph(graph, "graph", output=result)
