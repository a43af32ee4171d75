"""Keeps track of which agents there are, and which of their instances are alive.

The store holds the truth, and each gateway holds a copy in memory. It brings that up to date every
second, and before it says that an agent is not there. A lease runs from when this gateway saw it
renewed, so no two clocks are ever compared. After a restart, every stored instance has one lease
in which to renew.
"""

import asyncio
import dataclasses
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from moot._utils.periodic import PeriodicTask
from moot.protocol.cards.model import Card, Extension
from moot.protocol.codec import digest
from moot.protocol.errors import Forbidden, NotFound
from moot.protocol.extensions import UNVERIFIED
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Document, Documents, clock
from moot.telemetry import log
from moot.telemetry.metrics import Metrics
from moot_gateway.registry.models import (
    AgentInstance,
    PastCard,
    Presence,
    RegisteredAgent,
    Served,
    newest,
)

_OVERLAP = 2000  # ms; a commit can become visible after one that was stamped later
_PATIENCE = 2  # seconds for which a request waits for a store that is silent
_REST = 1e-5  # seconds for each agent, so that look-ups that miss cannot keep a sync running
_MOST_CARDS = 50  # in an agent's history
_TRUST_CLAIM = re.compile(r"\s*urn:moot:ext:(un)?verified\b", re.IGNORECASE)
STORE_MEMORY = 86_400  # seconds for which a store that has gone is still reckoned with


