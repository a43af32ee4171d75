"""What an operator can do about tasks that are held, or whose version has gone."""

import asyncio
import time

from msgspec.json import decode

from moot.protocol.codec import dumps
from moot.protocol.lifecycle import ENDED
from moot.runtime import keys
from moot.runtime.execution import holds
from moot.runtime.execution.holds import Hold
from moot.runtime.replay.records import Decision
from moot.runtime.state import Runtime
from moot.runtime.worker import Worker
from moot.store.tasks import UNDO_OWED, TaskRow, Tasks

_LONGEST_TRIAL = 3.0  # A rerun reaches the record that held it well within this many seconds.


async def hold_of(runtime: Runtime, row: TaskRow) -> Hold | None:
    stored = await runtime.tasks.get_record(row.id, holds.KEY) if row.parked == "held" else None
    return decode(stored, type=Hold) if stored else None


async def resume(worker: Worker, row: TaskRow, decision: Decision | None) -> bool:
    """Move a task to this process's version and, if it is held, have it tried again.

    Returns:
        False if the task needed neither, or if it is running.
    """
    runtime = worker.runtime
    version, hold = runtime.agent.version, await hold_of(runtime, row)
    if hold is None and row.version == version:
        return False
    decided = []
    if decision and hold is not None and hold.reason == "records":
        key = keys.mark(hold.key, keys.Mark.DECIDED)
        decided.append(Tasks.record(row.id, key, dumps(decision)))
    if not await runtime.parking.resume(row, version, *decided):
        return False
    worker.woken(row.id)
    return True


async def wait_for_trial(runtime: Runtime, held: TaskRow) -> None:
    """Wait briefly for a resumed task's run to end, which shows whether it is held again."""
    give_up = time.monotonic() + _LONGEST_TRIAL
    while time.monotonic() < give_up and (row := await runtime.tasks.get(held.id)):
        if row.fence != held.fence and (
            row.parked or (row.state in ENDED and row.undo != UNDO_OWED)
        ):
            return
        await asyncio.sleep(0.05)
