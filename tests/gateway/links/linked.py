"""Agents with no port, whose way to the gateway can be cut."""

import asyncio
import hashlib
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx
from msgspec.structs import replace
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from moot import Agent, Context
from moot.server.agent_app import running_agent
from moot.server.link.host import LinkedHost
from moot.store.identity import unbind
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from tests.support.waiting import eventually

PIECE = bytes(range(256)) * 256


class Wire:
    """A TCP relay to `target`, which can close its connections or silently stop carrying them."""

    def __init__(self, target):
        self.target, self.links = target, 0
        self._writers, self._frozen = set(), set()

    async def carry(self, reader, writer):
        with suppress(OSError):
            far = await asyncio.open_connection("127.0.0.1", httpx.URL(self.target).port)
            self._writers |= {writer, far[1]}
            await asyncio.gather(self._pump(reader, far[1]), self._pump(far[0], writer))
        writer.close()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                self.links += data.startswith(b"HTTP/1.1 101")
                if writer not in self._frozen:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._frozen:
            writer.close()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    def freeze(self):
        self._frozen |= self._writers


@asynccontextmanager
async def wire_to(url):
    wire = Wire(url)
    server = await asyncio.start_server(wire.carry, "127.0.0.1", 0)
    wire.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield wire
    finally:
        server.close()
        wire.cut()


class BulkHost(LinkedHost):
    """Has routes that take and give bodies of any size."""

    produced = downloads = 0

    def _app(self, pipeline, routes):
        async def echo(request):
            digest = hashlib.sha256()
            async for piece in request.stream():
                digest.update(piece)
            target = request.scope["raw_path"].decode(), request.url.query
            return JSONResponse([request.method, *target, digest.hexdigest()], 201)

        async def download(request):
            async def pieces():
                self.downloads += 1
                try:
                    for _ in range(int(request.query_params["pieces"])):
                        self.produced += len(PIECE)
                        yield PIECE
                        await asyncio.sleep(0)
                finally:
                    self.downloads -= 1

            return StreamingResponse(pieces(), headers={"set-cookie": "a=b", "x-kept": "yes"})

        bulk = [Route("/echo/{rest:path}", echo, methods=["PUT"]), Route("/download", download)]
        return super()._app(pipeline, [*routes, *bulk])


@asynccontextmanager
async def linked(mesh, agent, store="", **changes):
    """Run an outbound instance behind a wire of its own."""
    async with AsyncExitStack() as stack:
        wire = await stack.enter_async_context(wire_to(mesh.url))
        url = f"sqlite:///{mesh.folder}/{agent.name}-{store}.db"
        settings = replace(mesh.settings, join=wire.url, store=url, outbound=True, **changes)
        unbind(settings.folder, agent.name)
        wire.host = BulkHost(Signer(agent.name, identity(settings.folder, agent.name)), settings)
        await stack.enter_async_context(running_agent(agent, settings, host=wire.host))

        async def is_listed():
            detail = await mesh.get(f"/console/api/agents/{agent.name}")
            return wire.host.instance[:8] in detail.text

        await eventually(is_listed, what=f"{agent.name} to register")
        yield wire


class Laptop:
    """Makes an agent whose counting waits for a permit before each number."""

    def __init__(self, name="laptop"):
        self.agent = agent = Agent(name, "Works from behind a firewall.")
        self.permits, self.runs = asyncio.Semaphore(0), []

        @agent.skill
        async def who(ctx: Context):
            """Say who is calling."""
            return str(ctx.caller)

        @agent.skill
        async def count(ctx: Context):
            """Count up to a number."""
            self.runs.append(ctx.task_id)
            for number in range(int(ctx.text)):
                await self.permits.acquire()
                await ctx.write(f"{number} ")

        @agent.skill
        async def question(ctx: Context):
            """Ask something."""
            return (await ctx.ask("Which one?")).text

        @agent.skill
        async def pass_on(ctx: Context):
            """Call the agent and the skill that the text names."""
            name, skill, text = ctx.text.split()
            return (await ctx.call(text, agent=name, skill=skill)).text

        @agent.skill
        async def double(ctx: Context):
            """Write a file twice over, and then have the agent that the text names do so too."""
            file = await ctx.files.write(await ctx.files.read(ctx.message.files[0]) * 2, "twice")
            if not ctx.text:
                return file
            return (await ctx.call([file], agent=ctx.text, skill="double")).files[0]

        @agent.skill
        async def hook(ctx: Context):
            """Wait for a callback."""
            callback = await ctx.callback()
            self.runs.append(callback.url)
            return (await callback.wait()).text

    def allow(self, numbers):
        for _ in range(numbers):
            self.permits.release()
