"""Keeps track of the agents of other vendors that this mesh lists.

Their sources are in the store, so they outlive a restart and all replicas share them. Each replica
polls each agent, and renews its lease in the registry for as long as it answers and can be trusted.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from contextvars import Context
from typing import NamedTuple

import httpx

from moot._utils import backoff
from moot._utils.periodic import PeriodicTask, background
from moot.client.transports.pool import shown
from moot.protocol.codec import digest
from moot.protocol.errors import BadCard, Forbidden, MootError, NotFound, Unreachable, UsageError
from moot.settings import GATEWAY, Settings
from moot.store.database import Database
from moot.store.documents import Documents
from moot.telemetry import log, log_failure
from moot.trust.keys import NAME, slug
from moot_gateway.external.upstream import CheckedCard, Source, TrustedKeys, Upstream, proxied_card
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry, no_such_agent

_INSTANCE = "foreign"
_POLLS_AT_ONCE = 256


class Added(NamedTuple):
    """An agent that has just been added, with its checked card."""

    name: str
    checked: CheckedCard


class ExternalAgents:
    """Adds, removes and polls external agents, and lists them in the registry."""

    def __init__(
        self,
        database: Database,
        http: httpx.AsyncClient,
        settings: Settings,
        keys: MeshKeyring,
        registry: Registry,
        config: Mapping[str, Source | None],
    ) -> None:
        """`config` has each name in moot.toml: its source, or None for one of Moot's own."""
        self._http, self._settings, self._keys, self._registry = http, settings, keys, registry
        self._config, self._database = config, database
        self.salt = ""  # The same on all replicas, and unknown to the agents.
        self._stored = Documents(database, "foreign", Source)
        self._upstreams: dict[str, Upstream] = {}
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._problems: dict[str, str] = {}
        self._changing = asyncio.Lock()
        self._polls = asyncio.Semaphore(_POLLS_AT_ONCE)

    async def add(self, source: Source, name: str = "") -> Added:
        """Fetch, check, store and list an agent, under `name` or the one on its card.

        Adding it again replaces its source. A refusal changes nothing: it is UsageError, BadCard,
        Forbidden (the name is taken) or Unavailable (the host did not answer).
        """
        if name:
            check_name(name)
        upstream = Upstream(source, self._http, self._settings)
        await upstream.fetch()
        name = name or check_name(slug(upstream.own_name()))
        if name in self._config:
            raise Forbidden(f"The name {name} is taken in moot.toml; choose another")
        trust = self._trust(name, source)
        checked = upstream.accept(trust)
        async with self._changing:
            known = await self._stored.get(name)
            if known and not _may_replace(known.value, source, trust):
                raise Forbidden(
                    f"The name {name} belongs to the agent at {_shown(known.value)}; "
                    "remove that one first, or choose another name"
                )
            self._registry.check_room(name)
            if not await self._stored.put(name, source, version=known.version if known else 0):
                raise Forbidden(f"The name {name} was taken just now; choose another")
            await self._stop(name)
            await self._list(name, upstream, checked)
            await self._start(name, upstream, fresh=True)
        return Added(name, checked)

    async def remove(self, name: str, added_by: str | None = None) -> None:
        """Remove an agent, or raise NotFound. With `added_by`, it must have been added by that."""
        if name in self._config:
            raise Forbidden(f"{name} is in moot.toml; remove it there")
        async with self._changing:
            known = await self._stored.get(name)
            if known is None or added_by not in (None, known.value.added_by):
                raise no_such_agent(name)
            await self._stored.delete(name)
            await self._drop(name)
            await self._registry.forget(name)

    async def sources(self) -> dict[str, Source]:
        """Return every agent's source by name, whether or not the agent is listed just now."""
        stored = {each.key: each.value async for each in self._stored.scan()}
        return {name: each for name, each in {**stored, **self._config}.items() if each}

    def problem(self, name: str) -> str:
        """Return why an agent is not listed, as far as this replica knows."""
        return self._problems.get(name, "")

    def may_have_oauth(self, name: str) -> bool:
        """Return whether an agent may be one that is called with its users' grants."""
        upstream = self._upstreams.get(name)
        return upstream is None or bool(upstream.source.oauth)

    async def reach(self, agent: RegisteredAgent) -> Upstream:
        """Make an agent ready to be called, as the store has it now.

        Another replica may just have added it, removed it, or given its name to another vendor.
        """
        name = agent.name
        if name not in self._config:
            stored, known = await self._stored.get(name), self._upstreams.get(name)
            if (stored and stored.value) != (known and known.source):
                await self.sync()
        upstream = self._upstreams.get(name)
        if upstream is None and name not in self._problems:
            raise NotFound(f"No agent is named {name!r}")
        if upstream is not None and upstream.remote is None and agent.is_live:
            await self._poll(name, upstream, fetch=True)
        if upstream is None or upstream.remote is None:
            raise Unreachable(f"The agent {name} is not running")
        for instance in agent.instances.values():
            instance.remote = upstream.remote
        return upstream

    async def sync(self) -> None:
        """Follow what other replicas have added and removed."""
        async with self._changing:
            sources = await self.sources()
            for name in {*self._upstreams, *self._problems} - sources.keys():
                await self._drop(name)
            for agent in list(self._registry.agents.values()):
                if agent.is_external and agent.name not in sources:  # Or it has left moot.toml.
                    await self._registry.forget(agent.name)
            for name, source in sources.items():
                if name not in self._upstreams or self._upstreams[name].source != source:
                    try:
                        await self._start(name, Upstream(source, self._http, self._settings))
                    except UsageError as error:  # This replica lacks one of its secrets.
                        if name in self._upstreams:
                            await self._stop(name)
                        self._report(name, error)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Poll the agents, and follow other replicas' changes, for as long as the block lasts.

        Raises:
            UsageError: An agent in moot.toml needs a secret that is missing.
        """
        for name, source in self._config.items():
            try:
                if source is not None:
                    Upstream(source, self._http, self._settings)
            except UsageError as error:
                raise UsageError(f"moot.toml: agents.{name}: {error}") from None
        try:
            await self._load_salt()
            await self.sync()
            period = self._settings.registration_lease / 3
            async with background(PeriodicTask(self.sync, period)()):
                yield
        finally:
            for name in list(self._upstreams):
                await self._stop(name)

    async def _load_salt(self) -> None:
        facts = Documents(self._database, "foreign-facts", str)
        self.salt = await facts.setdefault("salt", secrets.token_hex(16))

    async def _start(self, name: str, upstream: Upstream, *, fresh: bool = False) -> None:
        await self._stop(name)
        self._upstreams[name] = upstream
        watch = self._watch(name, upstream, fresh)
        self._watches[name] = asyncio.create_task(watch, context=Context())  # not the request's

    async def _stop(self, name: str) -> None:
        self._problems.pop(name, None)
        if upstream := self._upstreams.pop(name, None):
            watch = self._watches.pop(name)
            watch.cancel()
            await asyncio.wait([watch])
            await upstream.aclose()

    async def _drop(self, name: str) -> None:
        await self._stop(name)
        await self._registry.leave(name, _INSTANCE)

    async def _watch(self, name: str, upstream: Upstream, fresh: bool) -> None:
        lease = self._settings.registration_lease
        period = upstream.source.poll or lease
        due = time.monotonic() + period if fresh else 0
        tick, failures = min(lease / 3, period), 0
        while True:
            now = time.monotonic()
            if await self._poll(name, upstream, fetch=now >= due):
                failures, due = 0, now + period if now >= due else due
                await asyncio.sleep(tick)
            else:
                await asyncio.sleep(backoff.delay(failures, tick, period))
                failures, due = failures + 1, 0

    async def _poll(self, name: str, upstream: Upstream, *, fetch: bool) -> bool:
        """Renew the agent's lease if all is well. One that is merely silent keeps what it has."""
        try:
            if fetch or upstream.suspect:
                async with self._polls:
                    if await upstream.fetch():  # Its signer may have a new key too.
                        await self._keys.refresh_vendors()
                    await upstream.check_health()
            try:
                checked = upstream.accept(self._trust(name, upstream.source))
            except (BadCard, Forbidden) as error:
                self._report(name, error)  # Whoever sees it gone can see why.
                await self._registry.leave(name, _INSTANCE)
                raise
            if self._upstreams.get(name) is upstream:
                await self._list(name, upstream, checked)
        except MootError as error:
            self._report(name, error)
            return False
        except Exception as error:
            log_failure(f"polling {name} failed", error)
            return False
        if self._problems.pop(name, None):
            log.info("%s is listed again", name)
        return True

    async def _list(self, name: str, upstream: Upstream, checked: CheckedCard) -> None:
        card, url = proxied_card(checked.card), _shown(upstream.source)
        tag = digest([card, checked.verified, url])
        if not await self._registry.renew(name, _INSTANCE, tag):
            await self._registry.join(
                name, _INSTANCE, card, url=url, store="", verified=checked.verified, tag=tag
            )

    def _trust(self, name: str, source: Source) -> TrustedKeys:
        """Raises Forbidden if one of Moot's own agents has the name."""
        agent, trusted = self._registry.agents.get(name), self._keys.trusted.get(name, [])
        running = agent and any(instance.presence.store for instance in agent.instances.values())
        if running or (not trusted and name in self._keys.guard.keyring.keys):
            raise Forbidden(f"The name {name} belongs to another key; choose another")
        if trusted:
            return TrustedKeys(name, trusted, exclusive=True)
        vendors = (each for each in self._keys.records if each.kind == "vendor")
        named = any(each.name == name and self._keys.is_valid(each) for each in vendors)
        # One key signs all of a catalogue's cards, and is trusted under the catalogue's prefix.
        keys = self._keys.for_card(source.added_by.partition(":")[2] or name)
        return TrustedKeys(name, keys, exclusive=named)

    def _report(self, name: str, error: MootError) -> None:
        if self._problems.get(name) != str(error):
            log.warning("%s cannot be listed: %s", name, error)
        self._problems[name] = str(error)


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise UsageError("a name is up to 64 letters, digits, '.', '_' and '-'")
    if name.lower() == GATEWAY:
        raise UsageError("that name is the gateway's; choose another")
    return name


def _may_replace(old: Source, new: Source, trust: TrustedKeys) -> bool:
    """An import never displaces what another added. Only its own key can move an agent."""
    entitled = new.added_by in ("", old.added_by)
    return entitled and (trust.exclusive or old.url == new.url or bool(new.added_by))


def _shown(source: Source) -> str:
    return shown(httpx.URL(source.url.strip()))
