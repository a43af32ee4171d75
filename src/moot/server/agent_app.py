"""Puts one agent's service together, and takes it apart in the reverse order."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

import httpx
from starlette.requests import Request
from starlette.routing import BaseRoute

from moot._utils.periodic import PeriodicTask, background
from moot.agent import Agent, started
from moot.client.transports.pool import open_http
from moot.files.sources import Sources
from moot.mesh import traffic
from moot.mesh.lookup_cache import LookupCache
from moot.mesh.peers import Peers
from moot.mesh.registry_client import RegistryClient
from moot.protocol.cards.model import Card
from moot.protocol.errors import UsageError
from moot.protocol.extensions import TOPIC_TAG
from moot.runtime.skills import Handler
from moot.runtime.state import Runtime
from moot.runtime.usage.quotas import CATCH_UP_PERIOD
from moot.runtime.worker import Worker
from moot.server import inspection
from moot.server.admin.audit_forwarder import AuditForwarder
from moot.server.admin.enrolment import accept_invite, certify
from moot.server.admin.erasures import Erasures, cancel_owed, member_route
from moot.server.admin.keyring_manager import KeyringManager
from moot.server.admin.membership import Membership
from moot.server.admin.routes import administering
from moot.server.admin.task_proofs import TaskProofs
from moot.server.admin.user_data import AuditEntries, Holding, LocalUserData, TiedDocuments
from moot.server.admin.user_holdings import Credentials, OutsideAnswers, UserTasks
from moot.server.agent_service import AgentService
from moot.server.audit import Audit
from moot.server.bindings import jsonrpc, rest
from moot.server.cards import Cards, Published
from moot.server.files import UserFiles, agent_file_routes
from moot.server.host import BaseHost, Host, run_until_stopped
from moot.server.memories import AgentMemories
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext, Service
from moot.server.task_routes import TaskRoutes
from moot.server.tasks.retries import agent_retry_route
from moot.server.tasks.stored import StoredTasks
from moot.server.usage import AgentUsage
from moot.server.waits.agent import AgentWaits
from moot.server.waits.inbox import WithQuestions
from moot.settings import AGENT_PORT, GATEWAY, Settings
from moot.store.database import Database
from moot.store.identity import open_store, service_store_id
from moot.store.thread import store_thread
from moot.tools.toolbox import Toolbox
from moot.trust.callers import Caller
from moot.trust.guard import Guard
from moot.trust.keyring import Keyring, identity
from moot.trust.keys import slug
from moot.trust.quotas import Quota
from moot.trust.rules import Rules
from moot.trust.tokens import Signer


class GuardAuthorizer:
    """Answers the runtime's questions from the guard's current keyring."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def permits(self, caller: Caller, skill: str) -> bool:
        return self._guard.allows(caller, self._guard.audience, skill)

    def may_see(self, caller: Caller, agent: str) -> bool:
        return self._guard.may_see(caller, agent)

    def in_scope(self, caller: Caller, skill: str) -> bool:
        return self._guard.in_scope(caller, self._guard.audience, skill)

    def asks(self, to: Sequence[str], caller: Caller, *, outright: bool = False) -> bool:
        return self._guard.keyring.policy.asks(to, caller, outright=outright)

    def check_patterns(self, to: Sequence[str]) -> None:
        self._guard.keyring.policy.check_patterns(to, self._guard.keyring.issuers)

    def has_policy(self) -> bool:
        return not self._guard.waiting

    def is_local(self) -> bool:
        return self._guard.local and self._guard.keyring.local

    def requires_proofs(self) -> bool:
        return bool(self._guard.keyring.proof_lifetime)

    def quotas(self) -> list[Quota]:
        return self._guard.keyring.quotas

    def revoked_at(self, caller: Caller) -> float:
        return self._guard.keyring.revoked_at(caller)

    def is_revoked(self, credential: str) -> bool:
        return credential in self._guard.keyring.revoked


