"""Entries for the test servers, and ways to wait for what they do."""

import asyncio
import inspect
import socket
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

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            command = [WORKSHOP["command"], *WORKSHOP["args"], str(fd)]
            self.process = subprocess.Popen(command, pass_fds=[fd])

    def kill(self):
        self.process.kill()
        self.process.wait()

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
