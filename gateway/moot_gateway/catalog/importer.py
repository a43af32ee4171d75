"""Lists the agents of another catalogue here, under a prefix.

The catalogue only says where to look: each card is checked by this gateway's own rules. What is
imported is never published in this gateway's catalogue, so imports cannot go round in a circle.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import httpx
from msgspec import Meta, Struct
from msgspec.structs import replace

from moot.client.cards import check_url, fetch_card
from moot.client.credentials import UrlOrigin
from moot.client.secrets import Outbound
from moot.protocol.codec import digest
from moot.protocol.errors import BadCard, MootError, NotFound
from moot.server.address import Addresses
from moot.settings import Settings
from moot.telemetry import log
from moot.trust.keys import slug
from moot_gateway.catalog.entries import AGENT_CARD, CATALOG, WELL_KNOWN, Item
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.external.upstream import Source, check_host
from moot_gateway.registry.models import version_order

ADDED_BY = "catalog:"

_CARDS = (AGENT_CARD, "application/agent-card+json")
_DEEPEST = 4
_MOST_CATALOGS = 50
_AT_ONCE = 8


class Import(Struct, frozen=True, forbid_unknown_fields=True):
    """A [catalog.imports.PREFIX] table."""

    url: str
    allow_unsigned: bool = False
    credentials: Outbound | None = None
    refresh: Annotated[float, Meta(gt=0)] = 60
    hosts: tuple[str, ...] = ()
    limit: Annotated[int, Meta(ge=1)] = 1000


class Importer:
    """Keeps the agents of one other catalogue listed here.

    Raises:
        UsageError: A secret that the table names is missing.
    """

    def __init__(
        self,
        prefix: str,
        table: Import,
        mesh: str,
        *,
        http: httpx.AsyncClient,
        addresses: Addresses,
        external: ExternalAgents,
        settings: Settings,
    ) -> None:
        self._http, self._addresses, self._external = http, addresses, external
        self._prefix, self._table, self._mesh = prefix, table, mesh
        self._home = UrlOrigin.of(table.url)
        self._hosts = (self._home.host, *table.hosts)
        self._credentials = table.credentials.provider(http) if table.credentials else None
        timeout = min(2 * settings.connect_timeout, settings.idle_timeout)
        largest = settings.max_body
        self._limits = replace(settings, idle_timeout=timeout, max_card=largest)
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._problems: set[str] = set()
        self._reported: set[str] = set()

    async def refresh(self) -> None:
        """If a catalogue cannot be read, nothing is taken away on its account."""
        self._problems = set()
        found: dict[str, tuple[Item, str]] = {}
        is_whole = await self._noting("", lambda: self._read_root(found))
        external, added_by = self._external, ADDED_BY + self._prefix
        wanted = self._sources(found)
        present = {
            n: each for n, each in (await external.sources()).items() if each.added_by == added_by
        }
        gone = present.keys() - wanted.keys() if is_whole else set()
        for name in gone:
            with suppress(NotFound):  # Another replica was first.
                await external.remove(name, added_by)
        await asyncio.gather(
            *(self._add(n, new) for n, new in wanted.items() if present.get(n) != new)
        )
        for problem in sorted(self._problems - self._reported):
            log.warning("importing %s: %s", self._prefix, problem)
        self._reported = self._problems

    async def _noting(self, about: str, work: Callable[[], Awaitable[bool]]) -> bool:
        try:
            return await work()
        except MootError as error:
            self._problems.add(f"{about}: {error}" if about else str(error))
            return False

    async def _read_root(self, found: dict[str, tuple[Item, str]]) -> bool:
        given = check_url(self._table.url)
        base = given.path.rstrip("/")
        first, second = (str(given.copy_with(path=base + path)) for path in WELL_KNOWN)
        if base.endswith(".json"):
            first = second = str(given)
        try:
            document, url = await self._fetch(first)
        except (NotFound, BadCard):
            document, url = await self._fetch(second)
        return await self._read(document, url, found, {first, second, url}, 1)

    async def _read(
        self,
        document: Any,
        url: str,
        found: dict[str, tuple[Item, str]],
        seen: set[str],
        depth: int,
    ) -> bool:
        """Collect a catalogue's agents by identifier. False if a part of it could not be read."""
        if not (isinstance(document, dict) and isinstance(document.get("entries"), list)):
            raise BadCard("it is not a catalogue: it has no list of entries")
        if str(document.get("specVersion", "1")).partition(".")[0] not in ("0", "1"):
            raise BadCard("its specVersion is newer than 1.x")
        is_whole = True
        for item in document["entries"]:
            if not (isinstance(item, dict) and isinstance(name := item.get("identifier"), str)):
                continue
            kind = str(item.get("type") or item.get("mediaType")).partition(";")[0].strip()
            if kind in _CARDS and (name not in found or _age(item) > _age(found[name][0])):
                found[name] = item, url
            elif kind == CATALOG and depth < _DEEPEST:
                nested = partial(self._read_nested, item, url, found, seen, depth + 1)
                is_whole &= await self._noting(repr(name[:100]), nested)
        return is_whole

    async def _read_nested(
        self, item: Item, base: str, found: dict[str, tuple[Item, str]], seen: set[str], depth: int
    ) -> bool:
        if "url" not in item:
            return await self._read(item.get("data"), base, found, seen, depth)
        url = self._address(item["url"], base)
        if url in seen:
            return True
        if len(seen) > _MOST_CATALOGS:
            raise BadCard(f"no more than {_MOST_CATALOGS} nested catalogues are read")
        seen.add(url)
        return await self._read(*await self._fetch(url), found, seen, depth)

    def _sources(self, found: dict[str, tuple[Item, str]]) -> dict[str, Source]:
        table, sources = self._table, dict[str, Source]()
        for identifier, (item, base) in sorted(found.items()):
            inline = item["data"] if isinstance(item.get("data"), dict) else None
            try:
                url = base if inline is not None else self._address(item.get("url"), base)
            except MootError as error:
                self._problems.add(f"{identifier[:100]!r}: {error}")
                continue
            if self._is_ours(item, url):
                continue
            if len(sources) == table.limit:
                self._problems.add(f"it lists more agents than its limit of {table.limit}")
                break
            name = f"{self._prefix}.{slug(re.split('[:/]', identifier.rstrip('/'))[-1])}"
            if name in sources or len(name) > 64:
                name = f"{name[:57]}-{digest(identifier)[:6]}"
            credentials = table.credentials if self._home.covers(UrlOrigin.of(url)) else None
            added_by = ADDED_BY + self._prefix
            sources[name] = Source(
                url,
                table.allow_unsigned,
                credentials,
                table.refresh,
                added_by=added_by,
                card=inline,
                hosts=self._hosts,
            )
        return sources

    def _is_ours(self, item: Item, url: str) -> bool:
        addresses, metadata = self._addresses, item.get("metadata")
        own = tuple(f"{each.url}/" for each in (addresses.local, addresses.advertised()))
        return url.startswith(own) or (
            isinstance(metadata, dict) and metadata.get("mesh") == self._mesh
        )

    async def _add(self, name: str, source: Source) -> None:
        async def add() -> bool:
            await self._external.add(source, name)
            return True

        async with self._slots:
            await self._noting(name, add)

    async def _fetch(self, url: str) -> tuple[Item, str]:
        got = await fetch_card(
            self._http,
            url,
            settings=self._limits,
            credentials=self._credentials if self._home.covers(UrlOrigin.of(url)) else None,
            check_redirect=partial(check_host, self._hosts),
        )
        assert got is not None
        return got.document, got.url

    def _address(self, url: Any, base: str) -> str:
        try:
            whole = str(check_url(str(httpx.URL(base).join(url)))) if isinstance(url, str) else ""
            check_host(self._hosts, UrlOrigin.of(whole))
        except (httpx.InvalidURL, ValueError):
            raise BadCard("it has no usable url") from None
        return whole


def _age(item: Item) -> tuple[tuple[list[int], bool], str]:
    return version_order(str(item.get("version", ""))), str(item.get("updatedAt", ""))
