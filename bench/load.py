"""Closed-loop load on a server of our own, with every reply checked, and what it cost."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import grpc
import psutil

from moot.protocol import operations as op
from moot.protocol import types as t
from moot.protocol.codec import dumps, loads
from moot.protocol.wire.dialects import dialect
from moot.protocol.wire.protobuf import method_path
from tests.support.services import ROOT

ECHO = Path(__file__).with_name("echo.py")
TEXT = "hello, this is a message of an ordinary size"
DONE = "TASK_STATE_COMPLETED"


@dataclass
class Target:
    url: str
    grpc: str
    pids: list  # all whose CPU counts, with their children
    headers: dict = field(default_factory=dict)

    @classmethod
    def of(cls, service, *others):
        return cls(service.url, service.grpc, [service.process.pid, *others])

    def _processes(self):
        parents = [psutil.Process(pid) for pid in self.pids]
        return [each for parent in parents for each in (parent, *parent.children())]

    def cpu(self):
        total = 0.0
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def memory(self):
        return psutil.Process(self.pids[0]).memory_info().rss


@contextmanager
def peer(*arguments, also=()):
    command = [sys.executable, "-m", "bench.peers", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            yield Target(**json.loads(process.stdout.readline()), pids=[process.pid, *also])
        finally:
            process.kill()


def envelope(method, params):
    return dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def request(text):
    return t.SendRequest(t.Message(t.new_id(), t.Role.USER, [t.Part(text=text)]))


class Caller:
    """Each method is one piece of load, and gives how many units of work it was."""

    def __init__(self, target, http, channel):
        self.url, self.http = f"{target.url}/rpc", http
        self._send = channel.unary_unary(method_path("1.0", "SendMessage"))

    async def rpc(self, method, params):
        async with self.http.post(self.url, data=envelope(method, params)) as response:
            reply = loads(await response.read())
        assert "result" in reply, reply
        return reply["result"]

    async def send(self, text=TEXT):
        task = (await self.rpc("SendMessage", request(text)))["task"]
        assert task["status"]["state"] == DONE and task["artifacts"][0]["parts"][0]["text"] == text
        return 1

    async def send_grpc(self):
        form = dialect("GRPC", "1.0")
        reply = await self._send(
            form.write_request(op.SEND, request(TEXT)), metadata=[("a2a-version", "1.0")]
        )
        task = form.read_response(op.SEND, reply).task
        assert (task.status.state, task.artifacts[0].text) == (DONE, TEXT)
        return 1

    async def stream(self, count, pause):
        body = envelope("SendStreamingMessage", request(f"chunks {count} {pause}"))
        async with self.http.post(self.url, data=body) as response:
            lines = (await response.read()).splitlines()
        events = [loads(line[5:])["result"] for line in lines if line.startswith(b"data:")]
        parts = [
            e["artifactUpdate"]["artifact"]["parts"][0] for e in events if "artifactUpdate" in e
        ]
        assert [int(part["text"]) for part in parts] == list(range(count))
        assert events[-1]["statusUpdate"]["status"]["state"] == DONE
        return count


@asynccontextmanager
async def calling(target):
    headers = {"content-type": "application/json", "a2a-version": "1.0", **target.headers}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with (
        aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http,
        grpc.aio.insecure_channel(target.grpc) as channel,
    ):
        yield Caller(target, http, channel)


@dataclass
class Figures:
    cpu: float  # µs of server CPU for each unit of work
    rate: float  # units a second
    p50: float  # ms for each request
    p99: float

    @classmethod
    def median(cls, runs):
        return cls(*(statistics.median(vars(run)[name] for run in runs) for name in vars(runs[0])))


async def measure(target, work, *, seconds=3.0, connections=32, most=1_000_000):
    """Keep `connections` busy with `work(caller)` until the time is up, or `most` are sent."""
    latencies, tickets = [], iter(range(most))

    async def loop(caller, until):
        units = 0
        for _ in tickets:
            began = time.perf_counter()
            units += await work(caller)
            latencies.append(time.perf_counter() - began)
            if time.perf_counter() > until:
                break
        return units

    async with calling(target) as caller:
        cpu, began = target.cpu(), time.perf_counter()
        units = sum(
            await asyncio.gather(*(loop(caller, began + seconds) for _ in range(connections)))
        )
        cpu, elapsed = target.cpu() - cpu, time.perf_counter() - began
    latencies.sort()
    p50, p99 = (1000 * latencies[int(len(latencies) * share)] for share in (0.5, 0.99))
    return Figures(cpu / units * 1e6, units / elapsed, p50, p99)


async def interleaved(sides, rounds, **options):
    """Each side's median. `sides` maps a name to its target, its work and its own options."""
    runs = {name: [] for name in sides}
    for target, work, *own in sides.values():
        await measure(target, work, **{**options, **dict(*own), "seconds": 0.5})  # to warm up
    for _ in range(rounds):
        for name, (target, work, *own) in sides.items():
            runs[name].append(await measure(target, work, **{**options, **dict(*own)}))
    return {name: Figures.median(figures) for name, figures in runs.items()}
