"""An agent with handlers that crash or block, beside ordinary ones. Each step leaves a line."""

import asyncio
import os
import time
from pathlib import Path

from moot import Agent, Context

agent = Agent("unruly", "Misbehaves on request.")


def mark(line):
    with Path(os.environ["MARKS"]).open("a") as marks:
        marks.write(f"{line}\n")


async def gate():
    while not Path(os.environ["MARKS"]).with_suffix(".open").exists():
        await asyncio.sleep(0.1)


@agent.skill
async def ordinary(ctx: Context):
    await ctx.step("wait", gate)


@agent.skill
async def crash(ctx: Context):
    await asyncio.sleep(float(ctx.text))
    os._exit(1)


@agent.skill
async def steady(ctx: Context):
    """Make one step's progress in each process, until the gate opens."""
    for number in range(10):
        if await ctx.step(f"step {number}", os.getpid) == os.getpid():
            mark(f"{os.getpid()}")
            await gate()


@agent.skill
async def block(ctx: Context):
    async def blocking():
        mark(ctx.task_id)
        time.sleep(float(ctx.text))  # The log should name this line.

    await ctx.step("block", blocking)
