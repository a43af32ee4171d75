"""An OpenAI Agents SDK agent that consults other agents, and asks before it refunds.

Set OPENAI_API_KEY (and OPENAI_BASE_URL and MODEL for another endpoint), then:

    moot serve examples/openai_agent.py
"""

import os

from openai import AsyncOpenAI

from agents import Agent, OpenAIChatCompletionsModel, function_tool
from moot_agents import from_openai_agent, openai_agent_tools


@function_tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."  # Call the shop here.


desk = Agent(
    name="Refund desk",
    instructions="Handle refunds. For anything else, find another agent and ask it.",
    model=OpenAIChatCompletionsModel(os.environ.get("MODEL", "gpt-4.1-mini"), AsyncOpenAI()),
    tools=[refund, *openai_agent_tools()],
)

agent = from_openai_agent(desk, description="Refunds orders.")
