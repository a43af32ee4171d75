"""`ctx.sleep`, `ctx.now` and `ctx.uuid`, and how any operation reads a time."""

import math
from datetime import datetime, timedelta
from numbers import Real
from uuid import uuid4

from moot._utils.clock import micros, moment_of
from moot.runtime import keys
from moot.runtime.failures import Failed
from moot.runtime.operations.recorded import recorded
from moot.runtime.replay.tickets import Wait
from moot.runtime.state import RunState

Duration = float | timedelta

_LONGEST = 100 * 365.25 * 86400


def seconds_of(duration: object, what: str) -> float:
    """Return a length of time in seconds, or raise Failed naming `what`."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        seconds = float(duration)
    else:
        raise Failed(f"{what} must be a number of seconds or a timedelta, not {duration!r:.60}")
    if math.isnan(seconds):
        raise Failed(f"{what} is NaN, which is no length of time")
    if seconds < 0:
        raise Failed(f"{what} is negative ({seconds:g} s)")
    if seconds > _LONGEST:
        raise Failed(f"{what} is more than a hundred years ({seconds:g} s)")
    return seconds


def end_of(run: RunState, key: str, moment: int) -> int:
    """Return when the current operation's wait ends: at `moment`, unless a run said otherwise."""
    mark = keys.mark(key, keys.Mark.UNTIL)
    if (stored := run.replay.noted(mark, int)) is not None:
        return stored
    run.replay.mark(mark, moment)
    return moment


def end_after(run: RunState, key: str, seconds: float | None) -> int | None:
    return None if seconds is None else end_of(run, key, run.runtime.now() + int(seconds * 1e6))


def shown(moment: int) -> str:
    return f"{moment_of(moment):%Y-%m-%d %H:%M:%S} UTC"


async def sleep(run: RunState, time: Duration | datetime) -> None:
    if not isinstance(time, datetime):
        return await sleep_for(run, seconds_of(time, "The time given to ctx.sleep"), "Sleeping")
    if time.utcoffset() is None:
        raise Failed(f"The time given to ctx.sleep has no time zone ({time.isoformat()})")
    return await _sleep_until(run, max(micros(time), 1), "Sleeping", time)


async def sleep_for(run: RunState, seconds: float, text: str) -> None:
    await _sleep_until(run, run.runtime.now() + int(seconds * 1e6), text, seconds)


async def _sleep_until(run: RunState, moment: int, text: str, given: object) -> None:
    async def perform(key: str) -> None:
        until = end_of(run, key, moment)
        await run.replay.wait(Wait(kind="sleep", text=f"{text} until {shown(until)}", until=until))

    # The time is no part of the key, since it often varies, and the first run's is what holds.
    await recorded(run, "sleep", "", None, perform, object, function=lambda: given)


async def now(run: RunState) -> datetime:
    async def perform(key: str) -> datetime:
        return moment_of(run.runtime.now())

    return await recorded(run, "now", "", None, perform, datetime)


async def uuid(run: RunState) -> str:
    async def perform(key: str) -> str:
        return str(uuid4())

    return await recorded(run, "uuid", "", None, perform, str)
