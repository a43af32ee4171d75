"""The things that go wrong, each to a process or a socket that the run itself made."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress
from functools import partial

from moot_cli.exits import Exit

CRASHED = 70  # the exit code of the handler that takes its process down


class Cutter:
    """A TCP relay on loopback, whose connections can all be cut at once."""

    def __init__(self):
        self._open = set()

    async def start(self, port):
        self._port = port
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _relay(self, near_reader, near):
        self._open.add(near)
        with suppress(OSError):
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(_pump(near_reader, far), _pump(far_reader, near))
        near.close()
        self._open.discard(near)

    def cut(self):
        for writer in self._open:
            writer.transport.abort()

    async def aclose(self):
        self._server.close()
        self.cut()


async def _pump(reader, writer):
    with suppress(OSError):
        while (data := await reader.read(65536)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
    writer.close()


class Faults:
    _REPLACING = ("kill", "terminate", "deploy", "kill_gateway", "kill_outbound")
    _OTHERS = ("freeze", "crash_postgres", "cut", "drop_webhook")

    def __init__(self, random, mesh):
        self._random, self._mesh = random, mesh
        self._stopped = set()
        self.made = Counter()

    def in_rounds(self, replacing):
        """Yield a function that makes a fault, with every kind in each shuffled round."""
        kinds = self._OTHERS + self._REPLACING * replacing
        while True:
            for kind in self._random.sample(kinds, len(kinds)):
                if self._mesh.outbound or kind not in ("deploy", "kill_outbound"):
                    yield partial(self._make, kind)

    async def _make(self, kind):
        self.made[kind] += 1
        await getattr(self, kind)(self._random.choice(self._mesh.replicas))

    async def pause(self):
        await asyncio.sleep(self._random.uniform(0.1, 0.5) * self._mesh.lease)

    async def supervise(self):
        """Start again a replica that a handler took down, or that found no store at its start."""
        while True:
            await asyncio.sleep(0.2)
            for replica in self._mesh.replicas:
                if replica not in self._stopped and replica.process.poll() is not None:
                    self.made["handler_crash"] += replica.process.returncode == CRASHED
                    await self.kill(replica)

    async def is_whole(self):
        listed = await self._mesh.services.listed(self._mesh.gateway)
        return listed.keys() >= {"worker", "laptop"}

    async def kill(self, replica):
        replica.kill()
        replica.launch()

    async def freeze(self, replica):
        replica.pause()
        await asyncio.sleep(1.5 * self._mesh.lease)
        replica.resume()

    async def terminate(self, replica):
        self._stopped.add(replica)
        # It may also have been crashed by its handler, or be too young to catch the signal.
        assert await replica.stop() in (0, Exit.USAGE, CRASHED, -signal.SIGTERM)
        replica.launch()
        self._stopped.remove(replica)

    async def _roll(self, **settings):
        for replica in self._mesh.replicas:
            replica.settings.update(settings)
            await self.terminate(replica)
            await replica.registered()

    async def deploy(self, _):
        mesh = self._mesh
        mesh.version, mesh.is_deploying = mesh.version + 1, True
        await self._roll(CHAOS_VERSION=mesh.version)
        mesh.is_deploying = False

    async def upgrade(self):
        """Move to this Moot with tasks under way, the gateway first."""
        self.made["upgrade"] += 1
        for replica in self._mesh.replicas:  # An old one cannot start on the migrated store.
            await replica.registered()
        await self._mesh.gateway.stop()
        await self._mesh.gateway.start(python=None)
        await self._roll(python=None)

    async def kill_gateway(self, _):
        await self._mesh.gateway.crash_and_restart()

    async def kill_outbound(self, _):
        await self.kill(self._mesh.outbound)

    async def crash_postgres(self, _):
        await asyncio.to_thread(self._mesh.postgres.crash)
        await asyncio.to_thread(self._mesh.postgres.start)

    async def cut(self, _):
        self._mesh.cutter.cut()

    async def drop_webhook(self, _):
        self._mesh.hook.status = 503
        await asyncio.sleep(0.5)
        self._mesh.hook.status = 200
