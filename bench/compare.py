"""Moot beside a2a-sdk: server CPU for each request or chunk, interleaved in one run.

Moot runs on its default settings. `python -m bench.compare send grpc` runs only those cases.
"""

import argparse
import platform
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil
import uvloop

from bench.load import ECHO, Caller, Target, interleaved, peer
from tests.support.postgres import NoPostgres, local_server, new_database
from tests.support.services import Services


class Bench:
    """Starts the servers of one case, each on a store of its own."""

    def __init__(self, stack):
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moot-bench-")))
        self.services = stack.enter_context(Services(self.folder, quiet=True))

    async def moot(self, *others, **settings):
        return Target.of(await self.services.agent(ECHO, **settings), *others)

    def peer(self, *arguments, also=()):
        return self.stack.enter_context(peer(*arguments, also=also))

    def sdks(self, where="memory"):
        def store(kind):
            return [] if where == "memory" else [f"sqlite:///{self.folder}/{kind}.db"]

        return {
            f"a2a-sdk, {where}": self.peer("default", *store("default")),
            f"a2a-sdk legacy, {where}": self.peer("legacy", *store("legacy")),
        }


def doing(work, targets, **options):
    return {name: (target, work, options) for name, target in targets.items()}


async def send(bench):
    """SendMessage over JSON-RPC"""
    targets = {"Moot": await bench.moot(), **bench.sdks(), **bench.sdks("SQLite")}
    return doing(Caller.send, {**targets, "bare Starlette route": bench.peer("floor")})


async def alone(bench):
    """SendMessage over JSON-RPC, on one connection, so that no commit is shared"""
    targets = {"Moot": await bench.moot(), **bench.sdks(), **bench.sdks("SQLite")}
    return doing(Caller.send, targets, connections=1)


async def grpc(bench):
    """SendMessage over gRPC"""
    targets = {"Moot": await bench.moot(), **bench.sdks()}
    return doing(Caller.send_grpc, {**targets, "bare gRPC method": bench.peer("floor")})


async def burst(bench):
    """2,000 chunks in a burst, on one connection; for each chunk"""
    moot = await bench.moot()
    sides = doing(
        partial(Caller.stream, count=2000, pause=0), {"Moot": moot, **bench.sdks()}, connections=1
    )
    for count in (200, 20_000):
        work = partial(Caller.stream, count=count, pause=0)
        sides |= doing(work, {f"Moot, {count:,} chunks": moot}, connections=1)
    return sides


async def paced(bench):
    """50 chunks, 20 ms apart; for each chunk"""
    targets = {"Moot": await bench.moot(), **bench.sdks(), **bench.sdks("SQLite")}
    return doing(partial(Caller.stream, count=50, pause=0.02), targets)


async def gateway(bench):
    """SendMessage through the gateway with tokens, both processes counted; the SDK alone"""
    front = await bench.services.gateway("--auth")
    agent = await bench.services.agent(ECHO, join=front)
    headers = {"authorization": f"Bearer {bench.services.token('bench')}"}
    both = Target(
        f"{front.url}/agents/echo", front.grpc, [front.process.pid, agent.process.pid], headers
    )
    return doing(Caller.send, {"Moot": both, **bench.sdks()})


async def postgres(bench):
    """SendMessage on PostgreSQL, the database's CPU included"""
    server = bench.stack.enter_context(local_server(durable=True))
    urls = [(await new_database(server.url))[1] for _ in range(3)]
    targets = {
        "Moot": await bench.moot(server.pid, store=urls[0]),
        "a2a-sdk, PostgreSQL": bench.peer("default", urls[1], also=[server.pid]),
        "a2a-sdk legacy, PostgreSQL": bench.peer("legacy", urls[2], also=[server.pid]),
    }
    return doing(Caller.send, targets)


CASES = {case.__name__: case for case in (send, alone, grpc, burst, paced, gateway, postgres)}


async def run(case, rounds, seconds):
    print(f"\n{case.__doc__}\n")
    async with AsyncExitStack() as stack:
        try:
            sides = await case(Bench(stack))
        except NoPostgres as reason:
            print(f"Not run: {reason}")
            return
        results = await interleaved(sides, rounds, seconds=seconds)
        print("| Server | CPU µs | × Moot | Per second | p50 ms | p99 ms | Memory MB |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for name, got in results.items():
            ratio, memory = got.cpu / results["Moot"].cpu, sides[name][0].memory() / 1e6
            cells = f"{got.rate:,.0f} | {got.p50:,.0f} | {got.p99:,.0f} | {memory:.0f}"
            print(f"| {name} | {got.cpu:,.0f} | {ratio:.1f} | {cells} |", flush=True)


def read_options(description, cases):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="|".join(cases), type=cases.__getitem__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    return parser.parse_args()


def main():
    options = read_options(__doc__, CASES)
    print(f"Python {platform.python_version()}, {platform.machine()}, {psutil.cpu_count()} cores")
    for case in options.cases or CASES.values():
        uvloop.run(run(case, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
