"""What a search costs in a running gateway, with few agents and with many.

    python bench/registry.py [--model none] [SIZE ...]

Each size gets a gateway process whose store holds that many made-up agents, with one skill each.
The figures are the median time of a request, and the gateway's CPU time for each.
"""

import argparse
import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing
from itertools import product
from pathlib import Path

import httpx
import psutil

from moot.protocol.cards.model import Capabilities, Card, Skill
from moot.settings import GATEWAY, Settings
from moot.store.connect import connect
from moot_cli.state import listening
from moot_gateway.registry.registry import Registry

VERBS = "find book cancel translate summarise compare track audit forecast price"
VERBS += " schedule archive review convert approve export label repair insure rank"
THINGS = "invoices flights recipes contracts photos parcels tickets salaries podcasts orchards"
THINGS += " vaccines bicycles mortgages lectures pipelines reservoirs costumes patents ferries"
THINGS += " telescopes passports kennels quarries sonnets turbines"
PLACES = "Oslo Lima Cairo Perth Quito Hanoi Dakar Riga Tunis Osaka Leeds Porto Accra Minsk Pune"
PLACES += " Turin Davao Nantes Tampa Izmir"
JOBS = list(product(VERBS.split(), THINGS.split(), PLACES.split()))
REQUESTS = 300


def made_up(number, verb, thing, place):
    about = f"{verb.title()} {thing} in {place}."
    skill = Skill(verb, verb.title(), about, [f"team-{number // 10}"])
    return Card(f"agent-{number}", about, "1", [], Capabilities(), [], [], [skill])


async def fill(state, jobs):
    settings = Settings(state=state)
    async with aclosing(await connect(settings.store_url(GATEWAY))) as database:
        registry = Registry(database, settings)
        where = {"url": "http://agent.invalid", "store": "s", "verified": True, "tag": ""}
        cards = [made_up(number, *job) for number, job in enumerate(jobs)]
        await asyncio.gather(*(registry.join(card.name, "i", card, **where) for card in cards))


def measure(http, process, texts, **filters):
    times, before = [], sum(process.cpu_times()[:2])
    for text in texts:
        began = time.perf_counter()
        found = http.post("/registry/find", json={"text": text, **filters}).raise_for_status()
        times.append(time.perf_counter() - began)
    cpu = (sum(process.cpu_times()[:2]) - before) / len(texts)
    return f"{statistics.median(times) * 1000:.1f} ms ({cpu * 1000:.1f} CPU)", found.json()[
        "method"
    ]


def run(state, size, model):
    jobs = random.Random(0).sample(JOBS, size)
    asyncio.run(fill(state, jobs))
    chosen = random.Random(1).choices(jobs, k=REQUESTS)
    texts = [f"can you {verb} my {thing} in {place}?" for verb, thing, place in chosen]
    command = [sys.executable, "-m", "moot_cli", "gateway", "--port", "0", "--state", state]
    env = {"MOOT_SEARCH_MODEL": model, "MOOT_REGISTRATION_LEASE": "3600", "MOOT_LOG_LEVEL": "info"}
    began = time.monotonic()
    with subprocess.Popen(
        command, env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as gateway:
        try:
            ready = next(line for line in gateway.stderr if "search ranks by" in line)
            while GATEWAY not in listening(Path(state)):
                time.sleep(0.05)
            print(f"{size} agents, after {time.monotonic() - began:.0f} s: {ready.strip()}")
            process = psutil.Process(gateway.pid)
            with httpx.Client(base_url=listening(Path(state))[GATEWAY].url) as http:
                measure(http, process, texts[:20])
                print("  search", *measure(http, process, texts))
                print("  by tag", *measure(http, process, texts, tag="team-3"))
            print(f"  memory {process.memory_info().rss >> 20} MiB")
        finally:
            gateway.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 10_000])
    parser.add_argument("--model", default=Settings().search_model)
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            run(folder, size, options.model)
