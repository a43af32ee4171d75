"""The parts that one gateway's process shares among its routes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import httpx

from moot.server.address import Addresses
from moot.server.cards import Cards
from moot.server.service import Service
from moot.settings import Settings
from moot.store.database import Database
from moot.store.forwarded import ForwardedTasks
from moot.trust.tokens import Signer
from moot_gateway.admin.mesh_keyring import MeshKeyring
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.registry.registry import Registry
from moot_gateway.registry.search import Search

if TYPE_CHECKING:
    from moot_gateway.external.agents import ForeignAgents


@dataclass
class Gateway:
    settings: Settings
    config: Mapping[str, Any]  # moot.toml
    addresses: Addresses
    database: Database
    http: httpx.AsyncClient
    signer: Signer
    keys: MeshKeyring
    cards: Cards
    registry: Registry
    search: Search
    ledger: ForwardedTasks
    pools: Balancer
    # The sends that await their reply, each as (owner, agent, messageId).
    sending: dict[object, tuple[str, str, str]] = field(default_factory=dict)
    # Set by the features that make them.
    router: Service = field(init=False)
    foreign: "ForeignAgents" = field(init=False)
