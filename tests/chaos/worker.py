"""The agent under chaos. Each run of a step leaves a line in a file, with a number that no other
run has, so the result shows which run was the recorded one.
"""

import asyncio
import os
import time
from pathlib import Path

import httpx

from moot import Agent, Context, Rejected
from moot.protocol.types import new_id
from tests.chaos.faults import CRASHED

CHUNKS, UNDO, CHILD = 4, 3, 10**9  # as in jobs.py, which the earliest release cannot import

agent = Agent(
    os.environ.get("CHAOS_NAME", "worker"),
    "Does recorded steps, and streams what they gave.",
    version=os.environ.get("CHAOS_VERSION", "1"),
)

if os.environ.get("CHAOS_NO_FENCING"):
    # Shows that the checks can fail: every owner may write, and none learns of its loss.
    from moot.runtime.journal import Journal
    from moot.store.backends import postgres

    owners = "advance_task", "extend_task", "put_own_record"
    unfenced = {
        name: text.replace("AND fence = :fence", "") if name in owners else text
        for name, text in postgres.read_statements(postgres._MACROS).items()
    }
    postgres.read_statements = lambda macros: unfenced
    Journal.abandon = lambda self: None


def note(*words):
    with Path(os.environ["CHAOS_MARKS"]).open("a") as marks:
        marks.write(" ".join(map(str, words)) + "\n")


@agent.skill
async def work(ctx: Context, job: int, kind: str):
    async def effect(step):
        began, run = time.monotonic(), new_id()  # A freeze may come before the line is written.
        note(began, "began", job, step, run)
        await asyncio.sleep(0.05)
        return run

    async def recorded(step):
        run = await ctx.step("effect", effect, step)
        note(time.monotonic(), "recorded", job, step, run)
        return run

    runs = await asyncio.gather(recorded(0), recorded(1))
    if told := await wait(ctx, job, kind):
        await ctx.write(told)
    if kind == "undo":
        await ctx.undo("effect", effect, UNDO)
    if kind == "file":
        pieces = (
            piece.replace(b",", b";") async for piece in ctx.files.stream(ctx.message.files[0])
        )
        await ctx.artifact(await ctx.files.write(pieces, "changed.txt"))
    for number in range(CHUNKS):
        await ctx.write(f"{job}.{number},")
        await asyncio.sleep(0.03)
    runs.append(await recorded(2))
    if kind == "undo":
        raise Rejected("It is to be undone")
    if kind == "call":
        child = await ctx.call({"job": job + CHILD, "kind": "sleep"}, agent="laptop", skill="work")
        runs += child.data["runs"]
    return {"runs": runs}


async def wait(ctx, job, kind):
    """Return what the task was told after its wait."""
    if kind == "ask":
        return f"{(await ctx.ask('Go on?')).text};"
    if kind == "approval":
        return f"{(await ctx.ask(str(job), to='manager')).text};"
    if kind == "callback":
        callback = await ctx.callback()
        await ctx.step("order", order, job, callback.url)
        return f"{(await callback.wait()).data['receipt']};"
    if kind == "sleep":
        await ctx.sleep(1)
    return ""


def order(job, url):
    httpx.post(os.environ["CHAOS_BANK"], json={"job": job, "url": url}, verify=False, timeout=60)


@agent.skill
async def crash(ctx: Context):
    await asyncio.sleep(0.2)
    os._exit(CRASHED)


@agent.skill
async def block(ctx: Context):
    async def blocking():
        time.sleep(float(os.environ["CHAOS_BLOCK"]))

    await ctx.step("block", blocking)
