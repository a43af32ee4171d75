"""Tells a suspended parent that the task it waits for has ended, or asks a question."""

import msgspec

from moot.mesh.peers import Peers
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import Delivery


async def deliver(runtime: Runtime, peers: Peers, delivery: Delivery) -> list[Statement]:
    await peers.wake(*msgspec.json.decode(delivery.body, type=tuple[str, str]))
    return []
