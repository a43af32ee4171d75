"""Other vendors' agents: `url` entries in moot.toml, and the routes behind `moot register`."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot._utils.periodic import PeriodicTask, background
from moot.client.cards import check_url
from moot.protocol.errors import BadCard, Forbidden, InvalidParams, UsageError
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.pipeline import RequestPipeline
from moot.settings import read_table
from moot_gateway.external.agents import ForeignAgents, check_name
from moot_gateway.external.upstream import Source, Table, Upstream
from moot_gateway.state import Gateway

TABLES: tuple[str, ...] = ()


class _Asked(Table, frozen=True):
    name: str = ""


def check(document: Mapping[str, Any]) -> dict[str, Source | None]:
    """Each agent in the file: its source, or None if it is not another vendor's."""
    tables = read_table(document.get("agents", {}), dict[str, Any], "moot.toml: agents")
    return {name: _configured(name, table) for name, table in tables.items()}


def _configured(name: str, table: Any) -> Source | None:
    if not isinstance(table, dict) or "url" not in table:
        return None
    where = f"moot.toml: agents.{name}"
    source = _source(read_table(table, Table, where))
    try:
        check_name(name)
        check_url(source.url)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return source


def _source(table: Table) -> Source:
    return Source(table.url.strip(), table.allow_unsigned, table.credentials, table.poll)


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    settings, configured = gateway.settings, check(gateway.config)
    for name, source in configured.items():
        try:
            if source is not None:  # A secret that is missing should stop the start.
                Upstream(source, gateway.http, settings)
        except UsageError as error:
            raise UsageError(f"moot.toml: agents.{name}: {error}") from None
    gateway.foreign = ForeignAgents(
        gateway.database, gateway.http, settings, gateway.keys, gateway.registry, configured
    )
    await stack.enter_async_context(aclosing(gateway.foreign))
    await gateway.foreign.start()
    following = PeriodicTask(gateway.foreign.sync, settings.registration_lease / 3)
    await stack.enter_async_context(background(following()))
    api = _Api(gateway, pipeline)
    return [
        Route("/registry/foreign", endpoint(api.show)),
        Route("/registry/foreign", endpoint(api.add), methods=["POST"]),
        Route("/registry/foreign/{name}", endpoint(api.remove), methods=["DELETE"]),
    ]


class _Api:
    def __init__(self, gateway: Gateway, pipeline: RequestPipeline) -> None:
        self._gateway, self._pipeline, self._agents = gateway, pipeline, gateway.foreign

    async def show(self, request: Request) -> list[dict[str, Any]]:
        await operator_of(self._pipeline, request)
        rows = []
        for name, source in sorted((await self._agents.sources()).items()):
            entry = self._gateway.registry.live(name)
            rows.append(
                {
                    "name": name,
                    "source": source.url.partition("?")[0],
                    "listed": entry is not None,
                    "verified": entry is not None and entry.verified,
                    "problem": self._agents.problem(name),
                }
            )
        return rows

    async def add(self, request: Request) -> dict[str, Any]:
        caller = await operator_of(self._pipeline, request)
        asked = await read_json(request, _Asked, self._gateway.settings.max_card)
        # Credentials name this host's variables and files, so even an open gateway asks who it is.
        if asked.credentials and not self._pipeline.guard.is_named_operator(caller):
            raise Forbidden("Giving an agent credentials needs an operator's token")
        await self._gateway.keys.refresh_vendors()  # Its key may have been trusted a moment ago.
        try:
            name, vetted = await self._agents.add(_source(asked), asked.name)
        except (BadCard, UsageError) as error:
            field = "card" if isinstance(error, BadCard) else "request"
            raise InvalidParams(str(error), field=field) from None
        source = asked.url.partition("?")[0]
        await self._gateway.keys.audit.change(caller, "register", agent=name, detail=source)
        url = f"{self._gateway.addresses.seen_by(request).url}/agents/{name}"
        return {"name": name, "url": url, "verified": vetted.verified, "warnings": vetted.warnings}

    async def remove(self, request: Request) -> None:
        caller, name = await operator_of(self._pipeline, request), request.path_params["name"]
        entry = self._gateway.registry.entries.get(name)
        if entry is None or entry.is_foreign or name in await self._agents.sources():
            await self._agents.remove(name)
        elif entry.is_live:
            raise Forbidden(f"{name} is running, and would register again; stop it first")
        else:  # One of Moot's own, gone for good.
            await self._gateway.registry.forget(name)
        await self._gateway.keys.audit.change(caller, "unregister", agent=name)
