"""The gateway's /metrics, and /traces: a task's tree of calls, joined from its agents' records."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot.protocol import types as t
from moot.protocol.codec import invalid, loads
from moot.protocol.errors import A2AError, NotFound, TaskNotFound, Unavailable
from moot.runtime.inspection.models import (
    FOREIGN,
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
from moot.settings import GATEWAY
from moot.store.forwarded import Forwarded
from moot.trust.callers import Caller
from moot_gateway.proxy.affinity import split_place
from moot_gateway.proxy.forwarder import forwarder
from moot_gateway.registry.registry import RegisteredAgent, Registry
from moot_gateway.state import Gateway
from moot_gateway.traces.walk import ITSELF, PATIENCE, Walk, as_gap, ask, path_of, silent

T = TypeVar("T")

TABLES: tuple[str, ...] = ()

_MOST_SEARCHED = 200  # agents that are asked for a task that did not pass through the gateway


def check(document: Mapping[str, Any]) -> None:
    """It has no settings."""


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    gauge, registry = pipeline.telemetry.metrics.gauge, gateway.registry
    gauge("moot_registry_agents", "Agents that are known.", partial(_agents, registry), "status")
    gauge(
        "moot_registry_instances",
        "Their instances that are running.",
        lambda: sum(len(entry.members) for entry in registry.entries.values()),
    )
    traces = _Traces(gateway, pipeline)
    return [
        await inspection.observe(GATEWAY, pipeline, stack),
        Route(TRACE, endpoint(traces.tree)),
        Route(f"{TRACE}/events", endpoint(traces.events)),
        Route(f"{TRACE}/results/{{key}}", endpoint(traces.result)),
    ]


def _agents(registry: Registry) -> dict[tuple[str, ...], float]:
    counts = Counter(
        "healthy" if entry.is_healthy else "failing" if entry.is_live else "down"
        for entry in registry.entries.values()
    )
    return {(status,): counts[status] for status in ("healthy", "failing", "down")}


class _Traces:
    def __init__(self, gateway: Gateway, pipeline: RequestPipeline) -> None:
        self._gateway, self._pipeline = gateway, pipeline
        self._sees_all = pipeline.guard.is_named_operator

    async def tree(self, request: Request) -> Node:
        caller, walk = await caller_of(self._pipeline, request), Walk(self._gateway)
        task_id, entry, known = await self._locate(caller, request)
        if entry is None:
            recalled = await walk.search(task_id, self._searched(caller), self._sees_all(caller))
        elif entry.is_foreign:
            return _foreign(entry, task_id, known)
        else:
            try:
                recalled = await walk.recall(entry, task_id, _store(known))
            except Unavailable as error:
                return as_gap(Node("task", "", entry.name, task_id), known, "down", error)
        if not (self._sees_all(caller) or recalled.owner == caller.owner):
            raise TaskNotFound
        root = await walk.expand(recalled)
        allows = partial(self._pipeline.guard.allows, caller)
        return root if self._sees_all(caller) else for_caller(root, allows)

    async def events(self, request: Request) -> Events:
        caller, after = await caller_of(self._pipeline, request), inspection.position_of(request)
        task_id, entry, known = await self._locate(caller, request)
        if entry is None:
            raise _no_agent()
        if not entry.is_foreign:
            path = f"{path_of(task_id, 'events')}?after={after}"
            return await self._relay(caller, entry, known, path, Events)
        if known is None:
            raise TaskNotFound
        # It has no log that can be read, so the task as it stands is its one event.
        call = CallContext("", {}, caller=Caller(*loads(known.owner.encode())))
        try:
            async with asyncio.timeout(2 * PATIENCE):
                task = await forwarder(self._gateway, entry).get_task(
                    call, t.GetTaskRequest(task_id)
                )
        except TimeoutError:
            raise silent(entry) from None
        return Events([] if after else [Positioned(1, t.Event(task))], False)

    async def result(self, request: Request) -> Result:
        caller = await operator_of(self._pipeline, request, named=True)
        task_id, entry, known = await self._locate(caller, request)
        if entry is None:
            raise _no_agent()
        path = path_of(task_id, "results", request.path_params["key"])
        return await self._relay(caller, entry, known, path, Result)

    async def _relay(
        self,
        caller: Caller,
        entry: RegisteredAgent,
        known: Forwarded | None,
        path: str,
        kind: type[T],
    ) -> T:
        """The agent checks for itself whose the task is."""
        as_whom = ITSELF if self._sees_all(caller) else caller
        return await ask(self._gateway, entry, _store(known), path, kind, as_whom)

    async def _locate(
        self, caller: Caller, request: Request
    ) -> tuple[str, RegisteredAgent | None, Forwarded | None]:
        """A task's agent, if it is named or on record, and the gateway's record of the task."""
        gateway, name = self._gateway, request.query_params.get("agent", "")
        task_id = inspection.task_id_of(request, gateway.settings.max_id_length)
        known = next(
            (
                each
                for each in await gateway.ledger.get(task_id)
                if name in ("", each.agent)
                and (self._sees_all(caller) or each.owner == caller.owner)
            ),
            None,
        )
        if not (name := known.agent if known else name):
            return task_id, None, None
        entry = gateway.registry.entries.get(name)
        if entry is None or not self._may_see(caller, name):
            raise NotFound(f"No agent is named {name[:100]!r}")
        return task_id, entry, known

    def _searched(self, caller: Caller) -> list[RegisteredAgent]:
        entries = self._gateway.registry.entries.values()
        own = [e for e in entries if not e.is_foreign and self._may_see(caller, e.name)]
        if sum(entry.is_live for entry in own) > _MOST_SEARCHED:
            raise _no_agent()
        return own

    def _may_see(self, caller: Caller, agent: str) -> bool:
        return self._sees_all(caller) or self._pipeline.guard.allows(caller, agent)


def _foreign(entry: RegisteredAgent, task_id: str, known: Forwarded | None) -> Node:
    if known is None:
        raise TaskNotFound
    node = Node("task", "", entry.name, task_id, readable=True)
    return as_gap(node, known, "foreign", FOREIGN)


def _store(known: Forwarded | None) -> str | None:
    return split_place(known.route.store)[0] if known else None


def _no_agent() -> A2AError:
    return invalid("agent", "name the task's agent, since the gateway has no record of the task")
