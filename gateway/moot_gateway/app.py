"""Puts the gateway together, and takes it apart in the reverse order."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute

from moot._utils.periodic import PeriodicTask, background
from moot.client.transports.pool import open_http
from moot.protocol.cards.model import Card
from moot.protocol.errors import NotFound
from moot.server.bindings import jsonrpc, rest
from moot.server.cards import Cards
from moot.server.host import Host, run_until_stopped
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext, Service
from moot.settings import GATEWAY, GATEWAY_PORT, Settings
from moot.store.connect import connect
from moot.store.documents import expire_documents
from moot.store.forwarded import ForwardedTasks
from moot.trust.keyring import identity
from moot.trust.tokens import Signer
from moot_gateway import config
from moot_gateway.admin.mesh_keyring import MeshKeyring
from moot_gateway.features import features
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.proxy.drain import Drain
from moot_gateway.proxy.forwarder import forwarder
from moot_gateway.registry import routes as registration
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search
from moot_gateway.state import Gateway

FRONTED = "/agents/{agent}"


def serve_gateway(settings: Settings, document: Mapping[str, Any]) -> None:
    run_until_stopped(running_gateway(settings, document), settings)


@asynccontextmanager
async def running_gateway(settings: Settings, document: Mapping[str, Any]) -> AsyncIterator[Host]:
    async with AsyncExitStack() as stack:
        host = Host(GATEWAY, settings, GATEWAY_PORT)
        stack.callback(host.close)
        gateway = await _assemble(stack, host, config.read(document))
        drain = Drain(settings.grace)
        pipeline = RequestPipeline(
            settings,
            gateway.keys.guard,
            partial(_service, gateway),
            audit=gateway.keys.audit,
            checks=[drain.refuse_sends],
            wrap=drain.track,
        )
        find_card = partial(_card, gateway)
        routes: list[BaseRoute] = []
        for prefix in (FRONTED, ""):
            routes += [*jsonrpc.routes(pipeline, prefix), *rest.routes(pipeline, prefix)]
            routes += gateway.cards.routes(find_card, prefix)
        routes += registration.routes(gateway, pipeline)
        for feature in features():
            routes += await feature.install(gateway, pipeline, stack)
        host.ready = lambda: gateway.database.healthy and not drain.draining
        await stack.enter_async_context(host.serving(pipeline, routes))
        await stack.enter_async_context(
            background(
                PeriodicTask(gateway.registry.sync, min(1, settings.registration_lease / 4))(),
                PeriodicTask(partial(_sweep, gateway), 60)(),
                gateway.search.add_meaning(),
            )
        )
        stack.push_async_callback(drain.drain)
        yield host


async def _assemble(stack: AsyncExitStack, host: Host, configured: Mapping[str, Any]) -> Gateway:
    settings = host.settings
    signer = Signer(GATEWAY, identity(settings.folder, GATEWAY))
    database = await stack.enter_async_context(aclosing(await connect(settings.store_url(GATEWAY))))
    http = await stack.enter_async_context(open_http(settings, tls=host.tls.client))
    keys, registry = MeshKeyring(settings, database, signer), Registry(database, settings)
    search = Search(registry, settings, keys.guard)
    await keys.reload()
    await registry.load()
    return Gateway(
        settings=settings,
        config=configured,
        addresses=host.addresses,
        database=database,
        http=http,
        signer=signer,
        keys=keys,
        cards=Cards(signer.keys, keys.guard, host.addresses),
        registry=registry,
        search=search,
        ledger=ForwardedTasks(database),
        pools=Balancer(http, settings, database),
    )


async def _service(gateway: Gateway, call: CallContext) -> Service:
    if not call.agent:
        return gateway.router
    # One that is known but down is "unavailable" instead, so that its callers try again.
    if entry := gateway.registry.named(call.agent):
        return forwarder(gateway, entry)
    raise NotFound(f"No agent is named {call.agent[:100]!r}")


async def _card(gateway: Gateway, request: Request) -> Card:
    name = request.path_params.get("agent")
    if name is None:
        return gateway.router.card
    if entry := gateway.registry.live(name):
        return entry.card
    raise NotFound(f"No running agent is named {name[:100]!r}")


async def _sweep(gateway: Gateway) -> None:
    await expire_documents(gateway.database)
    if retention := gateway.settings.retention:
        await gateway.ledger.expire(int((time.time() - retention) * 1e6))
