"""Costs that must stay flat as tasks, streams, connections and agents grow.

`python -m bench.scale tasks idle` runs only those cases.
"""

import argparse
import asyncio
import random
import resource
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import uvloop

from bench.compare import Bench
from bench.load import ECHO, Caller, Target, calling, envelope, interleaved, measure, request
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import Registration, RegistryClient
from moot.protocol.cards.model import JSONRPC, Capabilities, Card, Interface, Skill
from moot.protocol.codec import loads
from moot.protocol.types import new_id
from moot.settings import GATEWAY, Settings
from moot.trust.keyring import identity
from moot.trust.signing import publish
from moot.trust.tokens import Signer
from tests.support.postgres import local_server, new_database
from tests.support.waiting import eventually


async def _store_sizes(target):
    ids = []

    async def send(caller):
        ids.append((await caller.rpc("SendMessage", request("hello")))["task"]["id"])
        return 1

    async def get(caller):
        wanted = random.choice(ids)
        assert (await caller.rpc("GetTask", {"id": wanted}))["id"] == wanted
        return 1

    async def page(caller):
        listed = await caller.rpc("ListTasks", {})
        assert (len(listed["tasks"]), listed["totalSize"]) == (50, len(ids))
        return 1

    for size in (10_000, 100_000):
        await measure(target, send, seconds=900, most=size - len(ids))
        memory = target.memory() / 1e6
        got = await interleaved(
            {"get": (target, get), "page": (target, page)}, 3, seconds=2, connections=4
        )
        costs = f"GetTask {got['get'].cpu:,.0f} µs, a ListTasks page {got['page'].cpu:,.0f} µs"
        print(f"{size:,} tasks: {memory:.0f} MB, {costs}", flush=True)


async def tasks(bench):
    """Memory and reads as a SQLite store fills"""
    await _store_sizes(await bench.moot(rate=0))


async def tasks_postgres(bench):
    """The same on PostgreSQL, the database's CPU included"""
    server = bench.stack.enter_context(local_server(durable=True))
    await _store_sizes(
        await bench.moot(server.pid, store=(await new_database(server.url))[1], rate=0)
    )


async def streams(bench, count=5000, task_count=500):
    """Idle streams on one agent"""
    target = await bench.moot()
    await measure(target, Caller.send, seconds=1)
    before = target.memory()
    async with calling(target) as caller:
        quiet = {"configuration": {"returnImmediately": True}}
        messages = [request("chunks 1 900").message for _ in range(task_count)]
        ids = [
            (await caller.rpc("SendMessage", {"message": m, **quiet}))["task"]["id"]
            for m in messages
        ]
        responses = []
        for number in range(count):
            body = envelope("SubscribeToTask", {"id": ids[number % task_count]})
            responses.append(await caller.http.post(caller.url, data=body))
            assert b'"task"' in await responses[-1].content.readuntil(b"}\n")
        each = (target.memory() - before) / count / 1000
        sends = await measure(target, Caller.send)
        assert not any(response.content.at_eof() for response in responses)
    print(f"{count:,} streams on {task_count} running tasks: {each:.0f} KB each")
    print(f"meanwhile {sends.rate:,.0f} sends a second, p99 {sends.p99:.0f} ms")


async def _front(bench, **settings):
    front = await bench.services.gateway("--auth", **settings)
    await bench.services.agent(ECHO, join=front)
    headers = {"authorization": f"Bearer {bench.services.token('bench')}"}
    return front, Target(f"{front.url}/agents/echo", front.grpc, [front.process.pid], headers)


async def connections(bench):
    """The gateway's own CPU for each call, by connections"""
    _, target = await _front(bench)
    sides = {count: (target, Caller.send, {"connections": count}) for count in (32, 128, 512)}
    for count, got in (await interleaved(sides, 3)).items():
        print(f"{count} connections: {got.cpu:,.0f} µs")


async def agents(bench):
    """The gateway's own CPU for each call, by registered agents (whose leases are not renewed)"""
    names = [f"agent-{number}" for number in range(9999)]
    keys = {name: identity(bench.services.state, name) for name in names}
    front, target = await _front(bench, registration_lease=3600)

    async def register(http, name):
        signer, skill = Signer(name, keys[name]), Skill(name, name, f"Does job {name}.", [name])
        where = [Interface(f"{front.url}/unused", JSONRPC, "1.0")]
        card = Card(
            name, name, "1", where, Capabilities(True), ["text/plain"], ["text/plain"], [skill]
        )

        async def credentials():
            return {"authorization": signer.header(GATEWAY)}

        asked = Registration(front.url, new_id(), "tag", loads(publish(card, [signer.key])))
        assert (
            await RegistryClient(http, front.url, credentials).register(name, "1", asked)
        ).seconds

    async with open_http(Settings()) as http:
        for batch, total in ((names[:9], 10), (names[9:], 10_000)):
            for start in range(0, len(batch), 50):
                await asyncio.gather(*map(partial(register, http), batch[start : start + 50]))
            got = await interleaved({"": (target, Caller.send)}, 3, seconds=5)
            print(f"{total:,} agents: {got[''].cpu:,.0f} µs")


async def idle(bench, seconds=20):
    """An agent in a mesh with nothing to do"""
    front = await bench.services.gateway("--auth")
    target = Target.of(await bench.services.agent(ECHO, join=front))
    before = target.cpu()
    await asyncio.sleep(seconds)
    print(f"{(target.cpu() - before) / seconds:.2%} of a core")


async def start(bench):
    """Start-up, as the median of 9"""

    def timed(*arguments):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    sdk = "import a2a.server.request_handlers, a2a.server.routes"
    runs = [(timed("-m", "moot_cli", "--help"), timed("-c", sdk)) for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(f"moot --help {ours:.2f} s; importing the SDK's server {theirs:.2f} s")


async def workers(bench):
    """Throughput of a handler that needs 2 ms of CPU, by worker processes"""
    sides = {}
    for count in (1, 2):
        agent = await bench.services.agent(
            ECHO, "--workers", count, state=bench.folder / str(count)
        )
        await eventually(lambda agent=agent, count=count: agent.log.count("is listening") == count)
        sides[count] = (Target.of(agent), partial(Caller.send, text="spin 0.002"))
    for count, got in (await interleaved(sides, 3)).items():
        print(f"{count} worker(s): {got.rate:,.0f} a second")


CASES = {
    case.__name__: case
    for case in (tasks, tasks_postgres, streams, connections, agents, idle, start, workers)
}


async def run(case):
    print(f"\n{case.__doc__}", flush=True)
    async with AsyncExitStack() as stack:
        await case(Bench(stack))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(CASES), type=CASES.__getitem__)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    for case in parser.parse_args().cases or CASES.values():
        uvloop.run(run(case))


if __name__ == "__main__":
    main()
