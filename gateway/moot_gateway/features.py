"""Lists what the gateway serves, and gives each feature the parts that it uses.

To add a feature, write its module without `Gateway`, and add an entry to `FEATURES`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot._utils.periodic import PeriodicTask, background
from moot.protocol.cards.model import Card
from moot.protocol.codec import digest
from moot.protocol.errors import NotFound
from moot.protocol.extensions import TOPIC_TAG
from moot.server import inspection
from moot.server.admin.erasures import Erasures
from moot.server.admin.routes import administering
from moot.server.admin.user_data import AuditEntries, LocalUserData, TiedDocuments
from moot.server.admin.user_holdings import Credentials
from moot.server.bindings import jsonrpc, rest
from moot.server.files import UserFiles
from moot.server.memories import MemoryRoutes
from moot.server.tasks.api import OperatorApi
from moot.server.waits.callbacks import callback_route
from moot.server.waits.inbox import InboxRoutes
from moot.settings import GATEWAY
from moot.store.documents import store_id
from moot.trust import rules
from moot_gateway.admin.audit_receiver import audit_route
from moot_gateway.admin.enrolment import EnrolmentApi
from moot_gateway.admin.policy_check import warn_of_unknown_skills
from moot_gateway.admin.proofs import ProofsApi
from moot_gateway.admin.token_exchange import TokenExchange
from moot_gateway.catalog.importer import Importer
from moot_gateway.catalog.routes import CatalogApi, drop_former_imports, read_catalog
from moot_gateway.console.agents import AgentsApi
from moot_gateway.console.issuer_sign_in import IssuerSignIn
from moot_gateway.console.routes import console_routes
from moot_gateway.console.sign_in import SignIn
from moot_gateway.console.tasks import TasksApi
from moot_gateway.console.traffic_map import TrafficMap
from moot_gateway.erasures import ForwardedRecords, MeshMembers, owed_route
from moot_gateway.external.routes import ExternalApi, read_sources
from moot_gateway.files import MeshFiles
from moot_gateway.grants.routes import GrantsApi
from moot_gateway.grants.user_data import UserGrants
from moot_gateway.ingress.chat.attempts import BEAT, Pulse
from moot_gateway.ingress.chat.routes import ChatApi
from moot_gateway.ingress.mcp.endpoint import McpEndpoint
from moot_gateway.ingress.schedules import ScheduleRunner, read_schedules
from moot_gateway.issuers import Issuers
from moot_gateway.links.routes import LinkApi
from moot_gateway.memories import MeshMemories
from moot_gateway.operators import vendor_poller
from moot_gateway.operators.mesh_tasks import MeshTasks
from moot_gateway.operators.retries import retry_route
from moot_gateway.registry.reachability import Reachability
from moot_gateway.registry.references import Reference, References
from moot_gateway.registry.routes import RegistryApi
from moot_gateway.registry.topics import Audiences, read_topics
from moot_gateway.router import corrections
from moot_gateway.router.choice import read_router
from moot_gateway.router.memory import Memory
from moot_gateway.router.outside_history import OutsideHistory
from moot_gateway.state import Gateway
from moot_gateway.team_cycles import check_teams, team_members
from moot_gateway.traces.routes import TracesApi
from moot_gateway.traces.wake import wake_route, wake_waiter
from moot_gateway.usage import MeshUsage

Routes = Sequence[BaseRoute]


@dataclass(frozen=True)
class Feature:
    """One thing that the gateway does.

    Attributes:
        install: Starts the feature's work on an exit stack, and returns its routes.
        tables: The top-level tables of moot.toml that the feature reads.
        check: Is given the whole file, and raises UsageError at a mistake. It starts nothing.
    """

    install: Callable[[Gateway, AsyncExitStack], Awaitable[Routes]] | None = None
    tables: tuple[str, ...] = ()
    check: Callable[[Mapping[str, Any]], object] | None = None


async def _a2a(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    """Serve each agent under /agents/NAME, and the router at the root."""

    async def find_card(request: Request) -> Card:
        name = request.path_params.get("agent")
        if name is None:
            return gateway.router.card
        if (agent := await gateway.registry.look_up(name)) and agent.is_live:
            return agent.card
        raise NotFound(f"No running agent is named {name[:100]!r}")

    routes: list[BaseRoute] = []
    for prefix in ("/agents/{agent}", ""):
        routes += jsonrpc.routes(gateway.pipeline, prefix)
        routes += rest.routes(gateway.pipeline, prefix)
        routes += gateway.cards.routes(find_card, prefix)
    return routes


async def _links(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    period = gateway.settings.keep_alive
    checking = PeriodicTask(partial(gateway.links.check_replicas, period), period)
    await stack.enter_async_context(background(checking()))
    return LinkApi(
        gateway.pipeline,
        gateway.links,
        http=gateway.http,
        signer=gateway.keys.signer,
        registry=gateway.registry,
        balancer=gateway.forwarders.balancer,
        drain=gateway.drain,
    ).routes()


async def _registry(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    reachability = Reachability(gateway.http, gateway.settings)
    stack.push_async_callback(reachability.aclose)
    gateway.registry.on_renewal = reachability.renewed
    return RegistryApi(
        pipeline=gateway.pipeline,
        settings=gateway.settings,
        addresses=gateway.addresses,
        keys=gateway.keys,
        registry=gateway.registry,
        search=gateway.search,
    ).routes()


async def _admin(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    keys, pipeline = gateway.keys, gateway.pipeline
    gateway.registry.watchers.append(partial(warn_of_unknown_skills, keys.guard))
    written = rules.read_rules(gateway.config)
    routes = await stack.enter_async_context(administering(keys, pipeline, written, gateway.http))
    enrolment = EnrolmentApi(pipeline, keys, gateway.addresses, gateway.database)
    return [*routes, *enrolment.routes(), audit_route(pipeline, keys.audit)]


async def _proofs(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    own = [name for name, agent in gateway.registry.agents.items() if not agent.is_external]
    await gateway.keys.require_proofs(own)
    proofs = ProofsApi(gateway.pipeline, gateway.keys, gateway.requests)
    return [*proofs.routes(), *TokenExchange(gateway.pipeline, gateway.keys).routes()]


async def _erasures(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    database, keys, memory = (
        gateway.database,
        gateway.keys,
        Memory(gateway.database, gateway.settings),
    )
    holdings = [
        ForwardedRecords(database, gateway.registry, gateway.forwarders, memory),
        TiedDocuments(database, GATEWAY, shared=True),
        UserFiles(gateway.files),
        UserGrants(gateway.grants),
        Credentials(keys),
        AuditEntries(database, keys.audit),
    ]
    members = MeshMembers(gateway.registry, gateway.stores)
    local = LocalUserData(database, holdings)
    erasures = Erasures(gateway.pipeline, keys.audit, database, local, members)
    routes = await stack.enter_async_context(erasures.serving())
    return [*routes, owed_route(gateway.pipeline, erasures)]


async def _retries(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    return [
        retry_route(
            gateway.pipeline,
            gateway.registry,
            gateway.forwarded,
            gateway.forwarders,
            gateway.keys.signer,
        )
    ]


async def _corrections(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    registry, tasks = gateway.registry, MeshTasks(gateway.registry, gateway.forwarders)
    api = corrections.Corrections(
        gateway.pipeline, gateway.keys.audit, gateway.database, registry, gateway.search, tasks
    )
    await api.sync()
    await stack.enter_async_context(background(PeriodicTask(api.sync, corrections.PERIOD)()))
    return api.routes()


async def _external(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    await stack.enter_async_context(gateway.external.running())
    return ExternalApi(
        pipeline=gateway.pipeline,
        settings=gateway.settings,
        addresses=gateway.addresses,
        keys=gateway.keys,
        registry=gateway.registry,
        external=gateway.external,
    ).routes()


async def _catalog(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    config, mesh = read_catalog(gateway.config), digest(await store_id(gateway.database))[:16]
    await drop_former_imports(gateway.external, config)
    for prefix, table in config.imports.items():
        importer = Importer(
            prefix,
            table,
            mesh,
            http=gateway.http,
            addresses=gateway.addresses,
            external=gateway.external,
            settings=gateway.settings,
        )
        await stack.enter_async_context(background(PeriodicTask(importer.refresh, table.refresh)()))
    return CatalogApi(
        config,
        mesh,
        pipeline=gateway.pipeline,
        addresses=gateway.addresses,
        registry=gateway.registry,
        search=gateway.search,
        settings=gateway.settings,
    ).routes()


async def _mcp(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    issuers = Issuers(gateway.keys.guard, gateway.addresses)
    gateway.keys.guard.resources = issuers.resources
    endpoint = McpEndpoint(gateway.pipeline, gateway.search, issuers)
    await stack.enter_async_context(background(endpoint.run()))
    return [Route("/mcp", endpoint), *issuers.routes()]


async def _chat(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    registry, database = gateway.registry, gateway.database
    history = OutsideHistory(registry, database, gateway.settings)
    pulse = Pulse(database)
    await stack.enter_async_context(background(PeriodicTask(pulse.beat, BEAT)()))
    return ChatApi(gateway.pipeline, registry, gateway.search, database, history, pulse).routes()


async def _references(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    config = gateway.config
    named = [Reference("router.fallback", name)] if (name := read_router(config).fallback) else []
    for tag, subscribers in read_topics(config).items():
        where = f"topics.{tag.removeprefix(TOPIC_TAG)}"
        named += [Reference(where, each.agent, each.skill) for each in subscribers]
    for name, rule in read_schedules(config).items():
        named.append(Reference(f"schedules.{name}", rule.agent, rule.skill))
    named += [each for members in team_members(config).values() for each in members]
    await References(named, gateway.registry, config.get("agents", ())).start()
    return []


async def _topics(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    audiences = Audiences(
        read_topics(gateway.config),
        pipeline=gateway.pipeline,
        registry=gateway.registry,
        is_imported=read_catalog(gateway.config).is_imported,
    )
    return await audiences.start()


async def _schedules(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    jobs = []
    for name, rule in read_schedules(gateway.config).items():
        runner = ScheduleRunner(
            name,
            rule,
            pipeline=gateway.pipeline,
            settings=gateway.settings,
            database=gateway.database,
            registry=gateway.registry,
            forwarded=gateway.forwarded,
            pending=gateway.forwarders.pending,
        )
        jobs.append(runner.run())
    await stack.enter_async_context(background(*jobs))
    return []


async def _metrics(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    gateway.registry.add_gauges(gateway.pipeline.telemetry.metrics)
    return [await inspection.observe(GATEWAY, gateway.pipeline, stack)]


async def _traces(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    traces = TracesApi(
        gateway.pipeline, gateway.stores, gateway.registry, gateway.forwarded, gateway.forwarders
    )
    return [*traces.routes(), wake_route(gateway.pipeline, gateway.registry, gateway.stores)]


async def _waits(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    return [
        *InboxRoutes(gateway.pipeline, gateway.router, gateway.waits).routes(),
        callback_route(gateway.settings, gateway.waits.callback, "/agents/{agent}"),
    ]


async def _files(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    gateway.files.base_url = lambda: gateway.addresses.advertised().url
    await stack.enter_async_context(gateway.files.running())
    files = MeshFiles(
        gateway.files,
        gateway.pipeline,
        gateway.addresses,
        gateway.registry,
        gateway.database,
        gateway.http,
        gateway.keys.signer,
    )
    gateway.pipeline.link = files.link
    return [*files.routes("/agents/{agent}"), *files.routes()]


async def _grants(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    grants = gateway.grants
    wake = partial(wake_waiter, gateway.registry, gateway.stores, gateway.forwarders)
    stack.push_async_callback(gateway.forwarders.deferred.aclose)
    rotating = PeriodicTask(grants.follow_rotation, 1)()
    await stack.enter_async_context(background(grants.wakes.deliver(wake), rotating))
    return GrantsApi(gateway.pipeline, gateway.addresses, gateway.keys.audit, grants).routes()


async def _usage(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    usage = MeshUsage(gateway.pipeline, gateway.registry, gateway.stores, gateway.database)
    await stack.enter_async_context(background(PeriodicTask(usage.expire, 3600)()))
    return usage.routes()


async def _memories(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    memories = MeshMemories(gateway.registry, gateway.stores)
    return MemoryRoutes(gateway.pipeline, memories).routes()


async def _tasks(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    poller = vendor_poller.VendorPoller(gateway.registry, gateway.forwarded, gateway.forwarders)
    await stack.enter_async_context(background(PeriodicTask(poller.poll, vendor_poller.PERIOD)()))
    return OperatorApi(MeshTasks(gateway.registry, gateway.forwarders), gateway.pipeline).routes()


async def _console(gateway: Gateway, stack: AsyncExitStack) -> Routes:
    guard, registry = gateway.keys.guard, gateway.registry
    return console_routes(
        gateway.pipeline,
        SignIn(gateway.pipeline, gateway.addresses, gateway.database),
        IssuerSignIn(
            gateway.pipeline, Issuers(guard, gateway.addresses), gateway.http, gateway.database
        ),
        AgentsApi(guard, gateway.addresses, registry, gateway.search, gateway.external),
        TasksApi(guard, gateway.forwarders.directory),
        TrafficMap(guard, registry, gateway.forwarders.directory, gateway.database),
    )


# Features start in this order and stop in the reverse. Routes are matched in this order too.
FEATURES = (
    Feature(_a2a),
    Feature(_registry),
    Feature(_links),
    Feature(_admin, rules.TABLES, rules.read_rules),
    Feature(_proofs),
    Feature(_erasures),
    Feature(_retries),
    Feature(_external, check=read_sources),
    Feature(None, ("router",), read_router),  # `app` builds the router, for the pipeline to call.
    Feature(_corrections),
    Feature(_catalog, ("catalog",), read_catalog),
    Feature(_mcp),
    Feature(_chat),
    Feature(check=check_teams),
    Feature(_topics, ("topics",), read_topics),
    Feature(_schedules, ("schedules",), read_schedules),
    Feature(_references),
    Feature(_metrics),
    Feature(_traces),
    Feature(_waits),
    Feature(_files),
    Feature(_grants),
    Feature(_usage),
    Feature(_memories),
    Feature(_tasks),
    Feature(_console),
)
