"""Which agents there are, and which of their instances are alive.

The store holds the truth and each gateway a copy in memory, which it brings up to date every
second. A lease runs from when this gateway saw it renewed, so no two clocks are ever compared,
and after a restart every stored instance has one lease in which to renew.
"""

import dataclasses
import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moot.client.remote import Remote
from moot.protocol.cards.model import Card, Extension
from moot.protocol.codec import digest
from moot.protocol.errors import Forbidden
from moot.protocol.extensions import UNVERIFIED
from moot.settings import Settings
from moot.store.database import Database
from moot.store.documents import Document, Documents, clock
from moot.telemetry import log

_OVERLAP = 2000  # ms; a commit can become visible after one that was stamped later
_MOST_CARDS = 50  # in an agent's history
_TRUST_CLAIM = re.compile(r"\s*urn:moot:ext:(un)?verified\b", re.IGNORECASE)
STORE_MEMORY = 86_400  # seconds for which a store that has gone is still reckoned with


class Presence(msgspec.Struct, omit_defaults=True):
    """One instance of an agent, as stored."""

    url: str
    store: str  # Empty for another vendor's agent.
    card: str  # Its key among the agent's cards.
    verified: bool
    since: float  # When it first showed this card.
    tag: str = ""  # What the instance calls this card, so that it need not send it again.
    left: bool = False


@dataclass(eq=False)
class AgentInstance:
    id: str
    presence: Presence
    card: Card
    version: int
    expires: float
    in_flight: int = 0
    remote: Remote | None = None
    turn: int = 0  # when it was last chosen
    failures: int = 0  # in a row
    ejected_until: float = 0


class PastCard(NamedTuple):
    card: Card
    first_seen: int  # milliseconds, by the database's clock


@dataclass(eq=False)
class RegisteredAgent:
    """An agent. Its card is that of its highest running version; among equals, the latest."""

    name: str
    card: Card
    verified: bool = False
    members: dict[str, AgentInstance] = field(default_factory=dict)
    history: dict[str, PastCard] = field(default_factory=dict)  # by key, oldest first
    stores: dict[str, float] = field(default_factory=dict)  # when each went; infinite while here
    whole: "RegisteredAgent | None" = None  # of which this is one version

    @property
    def is_live(self) -> bool:
        return bool(self.members)

    @property
    def is_healthy(self) -> bool:
        now = time.monotonic()
        # A copy, since searches ask from another thread.
        return any(member.ejected_until <= now for member in list(self.members.values()))

    @property
    def is_foreign(self) -> bool:
        """Another vendor's agent. Moot's own are stored without the addresses in their cards."""
        return bool(self.card.supported_interfaces)


