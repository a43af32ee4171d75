"""Serves ListTasks at the gateway, from the directory of all tasks."""

import asyncio
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Protocol, cast

from moot._utils.clock import micros
from moot.protocol import types as t
from moot.protocol.errors import A2AError, TaskNotFound
from moot.server.service import CallContext
from moot.server.tasks.models import TaskSummary
from moot.store.forwarded import Forwarded, ForwardedTasks, Route
from moot.store.listing import StatusFilter, TaskQuery
from moot.store.paging import page_size, read_token
from moot.trust.guard import Guard
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.directory import TaskDirectory, callers_own
from moot_gateway.tasks.stores import READ_TIMEOUT

# The sends that await their reply, each as (owner, agent, messageId) under a key of its own.
PendingSends = dict[object, tuple[str, str, str]]


class TaskReader(Protocol):
    """The part of a forwarder that a list uses."""

    async def get_task(self, call: CallContext, request: t.GetTaskRequest) -> t.Task: ...


class TaskList:
    """Lists a caller's tasks. `reader_for` gives the forwarder of an agent."""

    def __init__(
        self,
        reader_for: Callable[[RegisteredAgent], TaskReader],
        *,
        registry: Registry,
        guard: Guard,
        forwarded: ForwardedTasks,
        directory: TaskDirectory,
    ) -> None:
        self._registry, self._guard, self._forwarded = registry, guard, forwarded
        self._reader_for, self._directory = reader_for, directory

    async def page(self, call: CallContext, agent: str, request: t.ListTasksRequest) -> t.TaskPage:
        """Return the caller's tasks at one agent or, with an empty name, at all of them."""
        call = copy(call)  # A list reaches no one agent.
        if request.page_token:
            read_token(request.page_token, "pageToken")
        status = "" if request.status is t.TaskState.UNSPECIFIED else request.status.label
        query = TaskQuery(
            agent=agent,
            context=request.context_id,
            status=cast(StatusFilter, status),
            since=request.status_timestamp_after,
            cursor=request.page_token,
            limit=page_size(request),
            count=True,
        )
        page = await self._directory.page(
            callers_own(call.caller, query), partial(self._guard.allows, call.caller)
        )

        async def fetch(listed: TaskSummary) -> t.Task | None:
            try:
                async with asyncio.timeout(READ_TIMEOUT):
                    reader = self._reader_for(self._registry.agents[listed.agent])
                    asked = t.GetTaskRequest(listed.id, request.history_length)
                    task = (
                        _last_seen(listed) if listed.stale else await reader.get_task(call, asked)
                    )
            except TaskNotFound:
                return None
            except (A2AError, TimeoutError, KeyError):
                task = _last_seen(listed)
            if not request.include_artifacts:
                task.artifacts = []
            if not agent:
                task.metadata["agent"] = listed.agent
            return task if status in ("", task.status.state.label) else None

        tasks = [task for task in await asyncio.gather(*map(fetch, page.tasks)) if task]
        total = page.total - len(page.tasks) + len(tasks)
        return t.TaskPage(tasks, page.next, page_size(request), total)

    async def agent_of(self, call: CallContext, task_id: str) -> str:
        """Return the agent that has one of the caller's tasks, however the task began."""
        caller = call.caller
        if known := await self._forwarded.owned(caller.owner, "", task_id):
            return known.agent
        query = callers_own(caller, TaskQuery(id=task_id))
        for task in (await self._directory.page(query, partial(self._guard.allows, caller))).tasks:
            route = Route(f"{task.store}@{task.version}", title=task.title)
            stamp = micros(task.updated)
            await self._forwarded.put(
                Forwarded(
                    task.id, task.agent, caller.owner, task.context_id, task.state, stamp, route
                )
            )
            return task.agent
        raise TaskNotFound


def _last_seen(listed: TaskSummary) -> t.Task:
    status = t.TaskStatus(listed.state, None, listed.updated)
    return t.Task(id=listed.id, context_id=listed.context_id, status=status)
