"""Chooses which replica of an agent gets a request.

The instance with the fewest requests in flight comes first, and one that has just failed is ejected
for a while, which puts it last. The balancer sends nothing: the dispatcher tries the instances in
the order given, and reports how each attempt went.

A *location* says where a task can be served. It is the task's store and the agent's version.
"""

import time
from itertools import count

from moot._utils import backoff
from moot.protocol import types as t
from moot.protocol.errors import Busy, Retryable
from moot.telemetry import log
from moot_gateway.proxy.affinity import Affinity, Claim, split_location
from moot_gateway.registry.models import AgentInstance, RegisteredAgent

_FIRST_EJECTION, _LONGEST_EJECTION = 2, 30


class Balancer:
    """Puts an agent's instances in order, and keeps the figures that the order rests on."""

    def __init__(self, affinity: Affinity) -> None:
        self._affinity = affinity
        self._turns = count(1)

    def for_location(
        self, agent: RegisteredAgent, location: str, *, runs: bool
    ) -> list[AgentInstance]:
        """Return the instances that can serve a task at `location`, best first.

        With `runs`, the request will run the task, which would fail under another version.
        """
        store, version = split_location(location)
        everywhere = (agent.whole or agent).instances.values()
        instances = [each for each in everywhere if each.presence.store == store]
        if runs:
            instances = [each for each in instances if each.card.version == version] or instances
        return _in_order(instances)

    def for_new_task(self, agent: RegisteredAgent, message: t.Message) -> list[AgentInstance]:
        """Return the instances for a message that opens a task, best first.

        Those that match the agent's card come first. Older versions only stand in for them.
        """
        instances = list(agent.instances.values())
        if len(instances) < 2:
            return instances
        wanted, version, now = message.metadata.get("skill"), agent.card.version, time.monotonic()

        def rank(instance: AgentInstance) -> tuple[bool, bool, bool]:
            lacks = wanted is not None and all(skill.id != wanted for skill in instance.card.skills)
            return lacks, instance.ejected_until > now, instance.card.version != version

        return sorted(_in_order(instances), key=rank)

    def by_store(self, agent: RegisteredAgent) -> list[list[AgentInstance]]:
        """Return all of the instances, best first, in one group for each store."""
        groups: dict[str, list[AgentInstance]] = {}
        for instance in _in_order(list(agent.instances.values())):
            groups.setdefault(instance.presence.store, []).append(instance)
        return list(groups.values())

    async def claim_store(
        self, agent: RegisteredAgent, owner: str, message: t.Message, best: AgentInstance
    ) -> Claim:
        """Settle a message's store: that of `best`, unless it is bound to another already."""
        best.in_flight += 1  # Otherwise a burst would all choose it while this claim waits.
        try:
            return await self._affinity.claim(agent, owner, message, best.presence.store)
        finally:
            best.in_flight -= 1

    async def release_store(self, claim: Claim) -> bool:
        """Undo the claim of a message that never ran. Return whether it may go elsewhere."""
        return await self._affinity.release(claim)

    def attempting(self, instance: AgentInstance) -> None:
        """Note that a request is about to go to this instance."""
        instance.turn = next(self._turns)
        if instance.failures:  # This request is its trial, and others wait for the result.
            _eject(instance, _FIRST_EJECTION)

    def failed(self, agent: RegisteredAgent, instance: AgentInstance, error: Retryable) -> None:
        """Eject the instance, for longer after each failure in a row. A busy one has not failed."""
        if isinstance(error, Busy):
            instance.answered()
            return
        if not instance.failures:
            log.warning("%s at %s is failing: %s", agent.name, instance.presence.url, error)
        _eject(instance, backoff.delay(instance.failures, _FIRST_EJECTION, _LONGEST_EJECTION))
        instance.failures, instance.is_reached = instance.failures + 1, False


def _eject(instance: AgentInstance, seconds: float) -> None:
    if not instance.probe_error:  # That keeps it out until it answers.
        instance.ejected_until = time.monotonic() + seconds


def _in_order(instances: list[AgentInstance]) -> list[AgentInstance]:
    """An ejected instance is still tried when no other answers. Equals take turns."""
    if len(instances) > 1:
        now = time.monotonic()
        instances.sort(key=lambda each: (each.ejected_until > now, each.in_flight, each.turn))
    return instances
