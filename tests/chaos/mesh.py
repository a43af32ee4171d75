"""The mesh under chaos: a gateway and two replicas on PostgreSQL, and an agent with no port."""

import time
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from moot.client.cards import fetch_card
from moot.client.credentials import bearer
from moot.client.remote import Remote
from moot.client.transports.pool import open_http
from moot.mesh.peers import at
from moot.protocol.cards.reader import read_card
from moot.settings import Settings
from tests.chaos.faults import Cutter
from tests.support.services import Services
from tests.support.webhook import receiver

WORKER = Path(__file__).with_name("worker.py")
_PATIENT = Settings(reconnect_timeout=120, total_timeout=900)


class Mesh:
    version = 1  # of the worker
    is_deploying = False
    outbound = laptop = None  # They join once the release has such agents.

    def __init__(self, services, postgres, http, hook, bank, cutter):
        self.services, self.postgres, self.http = services, postgres, http
        self.hook, self.bank, self.cutter = hook, bank, cutter
        self.marks = services.folder / "marks"

    async def start(self, settings, fencing, python):
        self.lease = Settings(**settings).lease
        self._own = {
            **settings,
            "webhook_allow": "127.0.0.1",
            "CHAOS_BLOCK": 1.5 * self.lease,
            "CHAOS_MARKS": self.marks,
            "CHAOS_BANK": self.bank.url,
            "CHAOS_NO_FENCING": "1" * (not fencing),
        }
        shared = {"store": self.postgres.url, "python": python}
        self.gateway = await self.services.gateway("--auth", **settings, **shared)
        self.replicas = [
            await self.services.agent(WORKER, join=self.gateway, **self._own, **shared)
            for _ in range(2)
        ]
        self.url = await self.cutter.start(urlsplit(self.gateway.url).port)
        self.uploads = f"{self.url}/agents/worker/files?name=given.txt"
        self._token = self.services.token("chaos", lifetime=86_400)
        self.headers = {"authorization": f"Bearer {self._token}"}
        self.operator = self.headers_of("operator", operator=True)
        self.worker = await self._remote("worker")

    async def add_outbound(self):
        """Its link goes through the relay, so every cut reaches it."""
        flags = "--outbound", "--join", self.url
        own = {**self._own, "CHAOS_NAME": "laptop", "CHAOS_NO_FENCING": ""}
        self.outbound = await self.services.agent(WORKER, *flags, **own)
        await self.outbound.registered()
        self.laptop = await self._remote("laptop")

    async def _remote(self, name):
        token, url = bearer(self._token), f"{self.gateway.url}/agents/{name}"
        fetched = await fetch_card(self.http, url, settings=_PATIENT, credentials=token)
        card = at(read_card(fetched.document)[0], f"{self.url}/agents/{name}")
        return Remote(card, self.http, _PATIENT, credentials=token)

    def headers_of(self, user, operator=False):
        return {"authorization": f"Bearer {self.services.token(user, operator, lifetime=86_400)}"}

    def note(self, *words):
        with self.marks.open("a") as marks:
            marks.write(" ".join(map(str, (time.monotonic(), *words))) + "\n")

    def memory(self):
        """Return each service's process id and its resident MB."""
        names = "gateway", "replica 1", "replica 2", "laptop"
        pids = (each.process.pid for each in (self.gateway, *self.replicas, self.outbound))
        sizes = ((pid, psutil.Process(pid).memory_info().rss // 10**6) for pid in pids)
        return dict(zip(names, sizes, strict=True))


@asynccontextmanager
async def running_mesh(folder, postgres, settings, fencing, python):
    with Services(folder) as services:
        async with (
            open_http(_PATIENT) as http,
            receiver() as hook,
            receiver() as bank,
            aclosing(Cutter()) as cutter,
        ):
            mesh = Mesh(services, postgres, http, hook, bank, cutter)
            await mesh.start(settings, fencing, python)
            yield mesh