class Registry:
    """Holds this gateway's copy of the registered agents, and writes changes to the store."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self.agents: dict[str, RegisteredAgent] = {}
        # Each is told when an agent is loaded, comes, goes, changes its card or is forgotten.
        self.watchers: list[Callable[[RegisteredAgent], Awaitable[None]]] = []
        self.on_renewal: Callable[[str, AgentInstance], None] = lambda name, instance: None
        self.syncing = PeriodicTask(self._sync, min(1, settings.registration_lease / 4))
        self._database, self._settings = database, settings
        self._presences = Documents(database, "instances", Presence)  # by NAME/INSTANCE
        self._cards = Documents(database, "cards", Card)  # by NAME/DIGEST: their histories
        self._forgotten = Documents(database, "forgotten", bool)  # by name, for other gateways
        self._served = Documents(database, "served-cards", Served)  # by name
        self._last_served: dict[str, str] = {}  # Each agent's card, as this gateway last saw it.
        self._unrecorded: set[str] = set()  # The agents that have changed since then.
        self._synced = self._changes = 0
        self._next_read = asyncio.Event()  # It is set once a read that has yet to begin is over.

    def named(self, name: str) -> RegisteredAgent | None:
        """Return an agent, running or not. NAME@VERSION keeps only that version's instances."""
        if (agent := self.agents.get(name)) or "@" not in name:
            return agent
        name, _, version = name.partition("@")
        if (agent := self.agents.get(name)) is None:
            return None
        instances = {key: m for key, m in agent.instances.items() if m.card.version == version}
        past = [each.card for each in agent.history.values() if each.card.version == version]
        if not (instances or past):
            return None
        card = newest(instances).card if instances else past[-1]
        return dataclasses.replace(agent, card=card, instances=instances, whole=agent)

    def is_external(self, name: str) -> bool:
        """Return whether `name` is a registered agent of another vendor."""
        return (agent := self.agents.get(name)) is not None and agent.is_external

    def live(self, name: str) -> RegisteredAgent | None:
        agent = self.named(name)
        return agent if agent is not None and agent.is_live else None

    async def look_up(self, name: str) -> RegisteredAgent | None:
        """Return what `named` does, even if the agent has only just joined at another gateway."""
        if (agent := self.named(name)) and agent.is_live:
            return agent
        await self.catch_up()
        return self.named(name)

    async def catch_up(self) -> bool:
        """Take in the instances that are stored by now. Return whether any agent changed.

        While the store is down no agent can join, so the copy in memory will do.
        """
        changes = self._changes
        if self._database.healthy:
            self.syncing.wake()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await self._next_read.wait()
        return self._changes != changes

    async def load(self) -> None:
        self._synced = await clock(self._database)
        cards = [card async for card in self._cards.scan()]
        for card in sorted(cards, key=lambda each: each.updated_at):
            _show(self._remember(card), card.value)
        async for served in self._served.scan():
            if agent := self.agents.get(served.key):
                _absorb_served(agent, served.value)
                self._last_served[agent.name] = served.value.card
        async for stored in self._presences.scan():
            await self._absorb(stored)
        for agent in list(self.agents.values()):
            if not agent.is_live:
                await self._changed(agent)

    def add_gauges(self, metrics: Metrics) -> None:
        """Report the numbers of agents and of instances at each scrape."""
        metrics.gauge("moot_registry_agents", "Agents that are known.", self._by_status, "status")
        metrics.gauge(
            "moot_registry_instances",
            "Their instances that are running.",
            lambda: sum(len(agent.instances) for agent in self.agents.values()),
        )

    def _by_status(self) -> dict[tuple[str, ...], float]:
        counts = Counter(
            "healthy" if agent.is_healthy else "failing" if agent.is_live else "down"
            for agent in self.agents.values()
        )
        return {(status,): counts[status] for status in ("healthy", "failing", "down")}

    def check_room(self, name: str) -> None:
        if name not in self.agents and len(self.agents) >= self._settings.max_agents:
            raise Forbidden(
                "The registry is full (max_agents); `moot register --remove NAME` makes room"
            )

    async def join(
        self,
        name: str,
        instance_id: str,
        card: Card,
        *,
        url: str,
        store: str,
        verified: bool,
        tag: str,
        unlisted: Mapping[str, list[str]] | None = None,
    ) -> None:
        """Add an instance, or give it a new card, which has been verified or allowed without."""
        self.check_room(name)
        card = marked(replace(card, signatures=[]), verified=verified)
        if store:
            card = replace(card, supported_interfaces=[])
        key = digest(card)
        await self._cards.put(f"{name}/{key}", card, version=0)
        presence = Presence(
            url, store, key, verified, time.time(), tag, unlisted={**(unlisted or {})}
        )
        await self._put(name, instance_id, presence)
        await self._record_served(name)
        if agent := self.agents.get(name):
            for old in _outdated(agent):
                await self._cards.delete(f"{name}/{old}")

    async def renew(self, name: str, instance_id: str, tag: str) -> bool:
        """Renew an instance's lease. Return False if it must join again, with its card."""
        instance = self.instance(name, instance_id)
        if instance is None or instance.presence.tag != tag:
            return False
        # An instance that is heard from stays listed, even while the store cannot say so.
        instance.expires = time.monotonic() + self._settings.registration_lease
        await self._put(name, instance_id, instance.presence)
        return True

    async def leave(self, name: str, instance_id: str) -> None:
        if instance := self.instance(name, instance_id):
            await self._put(name, instance_id, replace(instance.presence, left=True))
            await self._record_served(name)

    async def forget(self, name: str) -> None:
        """Take an agent out with its history, unless it is running. It may join again."""
        agent = self.agents.get(name)
        if agent is None or agent.is_live:
            return
        for key in list(agent.history):
            await self._cards.delete(f"{name}/{key}")
        await self._served.delete(name)
        await self._forgotten.put(name, True, ttl=STORE_MEMORY)
        await self._drop_if_forgotten(name)

    async def _drop_if_forgotten(self, name: str) -> None:
        """Its cards decide, since it may have come and gone again since it was forgotten."""
        agent = self.agents.get(name)
        if agent is None or agent.is_live:
            return
        for key in list(agent.history):
            if await self._cards.get(f"{name}/{key}"):
                return
        if not agent.is_live and self.agents.get(name) is agent:
            del self.agents[name]
            self._last_served.pop(name, None)
            await self._changed(agent)

    async def _sync(self) -> None:
        """Take in what other gateways have stored, and drop the instances that fell silent."""
        read, self._next_read = self._next_read, asyncio.Event()
        try:
            now = await clock(self._database)
            for stored in await self._presences.changed(self._synced - _OVERLAP):
                await self._absorb(stored)
        finally:
            read.set()
        for served in await self._served.changed(self._synced - _OVERLAP):
            if (known := self.agents.get(served.key)) and known.served != served.value:
                _absorb_served(known, served.value)
                await self._changed(known)
        for forgotten in await self._forgotten.changed(self._synced - _OVERLAP):
            await self._drop_if_forgotten(forgotten.key)
        self._synced, moment = now, time.monotonic()
        silent = [
            (agent, instance)
            for agent in self.agents.values()
            for instance in agent.instances.values()
            if instance.expires < moment
        ]
        for agent, instance in silent:
            if instance.expires < moment and agent.instances.get(instance.id) is instance:
                del agent.instances[instance.id]
                url = instance.presence.url
                # After a restart on the same port, the warning would be taken for the new process.
                if all(each.presence.url != url for each in agent.instances.values()):
                    log.warning("%s at %s fell silent", agent.name, url)
                await self._changed(agent)
                await self._presences.delete(
                    f"{agent.name}/{instance.id}", version=instance.version
                )
        for name in list(self._unrecorded):
            await self._record_served(name)
        await asyncio.sleep(_REST * len(self.agents))

    async def _record_served(self, name: str) -> None:
        """Store which card an agent serves, if that has changed. Several gateways store it once."""
        agent = self.agents.get(name)
        while agent and agent.is_live:
            key, unlisted = newest(agent.instances).presence.card, agent.unlisted
            if key == self._last_served.get(name) and unlisted == agent.served.unlisted:
                break
            stored = await self._served.get(name)
            agent.served = served = stored.value if stored else Served()
            if served.card != key or served.unlisted != unlisted:
                returns = served.returns
                latest, past, _ = agent.revisions()[0]
                if latest != key:
                    moment = max(await clock(self._database), past.first_seen + 1)
                    returns = [*returns, (key, moment)][-_MOST_CARDS:]
                served = Served(key, returns, unlisted)
                if not await self._served.put(
                    name, served, version=stored.version if stored else 0
                ):
                    continue
            agent.served, self._last_served[name] = served, key
        self._unrecorded.discard(name)

    def _remember(self, stored: Document[Card]) -> RegisteredAgent:
        name, _, key = stored.key.partition("/")
        agent = self.agents.setdefault(name, RegisteredAgent(name, stored.value))
        agent.history.setdefault(key, PastCard(stored.value, stored.updated_at))
        return agent

    def instance(self, name: str, instance_id: str) -> AgentInstance | None:
        agent = self.agents.get(name)
        return agent.instances.get(instance_id) if agent else None

    async def _put(self, name: str, instance_id: str, presence: Presence) -> None:
        key, ttl = (
            f"{name}/{instance_id}",
            self._settings.registration_lease if presence.left else None,
        )
        version = await self._presences.put(key, presence, ttl=ttl)
        await self._absorb(Document(key, presence, version or 0, 0))

    async def _absorb(self, stored: Document[Presence]) -> None:
        name, _, instance_id = stored.key.partition("/")
        presence, instance = stored.value, self.instance(name, instance_id)
        expires = time.monotonic() + self._settings.registration_lease
        if instance is not None and instance.presence == presence:
            if instance.version != stored.version:
                instance.version, instance.expires = stored.version, expires
                self.on_renewal(name, instance)
        elif presence.left:
            if instance is not None:
                del self.agents[name].instances[instance_id]
                await self._changed(self.agents[name])
        elif card := await self._cards.get(f"{name}/{presence.card}"):
            agent = self._remember(card)
            shared = agent.history[presence.card].card
            agent.instances[instance_id] = AgentInstance(
                instance_id, presence, shared, stored.version, expires
            )
            await self._changed(agent)

    async def _changed(self, agent: RegisteredAgent) -> None:
        _note_stores(agent)
        self._changes += 1
        self._unrecorded.add(agent.name)
        if agent.instances:
            if (card := newest(agent.instances).card) != agent.card:
                agent.card = card
            agent.verified = all(
                instance.presence.verified for instance in agent.instances.values()
            )
        for watcher in self.watchers:
            await watcher(agent)


