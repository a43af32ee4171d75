"""A real gateway and real agents in the test's own loop."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from msgspec.structs import replace

from moot import Agent, Client, Context
from moot.agent import describe
from moot.mesh.peers import at
from moot.mesh.registry_client import Registration, RegistryClient
from moot.protocol.codec import loads
from moot.protocol.types import new_id
from moot.server.agent_app import running_agent
from moot.settings import GATEWAY, Settings
from moot.store.identity import unbind
from moot.trust.keyring import identity
from moot.trust.signing import publish
from moot.trust.tokens import MESH, Signer, issue
from moot_gateway.app import running_gateway
from tests.support.waiting import eventually

ROUTE = "urn:moot:ext:route:v1"


class Mesh:
    def __init__(self, folder, config, settings):
        self.folder, self.config = folder, config
        chosen = {"search_model": "none", "registration_lease": 120, "grace": 0, **settings}
        self.settings = Settings(state=str(folder), port=0, **chosen)
        self._gateway, self._agents = AsyncExitStack(), []
        self.url, self.http = "", httpx.AsyncClient(timeout=60)

    async def start(self):
        settings = replace(self.settings, port=httpx.URL(self.url).port or 0)
        host = await self._gateway.enter_async_context(running_gateway(settings, self.config))
        self.url = host.addresses.local.url

    async def restart(self):
        await self._gateway.aclose()
        await self.start()

    async def aclose(self):
        await asyncio.gather(*(each.aclose() for each in self._agents))
        await self._gateway.aclose()
        await self.http.aclose()

    async def add(self, agent, store=""):
        """Run an instance, in the store of this name. `aclose()` on the result stops it."""
        self._agents.append(stack := AsyncExitStack())
        url = f"sqlite:///{self.folder}/{agent.name}-{store}.db"
        settings = replace(self.settings, join=self.url, store=url)
        unbind(settings.folder, agent.name)  # Its instances stand for those of several hosts.
        stack.url = (
            await stack.enter_async_context(running_agent(agent, settings))
        ).addresses.local.url

        async def is_listed():
            found = (await self.find(name=agent.name)).get(agent.name, {})
            return stack.url in [each["url"] for each in found.get("instances", ())]

        await eventually(is_listed, what=f"{agent.name} to register")
        return stack

    async def pretend(self, agent, url, store="none", folder=None, instance="", **changes):
        """Register an instance of `agent` at any address, with any changes to its card."""
        signer = Signer(agent.name, identity(folder or self.folder, agent.name))
        card = publish(at(replace(describe(agent, extended=False), **changes), url), [signer.key])

        async def credentials():
            return {"authorization": signer.header(GATEWAY)}

        asked = Registration(url, store, new_id(), loads(card), signer.key.jwk)
        await RegistryClient(self.http, self.url, credentials).register(
            agent.name, instance or new_id(), asked
        )

    def token(self, caller, audience=MESH):
        is_operator = caller == "operator"
        return issue(self.folder, caller, operator=is_operator, audience=audience, lifetime=3600)

    def headers(self, caller="operator", audience=MESH):
        """A request straight to an agent needs a token with that agent as its audience."""
        return {"authorization": f"Bearer {self.token(caller, audience)}"}

    def client(self, agent="", caller="caller-a", **options):
        url = f"{self.url}/agents/{agent}" if agent else self.url
        return Client(url, token=self.token(caller), **options)

    async def send(self, content, agent="", caller="caller-a", **options):
        async with self.client(agent, caller) as client:
            return await client.send(content, **options)

    async def get(self, path, caller="operator", **params):
        return await self.http.get(self.url + path, params=params, headers=self.headers(caller))

    async def post(self, path, body, caller="operator"):
        return await self.http.post(self.url + path, json=body, headers=self.headers(caller))

    async def find(self, caller="operator", **query):
        found = (await self.post("/registry/find", query, caller)).raise_for_status()
        return {each["name"]: each for each in found.json()["agents"]}


@asynccontextmanager
async def running_mesh(folder, *agents, config=None, **settings):
    mesh = Mesh(folder, config or {}, settings)
    try:
        await mesh.start()
        await asyncio.gather(*map(mesh.add, agents))
        yield mesh
    finally:
        await mesh.aclose()


def told(ctx):
    return {"skill": ctx.skill, "text": ctx.text, "history": [each.text for each in ctx.history]}


def weather(**options):
    agent = Agent("weather", "Knows the weather.", **options)

    @agent.skill(tags=["outdoors"], examples=["will it rain in Oslo?", "is snow forecast?"])
    async def forecast(ctx: Context):
        """Forecast rain, snow and temperature."""
        await ctx.write("Rain.")
        return told(ctx)

    @agent.skill(tags=["health"], examples=["how bad is the pollen count?"])
    async def pollen(ctx: Context):
        """Report the pollen count."""
        return told(ctx)

    return agent


def travel():
    agent = Agent("travel", "Arranges journeys.")

    @agent.skill(tags=["outdoors"], examples=["book a flight to Rome", "I need a plane ticket"])
    async def book_flight(ctx: Context):
        """Book a flight."""
        await ctx.status("Looking for seats")
        return {**told(ctx), "answer": (await ctx.ask("Window or aisle?")).text}

    @agent.skill(examples=["watch the fare until it drops"])
    async def watch_fare(ctx: Context):
        """Watch a fare."""
        await asyncio.Future()

    return agent


def payroll():
    agent = Agent("payroll", "Pays salaries.")

    @agent.skill(tags=["money"], examples=["when is my salary paid?", "show my payslip"])
    async def payslip(ctx: Context, month: int = 1):
        """Show a payslip."""
        return {**told(ctx), "month": month, "big": 9007199254740993}

    return agent
