"""Gathers usage from the agents' stores, and adds up what they report against quotas."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import urlencode

import msgspec
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot.protocol.errors import A2AError
from moot.runtime.usage.quotas import LONGEST_PERIOD, REPORT_PATH, QuotaReport
from moot.server.endpoints import agent_of, endpoint, read_json
from moot.server.pipeline import RequestPipeline
from moot.server.usage import ROWS_PATH, RowsQuery, usage_route
from moot.store.database import Database
from moot.store.usage import QuotaReports, Totals, UsageRow, day_of
from moot.trust.quotas import QuotaCounter
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import AgentStores


class MeshUsage:
    def __init__(
        self,
        pipeline: RequestPipeline,
        registry: Registry,
        agents: AgentStores,
        database: Database,
    ) -> None:
        self._pipeline, self._registry, self._agents = pipeline, registry, agents
        self._reports = QuotaReports(database)

    def routes(self) -> list[Route]:
        receiving = Route(REPORT_PATH, endpoint(self._receive), methods=["POST"])
        return [usage_route(self._pipeline, self), receiving]

    async def _receive(self, request: Request) -> dict[str, Totals]:
        """Keep an agent's totals under its own name, and answer with everyone else's."""
        agent = (await agent_of(self._pipeline, request)).caller.subject
        report = await read_json(request, QuotaReport, self._pipeline.settings.max_body)
        source = f"{agent}/{report.store}"
        if report.has_fallen:
            await self._reports.lower(source, report.counts)
        await self._reports.put(source, report.counts, day_of(micros_now()))
        return await self._reports.totals(report.counts, but=source)

    async def expire(self) -> None:
        await self._reports.expire(day_of(micros_now()) - timedelta(LONGEST_PERIOD))

    async def used(self, counters: Sequence[QuotaCounter]) -> dict[str, Totals]:
        return await self._reports.totals({each.key for each in counters})

    async def rows(self, query: RowsQuery) -> tuple[list[UsageRow], list[str]]:
        """Ask each store of each agent once, however many replicas share it."""
        path = f"{ROWS_PATH}?{urlencode(msgspec.to_builtins(query))}"
        rows: list[UsageRow] = []
        unreachable: list[str] = []

        async def ask(agent: RegisteredAgent, store: str | None) -> None:
            try:
                found = await self._agents.ask_at_once(agent, store, path, list[UsageRow])
            except A2AError:
                unreachable.append(agent.name)
            else:
                rows.extend(row for row in found if row.agent == agent.name)

        own = [agent for agent in self._registry.agents.values() if not agent.is_external]
        await asyncio.gather(*(ask(each, store) for each in own for store in each.stores or [None]))
        return rows, unreachable
