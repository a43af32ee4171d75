"""Passes `moot task retry` on to the store that has the task."""

import asyncio
from urllib.parse import quote

import httpx
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import (
    A2AError,
    Busy,
    Forbidden,
    InvalidParams,
    TaskNotFound,
    Unavailable,
    UnsupportedOperation,
)
from moot.runtime.retries.opening import Retried, RetryRequest
from moot.server.admin.retries import LONGEST_REQUEST, PATH
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.store.forwarded import ForwardedTasks
from moot.trust.callers import Caller
from moot.trust.tokens import Signer
from moot_gateway.registry.registry import RegisteredAgent, Registry, version_order

_TIMEOUT = 10
_REFUSALS = (TaskNotFound, UnsupportedOperation, InvalidParams, Forbidden, Busy)


class RetriesApi:
    """Asks every store that may have the task. The agent that retries it writes the audit entry."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        registry: Registry,
        forwarded: ForwardedTasks,
        http: httpx.AsyncClient,
        signer: Signer,
    ) -> None:
        self._pipeline, self._registry, self._forwarded = pipeline, registry, forwarded
        self._http, self._signer = http, signer

    def routes(self) -> list[Route]:
        return [Route(PATH, endpoint(self._retry), methods=["POST"])]

    async def _retry(self, request: Request) -> Retried:
        caller = await operator_of(self._pipeline, request, named=True)
        task_id = task_id_of(request, self._pipeline.settings.max_id_length)
        asked = await read_json(request, RetryRequest, LONGEST_REQUEST)
        known = await self._forwarded.get(task_id)
        names = {each.agent for each in known} or {request.query_params.get("agent", "")} - {""}
        agents = [a for name, a in self._registry.agents.items() if name in names or not names]
        if agents and all(agent.is_external for agent in agents) and names:
            raise UnsupportedOperation("Another vendor's task has no records to retry it from")
        path = PATH.format(task=quote(task_id, safe="").replace(".", "%2E"))
        retried = await self._find([a for a in agents if not a.is_external], caller, path, asked)
        if (task := retried.task) is not None:
            task.metadata["agent"] = retried.agent
            for old in known:  # Its owner reaches it through the gateway, as they did the old one.
                state, now = task.status.state, micros_now()
                await self._forwarded.put(old._replace(id=task.id, state=state, updated_at=now))
        return retried

    async def _find(
        self, agents: list[RegisteredAgent], caller: Caller, path: str, asked: RetryRequest
    ) -> Retried:
        tasks = [
            asyncio.create_task(self._ask(agent, store, caller, path, asked))
            for agent in agents
            for store in {each.presence.store for each in agent.instances.values()} or {""}
        ]
        silent = set()
        try:
            for answer in asyncio.as_completed(tasks):
                found = await answer
                if isinstance(found, Retried):
                    return found
                silent |= {found} - {""}
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if silent:
            names = ", ".join(sorted(silent)[:10])
            raise Unavailable(f"No agent that answered has this task; these did not: {names}")
        raise TaskNotFound

    async def _ask(
        self, agent: RegisteredAgent, store: str, caller: Caller, path: str, asked: RetryRequest
    ) -> Retried | str:
        """Return the answer, "" if the task is not there, or the name of a silent agent."""

        async def credentials() -> dict[str, str]:
            return {"authorization": self._signer.header(agent.name, caller=caller)}

        instances = [each for each in agent.instances.values() if each.presence.store == store]
        # During a deploy, the newest code is the one with the fix.
        instances.sort(key=lambda each: (version_order(each.card.version), each.presence.since))
        for instance in reversed(instances):
            client = RegistryClient(self._http, instance.presence.url, credentials, _TIMEOUT)
            try:
                return await client.request("POST", path, Retried, asked)
            except TaskNotFound:
                return ""
            except A2AError as error:
                if isinstance(error, _REFUSALS):
                    raise
        return agent.name
