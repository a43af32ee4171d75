"""Entries for the test servers, and ways to wait for what they do."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from moot.settings import Settings
from moot.tools.toolbox import Toolbox

HERE = Path(__file__).parent
WORKSHOP = {"command": sys.executable, "args": [str(HERE / "workshop.py")]}
KEY = {"Authorization": "Bearer open-sesame"}


def rough(*args, **keys):
    return {"command": sys.executable, "args": ["-S", str(HERE / "rough.py"), *args], **keys}


@asynccontextmanager
async def opened(servers, **settings):
    box = Toolbox(servers, Settings(**settings))
    await box.start()
    try:
        yield box
    finally:
        await box.aclose()


class HttpWorkshop:
    """Keeps its port from one start to the next."""

    port = 0

    def __enter__(self):
        command, pipe = [WORKSHOP["command"], *WORKSHOP["args"], "http"], subprocess.PIPE
        self._parent = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        with self._parent:
            self._parent.kill()

    def start(self):
        print(self.port, file=self._parent.stdin, flush=True)
        self._pid, self.port = map(int, self._parent.stdout.readline().split())

    def kill(self):
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._parent.stdout.readline()
        self._pid = 0

    def entry(self, path="/mcp", **keys):
        return {"url": f"http://127.0.0.1:{self.port}{path}", "headers": KEY, **keys}


async def until(condition):
    async with asyncio.timeout(30):
        while not (await held if inspect.isawaitable(held := condition()) else held):
            await asyncio.sleep(0.02)


def gone(*pids):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, pids))
