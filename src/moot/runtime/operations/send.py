"""`ctx.send` and `ctx.publish`: messages that go through the outbox, and that nobody waits for.

A subscription is the tag `topic:NAME` on a skill, so any vendor's card can carry one.
"""

import msgspec
from msgspec.structs import replace

from moot.protocol.codec import digest
from moot.protocol.extensions import TOPIC_TAG
from moot.runtime.budget import Budget, Usage
from moot.runtime.failures import Exhausted
from moot.runtime.operations.call import CallRequest, look_up, peers_of
from moot.runtime.replay.records import Effect
from moot.runtime.state import RunState
from moot.store.outbox import MESSAGE
from moot.telemetry import trace_headers

# Nobody reports what a receiver used. So each gets a budget of its own, this many times smaller
# than the sender's, which makes every chain of sends end.
_SHRINK = 10


class OutboxMessage(msgspec.Struct):
    """A message in the outbox."""

    request: CallRequest
    message_id: str
    user: str
    budget: Budget
    trace: dict[str, str]
    key: str  # of the operation that sent it


async def send(run: RunState, key: str, requests: list[CallRequest]) -> None:
    peers_of(run)
    share = await _charge(run, len(requests))
    budget = run.account.offer(share, run.account.budget.seconds)
    for request in requests:
        message_id = digest([run.row.id, key, request.agent, request.skill])
        posted = OutboxMessage(
            request, message_id, run.spec.caller.user, budget, trace_headers(), key
        )
        run.enqueue(MESSAGE, message_id, posted)


async def publish(run: RunState, key: str, request: CallRequest, topic: str, tag: str) -> list[str]:
    peers = peers_of(run)
    user = run.spec.caller.user
    audience = await look_up(run, lambda: peers.audience(tag or TOPIC_TAG + topic, user))
    if topic:
        receivers = [(name, skill) for name, skills in audience.items() for skill in skills]
    else:  # Each other agent once. One with several such skills chooses among them itself.
        audience.pop(run.runtime.name, None)
        receivers = [(name, "" if skills[1:] else skills[0]) for name, skills in audience.items()]
    if receivers:
        await send(
            run, key, [replace(request, agent=name, skill=skill) for name, skill in receivers]
        )
    return sorted(audience)


async def _charge(run: RunState, receivers: int) -> Usage:
    """Pay one call for each receiver, or for none, and return each one's share."""
    account = run.account
    account.take_back(await account.reserve(run.replay.idle))  # This checks depth and tokens.
    if account.free.calls < receivers:
        raise Exhausted.of("calls", account.budget.calls)
    run.replay.emit(Effect("charge", usage=Usage(calls=receivers)))
    return Usage(1 + account.budget.calls // _SHRINK, account.budget.tokens // _SHRINK)