def marked(card: Card, *, verified: bool) -> Card:
    """Return the card with the gateway's word on its trust, in place of any that the agent gave."""
    extensions = [each for each in card.capabilities.extensions if not _TRUST_CLAIM.match(each.uri)]
    if not verified:
        about = "Unverified: no key that this gateway trusts signed the agent's own card."
        extensions.append(Extension(UNVERIFIED, about))
    return replace(card, capabilities=replace(card.capabilities, extensions=extensions))


def _show(agent: RegisteredAgent, card: Card) -> None:
    """Give a stopped agent one of its stored cards, and the trust that it was marked with."""
    agent.card = card
    agent.verified = all(each.uri != UNVERIFIED for each in card.capabilities.extensions)


def _absorb_served(agent: RegisteredAgent, served: Served) -> None:
    agent.served = served
    if not agent.is_live and (past := agent.history.get(served.card)):
        _show(agent, past.card)


def _note_stores(agent: RegisteredAgent) -> None:
    now = time.monotonic()
    for store, went in list(agent.stores.items()):
        if went < now - STORE_MEMORY:
            del agent.stores[store]
        else:
            agent.stores[store] = min(went, now)
    agent.stores.update(
        (instance.presence.store, math.inf) for instance in agent.instances.values()
    )


def _outdated(agent: RegisteredAgent) -> list[str]:
    """Take the oldest cards out of a history that is too long, and give their keys."""
    running = {instance.presence.card for instance in agent.instances.values()}
    keys = [key for key in list(agent.history)[:-_MOST_CARDS] if key not in running]
    for key in keys:
        del agent.history[key]
    return keys


def no_such_agent(name: str) -> NotFound:
    return NotFound(f"No agent is named {name[:100]!r}")
