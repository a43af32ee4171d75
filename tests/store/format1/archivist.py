"""The agent whose tasks are in this sample. It must stay as it is: a rerun has to find its records.

ERA was "then" when the sample was made, so a result shows whether work was replayed or done again.
"""

import asyncio
import os

from moot import Agent, Context, Part

agent = Agent("archivist", "Leaves one of everything in its store.")


def era(*arguments):
    return os.environ["ERA"]


def fail():
    raise KeyError(era())


@agent.skill
async def keep(ctx: Context):
    await ctx.notes.put("note", era(), version=0)
    note, _ = await ctx.notes.get("note")
    facts = {"era": era(), "note": note, "big": 2**70, "history": len(ctx.history)}
    return [Part(data=facts), Part(bytes=b"\x00\xff", filename="raw.bin")]


async def work(ctx):
    async def written():
        await ctx.write(f"wrote {era()};")
        return era()

    results = [await ctx.step("written", written), await ctx.step("era", era, 1, {"b": ["é"]})]
    try:
        await ctx.step("fail", fail)
    except KeyError as error:
        results.append(error.args[0])
    reply = await ctx.call("keep this", agent="archivist", skill="keep")
    return [*results, reply.data["era"], era()]


@agent.skill
async def wait(ctx: Context):
    results = await work(ctx)
    return [*results, (await ctx.ask("Go on?")).text]


@agent.skill
async def crash(ctx: Context):
    results = await work(ctx)
    if era() == "then":
        await ctx.status("stuck")
        await asyncio.Event().wait()
    return results
