"""Passes an operator's act on a task to the store, or to the other vendor, that has the task."""

import asyncio
from typing import Any

from msgspec.structs import replace

from moot.protocol import types as t
from moot.protocol.errors import TaskNotFound, Unavailable
from moot.runtime.replay.records import Decision
from moot.server.service import CallContext
from moot.server.tasks.models import (
    PATH,
    Outcome,
    OutcomePage,
    Resumption,
    SummaryPage,
    TaskDetail,
    TaskSummary,
    Versions,
    task_path,
)
from moot.store.listing import TaskQuery
from moot.trust.callers import Proof, owner_as_caller
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry

_VENDOR_TIMEOUT = 15


class MeshTasks:
    """Implements `TaskSource` for a gateway."""

    def __init__(self, registry: Registry, forwarders: ForwarderFactory) -> None:
        self._registry, self._forwarders = registry, forwarders
        self._directory = forwarders.directory

    async def page(self, query: TaskQuery) -> SummaryPage:
        return await self._directory.page(query)

    async def versions(self) -> Versions:
        return await self._directory.versions()

    async def read(self, task: TaskSummary, reader: Proof | None = None) -> t.Task:
        agent = self._agent(task)
        if agent.is_external:
            return await self._at_vendor(agent, task, t.GetTaskRequest(task.id))
        path = task_path(task.id, "detail")
        return (await self._directory.stores.read(agent, task.store, path, TaskDetail, reader)).task

    async def cancel(self, task: TaskSummary) -> Outcome:
        agent = self._agent(task)
        if agent.is_external:
            after = await self._at_vendor(agent, task, t.CancelRequest(task.id))
            return Outcome(replace(task, state=after.status.state))
        return await self.act(task, "cancel", TaskQuery(id=task.id))

    async def resume(self, task: TaskSummary, decision: Decision | None) -> Outcome:
        return await self.act(task, "resume", Resumption(id=task.id, decision=decision))

    async def act(self, task: TaskSummary, verb: str, body: Any) -> Outcome:
        """Post to /admin/tasks/VERB at a replica that has the task's store and today's version."""
        agent = self._agent(task)
        if agent.is_external:
            return Outcome(task, f"{agent.name} is another vendor's agent")
        page = await self._directory.stores.act(
            agent, task.store, f"{PATH}/{verb}", body, OutcomePage
        )
        if not page.outcomes:
            raise TaskNotFound
        outcome = page.outcomes[0]
        return replace(outcome, task=replace(outcome.task, agent=task.agent, store=task.store))

    def _agent(self, task: TaskSummary) -> RegisteredAgent:
        if agent := self._registry.agents.get(task.agent):
            return agent
        raise Unavailable(f"{task.agent} is not in the mesh")

    async def _at_vendor(
        self, agent: RegisteredAgent, task: TaskSummary, request: t.GetTaskRequest | t.CancelRequest
    ) -> t.Task:
        service = self._forwarders.for_agent(agent)
        call = CallContext("", {}, agent=agent.name, caller=owner_as_caller(task.owner))
        try:
            async with asyncio.timeout(_VENDOR_TIMEOUT):
                if isinstance(request, t.CancelRequest):
                    return await service.cancel(call, request)
                return await service.get_task(call, request)
        except TimeoutError:
            raise Unavailable(f"{agent.name} does not answer") from None
