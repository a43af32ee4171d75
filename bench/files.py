"""Sends a large file through a gateway and two agents, and measures memory and storage.

`python -m bench.files folder --mib 64` runs one case at one size. It needs Linux, and the case
`s3` needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import asyncio
import hashlib
import os
import re
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from moot import Agent, Context, Part
from moot.settings import MIB
from tests.support.services import Services, environment

front = Agent("front", "Has a file turned into capitals.")
back = Agent("back", "Turns a file into capitals.")
# It runs the `moot` command, and then prints its own peak.
_COMMAND = """
import atexit, pathlib, runpy
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
runpy.run_module("moot_cli", run_name="__main__")
"""


@front.skill
async def relay(ctx: Context):
    return await ctx.call(ctx.message.files, agent="back")


@back.skill
async def upper(ctx: Context):
    (file,) = ctx.message.files
    if file.bytes is not None:
        return Part(bytes=file.bytes.upper(), filename="result.bin")
    chunks = (chunk.upper() async for chunk in ctx.files.stream(file))
    return await ctx.files.write(chunks, "result.bin")


def megabytes(status, field):
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6


def memory(service, field):
    return megabytes(Path(f"/proc/{service.process.pid}/status").read_text(), field)


async def start_mesh(services, *, apart=False, **settings):
    """With `apart`, no two services share a folder for their files."""

    def own(name):
        return {**settings, "files": services.folder / f"files-{name}"} if apart else settings

    mesh = {"gateway": await services.gateway(**own("gateway"))}
    for name in ("back", "front"):
        mesh[name] = await services.agent(f"bench.files:{name}", join=mesh["gateway"], **own(name))
    return mesh


async def send(services, gateway, size):
    """Run `moot send --file --save`, check the result, and return the command's peak in MB."""
    path, expected = services.folder / "given.bin", hashlib.sha256()
    with path.open("wb") as file:
        for start in range(0, size, MIB):
            file.write(block := os.urandom(min(MIB, size - start)))
            expected.update(block.upper())
    words = ["send", "-a", f"{gateway.url}/agents/front", "--file", path, "--save", "out"]
    command = await asyncio.create_subprocess_exec(
        *[sys.executable, "-c", _COMMAND, *words],
        cwd=services.folder,
        env=environment(state=services.state),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    printed = (await command.communicate())[0].decode()
    assert command.returncode == 0, printed
    with (result := services.folder / "out/result.bin").open("rb") as file:
        assert hashlib.file_digest(file, "sha256").digest() == expected.digest()
    result.unlink()
    path.unlink()
    return megabytes(printed, "VmHWM")


async def growth(services, mesh, size):
    """Return by how many MB each process's peak exceeds what it held after a tiny file."""
    idle = await send(services, mesh["gateway"], 10)
    before = {name: memory(each, "VmRSS") for name, each in mesh.items()}
    grown = {"moot send": await send(services, mesh["gateway"], size) - idle}
    return grown | {name: memory(each, "VmHWM") - before[name] for name, each in mesh.items()}


def on_disk(folder):
    kept = [*folder.glob("state/data/**/*"), *folder.glob("files-*/**/*")]
    return sum(each.stat().st_size for each in kept if each.is_file())


async def run(case, size):
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings, bucket = {}, None
        if case == "s3":
            from tests.support.s3 import s3_server

            bucket = await stack.enter_async_context(s3_server(folder / "s3"))
            settings = bucket.settings
        services = stack.enter_context(Services(folder, quiet=True))
        mesh = await start_mesh(services, apart=case == "apart", **settings)
        if case == "stores":  # The first fits in a message, and the second is uploaded.
            for each in (11 * MIB, 20 * MIB):
                await send(services, mesh["gateway"], each)
            print(f"stores: 31 MiB in and 31 MiB out left {on_disk(folder) / MIB:.1f} MiB")
            return
        began = time.monotonic()
        grown = await growth(services, mesh, size)
        kept = on_disk(folder) + (sum((await bucket.objects()).values()) if bucket else 0)
        shown = ", ".join(f"{name} {each:.0f} MB" for name, each in grown.items())
        seconds = time.monotonic() - began
        print(f"{case}: {seconds:.0f} s, {kept / MIB:.0f} MiB kept; growth: {shown}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["stores", "folder", "apart", "s3"])
    parser.add_argument("--mib", type=int, default=1024)
    arguments = parser.parse_args()
    for name in arguments.cases:
        asyncio.run(run(name, arguments.mib * MIB))
