"""The agent under chaos. Each run of a step leaves a line in a file, with a number that no other
run has, so the result shows which run was the recorded one.
"""

import asyncio
import os
import time
from pathlib import Path

from moot import Agent, Context
from moot.protocol.types import new_id
from tests.chaos.faults import CRASHED

agent = Agent("worker", "Does recorded steps, and streams what they gave.")

if os.environ.get("CHAOS_NO_FENCING"):
    # Shows that the checks can fail: every owner may write, and none learns of its loss.
    from moot.runtime.journal import Journal
    from moot.store.backends import postgres

    unfenced = {
        name: text.replace("AND fence = :fence", "") if name.endswith("_task") else text
        for name, text in postgres.read_statements(postgres._MACROS).items()
    }
    postgres.read_statements = lambda macros: unfenced
    Journal.abandon = lambda self: None


def note(*words):
    with Path(os.environ["CHAOS_MARKS"]).open("a") as marks:
        marks.write(" ".join(map(str, (time.monotonic(), *words))) + "\n")


@agent.skill
async def work(ctx: Context, job: int, asks: bool):
    async def effect(step):
        run = new_id()
        note("began", job, step, run)
        await asyncio.sleep(0.05)
        return run

    async def recorded(step):
        run = await ctx.step("effect", effect, step)
        note("recorded", job, step, run)
        return run

    runs = await asyncio.gather(recorded(0), recorded(1))
    if asks:
        await ctx.write(f"{(await ctx.ask('Go on?')).text};")
    for number in range(20):
        await ctx.write(f"{job}.{number},")
        await asyncio.sleep(0.03)
    return {"runs": [*runs, await recorded(2)]}


@agent.skill
async def crash(ctx: Context):
    await asyncio.sleep(0.2)
    os._exit(CRASHED)


@agent.skill
async def block(ctx: Context):
    async def blocking():
        time.sleep(float(os.environ["CHAOS_BLOCK"]))

    await ctx.step("block", blocking)
