"""Starts `moot` processes from a fork server, since importing is most of what a short one costs."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache

from moot_cli.main import COMMANDS
from moot_cli.supervisor.fork_server import ANSWER
from moot_cli.supervisor.forking import SERVICE_MODULES, ForkServer

_MODULES = (
    *SERVICE_MODULES,
    *(f"moot_cli.{target.partition(':')[0]}" for target, _ in COMMANDS.values()),
    "moot_gateway.app",
    "moot_agents",
)


@cache
def _server(python_path):
    with suppress(OSError):
        return ForkServer(_MODULES, os.environ | dict(python_path))
    return None


def spawn(arguments, cwd, env, stdin, stdout, stderr, python=None):
    """Give a process that runs `moot`, with as much of Popen's interface as tests use."""
    server = _server(tuple((name, env[name]) for name in ["PYTHONPATH"] if name in env))
    arguments = [*map(str, arguments)]
    if python or server is None or not server.suits(env):
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        command = [python or sys.executable, "-P", "-m", "moot_cli", *arguments]
        return subprocess.Popen(command, cwd=cwd, env=env, **streams)
    streams = stdin.fileno(), stdout.fileno(), stderr.fileno()
    return _Copy(server.request("moot", arguments, cwd, env, streams))


class _Copy:
    returncode = None

    def __init__(self, answers):
        self._answers = answers
        has_exited, self.pid = ANSWER.unpack(answers.recv(ANSWER.size))
        assert not has_exited

    def poll(self, timeout=0):
        if self.returncode is None:
            watched = select.poll()
            watched.register(self._answers, select.POLLIN)
            if watched.poll(timeout and timeout * 1000):
                with self._answers:
                    _, self.returncode = ANSWER.unpack(self._answers.recv(ANSWER.size))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("moot", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
