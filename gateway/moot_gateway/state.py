"""Holds the parts of one running gateway."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from moot.files.service import Files
from moot.server.address import Addresses
from moot.server.cards import Cards
from moot.server.pipeline import RequestPipeline
from moot.settings import Settings
from moot.store.database import Database
from moot.store.forwarded import ForwardedTasks
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.grants.grants import Grants
from moot_gateway.links.hub import LinkHub
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.proxy.drain import Drain
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.proxy.waits import MeshWaits
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search
from moot_gateway.router.service import Router
from moot_gateway.tasks.stores import AgentStores
from moot_gateway.tasks.user_requests import UserRequests


@dataclass(frozen=True, kw_only=True)
class Gateway:
    """Only the wiring in `app` and `features` sees this. Other modules are given what they use."""

    settings: Settings
    config: Mapping[str, Any]  # This is the whole of moot.toml.
    addresses: Addresses
    database: Database
    http: httpx.AsyncClient
    links: LinkHub
    keys: MeshKeyring
    cards: Cards
    registry: Registry
    stores: AgentStores
    search: Search
    external: ExternalAgents
    forwarded: ForwardedTasks
    forwarders: ForwarderFactory
    requests: UserRequests
    grants: Grants
    router: Router
    waits: MeshWaits
    files: Files
    drain: Drain
    pipeline: RequestPipeline
