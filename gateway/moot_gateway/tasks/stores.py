"""Sends the gateway's own requests to the stores of the mesh's own agents."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import httpx

from moot._utils.periodic import cancel_all
from moot.mesh.registry_client import RegistryClient
from moot.protocol.errors import (
    A2AError,
    NotFound,
    Retryable,
    TaskNotFound,
    TimedOut,
    Unavailable,
    Unreachable,
)
from moot.settings import GATEWAY
from moot.trust.callers import OPERATOR, SCOPE, Caller, Proof
from moot.trust.tokens import Signer
from moot_gateway.registry.models import AgentInstance, RegisteredAgent

T = TypeVar("T")

GATEWAY_CALLER = Caller("moot", GATEWAY, scopes=(SCOPE, OPERATOR))
READ_TIMEOUT, _ACT_TIMEOUT = 3, 15  # seconds that the gateway waits for any one store
RECORDS_TIMEOUT = 2  # seconds, where every replica is asked at once
_HEDGE = 0.5  # After this many seconds, another replica of a store is asked too.
_LONGEST_BLIND_WAIT = 30  # seconds; before a longer wait, a replica must show that it is alive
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

    async def read(
        self,
        agent: RegisteredAgent,
        store: str,
        path: str,
        kind: type[T],
        operator: Proof | None = None,
    ) -> T:
        """Return the first answer from a store's replicas, so that one that hangs costs little.

        Name the `operator` who is to see it, so that its links end if they are revoked.
        """
        waiting = sorted(agent.at_store(store), key=lambda each: -each.ejected_until)
        asked: set[asyncio.Task[T]] = set()
        refusal: BaseException = silent(agent)
        try:
            while waiting or asked:
                if waiting:
                    client = self._client(agent, waiting.pop(), READ_TIMEOUT, *_naming(operator))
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
        operator: Proof | None = None,
    ) -> T:
        """Post to one replica of a store, which has the version that new tasks get if any has."""
        instances = sorted(agent.at_store(store), key=lambda each: each.ejected_until)
        instances = [e for e in instances if e.card.version == agent.card.version] or instances
        for instance in instances:
            try:
                client = self._client(agent, instance, _ACT_TIMEOUT, *_naming(operator))
                return await client.request("POST", path, kind, body)
            except Unreachable:
                continue
            except (Retryable, NotFound):
                break
        raise silent(agent)

    async def ask_at_once(
        self,
        agent: RegisteredAgent,
        store: str | None,
        path: str,
        kind: type[T],
        caller: Caller = GATEWAY_CALLER,
        method: str = "GET",
    ) -> T:
        """Ask all instances that may have the task at once, so that one that hangs costs nothing.

        Raises TaskNotFound or Unavailable.
        """

        async def at(instance: AgentInstance) -> T:
            client = self._client(agent, instance, RECORDS_TIMEOUT, caller)
            try:
                return await client.request(method, path, kind)
            except (TaskNotFound, NotFound) as error:
                raise TaskNotFound(str(error)[:200]) from None
            except A2AError:
                # Its text has the instance's address, which is not the caller's to know.
                raise silent(agent) from None

        if not (instances := agent.at_store(store)):
            raise Unavailable(f"{agent.name} is not running")
        return await first_answer(map(at, instances))

    async def post_in_turn(
        self,
        agent: RegisteredAgent,
        store: str | None,
        path: str,
        body: Any,
        kind: type[T],
        timeout: float,
    ) -> T | None:
        """Post to one replica after another. Return the first answer, or None if there is none."""
        for instance in agent.at_store(store):
            if timeout > _LONGEST_BLIND_WAIT and await self._is_frozen(agent, instance):
                continue
            with suppress(A2AError):
                return await self._client(agent, instance, timeout).request(
                    "POST", path, kind, body
                )
        return None

    async def _is_frozen(self, agent: RegisteredAgent, instance: AgentInstance) -> bool:
        """A frozen process accepts connections, and so looks like one that is at long work."""
        try:
            await self._client(agent, instance, READ_TIMEOUT).request("GET", "/healthz", object)
        except A2AError as error:  # Any answer will do, and this one is not JSON.
            return isinstance(error, TimedOut)
        return False

    def _client(
        self,
        agent: RegisteredAgent,
        instance: AgentInstance,
        timeout: float,
        caller: Caller = GATEWAY_CALLER,
        credential: str = "",
    ) -> RegistryClient:
        async def credentials() -> dict[str, str]:
            header = self._signer.header(agent.name, caller=caller, credential=credential)
            return {"authorization": header}

        return RegistryClient(self._http, instance.presence.url, credentials, timeout)


def _naming(operator: Proof | None) -> tuple[Caller, str]:
    return (operator.caller, operator.credential) if operator else (GATEWAY_CALLER, "")


def silent(agent: RegisteredAgent) -> Unavailable:
    return Unavailable(f"{agent.name} does not answer")


async def first_answer(attempts: Iterable[Coroutine[Any, Any, T]]) -> T:
    """The first full answer; failing that a partial one; failing that an outage's error."""
    tasks = [asyncio.create_task(each) for each in attempts]
    partial_answers: list[T] = []
    refusal: A2AError = TaskNotFound()
    try:
        for next_done in asyncio.as_completed(tasks):
            try:
                answer = await next_done
            except A2AError as error:
                refusal = refusal if isinstance(refusal, Unavailable) else error
                continue
            if not getattr(answer, "is_partial", False):
                return answer
            partial_answers.append(answer)
    finally:
        await cancel_all(tasks)
    if partial_answers:
        return partial_answers[0]
    raise refusal
