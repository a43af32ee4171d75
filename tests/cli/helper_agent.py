"""An agent with a skill for each way that a task can go."""

import asyncio
import os
from pathlib import Path

from moot import Agent, Context, Failed, Part, Rejected

agent = Agent("renamed-by-its-entry", "Helps with \x1b[31m[bold]anything[/bold].")


@agent.skill(tags=["sound"], examples=["echo these words back to me"])
async def echo(ctx: Context):
    """Echo words back."""
    await ctx.status("echoing")
    await ctx.write(ctx.text)


@agent.skill()
async def inspect(ctx: Context):
    """Describe what arrived."""
    print("inspecting \x1b[2J")
    files = {part.filename: part.bytes.hex() for part in ctx.message.parts if part.bytes}
    return {"data": ctx.data, "files": files, "cwd": str(Path.cwd()), "mood": os.environ["MOOD"]}


@agent.skill()
async def order(ctx: Context):
    """Take an order."""
    await ctx.write("Welcome.\n")
    await ctx.write(f"One {(await ctx.ask('Which size?')).text} after {len(ctx.history)} messages.")


@agent.skill()
async def refuse(ctx: Context):
    """End badly."""
    raise (Rejected if ctx.text == "reject" else Failed)("not today")


@agent.skill()
async def export(ctx: Context):
    """Give a file."""
    return Part(bytes=b"\x00\xff", filename="../.profile")


@agent.skill()
async def linger(ctx: Context):
    """Wait until a file exists."""
    await ctx.write("first half, ")
    while not Path(ctx.text).exists():
        await asyncio.sleep(0.02)
    await ctx.write("second half")
