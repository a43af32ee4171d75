"""Programs on other SDKs. Each folder in tests/interop/peers gets an environment in .venvs/."""

import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Peer:
    def __init__(self, name):
        source, self._home = ROOT / "tests" / "interop" / "peers" / name, ROOT / ".venvs" / name
        self._is_node = (source / "package.json").exists()
        pins = source / ("package-lock.json" if self._is_node else "requirements.txt")
        installed = self._home / "installed"
        if not installed.exists() or installed.read_bytes() != pins.read_bytes():
            shutil.rmtree(self._home, ignore_errors=True)
            shutil.copytree(source, self._home)
            self._install()
            shutil.copy(pins, installed)
        # Node looks for packages beside the script, so scripts run from the environment.
        shutil.copytree(source, self._home, dirs_exist_ok=True)

    def _install(self):
        pip = [
            self._home / "bin" / "python",
            "-m",
            "pip",
            "install",
            "-q",
            "-r",
            "requirements.txt",
        ]
        commands = [[sys.executable, "-m", "venv", "."], pip]
        if self._is_node:
            assert shutil.which("npm"), "these tests need Node.js 20 or later, with npm"
            commands = [["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]]
        for command in commands:
            subprocess.run(command, cwd=self._home, check=True)

    async def _start(self, script, arguments):
        program = "node" if self._is_node else self._home / "bin" / "python"
        path = self._home / f"{script}.{'js' if self._is_node else 'py'}"
        return await asyncio.create_subprocess_exec(
            program, path, *arguments, stdout=subprocess.PIPE
        )

    async def run(self, script, *arguments):
        """The JSON that a script prints."""
        process = await self._start(script, arguments)
        printed, _ = await process.communicate()
        assert process.returncode == 0
        return json.loads(printed)

    @asynccontextmanager
    async def serving(self, *arguments):
        """Runs the `serve` script, and gives the line of JSON that it prints."""
        process = await self._start("serve", arguments)
        try:
            yield json.loads(await process.stdout.readline())
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
