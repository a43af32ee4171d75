"""Puts one agent's service together, and takes it apart in the reverse order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from starlette.requests import Request

from moot.chore import background
from moot.client.directory import Directory
from moot.client.http import open_http
from moot.client.peers import Peers
from moot.protocol.card import Card
from moot.protocol.errors import UsageError
from moot.runtime.agent import Agent
from moot.runtime.runner import Runner
from moot.runtime.runtime import Runtime
from moot.server import jsonrpc, rest
from moot.server.address import check_url
from moot.server.agent_service import AgentService
from moot.server.cards import Cards, Published
from moot.server.host import Host, run_until_stopped
from moot.server.membership import Membership
from moot.server.reception import Reception
from moot.server.service import Call, Service
from moot.settings import AGENT_PORT, GATEWAY, Settings
from moot.store.connect import connect
from moot.store.documents import store_id
from moot.tools.toolbox import Toolbox
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, enrolled, identity
from moot.trust.keys import slug
from moot.trust.tokens import Signer


def serve_agent(agent: Agent, settings: Settings) -> None:
    run_until_stopped(running_agent(agent, settings), settings)


@asynccontextmanager
async def running_agent(
    agent: Agent, settings: Settings, stand_in: Directory | None = None
) -> AsyncIterator[Host]:
    """`stand_in` answers look-ups in place of a gateway."""
    name = slug(agent.name)
    if name.lower() == GATEWAY:
        raise UsageError(f"the name {GATEWAY!r} is the gateway's own; give the agent another")
    async with AsyncExitStack() as stack:
        host = Host(name, settings, AGENT_PORT)
        stack.callback(host.close)
        signer = Signer(name, identity(settings.folder, name))
        guard = _guard(name, settings)
        http = await stack.enter_async_context(open_http(settings))
        directory, membership = stand_in, None
        if settings.join:

            async def credentials() -> dict[str, str]:
                return {"authorization": signer.header(GATEWAY)}

            directory = Directory(http, check_url(settings.join, "--join"), credentials)
            membership = Membership(directory, signer, guard, settings)
        peers = Peers(directory, http, signer, settings) if directory else None

        database = await stack.enter_async_context(
            aclosing(await connect(settings.store_url(name)))
        )
        toolbox = await stack.enter_async_context(aclosing(Toolbox(agent._mcp, settings)))
        await toolbox.start()
        for startup in agent._startups:
            await startup(await toolbox.tools())
        runtime = Runtime(name, agent.version, agent._handlers, settings, database, toolbox, peers)
        runner = Runner(runtime)
        cards = Cards([signer.key], guard, host.addresses)
        service = AgentService(agent, runner, cards)

        async def only_service(call: Call) -> Service:
            return service

        async def only_card(request: Request) -> Card:
            return service.card

        def described() -> tuple[str, Published]:
            address = host.addresses.advertised(settings.join)
            return address.url, cards.published(service.card, address)

        front = Reception(settings, guard, only_service)
        routes = [*jsonrpc.routes(front), *rest.routes(front), *cards.routes(only_card)]
        host.ready = lambda: database.healthy and not runner.draining
        if membership:
            await membership.refresh()
        await stack.enter_async_context(host.serving(front, routes))
        stack.push_async_callback(runner.end_lease)
        await stack.enter_async_context(background(*await runner.start()))
        stack.push_async_callback(runner.drain)
        if membership:
            stack.push_async_callback(membership.leave)
            keeping = membership.keep(await store_id(database), described)
            await stack.enter_async_context(background(keeping))
        stack.callback(setattr, runner, "draining", True)
        yield host


def _guard(name: str, settings: Settings) -> Guard:
    """Outside a mesh, the keys to trust are those in the state folder."""
    guard = Guard(name, Keyring(enrolled(settings.folder), settings.auth))

    async def reread() -> None:
        guard.use(Keyring(await asyncio.to_thread(enrolled, settings.folder), settings.auth))

    guard.refresh = reread
    return guard
