import asyncio
import sys
from pathlib import Path

import psutil

from moot import Agent, Context, Failed
from tests.support.waiting import eventually

PROGRAM = [sys.executable, "-S", str(Path(__file__).with_name("program.py"))]

# Prints its own id and that of a child which ignores SIGTERM, then hangs.
FAMILY = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if child := os.fork():
    sys.stdout.write(f"{os.getpid()} {child}")
time.sleep(170)
"""


async def first_output(client, code, **options):
    """Start a task, and give its id and its first chunk."""
    task_id = (await client.send(code, wait=False, **options)).task_id

    async def written():
        return (await client.get(task_id)).artifacts

    return task_id, (await eventually(written))[0].text


async def all_end(pids):
    def gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(lambda: all(map(gone, pids.split())), 30, "the processes to end")


async def ended(client, task_id):
    async def check():
        task = await client.get(task_id)
        return task.status.state.label not in ("submitted", "working") and task

    return await eventually(check)


def expert(calls):
    """An agent that costs 5 tokens. It notes each task in `calls`, and can ask or hang."""
    agent = Agent("expert", "Knows about volcanoes.")

    @agent.skill
    async def volcanoes(ctx: Context) -> str:
        await ctx.step("note", lambda: calls.append(ctx.text))
        await ctx.spend(tokens=5)
        if ctx.text == "hang":
            try:
                await asyncio.Event().wait()
            finally:
                calls.append("canceled")
        if ctx.text == "fail":
            raise Failed("no idea")
        return (await ctx.ask("Which volcano?")).text if ctx.text == "ask" else "Etna"

    return agent


def job(text):
    """A model's call to the expert."""
    return "call_agent", {"agent": "expert", "message": text}
