"""The parts that one gateway's process shares among its routes."""

from dataclasses import dataclass

import httpx

from moot.server.address import Addresses
from moot.server.cards import Cards
from moot.settings import Settings
from moot.store.database import Database
from moot.store.forwarded import Ledger
from moot.trust.tokens import Signer
from moot_gateway.config import Config
from moot_gateway.keys import Keys
from moot_gateway.pool import Pools
from moot_gateway.registry import Registry
from moot_gateway.search import Search


@dataclass
class Gateway:
    settings: Settings
    config: Config
    addresses: Addresses
    database: Database
    http: httpx.AsyncClient
    signer: Signer
    keys: Keys
    cards: Cards
    registry: Registry
    search: Search
    ledger: Ledger
    pools: Pools
