"""Finds a task for a caller, and reads it as it stands."""

from msgspec import Struct

from moot.protocol import types as t
from moot.protocol.errors import TaskNotFound
from moot.protocol.lifecycle import WAITING, fold
from moot.runtime.state import read_spec
from moot.store.tasks import TaskRow, Tasks
from moot.trust.callers import Caller


class Snapshot(Struct):
    """A task as of a position in its log."""

    task: t.Task
    position: int


async def row(tasks: Tasks, caller: Caller, task_id: str) -> TaskRow:
    """Another caller's task is not found, just like one that does not exist."""
    found = await tasks.get(task_id)
    if found and (found.owner == caller.owner or await _has_asked(tasks, found, caller)):
        return found
    raise TaskNotFound


async def _has_asked(tasks: Tasks, row: TaskRow, caller: Caller) -> bool:
    """No parent answers a task that an agent sent one way, so its questions are the user's."""
    spec = read_spec(row.origin)
    is_user = not (caller.is_agent or caller.on_behalf_of) and caller.name == spec.caller.user
    if not (is_user and spec.is_sent):
        return False
    return any(e.status and e.status.state in WAITING for e in await log(tasks, row.id))


async def log(tasks: Tasks, task_id: str, *, content: bool = True) -> list[t.Event]:
    if events := await tasks.log(task_id, content=content):
        return events
    raise TaskNotFound


async def snapshot(tasks: Tasks, task_id: str) -> Snapshot:
    events = await log(tasks, task_id)
    return Snapshot(fold(events), len(events))
