"""Passes a request for a user's memories on to each store of each agent."""

import asyncio
from typing import TypeVar

from moot.protocol.memories import ForgetRequest, Forgotten, MemoryPage, MemoryQuery, Whose
from moot.server.memories import FORGET_AT_AGENT, LIST_AT_AGENT, Answers, Wanted
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import AgentStores

T = TypeVar("T")
_TIMEOUT = 20  # seconds, in which an agent may have to read a large set into its index


class MeshMemories:
    def __init__(self, registry: Registry, stores: AgentStores) -> None:
        self._registry, self._stores = registry, stores

    async def pages(self, query: MemoryQuery, wanted: Wanted) -> Answers[MemoryPage]:
        return await self._ask_all(wanted, LIST_AT_AGENT, query, MemoryPage)

    async def forget(self, asked: ForgetRequest, wanted: Wanted) -> Answers[Forgotten]:
        return await self._ask_all(wanted, FORGET_AT_AGENT, asked, Forgotten)

    async def _ask_all(self, wanted: Wanted, path: str, body: Whose, kind: type[T]) -> Answers[T]:
        async def ask(agent: RegisteredAgent, store: str | None) -> tuple[str, T | None]:
            # One replica at a time, since only the first to forget a memory would report it.
            return agent.name, await self._stores.post_in_turn(
                agent, store, path, body, kind, _TIMEOUT
            )

        agents = self._registry.agents.values()
        own = [agent for agent in agents if not agent.is_external and wanted(agent.name)]
        return await asyncio.gather(
            *(ask(agent, store) for agent in own for store in agent.stores or [None])
        )
