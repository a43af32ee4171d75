"""Rebuilds what one task did from its log and its records.

An operation's key holds the keys of those that contain it, which gives the tree. An operation is
stored when it ends, so one that is under way is known only to the process that runs it; a call is
the exception, since its intent is stored first.
"""

from collections.abc import Iterable
from datetime import datetime

from msgspec.json import decode

from moot._utils.clock import moment_of
from moot._utils.money import money_text
from moot.protocol.callbacks import without_callbacks
from moot.protocol.errors import NotFound
from moot.protocol.lifecycle import ENDED, WAITING
from moot.protocol.types import Event, TaskState, TaskStatus
from moot.runtime import keys
from moot.runtime.budget import Usage
from moot.runtime.execution.run import Run
from moot.runtime.inspection.models import (
    EXTERNAL,
    MOST_NODES,
    Node,
    Parent,
    Result,
    TaskTree,
    left_out,
)
from moot.runtime.keys import Mark, kind_of
from moot.runtime.operations.call import Intent
from moot.runtime.operations.child import Target
from moot.runtime.operations.send import OutboxMessage
from moot.runtime.replay.recorded_errors import RecordedError
from moot.runtime.replay.records import Effect, Record
from moot.runtime.replay.values import readable
from moot.runtime.state import read_spec
from moot.runtime.worker import Worker
from moot.store.tasks import TaskRow
from moot.telemetry.spans import read_context

_LONGEST_REASON = 2000
_DELEGATING = ("call", "send", "publish")
_DEEPEST = 16  # operations inside operations; any deeper are shown at this depth


async def task_tree(worker: Worker, row: TaskRow) -> TaskTree:
    runtime = worker.runtime
    # In this order, something that moves on between two reads is seen twice rather than never.
    run = worker.runs.get(row.id)
    under_way = [*run.replay.tree.active] if run and hasattr(run, "replay") else []
    owed = await runtime.outbox.messages(row.id)
    records = await runtime.tasks.records(row.id)
    log = await runtime.tasks.log(row.id)
    if not log:
        raise NotFound("The task has just been removed (retention)")
    tree = _Tree(runtime.name, row, log)
    for scope in under_way:
        tree.operation(scope.key, scope.record.began).tokens = _spent(scope.effects)
    for pending in owed:
        tree.add_owed(decode(pending.body, type=OutboxMessage), pending.error, pending.given_up)
    for key, body in records.items():
        tree.add_record(key, body)
    finished = tree.finish(run)
    if cost := await runtime.tasks.usage.cost_of(row.id):
        finished.node.cost = money_text(cost)
    return finished


async def result(worker: Worker, task_id: str, key: str) -> Result:
    """What an operation gave, by the key that its node shows."""
    tasks = worker.runtime.tasks
    for stored in await tasks.record_keys(task_id):
        is_wanted = keys.short(stored) == key and "#" not in stored
        is_wanted &= kind_of(stored) not in ("ask", "callback")
        if is_wanted and (body := await tasks.get_record(task_id, stored)):
            record = decode(body, type=Record)
            return Result(readable(decode(record.value)) if record.typed else record.value)
    raise NotFound("The task has no such result")


