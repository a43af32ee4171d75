"""Serves the mesh as an AI Catalog and as an Agentic Resource Discovery (ARD) registry."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from moot.client.cards import check_url
from moot.mesh.peers import at
from moot.mesh.registry_client import Query, Revision
from moot.protocol.codec import convert, dumps, invalid
from moot.protocol.errors import Busy, NotFound, UsageError
from moot.protocol.wire import error_mapping
from moot.server.address import Addresses
from moot.server.bindings.http import JSON, http_call, json_response
from moot.server.endpoints import Endpoint, caller_of, endpoint, read_json, unless_cached
from moot.server.errors import presentable
from moot.server.pipeline import RequestPipeline
from moot.settings import Settings, read_table
from moot.trust.callers import ANONYMOUS
from moot.trust.guard import authorization
from moot_gateway.catalog.entries import (
    AGENT_CARD,
    CATALOG,
    WELL_KNOWN,
    Item,
    Publisher,
    has_any,
    read_filter,
    read_order,
)
from moot_gateway.catalog.importer import ADDED_BY, Import
from moot_gateway.external.agents import ExternalAgents
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry, no_such_agent
from moot_gateway.registry.search import Hit, Search

_DOMAIN = re.compile(r"([a-z0-9-]+\.)+[a-z][a-z0-9-]*", re.IGNORECASE)
_PREFIX = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")
_LOCAL_DOMAIN = "agent.localhost"  # What ARD's naming guide gives a publisher without a domain.
_LARGEST_PAGE = 100
_LARGEST_QUERY = 64 * 1024

PageSize = Annotated[int, Meta(ge=1)]
Scalar = str | bool | int | float


class CatalogConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The [catalog] table."""

    domain: str = ""
    name: str = "Moot"
    imports: dict[str, Import] = {}

    def is_imported(self, agent: RegisteredAgent) -> bool:
        prefix, dot, _ = agent.name.partition(".")
        return bool(dot) and prefix in self.imports and agent.is_external


class _SearchQuery(Struct):
    text: str
    filter: Annotated[dict[str, Scalar | list[Scalar]], Meta(max_length=32)] = {}


class _SearchRequest(Struct, rename="camel"):
    query: _SearchQuery
    federation: Literal["auto", "referrals", "none"] = "auto"
    page_size: PageSize = 10
    page_token: str = ""


class _ListRequest(Struct, rename="camel"):
    filter: Annotated[str, Meta(max_length=2000)] = ""
    order_by: str = ""
    page_size: PageSize = 20
    page_token: str = ""


def read_catalog(document: Mapping[str, Any]) -> CatalogConfig:
    config = read_table(document.get("catalog", {}), CatalogConfig, "moot.toml: [catalog]")
    if config.domain and not _DOMAIN.fullmatch(config.domain):
        raise UsageError("moot.toml: [catalog]: domain must be a name such as example.org")
    for prefix, table in config.imports.items():
        where = f"moot.toml: [catalog.imports.{prefix}]"
        if not _PREFIX.fullmatch(prefix):
            raise UsageError(f"{where}: a prefix is up to 32 letters, digits, '_' and '-'")
        try:
            check_url(table.url)
        except UsageError:
            raise UsageError(f"{where}: url must be an http(s) URL with no password") from None
    return config


async def drop_former_imports(external: ExternalAgents, config: CatalogConfig) -> None:
    """Remove the agents of imports that have been taken out of moot.toml."""
    for name, source in (await external.sources()).items():
        prefix = source.added_by.removeprefix(ADDED_BY)
        if prefix != source.added_by and prefix not in config.imports:
            with suppress(NotFound):
                await external.remove(name, source.added_by)


