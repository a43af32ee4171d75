"""The agents that the console's tests look at."""

import asyncio
from typing import Literal

from moot import Agent, CallFailed, Context, Failed, Part
from moot.tools.elicitation import elicit
from moot.tools.form import confirm
from moot.tools.types import Elicitation

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
PAGE = b"<html><script>alert(3)</script></html>"
POLICY = {"policy": {"agents": {"*": {}, "fares": {"callers": ["operator", "caller-a"]}}}}

# The trip's answer stops half way until this is set.
go_on = asyncio.Event()


def travel():
    agent = Agent("travel", "Arranges journeys.")

    @agent.skill(examples=["book a flight to Rome", "I need a plane ticket"])
    async def book_flight(ctx: Context):
        """Book a flight."""
        seat = (await ctx.ask("Window or aisle?")).text
        fare = await ctx.call("Rome", agent="fares")
        await ctx.write(f"## Booked\n\nA **{seat}** seat")
        await go_on.wait()
        await ctx.write(f" for {fare.text}.")

    @agent.skill()
    async def quote(ctx: Context):
        """Quote a fare."""
        try:
            return await ctx.call(ctx.text, agent=ctx.message.metadata.get("ask", "fares"))
        except CallFailed:
            return "No fare"

    return agent


def fares(name="fares", **options):
    agent = Agent(name, "Knows the price of every plane ticket.", **options)

    @agent.skill()
    async def price(ctx: Context):
        """Price a flight."""
        if ctx.text == "Atlantis":
            raise Failed("Nothing flies there")
        return await ctx.step("look_up", str, "89 EUR")

    return agent


def clerk():
    agent = Agent("clerk", "Does paperwork.")

    @agent.skill()
    async def fill_in(
        ctx: Context,
        copies: int,
        paper: Literal["a4", "letter"] = "a4",
        stapled: bool = False,
        names: list[str] | None = None,
        extra: dict[str, int] | None = None,
    ):
        """Fill in a form."""
        files = {part.filename: part.bytes.decode() for part in ctx.message.parts if part.bytes}
        return {"data": ctx.data, "text": ctx.text, "files": files}

    @agent.skill()
    async def shred(ctx: Context):
        """Shred a file, with leave."""
        allowed, _ = await confirm(ctx.ask, "Allow?", "shred", {"path": "a\u202eb"})
        return "Shredded" if allowed else "Kept"

    @agent.skill()
    async def stamp(ctx: Context):
        """Stamp a page, as a tool with a form of its own would."""
        schema = {"properties": {"times": {"type": "integer"}}, "required": ["times"]}
        given = await elicit("stamp", Elicitation("How often?", schema), ctx.ask)
        return f"@@ -1 +1 @@\n- blank\n+ {given.content['times']} stamps"

    @agent.skill()
    async def unlock(ctx: Context):
        """Open the safe."""
        return f"{len((await ctx.ask('The combination?', auth=True)).text)} letters"

    @agent.skill(schema={"type": "object"})
    async def tidy(ctx: Context):
        """Tidy up, as a tool with no arguments would."""
        return "Tidied"

    @agent.skill()
    async def label(ctx: Context, town: str):
        """Label an envelope."""
        return f"To [{town}]"

    @agent.skill()
    async def enclose(ctx: Context):
        """Enclose misleading documents."""
        return [
            Part(bytes=b"MZ", filename="bill\u202efdp.exe"),
            Part(bytes=b"no picture", filename="a.png", media_type="image/png"),
            Part(url="https://example.org/elsewhere", filename="bill.pdf"),
        ]

    @agent.skill()
    async def wait(ctx: Context):
        """Wait for good."""
        await ctx.status("Waiting in line")
        await asyncio.Future()

    return agent


def marked_up():
    """Has markup wherever an agent can put text."""
    agent = Agent("marked-up", f"About {MARKUP}", version=MARKUP)
    schema = {"type": "object", "properties": {MARKUP: {"enum": [MARKUP], "description": MARKUP}}}

    @agent.skill(name=MARKUP, description=MARKUP, tags=[MARKUP], examples=[MARKUP], schema=schema)
    async def show(ctx: Context):
        await ctx.step(MARKUP, str)
        await ctx.write(f"{MARKUP} [link](javascript:alert(4)) ![picture](http://127.0.0.1/p.png)")
        file = Part(bytes=PAGE, filename=f"../{MARKUP}.html", media_type="text/html")
        drawing = Part(bytes=b"<svg onload='alert(5)'/>", media_type="image/svg+xml")
        await ctx.artifact([file, drawing, Part(url="javascript:alert(6)")], name=MARKUP)
        raise Failed(MARKUP)

    return agent
