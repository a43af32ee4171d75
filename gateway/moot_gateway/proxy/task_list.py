"""Serves ListTasks at the gateway.

The gateway's own record says which tasks there are, and their agents say what state each is in.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Protocol

from moot._utils.clock import moment_of
from moot.protocol import types as t
from moot.protocol.errors import A2AError, TaskNotFound
from moot.server.service import CallContext
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.store.paging import page_size
from moot.trust.guard import Guard
from moot_gateway.registry.registry import RegisteredAgent, Registry

# The sends that await their reply, each as (owner, agent, messageId) under a key of its own.
PendingSends = dict[object, tuple[str, str, str]]

MOST_REFRESHED = 100
_AGENT_TIMEOUT = 3  # seconds that a list waits for any one agent


class TaskSource(Protocol):
    """The part of a forwarder that a list uses."""

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task: ...

    async def record_pending(self, call: CallContext, message_ids: set[str]) -> None: ...


class TaskList:
    """Lists a caller's tasks. `source_for` gives the forwarder of an agent."""

    def __init__(
        self,
        source_for: Callable[[RegisteredAgent], TaskSource],
        *,
        registry: Registry,
        guard: Guard,
        forwarded: ForwardedTasks,
        pending: PendingSends,
    ) -> None:
        self._registry, self._guard, self._forwarded = registry, guard, forwarded
        self._pending = pending
        self._source_for = source_for

    async def page(self, call: CallContext, agent: str, request: t.ListTasksRequest) -> t.TaskPage:
        """Return the caller's tasks at one agent or, with an empty name, at all of them."""
        owner = call.caller.owner
        call = copy(call)  # A list reaches no one agent.

        async def fetch(known: Forwarded, history: int | None) -> t.Task | None:
            if not self._guard.allows(call.caller, known.agent):
                return None
            try:
                async with asyncio.timeout(_AGENT_TIMEOUT):
                    service = self._source_for(self._registry.agents[known.agent])
                    task = await service.get_task(call, t.GetTaskRequest(known.id, history))
            except TaskNotFound:
                return None
            except (A2AError, TimeoutError, KeyError):  # The agent is down: say what was last seen.
                status = t.TaskStatus(known.state, None, moment_of(known.updated_at))
                task = t.Task(id=known.id, context_id=known.context_id, status=status)
            if not request.include_artifacts:
                task.artifacts = []
            if not agent:
                task.metadata["agent"] = known.agent
            return task

        # A task goes on when its caller stops watching, so what was last seen of it may be old.
        if not request.page_token:
            await self._record_pending(call, agent)
            unfinished = await self._forwarded.unfinished(owner, agent, MOST_REFRESHED)
            await asyncio.gather(*(fetch(known, 0) for known in unfinished))
        page, token, total = await self._forwarded.page(owner, agent, request)
        fetched = await asyncio.gather(*(fetch(known, request.history_length) for known in page))
        tasks = [task for task in fetched if task is not None]
        return t.TaskPage(tasks, token, page_size(request), total - len(page) + len(tasks))

    async def _record_pending(self, call: CallContext, agent: str) -> None:
        owner, waiting = call.caller.owner, defaultdict(set)
        for sender, name, message_id in self._pending.values():
            if sender == owner and agent in ("", name):
                waiting[name].add(message_id)

        async def note(registered: RegisteredAgent) -> None:
            with suppress(A2AError, TimeoutError):
                async with asyncio.timeout(_AGENT_TIMEOUT):
                    await self._source_for(registered).record_pending(
                        call, waiting[registered.name]
                    )

        agents = filter(None, map(self._registry.agents.get, waiting))
        await asyncio.gather(
            *(note(registered) for registered in agents if not registered.is_external)
        )
