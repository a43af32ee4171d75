"""Builds the right forwarder for an agent."""

import httpx
from msgspec.structs import replace

from moot.client.transports.lean_http import Connections
from moot.files.service import Files
from moot.server.cards import Cards
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.forwarded import ForwardedTasks
from moot.trust.guard import Guard
from moot.trust.tokens import Signer
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.grants.deferred import DeferredTasks
from moot_gateway.grants.grants import Grants
from moot_gateway.proxy.affinity import Affinity
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.proxy.external_forwarder import ExternalForwarder
from moot_gateway.proxy.forwarder import Forwarder
from moot_gateway.proxy.parts import ProxyParts
from moot_gateway.proxy.task_list import PendingSends, TaskList
from moot_gateway.proxy.user_forwarder import UserForwarder
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.directory import TaskDirectory


class ForwarderFactory:
    """Holds what forwarders share, and makes one for each request.

    Attributes:
        balancer: Puts an agent's instances in order.
        pending: The sends that await their reply.
        deferred: The tasks of external agents that have waited for consent.
        directory: Lists the tasks of all callers.
        task_list: Lists a caller's tasks, at one agent or at all of them.
    """

    def __init__(
        self,
        *,
        settings: Settings,
        database: Database,
        http: httpx.AsyncClient,
        connections: Connections,
        signer: Signer,
        guard: Guard,
        cards: Cards,
        registry: Registry,
        external: ExternalAgents,
        forwarded: ForwardedTasks,
        directory: TaskDirectory,
        grants: Grants,
        files: Files,
    ) -> None:
        self.pending: PendingSends = {}
        self.directory = directory
        self.task_list = TaskList(
            self.for_agent,
            registry=registry,
            guard=guard,
            forwarded=forwarded,
            directory=self.directory,
        )
        self.balancer = Balancer(Affinity(database, settings))
        self.deferred = DeferredTasks(database, settings, files)
        self._external, self._grants = external, grants
        self._contexts = Documents(database, "foreign-contexts", bool)
        self._parts = ProxyParts(
            settings=settings,
            # The forwarder resumes a cut stream itself, so that it can move to another instance.
            instance_settings=replace(settings, reconnect_timeout=0),
            http=http,
            connections=connections,
            signer=signer,
            cards=cards,
            forwarded=forwarded,
            balancer=self.balancer,
            pending=self.pending,
            task_list=self.task_list,
        )

    def for_agent(self, agent: RegisteredAgent) -> Forwarder:
        """Return the service that passes requests on to `agent`."""
        if agent.is_external and self._external.may_have_oauth(agent.name):
            shared = self._external, self._contexts, self._grants, self.deferred
            return UserForwarder(self._parts, agent, *shared)
        if agent.is_external:
            return ExternalForwarder(self._parts, agent, self._external, self._contexts)
        return Forwarder(self._parts, agent)
