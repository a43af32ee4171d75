"""The agent that the behaviour and recovery tests call.

Each piece of work leaves a line in a file, so that a test can count what really ran. A skill that
must be caught midway waits for a file to appear.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from moot import Agent, CallFailed, Context, Failed, Part, Rejected

agent = Agent(
    os.environ.get("AGENT_NAME", "subject"),
    "Does whatever a test needs.",
    version=os.environ.get("AGENT_VERSION", "1.0.0"),
)


def mark(ctx, what):
    with Path(f"{ctx.text}.marks").open("a") as marks:
        marks.write(f"{what}\n")
    return what


async def gate(ctx, name="open"):
    while not Path(f"{ctx.text}.{name}").exists():
        await asyncio.sleep(0.02)


@agent.skill(tags=["text"], examples=["say this back to me"])
async def echo(ctx: Context):
    """Say the message back."""
    return ctx.message.parts


@agent.skill
async def chunks(ctx: Context, count: int, size: int = 0):
    """Stream numbered chunks."""
    for number in range(count):
        await ctx.write(f"{number:0{size}},")


@agent.skill
async def halves(ctx: Context):
    """Stream 40 chunks, waiting in the middle."""
    mark(ctx, "began")
    try:
        for number in range(40):
            if number == 20:
                await gate(ctx)
            await ctx.write(f"{number},")
    except asyncio.CancelledError:
        mark(ctx, "stopped")
        raise


@agent.skill
async def outputs(ctx: Context):
    """Give one output of each kind."""
    await ctx.status("halfway")
    await ctx.write("streamed")
    await ctx.artifact(Part(bytes=b"\x00\xff", filename="raw.bin"), name="file")
    await ctx.status("all done", final=True)
    return {"n": 3}


@agent.skill
async def interview(ctx: Context):
    """Ask for a name, and then for a sign-in."""
    await ctx.write("hello")
    name = await ctx.ask("Your name?")
    code = await ctx.ask("Sign in", auth=True)
    return f"{name.text}/{code.text}"


@agent.skill
async def end_badly(ctx: Context):
    """Fail, reject or raise."""
    raise {"fail": Failed, "reject": Rejected, "raise": ValueError}[ctx.text]("secret or reason")


@agent.skill
async def exits(ctx: Context):
    """Call sys.exit in a branch, as argparse would."""
    await asyncio.gather(ctx.step("parse", sys.exit, 2))


@agent.skill
async def recall(ctx: Context):
    """Say what came before."""
    return {"history": [message.text for message in ctx.history], "caller": ctx.caller.subject}


@agent.skill
async def steps(ctx: Context):
    """Do two steps at once, wait, and do a third."""
    mark(ctx, "began")

    async def slow(what):
        await ctx.write(f"{what} wrote,")
        return mark(ctx, what)

    done = await asyncio.gather(ctx.step("work", slow, "a"), ctx.step("work", mark, ctx, "b"))
    await ctx.write("waiting,")
    await gate(ctx)
    done.append(await ctx.step("work", mark, ctx, "c"))
    await ctx.write("".join(done))


@agent.skill(resume=False)
async def fragile(ctx: Context):
    """Do something that must not be done twice."""
    mark(ctx, "began")
    await gate(ctx)


@agent.skill
async def poison(ctx: Context):
    """Take the process down."""
    mark(ctx, "began")
    os._exit(1)


@agent.skill
async def stubborn(ctx: Context):
    """Go on writing, whatever is raised."""
    mark(ctx, f"began {os.getpid()}")
    while not Path(f"{ctx.text}.open").exists():
        try:
            await ctx.write(f"{os.getpid()},")
            await asyncio.sleep(0.02)
        except BaseException:
            mark(ctx, f"swallowed {os.getpid()}")
    await ctx.step("finish", mark, ctx, f"finished {os.getpid()}")


@agent.skill
async def freezing(ctx: Context):
    """Start two steps at once. The first to run stops the process, unless the gate is open."""

    async def work(name):
        mark(ctx, f"{name} {os.getpid()}")
        if not Path(f"{ctx.text}.open").exists():
            Path(f"{ctx.text}.open").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    await asyncio.gather(*(ctx.step("work", work, name) for name in "ab"))


@agent.skill
async def delegate(ctx: Context, to: list[str], skill: str):
    """Pass the text down a chain of agents, of which the last uses `skill`."""
    first, *rest = to
    content = [Part(text=ctx.text), *([Part(data={"to": rest, "skill": skill})] if rest else [])]
    try:
        reply = await ctx.call(content, agent=first, skill="delegate" if rest else skill)
    except CallFailed:
        mark(ctx, "call failed")
        raise
    return reply
