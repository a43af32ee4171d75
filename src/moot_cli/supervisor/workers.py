"""Runs the replicas of `moot serve --workers N`, which share a port and a store.

Each worker is an ordinary replica with a lease of its own, so every guarantee holds as it does
across hosts. The kernel shares connections out among them.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing, suppress

from moot._utils import backoff
from moot.protocol.errors import UsageError
from moot.server.address import listen
from moot.settings import AGENT_PORT, WORKER, Settings
from moot.telemetry import log, set_up_logging
from moot_cli.state import listening

_STEADY = 10  # A worker that lived for this many seconds starts its back-off afresh.


def is_worker() -> bool:
    return WORKER in os.environ


def supervise(settings: Settings) -> int:
    """Run this same command in each worker until told to stop. Gives the exit code."""
    from moot.server.host import stop_signal

    if sys.platform != "linux":
        raise UsageError("--workers needs Linux; elsewhere, run replicas on ports of their own")
    set_up_logging(settings.log_level)
    ports = {"--port": AGENT_PORT if settings.port is None else settings.port}
    # Behind a public URL, a gRPC port that nobody chose must stay out of the card.
    if settings.grpc_port or not settings.public_url:
        ports["--grpc-port"] = settings.grpc_port or 0
    with ExitStack() as held:
        arguments = sys.argv[1:]
        for flag, port in () if settings.outbound else ports.items():
            reserved = held.enter_context(_reserve(settings.host, port))
            arguments += [flag, str(reserved.getsockname()[1])]

        async def run() -> int:
            return await _Workers(settings, arguments).run(stop_signal())

        return asyncio.run(run())


def _reserve(host: str, port: int) -> socket.socket:
    """Hold a port for the workers without listening on it. It must be free of strangers first."""
    with closing(listen(host, port)) as probe:
        family, address = probe.family, probe.getsockname()
    holder = socket.socket(family)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind(address)
    return holder


class _Workers:
    def __init__(self, settings: Settings, arguments: list[str]) -> None:
        self._settings, self._arguments = settings, arguments
        self._running: set[asyncio.subprocess.Process] = set()

    async def run(self, stop: asyncio.Event) -> int:
        # One goes first, so that a mistake is reported once, and an invite is used once.
        first = await self._spawn(0)
        while not (stop.is_set() or self._is_listening()):
            if first.returncode is not None:
                return first.returncode
            await asyncio.sleep(0.05)
        starts = [first, *[None] * (self._settings.workers - 1)]
        watchers = [asyncio.create_task(self._keep(*each)) for each in enumerate(starts)]
        await stop.wait()
        for watcher in watchers:
            watcher.cancel()
        for process in self._running:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGTERM)
        await asyncio.gather(*(process.wait() for process in self._running))
        return 0

    def _is_listening(self) -> bool:
        return any(each.pid == os.getpid() for each in listening(self._settings.folder).values())

    async def _spawn(self, number: int) -> asyncio.subprocess.Process:
        # The pipe closes if this process is killed, and the worker then stops by itself.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "moot_cli", *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            env={**os.environ, WORKER: str(number), "MOOT_PARENT_PIPE": "1"},
        )
        self._running.add(process)
        return process

    async def _keep(self, number: int, process: asyncio.subprocess.Process | None) -> None:
        failures = 0
        while True:
            process, began = process or await self._spawn(number), time.monotonic()
            code = await process.wait()
            self._running.discard(process)
            failures = 0 if time.monotonic() - began > _STEADY else failures + 1
            log.error("a worker exited with code %d, and will be replaced", code)
            await asyncio.sleep(backoff.delay(failures, 0.25, 30))
            process = None
