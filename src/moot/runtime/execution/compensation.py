"""Runs the undos of a task that has failed or was cancelled, last first.

Each attempt at an undo is a recorded operation, so an undo that has succeeded never runs again.
"""

import asyncio
import time
from itertools import count

from moot._utils import backoff
from moot.protocol.codec import digest
from moot.runtime import keys
from moot.runtime.execution.holds import Hold
from moot.runtime.operations.step import keyed_by
from moot.runtime.replay.engine import Replay
from moot.runtime.replay.records import Records
from moot.runtime.skills import until_threads_end
from moot.runtime.state import RunState, Undo
from moot.store.database import retry_unavailable
from moot.store.tasks import UNDO_OWED, Tasks
from moot.telemetry import log_failure, span

PREFIX = "/compensate:"
_ATTEMPTS = 5  # in a row, before the next undo gets its turn
_FIRST_PAUSE = 0.2
_REGISTERING = 30.0  # seconds that a handler gets to register its undos


class Undos:
    """The undos that a run's handler has registered, and those that it has yet to."""

    __slots__ = ("awaited", "registered")

    def __init__(self) -> None:
        self.registered: list[Undo] = []
        self.awaited: set[str] = set()  # The keys that only an earlier run has registered.

    def register(self, run: RunState, undo: Undo) -> None:
        run.runtime.skills_with_undos.add(run.spec.skill)
        if not self.registered and run.row.undo != UNDO_OWED:
            run.journal.also(Tasks.set_undo(run.row.id, UNDO_OWED))
        self.registered.append(undo)
        self.awaited.discard(undo.key)

    async def run(self, run: RunState) -> Hold | None:
        """Return what to show the operator, if an undo keeps failing. The others run anyway."""
        with run.runtime.telemetry.resume("undo", run.spec.trace, task=run.row.id):
            if self.registered:  # Otherwise a step's effect could come after its undo.
                await until_threads_end(run.row.id, _REGISTERING)
            holds = [await _undo(run, undo) for undo in reversed(self.registered)]
        holds += (
            Hold.for_undo(key, "The handler no longer registers it", run.row.id)
            for key in sorted(self.awaited)
        )
        return next(filter(None, holds), None)


def of_handler(stored: dict[str, bytes]) -> dict[str, bytes]:
    """Return a task's records without those of its undos' attempts."""
    return {key: body for key, body in stored.items() if not key.startswith(PREFIX)}


async def attempts(run: RunState) -> Records:
    """Return the records of the attempts that earlier runs made at the task's undos."""
    await run.journal.sync()
    stored = await retry_unavailable(lambda: run.runtime.tasks.records(run.row.id))
    return Records({key: body for key, body in stored.items() if key.startswith(PREFIX)}, ())


async def _undo(run: RunState, undo: Undo) -> Hold | None:
    label, tried = keys.label_of(undo.key), 0
    base = keys.base("", "compensate", label, digest(undo.key))

    async def perform(key: str) -> None:
        keyed_by.set(undo.key)
        with span(f"undo {label}"):
            async with asyncio.timeout(run.runtime.settings.deadline):
                await undo.function()

    for attempt in count(1):
        claim = run.replay.records.by_key(f"{base}:{attempt}")
        if claim.record is None or claim.record.unfinished:
            await asyncio.sleep(backoff.delay(tried - 1, _FIRST_PAUSE, 5) if tried else 0)
            tried += 1
        try:
            return await run.replay.run(claim, perform)
        except Exception as error:
            if tried == _ATTEMPTS:
                log_id = log_failure(f"the undo {label!r} keeps failing", error)
                problem = f"It has failed {attempt} times (log id {log_id})"
                return Hold.for_undo(undo.key, problem, run.row.id)
    raise AssertionError("the attempts never end")


async def until_registered(replay: Replay, undos: Undos) -> None:
    """Wait until the handler has passed its records, and its steps under way have ended."""
    end = time.monotonic() + _REGISTERING

    def is_due() -> bool:
        is_running = not all(branch.done() for branch in replay.tree.parents)
        is_replaying = bool(replay.records.pending or undos.awaited) and is_running
        is_in_step = any(each.has_code and not each.idle for each in replay.tree.active)
        return not (is_replaying or is_in_step or replay.scheduler.is_moving)

    was_due = False
    while not (was_due and is_due()) and time.monotonic() < end:
        was_due = is_due()
        await asyncio.sleep(0.01)
