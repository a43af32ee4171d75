"""Cancels a task that was delegated, and is no longer wanted."""

import msgspec

from moot.mesh.peers import Peers
from moot.protocol.errors import Unavailable
from moot.runtime.operations.child import Child, Target
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import Delivery

_SEARCHES = 4  # for a child whose opening message may still have been on its way


async def deliver(runtime: Runtime, peers: Peers, delivery: Delivery) -> list[Statement]:
    target = msgspec.json.decode(delivery.body, type=Target)
    gone = await Child(peers, target, 0).cancel() is None
    if gone and not target.task_id and delivery.attempts < _SEARCHES:
        raise Unavailable("the task to cancel has not appeared yet")
    return []
