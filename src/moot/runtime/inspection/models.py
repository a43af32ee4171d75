"""A task's tree of calls, as `/traces` gives it."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from moot.protocol.types import Event

MOST_NODES = 5000  # in one tree
EXTERNAL = "Another vendor's agent keeps its own records"

Gap = Literal["", "down", "foreign", "missing", "pending", "hidden", "more", "elsewhere"]


class Parent(Struct, rename="camel"):
    agent: str
    task_id: str


class Node(Struct, rename="camel"):
    """A task, or one of its operations: a step, model, tool, call, send, publish, find or ask."""

    kind: str
    name: str = ""
    agent: str = ""
    task_id: str = ""
    state: str = "unknown"
    start: datetime | None = None
    end: datetime | None = None
    attempts: int = 0
    tokens: int = 0  # with all that lies under it
    reason: str = ""
    gap: Gap = ""  # why no more is known of it
    key: str = ""  # of an operation, within its task
    readable: bool = False  # a task's events, or an operation's result
    children: list["Node"] = []
    trace_id: str | UnsetType = UNSET
    caller: str | UnsetType = UNSET
    parent: Parent | UnsetType = UNSET
    cost: str | UnsetType = UNSET  # of a task that has one, without the tasks that it opened

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


class TaskTree(Struct):
    """What an agent tells its gateway: one task, with a gap for each task that it opened."""

    node: Node
    owner: str
    stores: dict[str, str] = {}  # of those tasks, by id
    is_partial: bool = False  # Another replica runs it, and alone knows what is under way.


class Positioned(Struct):
    position: int
    event: Event


class Events(Struct):
    events: list[Positioned]
    more: bool


class Result(Struct):
    result: Any


def left_out() -> Node:
    return Node("task", gap="more", reason=f"A trace shows at most {MOST_NODES} entries")


def for_caller(root: Node, allows: Callable[[str, str], bool]) -> Node:
    """What a task's owner may see: the shape of the work, but nothing that was said inside it.

    The reasons below the task were given to other agents, and an exception's text to nobody.
    `allows` takes an agent and a skill.
    """
    for number, node in enumerate(root.walk()):
        for index, child in enumerate(node.children):
            if child.kind == "task" and child.agent and not allows(child.agent, child.name):
                node.children[index] = _hidden(child)
                node.name = node.name if node.kind == "publish" else ""
        if node is root:
            continue
        node.readable, node.caller, node.parent = False, UNSET, UNSET
        # A key is a hash of arguments, against which a guess at them could be checked.
        node.key = node.key and str(number)
        if node.gap == "pending":
            node.reason = node.reason.partition(":")[0]
        elif not node.gap:
            node.reason = ""
        if node.kind in ("call", "send") and node.name and not allows(node.name, ""):
            node.name = ""
    return root


def _hidden(task: Node) -> Node:
    shown = Node("task", state=task.state, start=task.start, end=task.end, tokens=task.tokens)
    shown.gap, shown.reason = "hidden", "You may not see this agent"
    return shown
