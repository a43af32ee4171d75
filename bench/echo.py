"""Moot's side: echoes a text, streams `chunks COUNT PAUSE`, or works `spin SECONDS`."""

import asyncio
import time

from moot import Agent, Context

agent = Agent("echo", "Echoes a text.")


@agent.skill
async def echo(ctx: Context):
    verb, *numbers = ctx.text.split()
    if verb == "spin":
        until = time.thread_time() + float(numbers[0])
        while time.thread_time() < until:
            pass
    if verb != "chunks":
        return ctx.text
    pause = float(numbers[1])
    for number in range(int(numbers[0])):
        await ctx.write(f"{number} ")
        if pause:
            await asyncio.sleep(pause)
    return None
