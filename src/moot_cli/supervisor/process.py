"""Starts one process, watches it, starts it again when it dies, and stops it."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from moot._utils import backoff
from moot_cli.exits import PREFIX, Exit
from moot_cli.output import one_line
from moot_cli.state import address, address_file
from moot_cli.supervisor import log_file
from moot_cli.supervisor.forking import ForkedProcess, ForkServer
from moot_cli.supervisor.parent_watch import MARGIN
from moot_cli.supervisor.state_file import Phase, ServiceStatus

Process = asyncio.subprocess.Process | ForkedProcess

_STEADY = 10  # A process that lived for this many seconds starts its back-off afresh.


@dataclass(frozen=True)
class Launch:
    """How to start a service. A port flag in `free_ports` gets any port, and then keeps it."""

    arguments: list[str]
    cwd: Path
    env: dict[str, str]
    host: str
    grace: float
    free_ports: dict[str, int] = field(default_factory=dict)


class SupervisedProcess:
    def __init__(
        self,
        name: str,
        launch: Launch,
        state: Path,
        log: log_file.LogFile,
        lease: int,
        changed: Callable[[], None],
    ) -> None:
        self.row = ServiceStatus(name)
        self.launch = launch
        self.failures = 0
        self.is_vital = False  # While set, its mistake ends the mesh, which then reports it.
        self.mistake = ""  # why it last refused to start, when the user must fix something
        self._state, self._log, self._lease, self._changed = state, log, lease, changed
        self._ports: dict[str, int] = {}
        self._process: Process | None = None
        self._forks: ForkServer | None = None
        self._loop: asyncio.Task[None] | None = None
        self._last_words = ""  # the last plain line that it wrote while starting
        self._refused = False  # whether that line was the command's own error

    def start(self, forks: ForkServer | None = None) -> None:
        self.failures, self.mistake, self._forks = 0, "", forks
        self.row.state = Phase.STARTING
        self._loop = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._loop:
            self._loop.cancel()
            await asyncio.wait([self._loop])

    def kill(self) -> None:
        """End the process at once, with whatever it started."""
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _keep_running(self) -> None:
        while True:
            started, self._last_words, self._refused = time.monotonic(), "", False
            try:
                code = await self._run_once()
            except OSError as error:
                code, self._last_words = Exit.USAGE, f"cannot start: {error}"
            if time.monotonic() - started > _STEADY:
                self.failures = 0
            # What only the user can fix is tried less eagerly.
            is_mistake = code in (Exit.USAGE, Exit.BAD_CARD) or (code == Exit.IO and self._refused)
            self.mistake = self._last_words if is_mistake else ""
            wait = backoff.delay(self.failures, 4 if self.mistake else 0.5, 30)
            self.failures += 1
            self.row.state, self.row.problem = (
                Phase.DOWN,
                self.mistake or _describe(code, self._last_words),
            )
            self._changed()
            if self.is_vital and self.mistake:
                return
            message = f"{self.row.problem}; restarting in {wait:.1f} s"
            self._log.add(self.row.name, {"level": "error", "message": message})
            await asyncio.sleep(wait)
            self.row.restarts += 1

    async def _run_once(self) -> int:
        address_file(self._state, self.row.name).unlink(missing_ok=True)
        # Pipes of our own: asyncio's would delay `wait` for as long as a grandchild holds them.
        stdin, parent_pipe = os.pipe()
        logs, stdout = os.pipe()
        lines = _Lines(self._hear)
        reader, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: lines, os.fdopen(logs, "rb", 0)
        )
        try:
            return await self._watch(await self._spawn(stdin, stdout))
        finally:
            await self._end()
            os.close(parent_pipe)
            await asyncio.wait([lines.closed], timeout=1)
            reader.close()

    async def _spawn(self, stdin: int, stdout: int) -> Process:
        wanted = {
            flag: self._ports.get(flag, port) for flag, port in self.launch.free_ports.items()
        }
        ports = [
            f"{flag}={port if _is_free(self.launch.host, port) else 0}"
            for flag, port in wanted.items()
        ]
        try:
            self._process = await self._create([*self.launch.arguments, *ports], stdin, stdout)
        finally:
            os.close(stdin)
            os.close(stdout)
        return self._process

    async def _create(self, arguments: list[str], stdin: int, stdout: int) -> Process:
        cwd, env = self.launch.cwd, {**self.launch.env, "MOOT_PARENT_PIPE": "1"}
        if self._forks and self._forks.suits(env):
            with suppress(OSError):  # A new process will show what is wrong.
                name, streams = f"moot {self.row.name}", (stdin, stdout, stdout)
                answers = self._forks.request(name, arguments, cwd, env, streams)
                return await ForkedProcess.started(answers)
        return await asyncio.create_subprocess_exec(
            # -P: a file in the working folder must not stand in for one of Moot's modules.
            *(sys.executable, "-P", "-u", "-m", "moot_cli", *arguments),
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stdout,
            pass_fds=[self._lease],
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops in order.
        )

    async def _watch(self, process: Process) -> int:
        row = self.row
        row.state, row.pid = Phase.STARTING, process.pid
        self._changed()
        while process.returncode is None:
            if found := address(self._state, row.name):
                row.state, row.url, row.grpc = Phase.UP, found.url, found.grpc or ""
                row.problem = self.mistake = self._last_words = ""
                self._ports = {"--port": _port(row.url), "--grpc-port": _port(row.grpc)}
                self._changed()
                break
            await asyncio.sleep(0.03)
        return await process.wait()

    async def _end(self) -> None:
        if (process := self._process) is None:
            return
        with suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), self.launch.grace + MARGIN)
        except TimeoutError:
            self._log.tell(f"{self.row.name} did not stop in time; killing it", "warning")
        finally:
            self.kill()
            await process.wait()
            self._process = self.row.pid = None
            address_file(self._state, self.row.name).unlink(missing_ok=True)

    def _hear(self, line: str) -> None:
        record = log_file.parse(line)
        if self.row.state is Phase.STARTING and "level" not in record:
            if line.startswith(PREFIX):
                self._refused, self._last_words = True, line.removeprefix(PREFIX)
                return  # It is reported once, with the exit.
            if not self._refused:
                self._last_words = line
        self._log.add(self.row.name, record)


class _Lines(asyncio.Protocol):
    """Cuts a process's output into lines of bounded length."""

    def __init__(self, hear: Callable[[str], None]) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._hear, self._rest = hear, b""

    def data_received(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > log_file.MAX_LINE:
            lines.append(self._rest)
            self._rest = b""
        for line in lines:
            for start in range(0, len(line.rstrip()), log_file.MAX_LINE):
                self._hear(
                    line[start : start + log_file.MAX_LINE].decode(errors="replace").rstrip()
                )

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        self.closed.set_result(None)


def _describe(code: int, last_words: str) -> str:
    how = f"exited with code {code}" if code >= 0 else f"ended by signal {-code}"
    return f"{how}: {one_line(last_words, 300)}" if last_words else how


def _port(place: str) -> int:
    return urlsplit(place if "//" in place else f"//{place}").port or 0


def _is_free(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError:
        return False
    return True
