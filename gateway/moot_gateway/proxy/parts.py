"""Holds what the forwarders of one gateway share."""

from dataclasses import dataclass

import httpx

from moot.client.transports.lean_http import Connections
from moot.server.cards import Cards
from moot.settings import Settings
from moot.store.forwarded import ForwardedTasks
from moot.trust.tokens import Signer
from moot_gateway.proxy.balancer import Balancer
from moot_gateway.proxy.task_list import PendingSends, TaskList


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyParts:
    """What the forwarders of one gateway share. A forwarder itself lasts for one request."""

    settings: Settings
    instance_settings: Settings  # These are for the connections to instances.
    http: httpx.AsyncClient
    connections: Connections  # These take the small calls to Moot's own agents.
    signer: Signer
    cards: Cards
    forwarded: ForwardedTasks
    balancer: Balancer
    pending: PendingSends
    task_list: TaskList
