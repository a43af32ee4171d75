"""Keeps a repeated messageId and a conversation each to one of an agent's stores.

Where an agent has had several stores, the choice is committed before the message is sent. With
one there is no choice, and it is only remembered in memory, in case a second store appears.
"""

import time
from collections import OrderedDict
from typing import NamedTuple

from moot.protocol.codec import digest
from moot.protocol.types import Message
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.forwarded import ForwardedTasks
from moot_gateway.registry.models import AgentInstance, RegisteredAgent
from moot_gateway.registry.registry import STORE_MEMORY

_MOST_RECENT = 50_000


def location_of(instance: AgentInstance) -> str:
    """Return where the instance's tasks can be served: its store and its agent's version."""
    store = instance.presence.store
    return f"{store}@{instance.card.version}" if store else ""


def split_location(location: str) -> tuple[str, str]:
    """Return the store and the version of a location."""
    store, _, version = location.partition("@")
    return store, version


class Claim(NamedTuple):
    """The store that was chosen for a message, with what it takes to undo the choice."""

    store: str
    is_free: bool  # False if an earlier request had made the choice
    written: dict[str, int]  # the keys that this claim made, and their versions
    recent: int | None = None


class Affinity:
    """Binds messages and conversations to stores, in a way that all gateways share."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._settings = settings
        self._chosen = Documents(database, "places", str)
        self._forwarded = ForwardedTasks(database)
        self._recent: OrderedDict[int, str] = OrderedDict()

    async def claim(self, agent: RegisteredAgent, owner: str, message: Message, free: str) -> Claim:
        """Return the store for this message, which is `free` unless it is bound to another."""
        recent = hash((agent.name, owner, message.message_id))
        if (known := self._recent.get(recent)) is not None:
            return Claim(known, False, {})
        if len(agent.stores) < 2:
            self._recent[recent] = free
            if len(self._recent) > _MOST_RECENT:
                self._recent.popitem(last=False)
            return Claim(free, True, {}, recent)
        written: dict[str, int] = {}
        store = free
        if message.context_id:
            store = await self._conversation(agent, owner, message.context_id, free, written)
        key = digest([agent.name, owner, "message", message.message_id])
        store = await self._take(key, store, written)
        return Claim(store, len(written) == 1 + bool(message.context_id), written)

    async def release(self, claim: Claim) -> bool:
        """Undo a claim whose message never ran. False if it still may not go elsewhere."""
        if claim.recent is not None:
            self._recent.pop(claim.recent, None)
        undone = [await self._chosen.delete(key, version=v) for key, v in claim.written.items()]
        return claim.is_free and all(undone)

    async def _conversation(
        self,
        agent: RegisteredAgent,
        owner: str,
        context_id: str,
        free: str,
        written: dict[str, int],
    ) -> str:
        for task in await self._forwarded.latest(owner, agent.name, context_id, 1):
            if self._is_present(agent, store := split_location(task.route.store)[0]):
                return store
        # It has no task yet, or none whose store is still there.
        key = digest([agent.name, owner, "context", context_id])
        if (old := await self._chosen.get(key)) and not self._is_present(agent, old.value):
            await self._chosen.delete(key, version=old.version)
        return await self._take(key, free, written)

    def _is_present(self, agent: RegisteredAgent, store: str) -> bool:
        """A conversation waits one lease for its store to come back, then goes on elsewhere."""
        seen = agent.stores.get(store)
        return seen is not None and time.monotonic() - seen < self._settings.registration_lease

    async def _take(self, key: str, store: str, written: dict[str, int]) -> str:
        while True:
            if version := await self._chosen.put(key, store, version=0, ttl=STORE_MEMORY):
                written[key] = version
                return store
            # Writing it again changes its version, so that its maker can no longer release it.
            found = await self._chosen.get(key)
            if found and await self._chosen.put(
                key, found.value, version=found.version, ttl=STORE_MEMORY
            ):
                return found.value
