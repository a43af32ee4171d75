"""Supervises the gateway and its agents together."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from moot._utils.state_folder import prepare
from moot.protocol.errors import A2AError, Unavailable, UsageError
from moot.settings import GATEWAY
from moot_cli.access import Access
from moot_cli.state import listening
from moot_cli.supervisor import state_file
from moot_cli.supervisor.forking import SERVICE_MODULES, ForkServer
from moot_cli.supervisor.log_file import LogFile
from moot_cli.supervisor.plan import Plan
from moot_cli.supervisor.process import Launch, SupervisedProcess
from moot_cli.supervisor.state_file import Phase, ServiceStatus

_START_TIMEOUT = 60  # Seconds to wait for a slow service before going on without it.
_TRIES = 2  # Likewise, crashes.


class Mesh:
    def __init__(self, plan: Plan, state: Path, log: LogFile, lease: int) -> None:
        self.plan, self.state, self.log = plan, state, log
        self.services: dict[str, SupervisedProcess] = {}
        self._lease = lease
        self._forks: ForkServer | None = None

    @property
    def rows(self) -> list[ServiceStatus]:
        return [each.row for each in self.services.values()]

    async def start(self, *, strict: bool = True) -> None:
        """Start everything and wait until it can be called. `strict` gives up at a mistake."""
        with suppress(OSError):
            self._forks = ForkServer(SERVICE_MODULES, os.environ, [self._lease])
        try:
            await self._start(strict=strict)
        finally:
            if self._forks:  # A restart is a new process, which sees what was installed since.
                self._forks.close()

    async def _start(self, *, strict: bool) -> None:
        gateway = self.add(GATEWAY, vital=True)
        while gateway.row.state is not Phase.UP:
            if gateway.failures:
                error = UsageError if gateway.mistake else Unavailable
                raise error(f"the gateway cannot start: {gateway.row.problem}")
            await asyncio.sleep(0.03)
        for name in self.plan.agents:
            self.add(name, vital=strict)
        await self._registered()
        for each in self.services.values():
            each.is_vital = False

    def launch_of(self, name: str) -> Launch:
        if name == GATEWAY:
            return self.plan.gateway
        launch = self.plan.agents[name]
        return replace(
            launch, arguments=[*launch.arguments, f"--join={self.services[GATEWAY].row.url}"]
        )

    def add(self, name: str, *, vital: bool = False) -> SupervisedProcess:
        launch = self.launch_of(name)
        service = SupervisedProcess(name, launch, self.state, self.log, self._lease, self._publish)
        self.services[name] = service
        service.is_vital = vital
        service.start(self._forks)
        return service

    async def remove(self, name: str) -> None:
        await self.services[name].stop()
        del self.services[name]
        self._publish()

    def _publish(self) -> None:
        state_file.write(self.state, self.rows)

    async def _registered(self) -> None:
        waiting = {name: self.services[name] for name in self.plan.agents}
        deadline = time.monotonic() + _START_TIMEOUT
        while waiting and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            is_any_up = any(each.row.state is Phase.UP for each in waiting.values())
            listed = await self._listed() if is_any_up else set()
            for name, each in self.services.items():
                if each.is_vital and each.mistake:
                    raise UsageError(f"{name}: {each.mistake}")
                is_ready = each.row.state is Phase.UP and name in listed
                if is_ready or each.mistake or each.failures >= _TRIES:
                    waiting.pop(name, None)
        for name in waiting:
            self.log.tell(f"{name} has not registered after {_START_TIMEOUT} s", "warning")

    async def _listed(self) -> set[str]:
        with suppress(A2AError):
            found = await Access(self.state).find(limit=len(self.plan.agents) + 1000)
            return {each.name for each in found.agents}
        return set()

    async def stop(self) -> None:
        # The gateway goes last, so that agents can finish their calls and sign off.
        agents = [each for name, each in self.services.items() if name != GATEWAY]
        await asyncio.gather(*(each.stop() for each in agents))
        if GATEWAY in self.services:
            await self.services[GATEWAY].stop()

    def kill(self) -> None:
        for each in self.services.values():
            each.kill()


def supervise(
    plan: Plan, state: Path, job: Callable[[Mesh], Awaitable[int]], *, echo: bool
) -> int | None:
    """Run `job` with a mesh, and then stop the mesh. Gives None if a signal ended the job."""
    prepare(state)
    names = [GATEWAY, *plan.agents]
    with state_file.claim(state) as lease:
        if alone := sorted(listening(state).keys() & names):
            raise UsageError(
                f"{alone[0]} is already running from {state}; stop it, or give another --state"
            )
        with closing(LogFile(state, max(map(len, names)), echo=echo)) as log:
            return asyncio.run(_run(Mesh(plan, state, log, lease), job))


async def _run(mesh: Mesh, job: Callable[[Mesh], Awaitable[int]]) -> int | None:
    work = asyncio.ensure_future(job(mesh))

    def on_signal() -> None:
        if work.done():
            mesh.kill()
        else:
            mesh.log.tell("stopping; Ctrl-C again ends everything at once")
            work.cancel()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, work.cancel)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, work.cancel)
    try:
        await asyncio.wait([work])
    finally:
        await mesh.stop()
    return None if work.cancelled() else work.result()
