"""Starts services as copies of a fork server, where that gives what a new process would."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

from moot_cli.supervisor.fork_server import ANSWER

SERVICE_MODULES = (
    "certifi",
    "cryptography.hazmat.backends.openssl",
    "encodings.idna",
    "moot.server.agent_app",
    "moot_cli.commands.serve",
    "moot_cli.loader",
    "moot_cli.supervisor.plan",
    "moot_cli.supervisor.workers",
    "uvicorn.lifespan.off",
    "uvloop",
)
# Python, the C library or an imported module reads these only once, when it starts.
_READ_AT_START = (
    *("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LANG", "LC_", "TZ", "TMPDIR", "HOME"),
    *("SSL", "OPENSSL_", "CRYPTOGRAPHY_", "GRPC_", "PROTOCOL_BUFFERS_", "AIOHTTP_", "PYDANTIC_"),
)


class ForkServer:
    """Runs `fork_server.py`. After `close`, that ends when the last of its copies does."""

    def __init__(
        self, modules: Iterable[str], env: Mapping[str, str], pass_fds: Sequence[int] = ()
    ) -> None:
        """Raises OSError where the system cannot fork safely, or cannot watch the copies."""
        if sys.platform != "linux" or not hasattr(os, "pidfd_open"):
            raise OSError("a fork server needs Linux")
        os.close(os.pidfd_open(os.getpid()))
        self._env = _read_at_start(env)
        self._requests, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "moot_cli.supervisor.fork_server", *modules],
                env=env,
                stdin=theirs.fileno(),
                # Python notes at its start whether these can seek, and a copy's may be pipes.
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                pass_fds=pass_fds,
                start_new_session=True,
            )
        Thread(target=process.wait, daemon=True).start()

    def suits(self, env: Mapping[str, str]) -> bool:
        """Return whether a copy would behave as a new process does with these variables."""
        return self._requests.fileno() >= 0 and _read_at_start(env) == self._env

    def request(
        self,
        name: str,
        arguments: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        streams: tuple[int, int, int],
    ) -> socket.socket:
        """Ask for a copy that runs `moot` with these arguments. Return the socket for answers."""
        answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, os.fdopen(os.memfd_create("command"), "w+") as command:
            json.dump([name, arguments, str(cwd.absolute()), dict(env)], command)
            command.seek(0)
            socket.send_fds(self._requests, [b"."], [command.fileno(), theirs.fileno(), *streams])
        return answers

    def close(self) -> None:
        self._requests.close()


def _read_at_start(env: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in env.items() if name.startswith(_READ_AT_START)}


class ForkedProcess:
    """Stands in for asyncio's `Process`, for a copy."""

    def __init__(self, pid: int, answers: socket.socket) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._exit = asyncio.create_task(self._watch(answers))

    @classmethod
    async def started(cls, answers: socket.socket) -> "ForkedProcess":
        """Wait for the copy that was asked for. Raises OSError if the server made none."""
        answers.setblocking(False)
        try:
            has_exited, pid = await _answer(answers)
            if has_exited:
                raise OSError("the fork server made no process")
        except BaseException:
            answers.close()
            raise
        return cls(pid, answers)

    async def _watch(self, answers: socket.socket) -> int:
        with answers:
            try:
                _, self.returncode = await _answer(answers)
            except OSError:  # The server was killed. The copy works on, but its code is lost.
                await _gone(self.pid)
                self.returncode = -signal.SIGKILL
        return self.returncode

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)

    def terminate(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGTERM)


async def _answer(answers: socket.socket) -> tuple[bool, int]:
    if packed := await asyncio.get_running_loop().sock_recv(answers, ANSWER.size):
        return ANSWER.unpack(packed)
    raise OSError("the fork server has ended")


async def _gone(pid: int) -> None:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    with suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid), "rb", 0) as watched:
        loop.add_reader(watched, exited.set)
        try:
            await exited.wait()
        finally:
            loop.remove_reader(watched)
