"""Passes a request for a user's memories on to each store of each agent."""

import asyncio
from contextlib import suppress
from typing import TypeVar

import httpx

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import A2AError
from moot.protocol.memories import ForgetRequest, Forgotten, MemoryPage, MemoryQuery, Whose
from moot.server.memories import FORGET_AT_AGENT, LIST_AT_AGENT, Answers, Wanted
from moot.trust.tokens import Signer
from moot_gateway.registry.registry import RegisteredAgent, Registry
from moot_gateway.tasks.stores import GATEWAY_CALLER

T = TypeVar("T")
_TIMEOUT = 20  # seconds, in which an agent may have to read a large set into its index


class MeshMemories:
    def __init__(self, registry: Registry, http: httpx.AsyncClient, signer: Signer) -> None:
        self._registry, self._http, self._signer = registry, http, signer

    async def pages(self, query: MemoryQuery, wanted: Wanted) -> Answers[MemoryPage]:
        return await self._ask_all(wanted, LIST_AT_AGENT, query, MemoryPage)

    async def forget(self, asked: ForgetRequest, wanted: Wanted) -> Answers[Forgotten]:
        return await self._ask_all(wanted, FORGET_AT_AGENT, asked, Forgotten)

    async def _ask_all(self, wanted: Wanted, path: str, body: Whose, kind: type[T]) -> Answers[T]:
        async def ask(agent: RegisteredAgent, store: str | None) -> tuple[str, T | None]:
            async def credentials() -> dict[str, str]:
                return {"authorization": self._signer.header(agent.name, caller=GATEWAY_CALLER)}

            # One replica at a time, since only the first to forget a memory would report it.
            for each in [each.presence for each in agent.instances.values()]:
                if each.store and store in (None, each.store):
                    client = RegistryClient(self._http, each.url, credentials, _TIMEOUT)
                    with suppress(A2AError):
                        return agent.name, await client.request("POST", path, kind, body)
            return agent.name, None

        agents = self._registry.agents.values()
        own = [agent for agent in agents if not agent.is_external and wanted(agent.name)]
        return await asyncio.gather(
            *(ask(agent, store) for agent in own for store in agent.stores or [None])
        )