class CatalogApi:
    """Serves the catalogue and its search. `mesh` tells this mesh's entries from others'."""

    def __init__(
        self,
        config: CatalogConfig,
        mesh: str,
        *,
        pipeline: RequestPipeline,
        addresses: Addresses,
        registry: Registry,
        search: Search,
        settings: Settings,
    ) -> None:
        self._pipeline, self._addresses, self._registry = pipeline, addresses, registry
        self._search = search
        self._config, self._mesh = config, mesh
        host = urlsplit(settings.public_url).hostname or ""
        self._domain = config.domain or (host if _DOMAIN.fullmatch(host) else _LOCAL_DOMAIN)

    def routes(self) -> list[Route]:
        return [
            *(Route(path, _ard(self.catalog)) for path in WELL_KNOWN),
            Route("/search", _ard(self.search), methods=["POST"]),
            Route("/explore", _not_implemented, methods=["POST"]),
            Route("/agents", _ard(self.list_agents)),
            Route("/agents/{name}/history", endpoint(self.history)),
        ]

    def _publisher(self, request: Request) -> Publisher:
        url = self._addresses.seen_by(request).url
        return Publisher(self._domain, self._config.name, url, self._mesh)

    async def catalog(self, request: Request) -> Response:
        """Serve the whole catalogue.

        A crawler needs no token, and is shown what is public.
        """
        has_token = bool(authorization(request.headers) or http_call(request).certificate)
        caller = await caller_of(self._pipeline, request) if has_token else ANONYMOUS
        # One failed call should not take an agent out of everyone's copy.
        listed = self._search.listed(caller, Query(), failing=True)
        agents, publisher = (
            [e for e in listed if not self._config.is_imported(e)],
            self._publisher(request),
        )
        body = await asyncio.to_thread(lambda: dumps(publisher.catalog(agents)))
        headers = {
            "etag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
            "cache-control": f"{'private' if has_token else 'public'}, max-age=10",
            "vary": "authorization, x-api-key",
        }
        kind = JSON if request.scope["path"] == WELL_KNOWN[0] else CATALOG
        return unless_cached(request, body, headers, kind)

    async def search(self, request: Request) -> Item:
        caller, publisher = await caller_of(self._pipeline, request), self._publisher(request)
        asked = await read_json(request, _SearchRequest, _LARGEST_QUERY)
        if not asked.query.text:
            raise invalid("query.text", "it is empty; say what to search for")
        start, end = _window(asked.page_token, asked.page_size)
        wanted = {k: v if isinstance(v, list) else [v] for k, v in asked.query.filter.items()}

        def passes(agent: RegisteredAgent) -> bool:
            item = publisher.item(agent)
            return all(has_any(item, path, values) for path, values in wanted.items())

        hits: list[Hit] = []
        if AGENT_CARD in wanted.pop("type", [AGENT_CARD]):
            # Those that the index can look up go to it, so that it need not try every agent.
            skill, tag = (_only(wanted.get(key, [])) for key in ("capabilities", "tags"))
            query = Query(asked.query.text, skill=skill, tag="" if skill else tag, limit=end + 1)
            hits = await self._search.find(caller, query, where=passes if wanted else None)
        results = [self._result(publisher, hit) for hit in hits[start:end]]
        return {"results": results, **_next(end, len(hits))}

    def _result(self, publisher: Publisher, hit: Hit) -> Item:
        item, match = publisher.item(hit.agent), hit.match
        assert match is not None
        method = self._search.method
        item["metadata"].update(skill=match.skill, confident=match.confident, method=method)
        return {**item, "score": round(100 * match.score), "source": f"{publisher.url}/"}

    async def list_agents(self, request: Request) -> Item:
        caller, publisher = await caller_of(self._pipeline, request), self._publisher(request)
        asked = convert(dict(request.query_params), _ListRequest, strict=False)
        tests, (field, descends) = read_filter(asked.filter), read_order(asked.order_by)
        start, end = _window(asked.page_token, asked.page_size)
        agents = list(self._search.listed(caller, Query()))

        def chosen() -> tuple[list[Item], int]:
            if not (tests or asked.order_by):
                return [publisher.item(agent) for agent in agents[start:end]], len(agents)
            items = [i for i in map(publisher.item, agents) if all(test(i) for test in tests)]
            items.sort(key=lambda item: item[field].casefold(), reverse=descends)
            return items[start:end], len(items)

        items, total = await asyncio.to_thread(chosen)
        return {"items": items, "total": total, **_next(end, total)}

    async def history(self, request: Request) -> list[Revision]:
        caller, name = await caller_of(self._pipeline, request), request.path_params["name"]
        agent, base = self._registry.agents.get(name), self._publisher(request).url
        revisions = []
        for _, (card, first_seen), running in agent.revisions() if agent else []:
            if shown := self._search.visible_card(caller, name, card):
                url = f"{base}/agents/{name}@{quote(card.version, safe='+')}"
                when = datetime.fromtimestamp(first_seen / 1000, UTC)
                revisions.append(Revision(at(shown, url), when, running, url))
        if not revisions:
            raise no_such_agent(name)
        return revisions


def _only(values: list[Scalar]) -> str:
    return str(values[0]) if len(values) == 1 else ""


def _window(token: str, size: int) -> tuple[int, int]:
    if token and not re.fullmatch("[0-9]{1,9}", token):
        raise invalid("pageToken", "it is not one that this registry gave")
    return int(token or 0), int(token or 0) + min(size, _LARGEST_PAGE)


def _next(end: int, total: int) -> dict[str, str]:
    return {"pageToken": str(end)} if end < total else {}


def _ard(function: Callable[[Request], Awaitable[Item | Response]]) -> Endpoint:
    """Like `endpoint`, but it refuses in ARD's form."""

    async def serve(request: Request) -> Item | Response:
        try:
            return await function(request)
        except Exception as failure:
            error = presentable(failure)
        code = "RATE_LIMIT_EXCEEDED" if isinstance(error, Busy) else error.grpc_status
        code = {"INTERNAL": "INTERNAL_ERROR", "RESOURCE_EXHAUSTED": "INVALID_ARGUMENT"}.get(
            code, code
        )
        body = {"errorCode": code, "message": str(error)}
        return json_response(body, error.http_status, error_mapping.http_headers(error))

    return endpoint(serve)


async def _not_implemented(request: Request) -> Response:
    message = "This registry has no facets; use POST /search or GET /agents"
    return json_response({"errorCode": "NOT_IMPLEMENTED", "message": message}, 501)
