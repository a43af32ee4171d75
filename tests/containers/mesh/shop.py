"""The mesh under test. Each run of a step makes a receipt that no other run has, and streams it.

So a caller who saw a receipt before a fault can tell whether that step ran again, and each receipt
says which version and which container made it.
"""

import asyncio
import socket
import uuid

from moot import Agent, Context

VERSION = "v1"
STEPS = 25

worker = Agent("worker", "Works, sleeps or waits for approval, and gives receipts.")
echo = Agent("echo", "Repeats a text.")


async def receipt(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return f"{VERSION}/{socket.gethostname()}/{uuid.uuid4().hex}"


@worker.skill
async def job(ctx: Context) -> None:
    async def step(seconds: float = 0) -> None:
        await ctx.write(await ctx.step("receipt", receipt, seconds) + " ")

    await step()
    if ctx.text == "asks":
        await ctx.ask("Go on?")
    elif ctx.text == "sleeps":
        await ctx.sleep(STEPS)
    elif ctx.text == "works":
        for _ in range(STEPS):
            await step(1)
    await step()
    await ctx.write((await ctx.call(ctx.text, agent="echo")).text)


@echo.skill
async def repeat(ctx: Context) -> str:
    return ctx.text