def serve_agent(agent: Agent, settings: Settings, rules: Rules | None = None) -> None:
    run_until_stopped(running_agent(agent, settings, rules=rules), settings)


@asynccontextmanager
async def running_agent(
    agent: Agent,
    settings: Settings,
    stand_in: RegistryClient | None = None,
    *,
    rules: Rules | None = None,
    observe: Callable[[Worker], None] | None = None,
    toolbox: Toolbox | None = None,
    host: BaseHost | None = None,
) -> AsyncIterator[BaseHost]:
    """Serve an agent for as long as the block lasts. In a mesh, the gateway's `rules` hold.

    It listens on ports of its own, unless it is given a `host` that brings it requests.

    For tests, `stand_in` answers look-ups in place of a gateway, `toolbox` takes the place of the
    MCP servers, and `observe` is given the worker.
    """
    name = slug(agent.name)
    if name.lower() == GATEWAY:
        raise UsageError(f"the name {GATEWAY!r} is the gateway's own; give the agent another")
    signer = Signer(name, identity(settings.folder, name))
    if settings.invite:
        await accept_invite(name, signer.key, settings)
    async with AsyncExitStack() as stack:
        if host is None and settings.outbound:
            from moot.server.link.host import LinkedHost  # Slow to import, and seldom needed.

            host = LinkedHost(signer, settings)
        host = host or stack.enter_context(closing(Host(name, settings, AGENT_PORT)))
        http = await stack.enter_async_context(open_http(settings, tls=host.tls.client))
        database = await stack.enter_async_context(open_store(settings, name))

        async def only_service(call: CallContext) -> Service:
            return with_questions

        async def only_card(request: Request) -> Card:
            return service.card

        def described() -> tuple[str, Published]:
            address = host.addresses.advertised(settings.join)
            return address.url, cards.published(service.card, address)

        def is_ready() -> bool:
            """Whoever waits for this will call through the gateway next, unless that is down."""
            is_joining = membership is not None and not membership.has_tried
            return database.healthy and not (worker.draining or is_joining)

        registry, membership = stand_in, None
        routes: list[BaseRoute] = []
        if settings.join:
            guard = Guard(name, Keyring())
            membership, audit = await _join(stack, host, guard, http, database, signer)
            pipeline = RequestPipeline(settings, guard, only_service, audit=audit)
            registry, revocations = membership.registry, membership.revocations
        else:
            keyring = KeyringManager(settings, database, signer)
            pipeline = RequestPipeline(settings, keyring.guard, only_service, audit=keyring.audit)
            routes += await stack.enter_async_context(administering(keyring, pipeline, rules, http))
            audit, revocations = keyring.audit, keyring.revocations
        lookups, proofs = LookupCache(database, name), TaskProofs(database, pipeline.guard)
        peers = (
            Peers(registry, http, signer, settings, lookups, pipeline.guard, proofs)
            if registry
            else None
        )

        definition, toolbox = await stack.enter_async_context(started(agent, settings, toolbox))
        runtime = Runtime(
            name,
            definition,
            settings=settings,
            database=database,
            toolbox=toolbox,
            peers=peers,
            registry=registry,
            authorizer=GuardAuthorizer(pipeline.guard),
            telemetry=pipeline.telemetry,
            store_thread=await stack.enter_async_context(store_thread(settings.store_url(name))),
        )
        runtime.store_id = await service_store_id(database, name)
        runtime.public_url = lambda: (
            membership.public_url if membership else host.addresses.advertised().url
        )
        files = runtime.files
        files.sources = Sources(http, signer, peers.addresses, peers.authorized) if peers else None
        files.base_url = lambda: runtime.public_url() or host.addresses.advertised().url
        await stack.enter_async_context(files.running())
        worker = Worker(runtime)
        if observe is not None:
            observe(worker)
        worker.dispatcher.sync_revocations = revocations.ensure_current
        cards = Cards(signer.keys, pipeline.guard, host.addresses)
        service = AgentService(worker, cards)
        waits = AgentWaits(worker, pipeline)
        with_questions = WithQuestions(service, waits)
        stored = StoredTasks(worker)
        skills = {*definition.handlers, *(skill.id for skill in service.card.skills)}
        if membership:
            membership.check_policy(skills, rules)
        elif mistake := pipeline.guard.keyring.policy.misspelling(name, skills):
            raise mistake

        routes = [
            *jsonrpc.routes(pipeline),
            *rest.routes(pipeline),
            *cards.routes(only_card),
            *waits.routes(service),
            *agent_file_routes(runtime, pipeline, host.addresses),
            agent_retry_route(worker, pipeline),
            *(usage := AgentUsage(runtime, pipeline)).routes(),
            *(memories := AgentMemories(runtime, pipeline)).routes(),
            *TaskRoutes(worker, stored, pipeline).routes(),
            *routes,
        ]
        holdings: list[Holding] = [
            user_tasks := UserTasks(worker),
            OutsideAnswers(runtime),
            memories,
            UserFiles(files),
            TiedDocuments(database, name, shared=not membership),
            *([] if membership else [Credentials(keyring)]),
            usage,
            AuditEntries(database, audit),
        ]
        user_data = LocalUserData(database, holdings)
        if membership:
            routes.append(member_route(pipeline, user_data))
            if await runtime.parking.counts():
                await cancel_owed(membership.registry, user_tasks)
        else:
            erasures = Erasures(pipeline, audit, database, user_data)
            routes += await stack.enter_async_context(erasures.serving())
        routes += await inspection.install(worker, pipeline, stack)
        host.ready = is_ready
        await stack.enter_async_context(host.serving(pipeline, routes))
        stack.push_async_callback(worker.end_lease)
        await stack.enter_async_context(background(*await worker.start()))
        await stack.enter_async_context(background(stored.keep_indexed(), runtime.memories.run()))
        stack.push_async_callback(worker.drain)
        if membership:
            stack.push_async_callback(membership.leave)
            keeping = membership.keep(runtime.store_id, described, _unlisted(definition.handlers))
            assert peers is not None
            reporting = PeriodicTask(peers.traffic.report, traffic.PERIOD)()
            counting = PeriodicTask(runtime.quotas.catch_up, CATCH_UP_PERIOD)()
            declaring = PeriodicTask(partial(proofs.declare, peers.proofs), 1)()
            await stack.enter_async_context(background(keeping, counting, declaring, reporting))
        stack.callback(setattr, worker, "draining", True)
        yield host


