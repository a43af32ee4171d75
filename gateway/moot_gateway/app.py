"""Puts the gateway together, and takes it apart in the reverse order."""

import os
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any

from starlette.routing import BaseRoute

from moot._utils.periodic import PeriodicTask, background
from moot.client.transports.lean_http import Connections
from moot.client.transports.pool import open_http
from moot.files.service import Files
from moot.server.cards import Cards
from moot.server.host import Host, run_until_stopped
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext, Service
from moot.server.waits.inbox import WithQuestions
from moot.settings import GATEWAY, GATEWAY_PORT, Settings
from moot.store.documents import expire_documents
from moot.store.forwarded import ForwardedTasks
from moot.store.identity import open_store
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from moot_gateway import config
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.external.routes import read_sources
from moot_gateway.features import FEATURES
from moot_gateway.grants.grants import Grants
from moot_gateway.links.hub import LinkHub
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.proxy.drain import Drain
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.proxy.waits import MeshWaits
from moot_gateway.registry.models import LINK_SCHEME
from moot_gateway.registry.registry import Registry, no_such_agent
from moot_gateway.registry.search import MODEL_THREAD, Search
from moot_gateway.router.choice import read_router
from moot_gateway.router.service import Router
from moot_gateway.state import Gateway
from moot_gateway.tasks.directory import TaskDirectory
from moot_gateway.tasks.stores import AgentStores
from moot_gateway.tasks.user_requests import UserRequests


def serve_gateway(settings: Settings, document: Mapping[str, Any]) -> None:
    """Run a gateway until the process is told to stop. `document` is the parsed moot.toml."""
    run_until_stopped(running_gateway(settings, document), settings)
    if any(thread.name == MODEL_THREAD for thread in threading.enumerate()):
        os._exit(0)  # Python would end that thread inside the model's C++ code, which aborts.


@asynccontextmanager
async def running_gateway(settings: Settings, document: Mapping[str, Any]) -> AsyncIterator[Host]:
    """Run a gateway for as long as the block lasts, and yield the host that it listens on.

    Raises:
        UsageError: The settings or moot.toml have a mistake, or a port is in use.
    """
    async with AsyncExitStack() as stack:
        host = Host(GATEWAY, settings, GATEWAY_PORT)
        stack.callback(host.close)
        gateway = await _assemble(stack, host, config.read(document))
        routes: list[BaseRoute] = []
        for feature in FEATURES:
            if feature.install is not None:
                routes += await feature.install(gateway, stack)
        host.ready = lambda: gateway.database.healthy and not gateway.drain.draining
        await stack.enter_async_context(host.serving(gateway.pipeline, routes))
        await stack.enter_async_context(
            background(
                gateway.registry.syncing(),
                PeriodicTask(partial(_sweep, gateway), 60)(),
                gateway.search.load_embedder(),
            )
        )
        stack.push_async_callback(gateway.drain.finish)
        yield host


async def _assemble(stack: AsyncExitStack, host: Host, document: Mapping[str, Any]) -> Gateway:
    """Build the gateway's parts, each from those before it."""
    settings = host.settings
    signer = Signer(GATEWAY, identity(settings.folder, GATEWAY))
    database = await stack.enter_async_context(open_store(settings, GATEWAY))
    pool = partial(open_http, settings, tls=host.tls.client)
    links = LinkHub(database, signer, await stack.enter_async_context(pool(direct=True)))
    http = await stack.enter_async_context(pool(schemes={LINK_SCHEME: links}))
    registry = Registry(database, settings)
    keys = MeshKeyring(settings, database, signer, is_opaque=registry.is_external)
    guard = keys.guard
    search = Search(registry, settings, guard)
    await keys.reload()
    await registry.load()
    cards, forwarded = Cards(signer.keys, guard, host.addresses), ForwardedTasks(database)
    external = ExternalAgents(database, http, settings, keys, registry, read_sources(document))
    stores = AgentStores(http, signer)
    directory = TaskDirectory(registry, stores, forwarded)
    requests = UserRequests(forwarded, directory, settings)
    grants = Grants(database, keys, host.addresses, settings, requests.is_recent)
    connections = stack.enter_context(
        closing(Connections(host.tls.client, settings.connect_timeout))
    )
    files = Files(database, GATEWAY, settings)
    forwarders = ForwarderFactory(
        settings=settings,
        database=database,
        http=http,
        connections=connections,
        signer=signer,
        guard=guard,
        cards=cards,
        registry=registry,
        external=external,
        forwarded=forwarded,
        directory=directory,
        grants=grants,
        files=files,
    )
    router = Router(
        read_router(document),
        settings=settings,
        guard=guard,
        registry=registry,
        search=search,
        forwarders=forwarders,
        database=database,
        files=files,
    )
    waits = MeshWaits(http, signer, registry, forwarded)

    async def resolve(call: CallContext) -> Service:
        if not call.agent:
            return WithQuestions(router, waits)
        # An agent that is known but down is "unavailable" instead, so that its callers try again.
        if agent := await registry.look_up(call.agent):
            return WithQuestions(forwarders.for_agent(agent), waits)
        raise no_such_agent(call.agent)

    drain = Drain(settings.grace)
    pipeline = RequestPipeline(
        settings, guard, resolve, audit=keys.audit, checks=[drain.refuse_sends], wrap=drain.track
    )
    return Gateway(
        settings=settings,
        config=document,
        addresses=host.addresses,
        database=database,
        http=http,
        links=links,
        keys=keys,
        cards=cards,
        registry=registry,
        search=search,
        external=external,
        forwarded=forwarded,
        forwarders=forwarders,
        stores=stores,
        requests=requests,
        grants=grants,
        router=router,
        waits=waits,
        files=files,
        drain=drain,
        pipeline=pipeline,
    )


async def _sweep(gateway: Gateway) -> None:
    await expire_documents(gateway.database)
    if retention := gateway.settings.retention:
        await gateway.forwarded.expire(int((time.time() - retention) * 1e6))
