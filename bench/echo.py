"""Moot's side of the comparison: echoes a text, or streams `chunks COUNT PAUSE`."""

import asyncio

from moot import Agent, Context

agent = Agent("echo", "Echoes a text.")


@agent.skill
async def echo(ctx: Context):
    verb, *numbers = ctx.text.split()
    if verb != "chunks":
        return ctx.text
    pause = float(numbers[1])
    for number in range(int(numbers[0])):
        await ctx.write(f"{number} ")
        if pause:
            await asyncio.sleep(pause)
    return None
