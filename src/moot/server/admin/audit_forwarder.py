"""Takes an agent's audit entries to its gateway, so that the mesh has one trail."""

import asyncio
import time
from contextlib import suppress

import msgspec

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import A2AError, Unavailable
from moot.protocol.types import new_id
from moot.server.audit import AuditEntry
from moot.store.database import Database, Statement
from moot.store.documents import Documents

PATH = "/registry/audit"
_SEND_TIMEOUT = 2


class AuditBatch(msgspec.Struct):
    """Audit entries that are sent to the gateway together."""

    id: str  # The gateway stores each once, however often it is sent.
    entries: list[AuditEntry]


def unsent_space(name: str) -> str:
    return f"unsent-audit/{name}"


class AuditForwarder:
    """Sends batches to the gateway. One that is not taken at once waits in the agent's store."""

    def __init__(self, name: str, registry: RegistryClient, database: Database) -> None:
        self._registry = registry
        self._unsent = Documents(database, unsent_space(name), AuditBatch)
        self._is_behind = True  # An earlier run may have left some.

    async def deliver(self, entries: list[AuditEntry]) -> None:
        batch = AuditBatch(new_id(), entries)
        if self._is_behind or not await self._send(batch):
            await self._unsent.put(f"{time.time_ns()}/{batch.id}", batch)
            self._is_behind = True

    def statement(self, entry: AuditEntry) -> Statement:
        batch = AuditBatch(new_id(), [entry])
        return self._unsent.statement(f"{time.time_ns()}/{batch.id}", batch)

    async def committed(self) -> None:
        self._is_behind = True
        await self.finish()

    async def catch_up(self) -> None:
        if not self._is_behind:
            return
        self._is_behind = False  # First, so that a batch stored meanwhile sets it again.
        try:
            await self._send_unsent()
        except A2AError:
            self._is_behind = True

    async def finish(self) -> None:
        """Send what is still in the store, since a stopped agent may never start again."""
        with suppress(A2AError, TimeoutError):
            async with asyncio.timeout(_SEND_TIMEOUT):
                await self._send_unsent()

    async def _send_unsent(self) -> None:
        async for unsent in self._unsent.scan():
            if not await self._send(unsent.value):
                raise Unavailable
            await self._unsent.delete(unsent.key)

    async def _send(self, batch: AuditBatch) -> bool:
        try:
            async with asyncio.timeout(_SEND_TIMEOUT):
                await self._registry.request("POST", PATH, object, batch)
        except (A2AError, TimeoutError):
            return False
        return True
