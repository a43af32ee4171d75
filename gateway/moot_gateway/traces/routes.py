"""Serves /traces: a task's tree of calls, its events and its results."""

import asyncio
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.routing import Route

from moot.protocol import types as t
from moot.protocol.codec import invalid
from moot.protocol.errors import A2AError, TaskNotFound, Unavailable
from moot.runtime.inspection.models import (
    EXTERNAL,
    Events,
    Node,
    Positioned,
    Result,
    for_caller,
)
from moot.server import inspection
from moot.server.endpoints import caller_of, endpoint, operator_of
from moot.server.inspection import TRACE
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.trust.callers import Caller, owner_as_caller
from moot_gateway.proxy.affinity import split_location
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry, no_such_agent
from moot_gateway.tasks.stores import GATEWAY_CALLER, RECORDS_TIMEOUT, AgentStores, silent
from moot_gateway.traces.walk import TreeWalk, as_gap, path_of

T = TypeVar("T")


_MOST_SEARCHED = 200  # agents that are asked for a task that did not pass through the gateway


class TracesApi:
    """Finds a task's agent, and shows the caller what it may see of the task's records."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        stores: AgentStores,
        registry: Registry,
        forwarded: ForwardedTasks,
        forwarders: ForwarderFactory,
    ) -> None:
        self._pipeline, self._stores, self._registry = pipeline, stores, registry
        self._forwarded, self._forwarders = forwarded, forwarders
        self._sees_all = pipeline.guard.is_named_operator

    def routes(self) -> list[Route]:
        return [
            Route(TRACE, endpoint(self.tree)),
            Route(f"{TRACE}/events", endpoint(self.events)),
            Route(f"{TRACE}/results/{{key}}", endpoint(self.result)),
        ]

    async def tree(self, request: Request) -> Node:
        caller, walk = (
            await caller_of(self._pipeline, request),
            TreeWalk(self._stores, self._registry, self._forwarded),
        )
        task_id, agent, known = await self._locate(caller, request)
        if agent is None:
            tree = await walk.search(task_id, self._searched(caller), self._sees_all(caller))
        elif agent.is_external:
            return _external_node(agent, task_id, known)
        else:
            try:
                tree = await walk.fetch_tree(agent, task_id, _store(known))
            except Unavailable as error:
                return as_gap(Node("task", "", agent.name, task_id), known, "down", error)
        if not (self._sees_all(caller) or tree.owner == caller.owner):
            raise TaskNotFound
        root = await walk.expand(tree)
        allows = partial(self._pipeline.guard.allows, caller)
        return root if self._sees_all(caller) else for_caller(root, allows)

    async def events(self, request: Request) -> Events:
        caller, after = await caller_of(self._pipeline, request), inspection.position_of(request)
        task_id, agent, known = await self._locate(caller, request)
        if agent is None:
            raise _no_agent()
        if not agent.is_external:
            path = f"{path_of(task_id, 'events')}?after={after}"
            return await self._relay(caller, agent, known, path, Events)
        if known is None:
            raise TaskNotFound
        # It has no log that can be read, so the task as it stands is its one event.
        call = CallContext("", {}, caller=owner_as_caller(known.owner))
        try:
            async with asyncio.timeout(2 * RECORDS_TIMEOUT):
                task = await self._forwarders.for_agent(agent).get_task(
                    call, t.GetTaskRequest(task_id)
                )
        except TimeoutError:
            raise silent(agent) from None
        return Events([] if after else [Positioned(1, t.Event(task))], False)

    async def result(self, request: Request) -> Result:
        caller = await operator_of(self._pipeline, request, named=True)
        task_id, agent, known = await self._locate(caller, request)
        if agent is None:
            raise _no_agent()
        path = path_of(task_id, "results", request.path_params["key"])
        return await self._relay(caller, agent, known, path, Result)

    async def _relay(
        self,
        caller: Caller,
        agent: RegisteredAgent,
        known: Forwarded | None,
        path: str,
        kind: type[T],
    ) -> T:
        """The agent checks for itself whose the task is."""
        as_whom = GATEWAY_CALLER if self._sees_all(caller) else caller
        return await self._stores.ask_at_once(agent, _store(known), path, kind, as_whom)

    async def _locate(
        self, caller: Caller, request: Request
    ) -> tuple[str, RegisteredAgent | None, Forwarded | None]:
        """A task's agent, if it is named or on record, and the gateway's record of the task."""
        name = request.query_params.get("agent", "")
        task_id = inspection.task_id_of(request, self._pipeline.settings.max_id_length)
        known = next(
            (
                each
                for each in await self._forwarded.get(task_id)
                if name in ("", each.agent)
                and (self._sees_all(caller) or each.owner == caller.owner)
            ),
            None,
        )
        if not (name := known.agent if known else name):
            return task_id, None, None
        agent = self._registry.agents.get(name)
        if agent is None or not self._may_see(caller, name):
            raise no_such_agent(name)
        return task_id, agent, known

    def _searched(self, caller: Caller) -> list[RegisteredAgent]:
        agents = self._registry.agents.values()
        own = [e for e in agents if not e.is_external and self._may_see(caller, e.name)]
        if sum(agent.is_live for agent in own) > _MOST_SEARCHED:
            raise _no_agent()
        return own

    def _may_see(self, caller: Caller, agent: str) -> bool:
        return self._sees_all(caller) or self._pipeline.guard.allows(caller, agent)


def _external_node(agent: RegisteredAgent, task_id: str, known: Forwarded | None) -> Node:
    if known is None:
        raise TaskNotFound
    node = Node("task", "", agent.name, task_id, readable=True)
    return as_gap(node, known, "foreign", EXTERNAL)


def _store(known: Forwarded | None) -> str | None:
    return split_location(known.route.store)[0] if known else None


def _no_agent() -> A2AError:
    return invalid("agent", "name the task's agent, since the gateway has no record of the task")
