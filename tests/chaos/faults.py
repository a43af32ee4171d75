"""The things that go wrong, each to a process or a socket that the run itself made."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress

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
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


class Faults:
    KINDS = ("kill", "freeze", "terminate", "kill_gateway", "crash_postgres", "cut", "drop_webhook")

    def __init__(self, random, gateway, replicas, postgres, cutter, hook, lease):
        self._random, self._gateway, self._replicas = random, gateway, replicas
        self._postgres, self._cutter, self._hook = postgres, cutter, hook
        self._lease, self._stopped = lease, set()
        self.made = Counter()

    async def during(self, work):
        """Make every kind of fault, in shuffled rounds, until the work is done."""
        supervisor = asyncio.create_task(self._supervise())
        try:
            await self._make_faults(work)
            await work
        finally:
            supervisor.cancel()

    async def _supervise(self):
        """Start again a replica that a handler has taken down."""
        while True:
            await asyncio.sleep(0.2)
            for replica in self._replicas:
                if replica not in self._stopped and replica.process.poll() is not None:
                    self.made["handler_crash"] += 1
                    replica.kill()
                    replica.launch()

    async def _make_faults(self, work):
        while not work.done():
            for kind in self._random.sample(self.KINDS, len(self.KINDS)):
                await asyncio.wait([work], timeout=self._random.uniform(0.1, 0.5) * self._lease)
                if not work.done():
                    self.made[kind] += 1
                    await getattr(self, kind)(self._random.choice(self._replicas))

    async def kill(self, replica):
        replica.kill()
        replica.launch()

    async def freeze(self, replica):
        replica.pause()
        await asyncio.sleep(1.5 * self._lease)
        replica.resume()

    async def terminate(self, replica):
        self._stopped.add(replica)
        # It may also have been crashed by its handler, or be too young to catch the signal.
        assert await replica.stop() in (0, CRASHED, -signal.SIGTERM)
        replica.launch()
        self._stopped.remove(replica)

    async def kill_gateway(self, _):
        await self._gateway.crash_and_restart()

    async def crash_postgres(self, _):
        await asyncio.to_thread(self._postgres.crash)
        await asyncio.to_thread(self._postgres.start)

    async def cut(self, _):
        self._cutter.cut()

    async def drop_webhook(self, _):
        self._hook.status = 503
        await asyncio.sleep(0.5)
        self._hook.status = 200
