"""Measures what sleeping tasks cost an agent, and how late a timer fires. It needs Linux."""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

import psutil

from moot import Agent, Context
from moot.protocol.types import new_id
from tests.support.services import Services
from tests.support.subject import task_when

agent = Agent("sleeper", "Sleeps.")


@agent.skill
async def sleep(ctx: Context, until: float) -> str:
    """Sleep until a Unix time, and answer how many milliseconds late the handler went on."""
    await ctx.sleep(datetime.fromtimestamp(until, UTC))
    return str((time.time() - until) * 1000)


@agent.skill(key=lambda ctx: ctx.data["until"])
async def keyed(ctx: Context, until: float) -> str:
    """Do the same, and keep a key meanwhile."""
    return await sleep(ctx, until)


def copy_task(path, task_id, copies):
    """Copy all of a task's rows. Each copy has its own ids and key, and wakes a second later."""
    with closing(sqlite3.connect(path, timeout=30)) as store, store:
        store.row_factory = sqlite3.Row
        ids = [new_id() for _ in range(copies)]
        for table in ("moot_tasks", "moot_events", "moot_records"):
            column = "id" if table == "moot_tasks" else "task_id"
            rows = store.execute(f"SELECT * FROM {table} WHERE {column} = ?", [task_id]).fetchall()
            for row in map(dict, rows):
                names = ", ".join(f":{name}" for name in row)
                made = (_copy(row, task_id, each, number) for number, each in enumerate(ids))
                store.executemany(f"INSERT INTO {table} VALUES ({names})", made)


def _copy(row, old_id, task_id, number):
    if "task_id" in row:
        body = row["body"].replace(old_id.encode(), task_id.encode())
        return {**row, "task_id": task_id, "body": body}
    own = {name: task_id for name in ("id", "context_id", "message_key", "turn_key") if row[name]}
    return {**row, **own, "wake_at": row["wake_at"] + number * 1_000_000}


def cpu_seconds(service):
    return sum(psutil.Process(service.process.pid).cpu_times()[:2])


async def idle_cost(service, seconds):
    """Return the resident megabytes, and the percentage of a core that is used while idle."""
    before = cpu_seconds(service)
    await asyncio.sleep(seconds)
    share = (cpu_seconds(service) - before) / seconds * 100
    return psutil.Process(service.process.pid).memory_info().rss / 1e6, share


async def lateness(service, timers):
    """Each sleep is long enough to be suspended, and they end 0.2 s apart."""
    async with service.client() as client:
        ends = [time.time() + 2 + 0.2 * number for number in range(timers)]
        replies = await asyncio.gather(*(client.send({"until": e}, skill="sleep") for e in ends))
    late = [float(reply.text) for reply in replies]
    return f"timers {statistics.median(late):.0f} ms late (median), {max(late):.0f} ms at worst"


async def filled(services, skill, tasks):
    """Return a stopped agent whose store holds so many sleeping tasks."""
    path = services.folder / "store.db"
    service = await services.agent("bench.sleepers:agent", store=f"sqlite:///{path}")
    async with service.client() as client:
        reply = await client.send({"until": time.time() + 30 * 86400}, skill=skill, wait=False)
        await task_when(client, reply.task_id, lambda task: "until" in str(task.metadata))
    await service.stop()
    await asyncio.to_thread(copy_task, path, reply.task_id, tasks - 1)
    return service


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=65, help="how long to watch idle agents")
    arguments = parser.parse_args()
    cases = [("sleep", 1), ("sleep", arguments.tasks), ("keyed", arguments.tasks)]
    with ExitStack() as stack:
        agents = []
        for case in cases:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            agents.append(await filled(stack.enter_context(Services(folder, True)), *case))
        for each in agents:
            await each.start()
        costs = await asyncio.gather(*(idle_cost(each, arguments.seconds) for each in agents))
        for (skill, tasks), each, (size, share) in zip(cases, agents, costs, strict=True):
            late = await lateness(each, 20)
            print(
                f"{tasks:,} of {skill}: {size:.1f} MB, {share:.2f}% of a core, {late}", flush=True
            )


if __name__ == "__main__":
    asyncio.run(main())
