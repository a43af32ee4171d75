"""Joins a task's tree of calls from the records of the agents that took part."""

import asyncio
import time
from collections import defaultdict

import msgspec

from moot._utils.clock import moment_of
from moot._utils.urls import path_segment
from moot.protocol.errors import A2AError, TaskNotFound, Unavailable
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
from moot.trust.callers import owner_as_caller
from moot_gateway.registry.models import RegisteredAgent
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import AgentStores, first_answer

_LONGEST_WALK = 10
_AT_ONCE = 8  # requests to one agent
_DEEPEST = 60  # levels of a tree, which JSON readers would not follow much further


class TreeWalk:
    """Gathers one tree. An agent that has once failed to answer is not asked again."""

    def __init__(self, stores: AgentStores, registry: Registry, forwarded: ForwardedTasks) -> None:
        self._stores, self._registry, self._forwarded = stores, registry, forwarded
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
                return await self._stores.ask_at_once(agent, store, path, TaskTree)
            except Unavailable as error:
                self._silent[agent.name, store] = error
                raise

    async def search(self, task_id: str, agents: list[RegisteredAgent], explain: bool) -> TaskTree:
        """Find a task that was sent straight to its agent."""
        try:
            return await first_answer(self.fetch_tree(agent, task_id, None) for agent in agents)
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
                opener = owner_as_caller(known.owner).subject
                if known.agent == gap.agent and opener == by.node.agent:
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


def as_gap(node: Node, known: Forwarded | None, gap: Gap, reason: object) -> Node:
    node.gap, node.reason = gap, str(reason)
    if known is not None:
        node.state, node.trace_id = known.state.label, known.route.trace_id or msgspec.UNSET
        node.end = moment_of(known.updated_at) if known.state in ENDED else None
    return node


def path_of(task_id: str, *rest: str) -> str:
    return "/traces/" + "/".join(map(path_segment, (task_id, *rest)))
