"""Fetches one external agent's card, checks that it can be trusted, and connects to the agent."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec
from msgspec.structs import replace

from moot.client.cards import check_url, fetch_card
from moot.client.credentials import LOOPBACK, UrlOrigin, static
from moot.client.remote import Remote
from moot.client.secrets import Outbound
from moot.client.user_oauth import UserOAuth, check_oauth, check_transport, filled_oauth
from moot.protocol import types as t
from moot.protocol.cards.fields import load_document
from moot.protocol.cards.model import Capabilities, Card
from moot.protocol.cards.reader import read_card
from moot.protocol.codec import dumps
from moot.protocol.errors import (
    A2AError,
    BadCard,
    Forbidden,
    NotFound,
    TimedOut,
    Unauthenticated,
    Unavailable,
)
from moot.protocol.operations import GET_TASK
from moot.settings import Settings
from moot.trust.keys import Jwk
from moot.trust.signing import Changed, verify_card
from moot_gateway.external.card_oauth import with_card


class AgentTable(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An [agents.NAME] table that has a `url`."""

    url: str  # of the card, or the agent's base URL
    allow_unsigned: bool = False
    credentials: Outbound | None = None
    poll: Annotated[float, msgspec.Meta(gt=0)] | None = None  # seconds between looks at the card
    oauth: UserOAuth | bool = False

    def __post_init__(self) -> None:
        check_oauth(self.oauth, self.credentials)


class Source(AgentTable, frozen=True):
    """Where an agent comes from. It is stored, and holds no secret."""

    added_by: str = ""  # Empty for an operator; otherwise whatever imported it.
    card: dict[str, Any] | None = None  # Stands in for the card at `url`, which is then not read.
    hosts: tuple[str, ...] = ("*",)  # Those that its card may be on, or may name.


class CheckedCard(NamedTuple):
    """A card that has been accepted, with whether a trusted key signed it."""

    card: Card
    verified: bool
    warnings: list[str]


class TrustedKeys(NamedTuple):
    """The keys that the operator trusts to sign the card of `name`."""

    name: str
    keys: list[Jwk]
    exclusive: bool  # The name belongs to these keys: no other card may have it.


def check_card(raw: bytes, url: str, trust: TrustedKeys, allow_unsigned: bool) -> CheckedCard:
    """Read a card, or only its signed fields if it has a trusted signature. Raises BadCard."""
    try:
        signed = verify_card(load_document(raw), trust.keys).document
    except BadCard as error:
        card, warnings = read_card(raw, url)
        if trust.exclusive:
            raise BadCard(f"the name {trust.name} belongs to a trusted key, and {error}") from None
        if isinstance(error, Changed):
            raise
        if not allow_unsigned:
            raise BadCard(
                f"{error}; trust its signer's key with `moot keys trust`, or list it as "
                "unverified with --allow-unsigned (allow_unsigned in moot.toml)"
            ) from None
        return CheckedCard(card, False, warnings)
    card, warnings = read_card(signed, url)
    return CheckedCard(card, True, warnings)


def check_host(hosts: tuple[str, ...], target: UrlOrigin) -> None:
    """Others' text must not aim the gateway at hosts that the operator never named."""
    if "*" in hosts or (target.is_local and hosts[0] in LOOPBACK):
        return
    if not any(f".{target.host}".endswith(f".{host.lower()}") for host in hosts):
        raise BadCard(f"{target.host[:100]} is not the catalogue's host; add it to `hosts`")


def proxied_card(card: Card) -> Card:
    """Return the card with only what the gateway can honour.

    It streams whatever the agent does, by polling. A webhook would come straight from the agent,
    in the agent's version, and an extended card would be the gateway's, not the caller's.
    """
    return replace(
        card,
        capabilities=Capabilities(True, False, card.capabilities.extensions, False),
        # A query can hold a key.
        supported_interfaces=[
            replace(each, url=each.url.partition("?")[0]) for each in card.supported_interfaces
        ],
        security_schemes={},
        security_requirements=[],
        skills=[replace(skill, security_requirements=[]) for skill in card.skills],
    )


