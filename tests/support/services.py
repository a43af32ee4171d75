"""Real `moot serve` and `moot gateway` processes."""

import json
import os
import signal
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from moot import Client
from moot.trust.tokens import issue
from tests.support.forks import spawn
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
AGENTS = ROOT / "tests" / "support" / "agents"


def environment(**settings):
    """This process's environment, with no Moot settings but these."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MOOT_")}
    chosen = {"search_model": "none", **settings}
    own = {name if name.isupper() else f"MOOT_{name.upper()}": str(v) for name, v in chosen.items()}
    return {**plain, "PYTHONPATH": str(ROOT), **own}


class Service:
    """One process. It keeps its port across restarts, and ends when the test process does."""

    def __init__(self, folder, state, arguments, settings, log):
        self.folder, self.state, self.arguments, self.settings = folder, state, arguments, settings
        self.log_path = log
        self.process = None
        self.url = self.grpc = self.name = ""

    async def start(self, **settings):
        self.settings.update(settings)
        self.launch()
        await eventually(self._listening, what=f"{self.arguments} to listen")
        return self

    def launch(self):
        port = urlsplit(self.url).port or 0
        settings = {"state": self.state, "parent_pipe": 1, **self.settings}
        python, env = settings.pop("python", None), environment(**settings)
        self._log_start = self.log_path.stat().st_size if self.log_path.exists() else 0
        stdin, parent_pipe = os.pipe()
        self.parent_pipe = os.fdopen(parent_pipe, "wb")
        with self.log_path.open("ab") as log, os.fdopen(stdin) as stdin:
            arguments = [*self.arguments, "--port", port]
            self.process = spawn(arguments, self.folder, env, stdin, log, log, python)

    def _listening(self):
        assert self.process.poll() is None, self.log
        for path in (self.state / "run").glob("*.json"):
            note = json.loads(path.read_text() or "{}") if path.exists() else {}
            if note.get("pid") == self.process.pid:
                self.name, self.url, self.grpc = path.stem, note["url"], note["grpc"]
                return True
        return False

    @property
    def log(self):
        return self.log_path.read_text()

    async def registered(self):
        """Wait until the process that runs now has joined its gateway."""

        def has_joined():
            with self.log_path.open("rb") as log:
                log.seek(self._log_start)
                return b"registered with" in log.read()

        await eventually(has_joined, what="it to register")

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.parent_pipe.close()

    async def stop(self):
        """SIGTERM. Gives the exit code."""
        self.process.terminate()
        await eventually(lambda: self.process.poll() is not None, what="the process to exit")
        self.parent_pipe.close()
        return self.process.returncode

    async def crash_and_restart(self, **settings):
        self.kill()
        await self.start(**settings)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def client(self, agent="", **options):
        """For this service or, at a gateway, for an agent that it fronts."""
        return Client(f"{self.url}/agents/{agent}" if agent else self.url, **options)


class Services:
    """The services of one test or module. They share a state folder unless given their own.

    Keywords are settings (`lease=1`), or environment variables if in capitals. `python` names
    another interpreter, whose Moot is then run.
    """

    def __init__(self, folder, quiet=False):
        self._quiet = quiet  # Otherwise the logs are printed, for pytest to show on a failure.
        self.folder, self.state = folder, folder / "state"
        self._all, self._numbers = [], count()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for service in self._all:
            service.kill()
            if not self._quiet:
                print(f"--- {service.arguments}\n{service.log[-2500:]}")

    async def start(self, *arguments, state=None, **settings):
        log = self.folder / f"service-{next(self._numbers)}.log"
        service = Service(self.folder, state or self.state, arguments, settings, log)
        self._all.append(service)
        return await service.start()

    async def gateway(self, *flags, **settings):
        return await self.start("gateway", *flags, **settings)

    async def agent(self, target, *flags, join=None, **settings):
        """Serve `target`; with `join`, wait until that gateway lists this instance."""
        joining = ("--join", join.url) if join else ()
        service = await self.start("serve", target, *joining, *flags, **settings)
        if join:
            await service.registered()
        return service

    def token(self, name, operator=False, lifetime=3600, **options):
        return issue(self.state, name, operator=operator, lifetime=lifetime, **options)

    async def listed(self, gateway, **query):
        """The agents that a gateway lists, by name."""
        headers = {"authorization": f"Bearer {self.token('tester', operator=True)}"}
        async with httpx.AsyncClient(headers=headers, timeout=30) as http:
            found = await http.post(f"{gateway.url}/registry/find", json={"limit": 100, **query})
        return {agent["name"]: agent for agent in found.raise_for_status().json()["agents"]}
