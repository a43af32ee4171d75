"""What an operator can do about tasks that are held, or whose version has gone."""

from msgspec import Struct
from msgspec.json import decode

from moot.protocol.codec import dumps
from moot.protocol.errors import TaskNotFound, UnsupportedOperation
from moot.runtime import keys
from moot.runtime.execution import holds
from moot.runtime.execution.holds import Hold
from moot.runtime.replay.records import Decision
from moot.runtime.state import Runtime
from moot.runtime.worker import Worker
from moot.store.tasks import TaskRow, Tasks


class ResumeRequest(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Without a task id, it is for every task that is held, or whose version is not running."""

    task_id: str = ""
    decision: Decision | None = None


class Resumed(Struct):
    tasks: list[str]
    version: str  # which they now have


async def hold_of(runtime: Runtime, row: TaskRow) -> Hold | None:
    stored = await runtime.tasks.get_record(row.id, holds.KEY) if row.parked == "held" else None
    return decode(stored, type=Hold) if stored else None


async def resume(worker: Worker, request: ResumeRequest) -> Resumed:
    """Move tasks to this process's version, and have those that are held tried again."""
    runtime, resumed = worker.runtime, []
    for task_id in [request.task_id] if request.task_id else await runtime.parking.stranded():
        row = await runtime.tasks.get(task_id)
        if row is not None and await _resume(runtime, row, request.decision):
            resumed.append(task_id)
            worker.woken(task_id)
        elif request.task_id and row is None:
            raise TaskNotFound
        elif request.task_id:
            raise UnsupportedOperation("The task is not held, and does not wait for a version")
    return Resumed(resumed, runtime.agent.version)


async def _resume(runtime: Runtime, row: TaskRow, decision: Decision | None) -> bool:
    version, hold = runtime.agent.version, await hold_of(runtime, row)
    if hold is None and row.version == version:
        return False
    decided = []
    if decision and hold is not None and hold.reason == "records":
        key = keys.mark(hold.key, keys.Mark.DECIDED)
        decided.append(Tasks.record(row.id, key, dumps(decision)))
    return await runtime.parking.resume(row, version, *decided)
