"""Passes answers and callbacks to the agent and the store that wait for them.

The gateway keeps nothing of either. The agent decides who may see and answer a question.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from moot._utils.urls import path_segment
from moot.client.credentials import static
from moot.mesh.registry_client import RegistryClient
from moot.protocol import types as t
from moot.protocol.callbacks import callback_id, is_from_store
from moot.protocol.errors import (
    A2AError,
    Busy,
    NotFound,
    Retryable,
    TaskNotFound,
    Unauthenticated,
    Unavailable,
)
from moot.protocol.questions import is_from_agent, is_question_id
from moot.server.service import CallContext
from moot.server.waits.callbacks import NO_CALLBACK, Posted, Receipt
from moot.server.waits.inbox import position
from moot.store.forwarded import ForwardedTasks
from moot.store.paging import page_size
from moot.trust.tokens import Signer
from moot_gateway.registry.models import AgentInstance, RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import GATEWAY_CALLER

T = TypeVar("T")

_READ_TIMEOUT, _WRITE_TIMEOUT = 3, 15  # seconds for one instance
_AT_ONCE = 32  # stores that one list asks
_DOWN = "The agent that waits for this is not available; try again"


class MeshWaits:
    """Implements `QuestionSource` for a whole mesh, and passes callbacks on."""

    def __init__(
        self, http: httpx.AsyncClient, signer: Signer, registry: Registry, forwarded: ForwardedTasks
    ) -> None:
        self._http, self._signer = http, signer
        self._registry, self._forwarded = registry, forwarded

    async def page(self, call: CallContext, request: t.ListTasksRequest) -> tuple[t.TaskPage, bool]:
        agents = self._agents([call.agent] if call.agent else self._registry.agents)
        turns = asyncio.Semaphore(_AT_ONCE)

        async def fetch(agent: str, instances: list[AgentInstance]) -> t.TaskPage | None:
            header, path = self._as_caller(call, agent), "/questions/list"
            async with turns:
                with suppress(A2AError):
                    return await self._ask(instances, header, path, t.TaskPage, request)
            return None

        fetched = await asyncio.gather(
            *(fetch(agent.name, each) for agent in agents for each in _stores(agent).values())
        )
        pages = [page for page in fetched if page is not None]
        tasks = sorted((task for page in pages for task in page.tasks), key=position, reverse=True)
        size, total = page_size(request), sum(page.total_size for page in pages)
        is_whole = len(pages) == len(fetched) and all(agent.is_live for agent in agents)
        return t.TaskPage(tasks[: size + 1], "", size, total), is_whole

    async def get(self, call: CallContext, name: str) -> t.Task:
        return await self._about(call, name, f"/questions/{path_segment(name)}", None)

    async def answer(self, call: CallContext, message: t.Message) -> t.Task:
        return await self._about(call, message.task_id, "/questions/answer", message)

    async def _about(self, call: CallContext, name: str, path: str, body: Any) -> t.Task:
        if is_question_id(name):
            names = [each for each in self._registry.agents if is_from_agent(name, each)]
        elif call.agent:
            names = [call.agent]
        else:
            names = [known.agent for known in await self._forwarded.get(name)]
        refusal: A2AError = TaskNotFound()
        for agent in self._agents(names):
            header = self._as_caller(call, agent.name)
            for instances in _stores(agent).values() or [[]]:
                try:
                    return await self._ask(instances, header, path, t.Task, body)
                except (TaskNotFound, NotFound):
                    continue
                except Retryable as error:
                    refusal = error
        raise refusal

    async def callback(self, name: str, token: str, parts: list[t.Part]) -> Receipt:
        """Pass a callback to its store. While that is not running, its sender must try again."""
        stores = _stores(agent) if (agent := await self._registry.look_up(name)) else {}
        own = [stores[store] for store in stores if is_from_store(token, store)]
        header = self._signer.header(name, caller=GATEWAY_CALLER)
        posted = Posted(callback_id(token), parts)
        # A task may have been copied to a store with another id.
        for instances in own or stores.values():
            with suppress(NotFound):
                return await self._ask(instances, header, "/admin/callbacks", Receipt, posted)
        raise NotFound(NO_CALLBACK) if own else Unavailable(_DOWN)

    def _agents(self, names: Iterable[str]) -> list[RegisteredAgent]:
        found = (self._registry.agents.get(name.partition("@")[0]) for name in names)
        return [agent for agent in found if agent is not None and not agent.is_external]

    def _as_caller(self, call: CallContext, agent: str) -> str:
        return self._signer.header(agent, caller=call.caller, credential=call.proof.credential)

    async def _ask(
        self, instances: list[AgentInstance], header: str, path: str, kind: type[T], body: Any
    ) -> T:
        """Try the instances of one store in turn. Every request here is safe to repeat."""
        credentials, now = static({"authorization": header}), time.monotonic()
        timeout = _WRITE_TIMEOUT if isinstance(body, t.Message | Posted) else _READ_TIMEOUT
        for instance in sorted(instances, key=lambda each: each.ejected_until > now):
            client = RegistryClient(self._http, instance.presence.url, credentials, timeout)
            try:
                return await client.request("GET" if body is None else "POST", path, kind, body)
            except Busy:
                raise
            # An agent that does not know the gateway's key yet is as good as down. The error's
            # text may have the instance's address, which is not for callers.
            except (Retryable, Unauthenticated):
                continue
        raise Unavailable(_DOWN)


def _stores(agent: RegisteredAgent) -> dict[str, list[AgentInstance]]:
    stores = defaultdict(list)
    for instance in agent.instances.values():
        if instance.presence.store:
            stores[instance.presence.store].append(instance)
    return stores
