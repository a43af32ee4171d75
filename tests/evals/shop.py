"""Agents to evaluate, and one that judges."""

import asyncio
import os
from itertools import count

from moot import Agent, Context, Failed

agent = Agent("shop", "Takes orders for coffee, and gives prices.")
till = Agent("till", "Adds up bills.")
judge = Agent("judge", "Grades answers by a rubric.")
_tosses = count()


@agent.skill(examples=["echo these words back to me"])
async def echo(ctx: Context):
    """Echo words back."""
    print("echoing")
    return os.environ.get("SHOP_BROKEN") or ctx.text


@agent.skill(examples=["order a coffee"])
async def order(ctx: Context):
    """Take an order for coffee."""
    await ctx.spend(tokens=10, cost=0.01)
    size = (await ctx.ask("Which size?")).text
    return {"size": size, "paid": True, "bill": [(await ctx.call(size, agent="till")).data]}


@agent.skill
async def other(ctx: Context):
    """Misbehave."""
    match ctx.text:
        case "toss":
            return "heads" if next(_tosses) % 2 else "tails"
        case "hang":
            await asyncio.sleep(60)
        case "sleep":
            await ctx.sleep(3600)
        case "recall":
            return ctx.history[0].text
        case "read":
            return " ".join(part.filename for part in ctx.message.parts[1:])
    raise Failed("closed")


@till.skill
async def bill(ctx: Context):
    """Add up a bill."""
    await ctx.spend(tokens=5, cost=0.002)
    return {"total": 3}


@judge.skill
async def grade(ctx: Context):
    """Grade by a rubric."""
    rubric, answer = ctx.data["rubric"], ctx.data["answer"]
    assert answer not in ctx.text
    await ctx.spend(tokens=7, cost=0.5)
    if rubric == "crash":
        raise Failed("no model")
    if rubric.startswith("say "):
        return rubric[4:].replace("ANSWER", answer)
    return {"pass": rubric in answer, "reason": "I looked."}
