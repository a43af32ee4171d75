"""Sends an operator's request to each store of the mesh's own agents."""

import asyncio
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import httpx

from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import A2AError, NotFound, Retryable, Unavailable, Unreachable
from moot.settings import GATEWAY
from moot.trust.callers import OPERATOR, SCOPE, Caller
from moot.trust.tokens import Signer
from moot_gateway.registry.registry import AgentInstance, RegisteredAgent

T = TypeVar("T")

GATEWAY_CALLER = Caller("moot", GATEWAY, scopes=(SCOPE, OPERATOR))
READ_TIMEOUT, _ACT_TIMEOUT = 3, 15  # seconds that the gateway waits for any one store
_HEDGE = 0.5  # After this many seconds, another replica of a store is asked too.
_AT_ONCE = 64


class Answer(NamedTuple, Generic[T]):
    agent: str
    store: str
    value: T


class AgentStores:
    def __init__(self, http: httpx.AsyncClient, signer: Signer) -> None:
        self._http, self._signer = http, signer

    async def ask_all(
        self, agents: Iterable[RegisteredAgent], path: str, kind: type[T]
    ) -> tuple[list[Answer[T]], set[str]]:
        """Return each store's answer, and the agents that have a store that gave none."""
        answers: list[Answer[T]] = []
        unreachable: set[str] = set()
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(agent: RegisteredAgent, store: str) -> None:
            try:
                async with turns:
                    value = await self.read(agent, store, path, kind)
                answers.append(Answer(agent.name, store, value))
            except A2AError:
                unreachable.add(agent.name)

        await asyncio.gather(
            *(ask(agent, store) for agent in agents for store in list(agent.stores) or [""])
        )
        return answers, unreachable

    async def read(self, agent: RegisteredAgent, store: str, path: str, kind: type[T]) -> T:
        """Return the first answer from a store's replicas, so that one that hangs costs little."""
        waiting = sorted(_instances(agent, store), key=lambda each: -each.ejected_until)
        asked: set[asyncio.Task[T]] = set()
        refusal: BaseException = _silent(agent)
        try:
            while waiting or asked:
                if waiting:
                    client = self._client(agent, waiting.pop(), READ_TIMEOUT)
                    asked.add(asyncio.create_task(client.request("GET", path, kind)))
                done, asked = await asyncio.wait(
                    asked, timeout=_HEDGE if waiting else None, return_when=asyncio.FIRST_COMPLETED
                )
                for error, each in [(each.exception(), each) for each in done]:
                    if error is None:
                        return each.result()
                    if not isinstance(error, Retryable | NotFound):  # Their text has its address.
                        refusal = error
        finally:
            for each in asked:
                each.cancel()
        raise refusal

    async def act(
        self,
        agent: RegisteredAgent,
        store: str,
        path: str,
        body: Any,
        kind: type[T],
    ) -> T:
        """Post to one replica of a store, which has the version that new tasks get if any has."""
        instances = sorted(_instances(agent, store), key=lambda each: each.ejected_until)
        instances = [e for e in instances if e.card.version == agent.card.version] or instances
        for instance in instances:
            try:
                client = self._client(agent, instance, _ACT_TIMEOUT)
                return await client.request("POST", path, kind, body)
            except Unreachable:
                continue
            except (Retryable, NotFound):
                break
        raise _silent(agent)

    def _client(
        self, agent: RegisteredAgent, instance: AgentInstance, timeout: float
    ) -> RegistryClient:
        async def credentials() -> dict[str, str]:
            return {"authorization": self._signer.header(agent.name, caller=GATEWAY_CALLER)}

        return RegistryClient(self._http, instance.presence.url, credentials, timeout)


def _instances(agent: RegisteredAgent, store: str) -> list[AgentInstance]:
    return [each for each in agent.instances.values() if store and each.presence.store == store]


def _silent(agent: RegisteredAgent) -> Unavailable:
    return Unavailable(f"{agent.name} does not answer")
