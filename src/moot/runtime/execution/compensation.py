"""Runs the undos of a task that has failed or was cancelled, last first.

Each attempt at an undo is a recorded operation, so an undo that has succeeded never runs again.
"""

import asyncio
from itertools import count

from moot._utils import backoff
from moot.protocol.codec import digest
from moot.runtime import keys
from moot.runtime.execution.holds import Hold
from moot.runtime.operations.step import idempotency_key, keyed
from moot.runtime.state import RunState, Undo
from moot.telemetry import log_failure, span

PREFIX = "/compensate:"
_ATTEMPTS = 5  # in a row, before the next undo gets its turn
_FIRST_PAUSE = 0.2


async def compensate(run: RunState, undos: list[Undo]) -> Hold | None:
    """Return what to show the operator, if an undo keeps failing. The others run all the same."""
    holds = [await _undo(run, undo) for undo in reversed(undos)]
    return next(filter(None, holds), None)


async def _undo(run: RunState, undo: Undo) -> Hold | None:
    label, tried = keys.label_of(undo.key), 0
    base = keys.base("", "compensate", label, digest(undo.key))

    async def perform(key: str) -> None:
        with keyed(idempotency_key(run, undo.key)), span(f"undo {label}"):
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
