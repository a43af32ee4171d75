"""A closed mesh inside the test's own loop, and members for its teams."""

import asyncio
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx

from moot import Agent, Client, Context
from moot.client.credentials import bearer
from moot.client.transports.pool import open_http
from moot.mesh.registry_client import RegistryClient
from moot.server.agent_app import running_agent
from moot.settings import Settings
from moot.testing import serve
from moot.trust.keyring import identity
from moot.trust.tokens import issue
from moot_agents import from_entry
from moot_gateway.app import running_gateway
from tests.support.waiting import eventually


def team(kind, members, name="team", **keys):
    return from_entry(name, {"team": kind, "members": members, **keys}, Path())


def member(name, answer=None, description="", **skill):
    """An agent that gives `answer`, or what that function gives. `.heard` has its messages."""
    agent = Agent(name, description)
    agent.heard = []

    @agent.skill(**{"id": "work", **skill})
    async def work(ctx: Context):
        agent.heard.append(ctx.message)
        result = answer(ctx) if callable(answer) else answer or f"{name} was here"
        return await result if hasattr(result, "__await__") else result

    return agent


def raising(error):
    def answer(ctx):
        raise error

    return answer


def step(message):
    return message.metadata["team"]["step"]


async def record_of(client, reply):
    return (await client.get(reply.task_id)).status.message.data


async def outcome(agents, request="go", **settings):
    """Serve these, and give the first one's reply and closing record."""
    async with serve(*agents, **settings) as client:
        reply = await client.send(request)
        return reply, await record_of(client, reply)


def settings_for(state, **settings):
    local = {"port": 0, "grace": 0, "auth": True, "search_model": "none"}
    return Settings(state=str(state), **{**local, "registration_lease": 60, **settings})


class Mesh:
    def __init__(self, state, stack, url):
        self.state, self.stack, self.url = state, stack, url

    def client(self, agent="", caller="caller-a"):
        url = f"{self.url}/agents/{agent}" if agent else self.url
        client = Client(
            url, token=issue(self.state, caller, operator=caller == "operator", lifetime=3600)
        )
        self.stack.push_async_callback(client.aclose)
        return client

    async def send(self, agent, content, caller="caller-a", **options):
        async with self.client(agent, caller) as client:
            return await client.send(content, **options)

    async def operate(self, method, path, **options):
        token = issue(self.state, "tester", operator=True, lifetime=3600)
        headers = {"authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(headers=headers, timeout=60) as http:
            return (await http.request(method, self.url + path, **options)).raise_for_status()

    async def start(self, *agents, **settings):
        """Gives a stack that stops them."""
        stack = await self.stack.enter_async_context(AsyncExitStack())
        chosen = settings_for(self.state, join=self.url, **settings)
        running = [(agent, AsyncExitStack()) for agent in agents]
        stack.push_async_callback(lambda: asyncio.gather(*(own.aclose() for _, own in running)))
        for agent, own in running:
            await own.enter_async_context(running_agent(agent, chosen))
        await self.listed(*(agent.name for agent in agents))
        return stack

    async def listed(self, *names):
        token = issue(self.state, "tester", operator=True, lifetime=3600)
        async with open_http(Settings()) as http:
            directory = RegistryClient(http, self.url, bearer(token))

            async def all_there():
                return {*names} <= {each.name for each in (await directory.find(limit=99)).agents}

            await eventually(all_there, what=f"{names} to be listed")


@asynccontextmanager
async def mesh_of(state, *agents, toml="", later=(), **settings):
    """`later` names agents that will join, so that their keys are known from the start."""
    for name in (*later, *(agent.name for agent in agents)):
        identity(state, name)
    async with AsyncExitStack() as stack:
        gateway = running_gateway(settings_for(state, **settings), tomllib.loads(toml))
        mesh = Mesh(state, stack, (await stack.enter_async_context(gateway)).addresses.local.url)
        await mesh.start(*agents, **settings)
        yield mesh