async def _join(
    stack: AsyncExitStack,
    host: BaseHost,
    guard: Guard,
    http: httpx.AsyncClient,
    database: Database,
    signer: Signer,
) -> tuple[Membership, Audit]:
    """Take the mesh's certificate and keyring, and send the audit trail to its gateway."""
    settings = host.settings
    membership = Membership(http, signer, guard, settings, host.instance)
    await host.tls.obtain(partial(certify, signer, settings))
    membership.apply()
    await membership.refresh()
    forwarder = AuditForwarder(signer.name, membership.registry, database)
    audit = Audit(signer.name, database, forwarder.deliver)
    audit.spool = forwarder
    stack.push_async_callback(forwarder.finish)
    await stack.enter_async_context(audit.running())
    period = min(settings.trust_refresh, 1)
    jobs = PeriodicTask(forwarder.catch_up, period)(), PeriodicTask(membership.rotate, period)()
    await stack.enter_async_context(background(*jobs))
    return membership, audit


def _unlisted(handlers: Mapping[str, Handler]) -> dict[str, list[str]]:
    """Return the skills that the card leaves out, each with its subscriptions."""
    return {
        name: [tag for tag in each.skill.tags if tag.startswith(TOPIC_TAG)]
        for name, each in handlers.items()
        if not (each.listed or each.is_internal)
    }
