"""Keeps uploads until agents take them, and passes each agent's links on to it."""

import time
from collections.abc import Callable

import httpx
from msgspec.structs import replace

from moot._utils.clock import micros_now
from moot.client.files import download
from moot.files.service import Files
from moot.files.sources import Offer, Sources, Stage, not_running
from moot.protocol.files import Link, token_of
from moot.protocol.types import Part
from moot.runtime.usage.quotas import check_room
from moot.server.address import Addresses
from moot.server.files import Chunks, FileRoutes
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.settings import GATEWAY
from moot.store.database import Database
from moot.store.usage import QuotaReports, day_of
from moot.trust.guard import forbidden
from moot.trust.quotas import counters_of
from moot.trust.tokens import Signer
from moot_gateway.registry.registry import Registry, no_such_agent


class MeshFiles(FileRoutes):
    def __init__(
        self,
        files: Files,
        pipeline: RequestPipeline,
        addresses: Addresses,
        registry: Registry,
        database: Database,
        http: httpx.AsyncClient,
        signer: Signer,
    ) -> None:
        super().__init__(files, pipeline, addresses, self._may_upload)
        self._registry, self._reports = registry, QuotaReports(database)
        self._sources = files.sources = Sources(http, signer, self._locate)

    async def _may_upload(self, call: CallContext) -> None:
        """An upload to the router's address may be meant for any agent."""
        guard, caller, name = self._pipeline.guard, call.caller, call.agent.partition("@")[0]
        if not any(
            guard.allows(caller, each) for each in ([name] if name else self._registry.agents)
        ):
            raise forbidden(caller, f"call {name[:100]!r}" if name else "call any agent")
        if name and not await self._registry.look_up(name):
            raise no_such_agent(name)
        if counters := counters_of(guard.keyring.quotas, caller.user, day_of(micros_now())):
            used = await self._reports.totals({each.key for each in counters})
            check_room(counters, used, is_counted=not caller.is_delegated)

    def link(self, call: CallContext, part: Part) -> Part:
        """An agent knows only the address at which it reaches the gateway itself."""
        link = Link.of(token := token_of(part))
        if link and self._is_member(link.service) and self._is_member(call.reached or link.service):
            return replace(part, url=f"{self._seen_by(call)}/files/{token}")
        return part

    def _is_member(self, name: str) -> bool:
        return (agent := self._registry.agents.get(name)) is not None and not agent.is_external

    async def _locate(self, name: str) -> list[str]:
        if not self._is_member(name):
            return []
        instances, now = self._registry.agents[name].instances.values(), time.monotonic()
        if not instances:
            raise not_running()
        return [
            each.presence.url for each in sorted(instances, key=lambda i: i.ejected_until > now)
        ]

    async def _describe(self, call: CallContext, token: str, copy: Stage) -> Offer:
        link = Link.of(token)
        if link is None or link.service == GATEWAY:
            return await super()._describe(call, token, copy)
        return await self._sources.describe(token, call.caller, copy)

    async def _content(self, call: CallContext, token: str) -> tuple[Link, Callable[[int], Chunks]]:
        link = Link.of(token)
        if link is None or link.service == GATEWAY:
            return await super()._content(call, token)
        # The agent checks the token before any of this is shown.
        size = link.size
        return link, lambda start: download(
            lambda offset: self._sources.request(token, offset, caller=call.caller), start, size, 0
        )
