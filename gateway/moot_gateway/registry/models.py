"""What the registry knows of an agent, of its instances and of its past cards."""

import hashlib
import re
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from moot.client.remote import Remote
from moot.protocol.cards.model import Card

LINK_SCHEME = "link"


class Presence(msgspec.Struct, omit_defaults=True):
    """One instance of an agent, as stored."""

    url: str
    store: str  # Empty for another vendor's agent.
    card: str  # Its key among the agent's cards.
    verified: bool
    since: float  # When it first showed this card.
    tag: str = ""  # What the instance calls this card, so that it need not send it again.
    left: bool = False
    unlisted: dict[str, list[str]] = {}  # the topics' tags of each skill that the card leaves out

    @property
    def is_linked(self) -> bool:
        """Whether it has no port, and is reached over its link."""
        return self.url.startswith(f"{LINK_SCHEME}:")


def link_id(name: str, instance_id: str) -> str:
    """Return the host in a linked instance's URL. No other agent's link can have it."""
    return hashlib.sha256(f"{name}/{instance_id}".encode()).hexdigest()[:32]


class Served(msgspec.Struct, omit_defaults=True):
    """Which of an agent's cards was served last, and when it went back to earlier ones."""

    card: str = ""
    returns: list[tuple[str, int]] = []  # Each is a card's key and a time in milliseconds.
    unlisted: dict[str, list[str]] = {}  # as in the presence of the instance that served it


@dataclass(eq=False)
class AgentInstance:
    """One running replica of an agent, with the figures that the balancer chooses by."""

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
    is_reached: bool = False  # It has answered, and has not failed since.
    probe_error: str = ""
    is_unreachable: bool = False  # It goes on renewing its lease, though its probes fail.

    def answered(self) -> None:
        """Note that the instance answered, even if its answer was a refusal."""
        self.failures, self.ejected_until = 0, 0
        self.is_reached, self.is_unreachable, self.probe_error = True, False, ""


class PastCard(NamedTuple):
    """A card in an agent's history."""

    card: Card
    first_seen: int  # milliseconds, by the database's clock


@dataclass(eq=False)
class RegisteredAgent:
    """An agent. Its card is that of its highest running version; among equals, the latest."""

    name: str
    card: Card
    verified: bool = False
    instances: dict[str, AgentInstance] = field(default_factory=dict)
    history: dict[str, PastCard] = field(default_factory=dict)  # by key, oldest first
    stores: dict[str, float] = field(default_factory=dict)  # when each went; infinite while here
    whole: "RegisteredAgent | None" = None  # of which this is one version
    served: Served = field(default_factory=Served)

    def revisions(self) -> list[tuple[str, PastCard, int]]:
        """Return each card's key, the card and its number of instances, newest first.

        A card that the agent went back to is listed again, and its instances count only there.
        """
        returns = [
            (key, PastCard(self.history[key].card, moment))
            for key, moment in self.served.returns
            if key in self.history
        ]
        ordered = sorted([*self.history.items(), *returns], key=lambda each: each[1].first_seen)
        running = Counter(instance.presence.card for instance in self.instances.values())
        return [(key, past, running.pop(key, 0)) for key, past in reversed(ordered)]

    def at_store(self, store: str | None) -> list[AgentInstance]:
        """Return the instances that serve a store, or with None those that serve any."""
        stored = (each for each in self.instances.values() if each.presence.store)
        return [each for each in stored if store in (None, each.presence.store)]

    def standbys(self) -> set[str]:
        """Return the URLs of the instances with older code, as long as a newer one answers."""
        if len(instances := list(self.instances.values())) < 2:
            return set()
        skills, now = self.skill_tags.keys(), time.monotonic()
        older = [
            each
            for each in instances
            if each.card.version != self.card.version
            or skills - {skill.id for skill in each.card.skills} - each.presence.unlisted.keys()
        ]
        answers = any(each.ejected_until <= now for each in instances if each not in older)
        return {each.presence.url for each in older if answers}

    @property
    def unlisted(self) -> dict[str, list[str]]:
        return (newest(self.instances).presence if self.instances else self.served).unlisted

    @property
    def skill_tags(self) -> dict[str, list[str]]:
        """The tags of each skill, with the skills that the card leaves out. Show it to nobody."""
        return {skill.id: skill.tags for skill in self.card.skills} | self.unlisted

    @property
    def is_live(self) -> bool:
        return bool(self.instances)

    @property
    def is_healthy(self) -> bool:
        now = time.monotonic()
        # A copy, since searches ask from another thread.
        return any(instance.ejected_until <= now for instance in list(self.instances.values()))

    @property
    def is_external(self) -> bool:
        """Another vendor's agent. Moot's own are stored without the addresses in their cards."""
        return bool(self.card.supported_interfaces)


def newest(instances: dict[str, AgentInstance]) -> AgentInstance:
    return max(instances.values(), key=lambda m: (version_order(m.card.version), m.presence.since))


def version_order(version: str) -> tuple[list[int], bool]:
    """1.10 comes after 1.9, and 2.0 after 2.0-beta. Versions without numbers are all equal."""
    found = re.match(r"[vV]?(\d{1,18}(?:\.\d{1,18})*)(-?)", version)
    return ([int(part) for part in found[1].split(".")], not found[2]) if found else ([], True)