class _Tree:
    def __init__(self, agent: str, row: TaskRow, log: list[Event]) -> None:
        self._statuses = [event.status for event in log if event.status is not None]
        # Each question's status, and the one that answered or canceled it, by turn. A later
        # question takes the place of one that was withdrawn.
        self._waits: dict[int, tuple[TaskStatus, TaskStatus | None]] = {}
        turn, asked = 0, None
        for event in log:
            turn += event.message is not None
            if event.status is not None and event.status.state in WAITING:
                self._waits[asked := turn] = event.status, None
            elif event.status is not None and asked is not None:
                self._waits[asked], asked = (self._waits[asked][0], event.status), None
        self._root = root = _task(agent, row, self._statuses)
        self._tree = TaskTree(root, row.owner)
        self._operations: dict[str, Node] = {}
        self._opened: dict[str, dict[str, Node]] = {}  # by operation, then by message
        self._delegated: dict[str, int] = {}
        updates = [each.status_update for each in log if each.status_update is not None]
        self._used = max((Usage.reported(each.metadata).tokens for each in updates), default=0)

    def operation(self, key: str, began: int = 0) -> Node:
        node = self._operations.get(key)
        if node is None:
            kind, name = kind_of(key), keys.label_of(key)
            if kind == "step" and name.partition(" ")[0] == "model":
                kind, name = "model", name.partition(" ")[2]
            root = self._root
            node = Node(kind, name, root.agent, root.task_id, "working", key=keys.short(key))
            self._operations[key] = node
            if outer := keys.parent_of(key):
                self.operation(outer)
        if began:
            node.start = _earliest([node.start, moment_of(began)])
        return node

    def add_record(self, stored: str, body: bytes) -> None:
        key, mark = keys.split(stored)
        match mark:
            case Mark.RERUN:
                self._root.attempts += 1
            case Mark.CALL:
                intent = decode(body, type=Intent)
                self.operation(key, intent.began).name = intent.target.agent
                self._add_task(key, intent.target)
            case Mark.SENT:
                self._add_task(key, decode(body, type=Target))
            case "":
                record = decode(body, type=Record)
                if record.is_open:
                    self.operation(key, record.began)
                elif kind_of(key) == "ask" and not record.ended:
                    self._add_question(self.operation(key), record)
                else:
                    self._add_ending(key, record)
            case _ if key:  # Any other mark shows that the operation began.
                self.operation(key)

    def _add_ending(self, key: str, record: Record) -> None:
        node = self.operation(key, record.began)
        node.end = moment_of(record.ended) if record.ended else None
        node.state, node.readable = ("failed", False) if record.failure else ("completed", True)
        node.state = "canceled" if record.unfinished else node.state
        node.readable &= not record.unfinished and node.kind != "callback"
        node.reason = _reason(record.failure) if record.failure else ""
        node.tokens = _spent(record.effects)
        if node.kind in _DELEGATING:
            self._delegated[key] = sum(e.usage.tokens for e in record.effects if e.usage)

    def _add_question(self, node: Node, question: Record) -> None:
        if question.turn in self._waits:
            asked, answered = self._waits[question.turn]
            node.start, node.state = asked.timestamp, asked.state.label
            if answered is not None:
                node.end = answered.timestamp
                node.state = "canceled" if answered.state in ENDED else "completed"

    def _add_task(self, key: str, target: Target) -> None:
        self.operation(key)
        opened = self._opened.setdefault(key, {})
        opened.pop(target.message_id, None)
        task = Node("task", target.skill, target.agent, target.task_id)
        if not target.store:
            task.gap, task.reason = "foreign", EXTERNAL
        elif target.task_id:
            task.gap, task.reason = "elsewhere", f"{target.agent} has the records of this task"
            self._tree.stores[target.task_id] = target.store
        else:  # It answered with a bare message, or not yet at all.
            return
        opened[target.message_id] = task

    def add_owed(self, posted: OutboxMessage, error: str, given_up: bool) -> None:
        task = Node("task", posted.request.skill, posted.request.agent, gap="pending")
        task.state = "failed" if given_up else "unknown"
        task.reason = "Delivery was given up" if given_up else "Not yet delivered"
        task.reason += f": {error}" if error else ""
        self.operation(posted.key)
        self._opened.setdefault(posted.key, {})[posted.message_id] = task

    def finish(self, run: Run | None) -> TaskTree:
        root, state = self._root, self._statuses[-1].state
        kept = sorted(self._operations, key=lambda key: _order(self._operations[key]))
        shown = self._within_bounds(kept)
        for key in shown:
            outer = "/".join(key.split("/")[:-1][: _DEEPEST + 1])
            self._operations.get(outer, root).children.append(self._operations[key])
        for key in shown:
            self._close(key, state)
        # The account also holds what was lent to other agents, which their own tasks show.
        used = max(self._used, run.account.tokens if run else 0) - sum(self._delegated.values())
        root.tokens = max(used, sum(each.tokens for each in root.children))
        _arrange(root)
        if len(shown) < len(kept):
            root.children.append(left_out())
        self._tree.is_partial = state is TaskState.WORKING and run is None
        return self._tree

    @staticmethod
    def _within_bounds(ordered: list[str]) -> set[str]:
        """The earliest operations, each with those that contain it."""
        shown: set[str] = set()
        for key in ordered:
            if len(shown) >= MOST_NODES:
                break
            while key and key not in shown:
                shown.add(key)
                key = keys.parent_of(key)
        return shown

    def _close(self, key: str, state: TaskState) -> None:
        node = self._operations[key]
        if node.state == "working" and state in ENDED:
            node.state, node.end = "canceled", self._root.end
        elif node.state == "working" and state in WAITING:
            node.state = state.label
        for task in self._opened.get(key, {}).values():
            if node.kind == "call":  # All that is known, unless its agent can be asked.
                task.start, task.end, task.tokens = (
                    node.start,
                    node.end,
                    self._delegated.get(key, 0),
                )
                task.state = "completed" if node.state == "completed" else "unknown"
            node.children.append(task)


def _task(agent: str, row: TaskRow, statuses: list[TaskStatus]) -> Node:
    spec, last = read_spec(row.origin), statuses[-1]
    node = Node("task", spec.skill, agent, row.id, last.state.label, statuses[0].timestamp)
    node.end = last.timestamp if last.state in ENDED else None
    node.attempts = int(any(each.state is TaskState.WORKING for each in statuses))
    node.readable, node.caller = True, str(spec.caller)
    if last.state in ENDED and last.state is not TaskState.COMPLETED and last.message:
        node.reason = last.message.text[:_LONGEST_REASON]
    if context := read_context(spec.trace):
        node.trace_id = context.trace_id
    if spec.parent:
        node.parent = Parent(spec.caller.subject, spec.parent)
    return node


def _arrange(node: Node) -> int:
    """Put each list in order of time, and add the tokens of other tasks to all that holds them."""
    beneath = sum(each.tokens if each.kind == "task" else _arrange(each) for each in node.children)
    node.tokens += beneath
    if node.kind != "task":  # A step that ran again began when its first part did.
        node.start = _earliest([node.start, *(each.start for each in node.children)])
    node.children.sort(key=_order)
    return beneath


def _order(node: Node) -> tuple[float, str]:
    return node.start.timestamp() if node.start else float("inf"), node.agent + node.key


def _earliest(moments: Iterable[datetime | None]) -> datetime | None:
    return min(filter(None, moments), default=None)


def _spent(effects: list[Effect]) -> int:
    """The tokens given to `ctx.spend`. A charge for another agent's work counts a call too."""
    return sum(each.usage.tokens for each in effects if each.usage and not each.usage.calls)


def _reason(failure: RecordedError) -> str:
    text = failure.text or ", ".join(
        map(str, readable(failure.args) if failure.typed else failure.args)
    )
    module, _, name = failure.types[0].partition(":")
    if module != "moot":
        text = f"{name}: {text}" if text else name
    return without_callbacks(text)[:_LONGEST_REASON]
