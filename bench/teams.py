"""Measures what teams cost, on real processes with tokens required.

    python -m bench.teams [--runs N] [--posts N]

Exits with 1 unless a lead with five workers of 1 s each takes under 1.5 times one worker's time.
"""

import argparse
import asyncio
import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

from moot import TaskState
from tests.support.services import Services

WORKERS = [f"worker-{number}" for number in range(1, 6)]
WORKER = """
import asyncio
from moot import Agent, Context

agent = Agent("worker")

@agent.skill
async def work(ctx: Context) -> str:
    await asyncio.sleep(1)
    return ctx.task_id
"""
TEAMS = f"""
agents.lead = {{ team = "lead", members = {WORKERS} }}
agents.room = {{ team = "room"
people = ["bench"], members = ["worker-1"], gate = "mention" }}
"""


async def timed(client, times):
    """Seconds for each of so many requests, one after another."""
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        reply = await client.send("go")
        seconds.append(time.perf_counter() - began)
        assert reply.state is TaskState.COMPLETED and "Missing" not in reply.text, reply.text
    return seconds


async def measure(services, runs, posts):
    (services.folder / "worker.py").write_text(WORKER)
    entries = "".join(f'agents.{name}.run = "worker.py"\n' for name in WORKERS)
    (services.folder / "moot.toml").write_text(entries + TEAMS)
    gateway = await services.gateway("--auth")
    for name in (*WORKERS, "lead", "room"):
        await services.agent(f"moot.toml:{name}", join=gateway)
    token, results = services.token("bench"), []
    for name, times in (WORKERS[0], runs), ("lead", runs), ("room", posts):
        async with gateway.client(name, token=token) as client:
            results.append(await timed(client, times))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--posts", type=int, default=1000)
    asked = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),  # The services print their logs as they end.
        Services(Path(folder)) as services,
    ):
        one, five, posts = asyncio.run(measure(services, asked.runs, asked.posts))
    median = statistics.median
    ratio = median(five) / median(one)
    print(f"one worker: median {median(one):.3f} s")
    print(f"lead with five: median {median(five):.3f} s, slowest {max(five):.3f} s")
    print(f"ratio of the medians: {ratio:.2f}")
    first, last = median(posts[:100]) * 1000, median(posts[-100:]) * 1000
    print(
        f"a post, of {len(posts)}: median {first:.1f} ms in the first 100, {last:.1f} in the last"
    )
    return int(ratio >= 1.5)


if __name__ == "__main__":
    sys.exit(main())
