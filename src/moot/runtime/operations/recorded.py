"""What every recorded operation goes through."""

from functools import partial
from typing import Any, TypeVar

import msgspec

from moot.runtime.failures import Exhausted, is_outcome_unknown
from moot.runtime.lineage import DONE
from moot.runtime.replay.engine import Perform
from moot.runtime.replay.records import Effect
from moot.runtime.state import RunState

T = TypeVar("T")


async def recorded(
    run: RunState,
    kind: str,
    name: str,
    arguments: Any,
    perform: Perform,
    result: type[T] | None = None,
    *,
    function: Any = None,
) -> T:
    """Return the operation's recorded result, or perform it and record that.

    `function` is the author's own, if there is one. What it captures tells parallel branches apart.
    """
    await run.count_step()
    replay = run.replay
    claim = await replay.claim(kind, name, arguments, function)
    if run.spec.retry and result is not None:
        done = replay.noted(DONE, dict[str, msgspec.Raw]) or {}
        if claim.key in done:
            perform = partial(_as_before, done[claim.key], result)
    try:
        return await replay.run(claim, perform, result)
    except Exhausted as error:
        replay.emit(Effect("exhausted", name=error.reason))
        raise
    except Exception as error:
        if is_outcome_unknown(error):  # The handler may catch it, or raise it in other words.
            run.note_unknown_outcome()
        raise


async def _as_before(value: msgspec.Raw, result: type[T], key: str) -> T:
    return msgspec.json.decode(value, type=result)