class Upstream:
    """Holds one external agent's latest card, and the `remote` that calls it."""

    def __init__(self, source: Source, http: httpx.AsyncClient, settings: Settings) -> None:
        """Raises UsageError for a bad URL or a missing secret."""
        check_url(source.url)
        self.source = source
        self.remote: Remote | None = None
        # A call found its endpoint down, which a card on another host would never show.
        self.suspect = False
        self._http, self._settings = http, settings
        self.credentials = source.credentials.provider(http) if source.credentials else None
        if source.oauth:
            check_transport(source.url, "oauth")
            filled_oauth(source.oauth, "oauth")
        self._raw = b"" if source.card is None else dumps(source.card)
        self._url, self._etag = source.url, ""
        self._checked: tuple[object, CheckedCard] | None = None
        self._replaced: list[Remote] = []

    async def fetch(self) -> bool:
        """Take the latest card; True if it replaces another. Raises BadCard or Unavailable."""
        if self.source.card is not None:
            if len(self._raw) > self._settings.max_card:
                raise BadCard(f"the card is over max_card ({self._settings.max_card} bytes)")
            return False
        quick = replace(self._settings, idle_timeout=self._probe_timeout)
        try:
            found = await fetch_card(
                self._http,
                self.source.url,
                settings=quick,
                credentials=self.credentials,
                etag=self._etag,
                check_redirect=partial(check_host, self.source.hosts),
            )
        except Unavailable:
            raise
        except (Unauthenticated, Forbidden) as error:
            advice = "check its credentials" if self.credentials else "it needs credentials"
            raise BadCard(f"the agent would not give its card ({error}); {advice}") from None
        except NotFound as error:
            raise BadCard(str(error)) from None
        except A2AError as error:
            raise Unavailable(f"the agent did not give its card: {error}") from None
        before = self._raw
        if found is not None:
            self._raw, self._url, self._etag = found.raw, found.url, found.etag
        return before not in (b"", self._raw)

    @property
    def resource(self) -> str:
        """The agent's base URL, which users' grants are for."""
        return self.source.url.partition("?")[0].partition("/.well-known/")[0].rstrip("/")

    def oauth(self) -> UserOAuth:
        """Return how its users' grants are obtained. Call it once the card has been accepted."""
        assert self.remote is not None
        return with_card(filled_oauth(self.source.oauth, "oauth"), self.remote.card)

    def own_name(self) -> str:
        return read_card(self._raw, self._url)[0].name

    def accept(self, trust: TrustedKeys) -> CheckedCard:
        """Check the card that was last fetched, and call the agent by it from here on."""
        basis = (self._raw, trust)
        if self._checked is None or self._checked[0] != basis:
            checked = check_card(self._raw, self._url, trust, self.source.allow_unsigned)
            self._connect(replace(checked.card, signatures=[]))
            self._checked = basis, checked
        return self._checked[1]

    def _connect(self, card: Card) -> None:
        if self.remote is not None and self.remote.card == card:
            return
        for interface in card.supported_interfaces:
            with suppress(ValueError):  # What is no address cannot be called either.
                check_host(self.source.hosts, UrlOrigin.of(interface.url))
        try:
            remote = Remote(
                card,
                self._http,
                self._settings,
                # A user's token takes their place, and may go only where they would.
                credentials=self.credentials or (static({}) if self.source.oauth else None),
                origin=self.source.url,
                retry=False,
            )
        except A2AError as error:
            raise BadCard(str(error)) from None
        # Streams may still be open on the one before.
        self._replaced = [*self._replaced[-7:], self.remote] if self.remote else []
        self.remote = remote

    async def check_health(self) -> None:
        """Raise Unavailable while an endpoint that failed a call stays down."""
        if not self.suspect or self.remote is None:
            return
        try:
            async with asyncio.timeout(self._probe_timeout):
                await self.remote.call(GET_TASK, t.GetTaskRequest(t.new_id()))
        except TimeoutError:
            raise TimedOut("its endpoint does not answer") from None
        except Unavailable:
            raise
        except A2AError:
            pass  # Any answer will do; there is no such task.
        self.suspect = False

    @property
    def _probe_timeout(self) -> float:
        return min(2 * self._settings.connect_timeout, self._settings.idle_timeout)

    async def aclose(self) -> None:
        for remote in filter(None, (*self._replaced, self.remote)):
            await remote.aclose()
