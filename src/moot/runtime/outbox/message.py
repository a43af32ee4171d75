"""Delivers a message of `ctx.send` or `ctx.publish`."""

import msgspec

from moot.mesh.peers import Peers
from moot.protocol.codec import dumps
from moot.protocol.errors import InvalidParams, Unavailable
from moot.runtime import keys
from moot.runtime.operations.call import target_for
from moot.runtime.operations.child import Child, NotRunning
from moot.runtime.operations.send import OutboxMessage
from moot.runtime.state import Runtime
from moot.store.database import Statement
from moot.store.outbox import Delivery
from moot.store.tasks import Tasks

_SKILL = "message.metadata.skill"


async def deliver(runtime: Runtime, peers: Peers, delivery: Delivery) -> list[Statement]:
    """Send the message, and return the record of the task that it opened."""
    posted = msgspec.json.decode(delivery.body, type=OutboxMessage)
    request = posted.request
    if (listing := await peers.named(request.agent)) is None:
        raise NotRunning(f"{request.agent} is not running")
    child = Child(peers, target_for(listing, request, posted.message_id, posted.user), 0)
    with runtime.telemetry.sending(request.agent, posted.trace):
        parts = runtime.files.linked(request.parts, posted.user)
        try:
            await child.post(child.request(parts, request.metadata, posted.budget))
        except InvalidParams as error:
            # The gateway named this skill, so a deploy is likely to bring it, or bring it back.
            if request.metadata.keys() & {"topic", "tag"} and error.field == _SKILL:
                raise Unavailable(str(error)) from error
            raise
    key = keys.mark(posted.key, keys.Mark.SENT, posted.message_id)
    return [Tasks.record(delivery.task_id, key, dumps(child.target))]


def receiver(body: bytes) -> str:
    return msgspec.json.decode(body, type=OutboxMessage).request.agent
