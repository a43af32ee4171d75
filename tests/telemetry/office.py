"""Agents that give each other work, and ways to read what they did."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from moot import Agent, CallFailed, Context, Failed
from moot.telemetry import span, trace_headers
from moot.trust.tokens import issue

SECRET = "hunter2-not-a-real-secret"
LEDGER = {
    "command": sys.executable,
    "args": ["-S", str(Path(__file__).with_name("ledger_tool.py"))],
}


def manager():
    agent = Agent("manager", "Hands work out.")

    @agent.skill
    async def delegate(ctx: Context):
        """Plan, then pass the message on. Its text is AGENT SKILL."""
        name, skill = ctx.text.split(maxsplit=1)

        async def think():
            with span("model stand-in", model="stand-in"):
                await ctx.spend(tokens=100)
            return SECRET

        await ctx.step("plan", ctx.step, "model stand-in", think)
        await ctx.spend(tokens=5)
        return await ctx.call("go", agent=name, skill=skill)

    @agent.skill
    async def cope(ctx: Context):
        """Survive a broken step and a failed call."""

        def leak(password):
            raise ConnectionError(f"cannot log in with {password}")

        with suppress(ConnectionError):
            await ctx.step("log in\x1b[2J", leak, SECRET)
        with suppress(CallFailed):
            await ctx.call("go", agent="clerk", skill="refuse")
        return "coped"

    @agent.skill
    async def notify(ctx: Context):
        """Send to each agent that is named."""
        for name in ctx.text.split():
            await ctx.send("go", agent=name, skill="count")

    return agent


def clerk(name="clerk", tools=False):
    agent = Agent(name, "Does the work.", mcp={"ledger": LEDGER} if tools else None)

    @agent.skill
    async def count(ctx: Context):
        """Spend a little, and give the trace context."""
        await ctx.spend(tokens=20)
        return trace_headers()

    @agent.skill
    async def consult(ctx: Context):
        """Use the tools."""
        with suppress(Failed):
            await ctx.tool("jam")
        return await ctx.tool("look_up")

    @agent.skill
    async def refuse(ctx: Context):
        """Fail."""
        raise Failed("the books are closed")

    @agent.skill
    async def query(ctx: Context):
        """Ask."""
        return (await ctx.ask("Which year?")).text

    @agent.skill
    async def ponder(ctx: Context):
        """Never finish."""
        await ctx.step("ponder", asyncio.Event().wait)

    return agent


def walk(node):
    yield node
    for child in node["children"]:
        yield from walk(child)


def outline(node, depth=0):
    """A line for each node."""
    words = [node["kind"], node["agent"] if node["kind"] == "task" else "", node["name"]]
    line = " ".join(filter(None, [*words, node["state"], node["gap"]]))
    below = (each for child in node["children"] for each in outline(child, depth + 1))
    return ["  " * depth + line, *below]


async def tree(mesh, task_id, caller="operator", **query):
    return (await mesh.get(f"/traces/{task_id}", caller, **query)).raise_for_status().json()


async def scrape(mesh, url):
    """A function that sums the samples with a name and labels."""
    scraper = {
        "authorization": f"Bearer {issue(mesh.folder, 'scraper', metrics=True, lifetime=60)}"
    }
    text = (await mesh.http.get(f"{url}/metrics", headers=scraper)).raise_for_status().text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def total(name, **labels):
        named = [each for each in samples if each.name == name]
        assert named, f"there is no {name}"
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    return total