class Registry:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.entries: dict[str, RegisteredAgent] = {}
        # Each is told when an agent comes, goes or changes its card.
        self.watchers: list[Callable[[RegisteredAgent], Awaitable[None]]] = []
        self._database, self._settings = database, settings
        self._instances = Documents(database, "instances", Presence)  # by NAME/INSTANCE
        self._cards = Documents(database, "cards", Card)  # by NAME/DIGEST: their histories
        self._forgotten = Documents(database, "forgotten", bool)  # by name, for other gateways
        self._synced = 0

    def named(self, name: str) -> RegisteredAgent | None:
        """An agent, running or not. NAME@VERSION gives it with only that version's instances."""
        if (entry := self.entries.get(name)) or "@" not in name:
            return entry
        name, _, version = name.partition("@")
        if (entry := self.entries.get(name)) is None:
            return None
        members = {key: m for key, m in entry.members.items() if m.card.version == version}
        past = [each.card for each in entry.history.values() if each.card.version == version]
        if not (members or past):
            return None
        card = _foremost(members).card if members else past[-1]
        return dataclasses.replace(entry, card=card, members=members, whole=entry)

    def live(self, name: str) -> RegisteredAgent | None:
        entry = self.named(name)
        return entry if entry is not None and entry.is_live else None

    async def load(self) -> None:
        self._synced = await clock(self._database)
        cards = [card async for card in self._cards.scan()]
        for card in sorted(cards, key=lambda each: each.updated_at):
            self._remember(card).card = card.value
        async for instance in self._instances.scan():
            await self._absorb(instance)

    def check_room(self, name: str) -> None:
        if name not in self.entries and len(self.entries) >= self._settings.max_agents:
            raise Forbidden(
                "The registry is full (max_agents); `moot register --remove NAME` makes room"
            )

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
        self.check_room(name)
        card = marked(replace(card, signatures=[]), verified=verified)
        if store:
            card = replace(card, supported_interfaces=[])
        key = digest(card)
        await self._cards.put(f"{name}/{key}", card, version=0)
        await self._put(name, instance, Presence(url, store, key, verified, time.time(), tag))
        if entry := self.entries.get(name):
            for old in _outdated(entry):
                await self._cards.delete(f"{name}/{old}")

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

    async def forget(self, name: str) -> None:
        """Take an agent out with its history, unless it is running. It may join again."""
        entry = self.entries.get(name)
        if entry is None or entry.is_live:
            return
        for key in list(entry.history):
            await self._cards.delete(f"{name}/{key}")
        await self._forgotten.put(name, True, ttl=STORE_MEMORY)
        await self._drop_if_forgotten(name)

    async def _drop_if_forgotten(self, name: str) -> None:
        """Its cards decide, since it may have come and gone again since it was forgotten."""
        entry = self.entries.get(name)
        if entry is None or entry.is_live:
            return
        for key in list(entry.history):
            if await self._cards.get(f"{name}/{key}"):
                return
        if not entry.is_live and self.entries.get(name) is entry:
            del self.entries[name]

    async def sync(self) -> None:
        """Take in what other gateways have stored, and drop the instances that fell silent."""
        now = await clock(self._database)
        for instance in await self._instances.changed(self._synced - _OVERLAP):
            await self._absorb(instance)
        for forgotten in await self._forgotten.changed(self._synced - _OVERLAP):
            await self._drop_if_forgotten(forgotten.key)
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

    def _remember(self, stored: Document[Card]) -> RegisteredAgent:
        name, _, key = stored.key.partition("/")
        entry = self.entries.setdefault(name, RegisteredAgent(name, stored.value))
        entry.history.setdefault(key, PastCard(stored.value, stored.updated_at))
        return entry

    def _member(self, name: str, instance: str) -> AgentInstance | None:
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
            entry = self._remember(card)
            shared = entry.history[presence.card].card
            entry.members[instance] = AgentInstance(
                instance, presence, shared, stored.version, expires
            )
            await self._changed(entry)

    async def _changed(self, entry: RegisteredAgent) -> None:
        _note_stores(entry)
        if entry.members:
            if (card := _foremost(entry.members).card) != entry.card:
                entry.card = card
            entry.verified = all(member.presence.verified for member in entry.members.values())
        for watcher in self.watchers:
            await watcher(entry)


def marked(card: Card, *, verified: bool) -> Card:
    """The card with the gateway's word on its trust, in place of any that the agent gave."""
    extensions = [each for each in card.capabilities.extensions if not _TRUST_CLAIM.match(each.uri)]
    if not verified:
        about = "Unverified: no key that this gateway trusts signed the agent's own card."
        extensions.append(Extension(UNVERIFIED, about))
    return replace(card, capabilities=replace(card.capabilities, extensions=extensions))


def _foremost(members: dict[str, AgentInstance]) -> AgentInstance:
    return max(members.values(), key=lambda m: (version_order(m.card.version), m.presence.since))


def version_order(version: str) -> tuple[list[int], bool]:
    """1.10 comes after 1.9, and 2.0 after 2.0-beta. Versions without numbers are all equal."""
    found = re.match(r"[vV]?(\d{1,18}(?:\.\d{1,18})*)(-?)", version)
    return ([int(part) for part in found[1].split(".")], not found[2]) if found else ([], True)


def _note_stores(entry: RegisteredAgent) -> None:
    now = time.monotonic()
    for store, went in list(entry.stores.items()):
        if went < now - STORE_MEMORY:
            del entry.stores[store]
        else:
            entry.stores[store] = min(went, now)
    entry.stores.update((member.presence.store, math.inf) for member in entry.members.values())


def _outdated(entry: RegisteredAgent) -> list[str]:
    """Take the oldest cards out of a history that is too long, and give their keys."""
    running = {member.presence.card for member in entry.members.values()}
    keys = [key for key in list(entry.history)[:-_MOST_CARDS] if key not in running]
    for key in keys:
        del entry.history[key]
    return keys
