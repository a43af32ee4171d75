"""Joins a task's tree of calls from the records of the agents that took part."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from moot._utils.clock import moment_of
from moot.mesh.registry_client import RegistryClient
from moot.protocol.codec import loads
from moot.protocol.errors import A2AError, NotFound, TaskNotFound, Unavailable
from moot.protocol.lifecycle import ENDED
from moot.runtime.inspection.models import (
    MOST_NODES,
    Gap,
    Node,
    Parent,
    TaskTree,
    left_out,
)
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.trust.callers import Caller
from moot.trust.tokens import Signer
from moot_gateway.registry.registry import AgentInstance, RegisteredAgent, Registry
from moot_gateway.tasks.stores import GATEWAY_CALLER

T = TypeVar("T")

AGENT_TIMEOUT = 2  # A walk waits this many seconds for any one agent.
_LONGEST_WALK = 10
_AT_ONCE = 8  # requests to one agent
_DEEPEST = 60  # levels of a tree, which JSON readers would not follow much further


class TreeWalk:
    """Gathers one tree. An agent that has once failed to answer is not asked again."""

    def __init__(
        self, records: "RecordsClient", registry: Registry, forwarded: ForwardedTasks
    ) -> None:
        self._records, self._registry, self._forwarded = records, registry, forwarded
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._silent: dict[tuple[str, str | None], Unavailable] = {}
        self._room = MOST_NODES
        self._until = time.monotonic() + _LONGEST_WALK

    async def fetch_tree(self, agent: RegisteredAgent, task_id: str, store: str | None) -> TaskTree:
        async with self._turns[agent.name]:
            if error := self._silent.get((agent.name, store)):
                raise error
            try:
                path = path_of(task_id, "records")
                return await self._records.ask(agent, store, path, TaskTree, GATEWAY_CALLER)
            except Unavailable as error:
                self._silent[agent.name, store] = error
                raise

    async def search(self, task_id: str, agents: list[RegisteredAgent], explain: bool) -> TaskTree:
        """Find a task that was sent straight to its agent."""
        try:
            return await _first(self.fetch_tree(agent, task_id, None) for agent in agents)
        except A2AError:
            if not (explain and self._silent):
                raise TaskNotFound from None
        names = sorted(name for name, _ in self._silent)
        listed = ", ".join(names[:10]) + (", …" if names[10:] else "")
        raise TaskNotFound(f"No agent that answered has this task; these did not: {listed}")

    async def expand(self, tree: TaskTree, depth: int = 0) -> Node:
        """Return the task, with each task that it opened in place of its gap."""
        self._room -= sum(1 for _ in tree.node.walk())
        await self._fill(tree, tree.node, depth)
        return tree.node

    async def _fill(self, tree: TaskTree, node: Node, depth: int) -> None:
        before = sum(child.tokens for child in node.children)

        async def fill(index: int, child: Node) -> None:
            if child.kind == "task":
                node.children[index] = await self._opened(tree, child, depth + 1)
            else:
                await self._fill(tree, child, depth + 1)

        await asyncio.gather(
            *(fill(*each) for each in enumerate(node.children) if each[1].children or each[1].gap)
        )
        node.tokens += sum(child.tokens for child in node.children) - before

    async def _opened(self, by: TaskTree, gap: Node, depth: int) -> Node:
        agent = self._registry.agents.get(gap.agent)
        if gap.gap == "foreign" and gap.task_id:
            for known in await self._forwarded.get(gap.task_id):
                if known.agent == gap.agent and loads(known.owner.encode())[1] == by.node.agent:
                    gap.state, gap.readable = known.state.label, True
        if gap.gap != "elsewhere":
            return gap
        if agent is None:
            return as_gap(gap, None, "down", f"{gap.agent} is no longer in the mesh")
        try:
            if self._has_room(depth):
                tree = await self.fetch_tree(agent, gap.task_id, by.stores.get(gap.task_id))
                # The child must agree, or an agent could have any task shown as its own.
                if tree.node.parent != Parent(by.node.agent, by.node.task_id):
                    raise TaskNotFound
                if self._has_room(depth):
                    return await self.expand(tree, depth)
        except Unavailable as error:
            return as_gap(gap, None, "down", error)
        except TaskNotFound:
            return as_gap(gap, None, "missing", f"{gap.agent} no longer has this task")
        return as_gap(gap, None, "more", left_out().reason)

    def _has_room(self, depth: int) -> bool:
        return self._room > 0 and depth < _DEEPEST and time.monotonic() < self._until


class RecordsClient:
    """Reads the records of a task from its agent's instances."""

    def __init__(self, http: httpx.AsyncClient, signer: Signer) -> None:
        self._http, self._signer = http, signer

    async def ask(
        self,
        agent: RegisteredAgent,
        store: str | None,
        path: str,
        kind: type[T],
        caller: Caller,
        method: str = "GET",
    ) -> T:
        """Ask all instances that may have the task at once, so that one that hangs costs nothing.

        Raises TaskNotFound or Unavailable.
        """

        async def credentials() -> dict[str, str]:
            return {"authorization": self._signer.header(agent.name, caller=caller)}

        async def at(instance: AgentInstance) -> T:
            client = RegistryClient(self._http, instance.presence.url, credentials, AGENT_TIMEOUT)
            try:
                return await client.request(method, path, kind)
            except (TaskNotFound, NotFound) as error:
                raise TaskNotFound(str(error)[:200]) from None
            except (
                A2AError
            ):  # Its text has the instance's address, which is not the caller's to know.
                raise silent(agent) from None

        instances = [
            m
            for m in agent.instances.values()
            if m.presence.store and store in (None, m.presence.store)
        ]
        if not instances:
            raise Unavailable(f"{agent.name} is not running")
        return await _first(map(at, instances))


async def _first(attempts: Iterable[Coroutine[Any, Any, T]]) -> T:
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
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if partial_answers:
        return partial_answers[0]
    raise refusal


def as_gap(node: Node, known: Forwarded | None, gap: Gap, reason: object) -> Node:
    node.gap, node.reason = gap, str(reason)
    if known is not None:
        node.state, node.trace_id = known.state.label, known.route.trace_id or msgspec.UNSET
        node.end = moment_of(known.updated_at) if known.state in ENDED else None
    return node


def path_of(task_id: str, *rest: str) -> str:
    # A dot is escaped too, since a URL's `..` would climb to another route.
    segments = (quote(each, safe="").replace(".", "%2E") for each in (task_id, *rest))
    return f"/traces/{'/'.join(segments)}"


def silent(agent: RegisteredAgent) -> Unavailable:
    return Unavailable(f"{agent.name} does not answer")
