"""Which agents there are, and which of their instances are alive.

The store holds the truth and each gateway a copy in memory, which it brings up to date every
second. A lease runs from when this gateway saw it renewed, so no two clocks are ever compared,
and after a restart every stored instance has one lease in which to renew.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from moot.client.remote import Remote
from moot.protocol.card import Card
from moot.protocol.codec import digest
from moot.protocol.errors import Forbidden
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Document, Documents, clock
from moot.telemetry import log

_OVERLAP = 2000  # ms; a commit can become visible after one that was stamped later


class Presence(msgspec.Struct, omit_defaults=True):
    """One instance of an agent, as stored."""

    url: str
    store: str  # Empty for another vendor's agent.
    card: str  # Its key among the agent's cards.
    verified: bool
    since: float  # When it first showed this card; the latest card speaks for the agent.
    tag: str = ""  # What the instance calls this card, so that it need not send it again.
    left: bool = False


@dataclass(eq=False)
class Member:
    id: str
    presence: Presence
    card: Card
    version: int
    expires: float
    in_flight: int = 0
    remote: Remote | None = None


@dataclass(eq=False)
class Entry:
    name: str
    card: Card
    verified: bool = False
    members: dict[str, Member] = field(default_factory=dict)

    @property
    def is_live(self) -> bool:
        return bool(self.members)

    @property
    def is_foreign(self) -> bool:
        """Another vendor's agent. Moot's own are stored without the addresses in their cards."""
        return bool(self.card.supported_interfaces)


class Registry:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.entries: dict[str, Entry] = {}
        # Each is told when an agent comes, goes or changes its card.
        self.watchers: list[Callable[[Entry], Awaitable[None]]] = []
        self._database, self._settings = database, settings
        self._instances = Documents(database, "instances", Presence)  # by NAME/INSTANCE
        self._cards = Documents(database, "cards", Card)  # by NAME/DIGEST: all there have been
        self._synced = 0

    def live(self, name: str) -> Entry | None:
        entry = self.entries.get(name)
        return entry if entry is not None and entry.is_live else None

    async def load(self) -> None:
        self._synced = await clock(self._database)
        cards = [card async for card in self._cards.scan()]
        for card in sorted(cards, key=lambda each: each.updated_at):
            name = card.key.partition("/")[0]
            self.entries[name] = Entry(name, card.value)
        async for instance in self._instances.scan():
            await self._absorb(instance)

    async def join(
        self,
        name: str,
        instance: str,
        card: Card,
        *,
        url: str,
        store: str,
        verified: bool,
        tag: str,
    ) -> None:
        """Add an instance, or give it a new card, which has been verified or allowed without."""
        if name not in self.entries and len(self.entries) >= self._settings.max_agents:
            raise Forbidden("The registry is full (max_agents)")
        card = replace(card, signatures=[])
        if store:
            card = replace(card, supported_interfaces=[])
        key = digest(card)
        await self._cards.put(f"{name}/{key}", card, version=0)
        await self._put(name, instance, Presence(url, store, key, verified, time.time(), tag))

    async def renew(self, name: str, instance: str, tag: str) -> bool:
        """False if the instance must join again, with its card."""
        member = self._member(name, instance)
        if member is None or member.presence.tag != tag:
            return False
        # An instance that is heard from stays listed, even while the store cannot say so.
        member.expires = time.monotonic() + self._settings.registration_lease
        await self._put(name, instance, member.presence)
        return True

    async def leave(self, name: str, instance: str) -> None:
        if member := self._member(name, instance):
            await self._put(name, instance, replace(member.presence, left=True))

    async def sync(self) -> None:
        """Take in what other gateways have stored, and drop the instances that fell silent."""
        now = await clock(self._database)
        for instance in await self._instances.changed(self._synced - _OVERLAP):
            await self._absorb(instance)
        self._synced, moment = now, time.monotonic()
        silent = [
            (entry, member)
            for entry in self.entries.values()
            for member in entry.members.values()
            if member.expires < moment
        ]
        for entry, member in silent:
            if member.expires < moment and entry.members.get(member.id) is member:
                del entry.members[member.id]
                log.warning("%s at %s fell silent", entry.name, member.presence.url)
                await self._changed(entry)
                await self._instances.delete(f"{entry.name}/{member.id}", version=member.version)

    def _member(self, name: str, instance: str) -> Member | None:
        entry = self.entries.get(name)
        return entry.members.get(instance) if entry else None

    async def _put(self, name: str, instance: str, presence: Presence) -> None:
        key, ttl = (
            f"{name}/{instance}",
            self._settings.registration_lease if presence.left else None,
        )
        version = await self._instances.put(key, presence, ttl=ttl)
        await self._absorb(Document(key, presence, version or 0, 0))

    async def _absorb(self, stored: Document[Presence]) -> None:
        name, _, instance = stored.key.partition("/")
        presence, member = stored.value, self._member(name, instance)
        expires = time.monotonic() + self._settings.registration_lease
        if member is not None and member.presence == presence:
            if member.version != stored.version:
                member.version, member.expires = stored.version, expires
        elif presence.left:
            if member is not None:
                del self.entries[name].members[instance]
                await self._changed(self.entries[name])
        elif card := await self._cards.get(f"{name}/{presence.card}"):
            entry = self.entries.setdefault(name, Entry(name, card.value))
            entry.members[instance] = Member(
                instance, presence, card.value, stored.version, expires
            )
            await self._changed(entry)

    async def _changed(self, entry: Entry) -> None:
        if entry.members:
            newest = max(entry.members.values(), key=lambda member: member.presence.since)
            if newest.card != entry.card:
                entry.card = newest.card
            entry.verified = all(member.presence.verified for member in entry.members.values())
        for watcher in self.watchers:
            await watcher(entry)
