"""A LangGraph graph that drafts with the help of other agents, and has its draft reviewed.

Set OPENAI_API_KEY (and OPENAI_BASE_URL and MODEL for another endpoint), then:

    moot serve examples/langgraph_agent.py
"""

import os
from typing import Literal

from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from moot_agents import from_langgraph, langgraph_tools

tools = langgraph_tools()
model = ChatOpenAI(model=os.environ.get("MODEL", "gpt-4.1-mini"), stream_usage=True)


async def draft(state: MessagesState) -> MessagesState:
    return {"messages": [await model.bind_tools(tools).ainvoke(state["messages"])]}


def review(state: MessagesState) -> Command[Literal["draft", "__end__"]]:
    remark = interrupt(f"{state['messages'][-1].text}\n\nSay what to change, or 'ok'.")
    if str(remark).strip().lower() == "ok":
        return Command(goto=END)
    return Command(goto="draft", update={"messages": [("user", str(remark))]})


graph = StateGraph(MessagesState)
graph.add_node(draft).add_node(review).add_node("tools", ToolNode(tools))
graph.add_edge(START, "draft").add_edge("tools", "draft")
graph.add_conditional_edges("draft", tools_condition, {"tools": "tools", END: "review"})

# Drafts are shown in the question, so only the accepted one is the result.
agent = from_langgraph(graph, "drafter", "Drafts a text and revises it on request.", stream=False)
