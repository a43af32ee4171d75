"""Two agents with the same skill. Each quotes what its own file says about a question."""

import re
from pathlib import Path

from moot import Agent, Context, Rejected


def keywords(text: str) -> set[str]:
    return {word[:6] for word in re.findall(r"\w{5,}", text.casefold())}


def reader(name: str, description: str) -> Agent:
    agent = Agent(name, description)
    paragraphs = Path(__file__).with_name(f"{name}.txt").read_text("utf-8").strip().split("\n\n")

    @agent.skill
    async def look_up(ctx: Context) -> str:
        found = [each for each in paragraphs if keywords(each) & keywords(ctx.text)]
        if not found:
            raise Rejected("it has nothing on that")
        return "\n\n".join(found)

    return agent


handbook = reader("handbook", "Knows how things are meant to be done.")
incidents = reader("incidents", "Knows what has gone wrong before.")
