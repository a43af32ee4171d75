"""Cancels a task, wherever it runs."""

from moot.protocol import types as t
from moot.protocol.errors import TaskNotCancelable
from moot.protocol.lifecycle import ENDED
from moot.runtime.execution.task_log import TaskLog
from moot.runtime.intake import lookup
from moot.runtime.journal import status_event
from moot.runtime.state import read_spec
from moot.runtime.worker import Worker
from moot.store.outbox import WAKE
from moot.store.tasks import TaskRow
from moot.trust.callers import Caller


async def cancel(worker: Worker, caller: Caller, task_id: str) -> t.Task:
    tasks = worker.runtime.tasks
    row = await lookup.row(tasks, caller, task_id)
    if row.state not in ENDED and await cancel_row(worker, row):
        return (await lookup.snapshot(tasks, task_id)).task
    state = (await lookup.row(tasks, caller, task_id)).state
    raise TaskNotCancelable(f"The task has already ended as {state.label}")


async def cancel_row(worker: Worker, row: TaskRow) -> bool:
    """End a task, whoever owns or runs it. Return False if it had ended already."""
    runtime, tasks = worker.runtime, worker.runtime.tasks
    spec, past = read_spec(row.origin), TaskLog(await lookup.log(tasks, row.id, content=False))
    run = worker.runs.get(row.id)
    metadata = {**dict.fromkeys(past.pause), **(run.usage if run else {})}
    event, stamp = status_event(row, t.TaskState.CANCELED, None, metadata)
    parent = [spec.caller.subject, spec.parent]
    waking = runtime.outbox.enqueue(row.id, WAKE, "parent", parent)
    also = [waking] if spec.parent and (past.was_paused or row.parked) else []
    if not (seq := await tasks.cancel(row.id, event, stamp, also)):
        return False
    runtime.feeds.publish(row.id, seq, [event])
    runtime.metrics.settled(spec.skill, t.TaskState.CANCELED)
    if (run := worker.runs.get(row.id)) and run.row.state not in ENDED:
        run.journal.abandon()
    worker.dispatcher.wake()
    worker.enqueued()  # It is queued if it has undos.
    return True
