"""Measures peak memory under large messages, at full size and at a tenth. It needs Linux.

`python -m bench.memory burst --scale 0.1` runs one case at one size.
"""

import argparse
import asyncio
import re
import tempfile
import time
from functools import partial
from pathlib import Path

from moot import Agent, Context
from moot.protocol.errors import Busy
from moot.settings import Settings
from tests.support.services import Services

agent = Agent("sizes", "Takes and makes large texts.")


@agent.skill
async def work(ctx: Context) -> str:
    """Answer `make N` with N bytes, `wait N TEXT` after N seconds, and any text with its length."""
    match ctx.text[:20].split():
        case ["make", size]:
            return "x" * int(size)
        case ["wait", seconds, _]:
            await asyncio.sleep(float(seconds))
    return str(len(ctx.text))


def peak(service):
    status = Path(f"/proc/{service.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


async def burst(services, scale, *, binding="jsonrpc", callers=1, wait=0, stream=False):
    """Send 60 messages of 12 MB through a gateway at once."""
    gateway = await services.gateway("--auth", search_model=Settings().search_model)
    served = await services.agent("bench.memory:agent", join=gateway)
    text = f"wait {wait} ".ljust(int(12e6 * scale), "x")
    tokens = [services.token(f"caller-{number}") for number in range(callers)]

    async def send(token):
        async with gateway.client("sizes", token=token, binding=binding) as client:
            while True:
                try:
                    if stream:
                        async for event in client.stream(text):
                            state = event.status and event.status.state
                        assert state.label == "completed"
                    else:
                        assert (await client.send(text)).text == str(len(text))
                    return
                except Busy:  # The client's own retries have run out.
                    continue

    began = time.monotonic()
    await asyncio.gather(*(send(tokens[number % callers]) for number in range(60)))
    took = time.monotonic() - began
    return f"gateway {peak(gateway):.0f} MiB, agent {peak(served):.0f} MiB, in {took:.0f} s"


async def history(services, scale):
    """Send 40 one-byte messages at once to a context that holds fifty results of 1 MB."""
    served = await services.agent("bench.memory:agent")
    async with served.client() as client:
        for _ in range(50):
            await client.send(f"make {int(1e6 * scale)}", context_id="large")
        replies = await asyncio.gather(*(client.send("x", context_id="large") for _ in range(40)))
    assert {reply.text for reply in replies} == {"1"}
    return f"agent {peak(served):.0f} MiB"


CASES = {
    "burst": burst,
    "burst-callers": partial(burst, callers=60),
    "burst-grpc": partial(burst, binding="grpc"),
    "burst-slow": partial(burst, wait=10),
    "burst-streams": partial(burst, wait=10, stream=True),
    "history": history,
}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--scale", type=float, help="a factor for the sizes (default: 1 and 0.1)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    for name in arguments.cases or CASES:
        for scale in [arguments.scale] if arguments.scale else [1, 0.1]:
            with tempfile.TemporaryDirectory() as folder, Services(Path(folder), True) as services:
                print(f"{name} at {scale:g}: {await CASES[name](services, scale)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
