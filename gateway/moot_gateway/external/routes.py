"""Reads the `url` entries of moot.toml, and serves the routes behind `moot register`."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from moot.client.cards import check_url
from moot.protocol.errors import BadCard, Forbidden, InvalidParams, UsageError
from moot.server.address import Addresses
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.pipeline import RequestPipeline
from moot.settings import Settings, read_table
from moot_gateway.external.agents import ExternalAgents, check_name
from moot_gateway.external.upstream import AgentTable, Source
from moot_gateway.mesh_keyring import MeshKeyring
from moot_gateway.registry.registry import Registry


class _AddRequest(AgentTable, frozen=True):
    name: str = ""


def read_sources(document: Mapping[str, Any]) -> dict[str, Source | None]:
    """Return the source of each agent in moot.toml, or None for one that is not external."""
    tables = read_table(document.get("agents", {}), dict[str, Any], "moot.toml: agents")
    return {name: _configured(name, table) for name, table in tables.items()}


def _configured(name: str, table: Any) -> Source | None:
    if not isinstance(table, dict) or "url" not in table:
        return None
    where = f"moot.toml: agents.{name}"
    source = _source(read_table(table, AgentTable, where))
    try:
        check_name(name)
        check_url(source.url)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return source


def _source(table: AgentTable) -> Source:
    return Source(
        table.url.strip(), table.allow_unsigned, table.credentials, table.poll, table.oauth
    )


class ExternalApi:
    """Lets an operator list, add and remove external agents."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        settings: Settings,
        addresses: Addresses,
        keys: MeshKeyring,
        registry: Registry,
        external: ExternalAgents,
    ) -> None:
        self._pipeline, self._settings, self._addresses = pipeline, settings, addresses
        self._keys, self._registry, self._external = keys, registry, external

    def routes(self) -> list[Route]:
        return [
            Route("/registry/foreign", endpoint(self.show)),
            Route("/registry/foreign", endpoint(self.add), methods=["POST"]),
            Route("/registry/foreign/{name}", endpoint(self.remove), methods=["DELETE"]),
        ]

    async def show(self, request: Request) -> list[dict[str, Any]]:
        await operator_of(self._pipeline, request)
        rows = []
        for name, source in sorted((await self._external.sources()).items()):
            agent = self._registry.live(name)
            rows.append(
                {
                    "name": name,
                    "source": source.url.partition("?")[0],
                    "listed": agent is not None,
                    "verified": agent is not None and agent.verified,
                    "problem": self._external.problem(name),
                }
            )
        return rows

    async def add(self, request: Request) -> dict[str, Any]:
        caller = await operator_of(self._pipeline, request)
        asked = await read_json(request, _AddRequest, self._settings.max_card)
        # Credentials name this host's variables and files, so even an open gateway asks who it is.
        if (asked.credentials or asked.oauth) and not self._pipeline.guard.is_named_operator(
            caller
        ):
            raise Forbidden("Giving an agent credentials needs an operator's token")
        await self._keys.refresh_vendors()  # Its key may have been trusted a moment ago.
        try:
            name, checked = await self._external.add(_source(asked), asked.name)
        except (BadCard, UsageError) as error:
            field = "card" if isinstance(error, BadCard) else "request"
            raise InvalidParams(str(error), field=field) from None
        source = asked.url.partition("?")[0]
        await self._keys.audit.change(caller, "register", agent=name, detail=source)
        url = f"{self._addresses.seen_by(request).url}/agents/{name}"
        return {
            "name": name,
            "url": url,
            "verified": checked.verified,
            "warnings": checked.warnings,
        }

    async def remove(self, request: Request) -> None:
        caller, name = await operator_of(self._pipeline, request), request.path_params["name"]
        agent = self._registry.agents.get(name)
        if agent is None or agent.is_external or name in await self._external.sources():
            await self._external.remove(name)
        elif agent.is_live:
            raise Forbidden(f"{name} is running, and would register again; stop it first")
        else:  # One of Moot's own, gone for good.
            await self._registry.forget(name)
        await self._keys.audit.change(caller, "unregister", agent=name)
