"""The agent whose unfinished tasks are in unfinished.json. It must stay as it is.

ERA was "then" when the sample was made, so a result shows whether work was replayed or done again.
"""

import asyncio
import os
from importlib import import_module

from moot import Agent, Context

agent = Agent("historian", "Leaves tasks waiting and running, with every shape of record.")

# Where the first release kept the exceptions of its own that a record can name.
RAISED = [
    "moot.runtime.tool_calls:OutcomeUnknown",
    "moot.runtime.child:Absent",
    "moot.client.patience:Cut",
    "moot_agents.model.trouble:Trouble",
    "moot_agents.model.schemas:Misfit",
    "moot.tools.types:CutOff",
]


def era(*arguments):
    return " ".join([os.environ["ERA"], *map(str, arguments)])


async def slow(seconds, *arguments):
    await asyncio.sleep(seconds if era() == "then" else 0)
    return era(*arguments)


def throw(name):
    module, _, kind = name.partition(":")
    raise getattr(import_module(module), kind)(era())


@agent.skill
async def exceptions(ctx: Context):
    from moot_agents import ModelAgent  # noqa: F401  (It loads the model's exceptions.)

    caught = []
    for name in RAISED:
        try:
            await ctx.step("throw", throw, name)
        except Exception as error:
            caught.append([type(error).__module__, type(error).__name__, str(error)])
    await ctx.ask("Go on?")
    return caught


async def shapes(ctx):
    async def branch(name):
        first = await ctx.step("look", slow, 0, name)
        return [first, await ctx.step("price", era, name)]

    async def outer():
        return [await ctx.step("inner", era, 1), await ctx.step("inner", era, 1)]

    results = [await asyncio.gather(branch("a"), branch("b")), await ctx.step("outer", outer)]
    results.append([await ctx.step("same", era) for _ in range(2)])
    results.append(await asyncio.gather(*(ctx.step("each", lambda n=n: era(n)) for n in range(3))))
    try:
        async with asyncio.timeout(0.2):
            await ctx.step("late", slow, 60)
    except TimeoutError:
        results.append("timed out")
    return results


@agent.skill
async def parallel(ctx: Context):
    results = await shapes(ctx)
    return [*results, (await ctx.ask("Go on?")).text, await ctx.step("after", era)]


@agent.skill
async def twice(ctx: Context):
    async def approved():
        before = await ctx.step("before", era)
        return [before, (await ctx.ask("Second?")).text]

    await ctx.write("one;")
    first = (await ctx.ask("First?")).text
    await ctx.write("two;")
    second = await ctx.step("approved", approved)
    await ctx.write("three;")
    return [first, *second]


@agent.skill
async def running(ctx: Context):
    results = await shapes(ctx)
    cut = ctx.step("cut", slow, 60, "cut")
    whole = ctx.step("cut", slow, 0, "whole")
    await ctx.status("stuck")
    return [*results, await asyncio.gather(cut, whole)]
