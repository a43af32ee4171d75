"""How an operation waits for the outside world to resolve a row of the table of waits."""

import asyncio
from collections.abc import Callable

from moot.protocol.codec import digest
from moot.runtime import keys
from moot.runtime.replay.tickets import Wait
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.store.waits import Terms, WaitRow

_GATEWAY_POLL = 1_000_000  # microseconds


async def resolution(
    run: RunState,
    key: str,
    wait_id: str,
    wait: Wait,
    terms: Terms | None = None,
    question: bytes | None = None,
    on_new: Callable[[], None] | None = None,
) -> bytes | None:
    """Open a wait, and return what resolves it, or None once it is closed at the wait's end.

    `on_new` is called before the row is first made. It may refuse, or add to that commit.
    """
    waits, now, opener = run.runtime.waits, run.runtime.now, digest([run.row.id, key])
    has_looked = False

    async def read() -> WaitRow | None:
        return await retry_unavailable(lambda: waits.get(wait_id))

    async def check() -> WaitRow | None:
        nonlocal has_looked
        row = await read()
        if row is not None and row.resolution is not None:
            return row
        if row is None or row.closed_at is not None or not (has_looked or row.opener == opener):
            if row is None and on_new is not None:
                on_new()
            run.journal.also(
                waits.open(wait_id, run.row.id, opener, now(), wait.until, terms, question)
            )
            # With a mark, a rerun resumes the operation, and so the time-outs around it.
            run.replay.mark(keys.mark(key, keys.Mark.OPENED), True)
            # The caller learns of the wait in a later commit, and so never before it is open.
            await run.journal.sync()
        has_looked = True
        return None

    def close() -> None:
        if not run.journal.closed:  # Otherwise the task was only suspended, or cut off.
            run.journal.also(waits.close(wait_id, opener, now()))
            run.replay.wake()  # Another branch that waits for the same callback opens it again.

    try:
        found = await run.replay.wait(wait, check)
        if found is None:
            close()
            await run.journal.sync()
            found = await read()  # It may have been resolved just before it was closed.
            return found.resolution if found else None
        # Timers that fell due before the resolution came must fire before it is returned.
        resolved_at = min(found.closed_at or 1, now())
        await run.replay.wait(Wait(kind=wait.kind, text=wait.text, until=resolved_at))
        return found.resolution
    except asyncio.CancelledError:
        close()
        raise


async def hear_from_gateway(run: RunState, has_heard: Callable[[], object]) -> None:
    """Wait for what only the gateway knows, which an agent that has just started may lack."""
    while not has_heard():
        until = run.runtime.now() + _GATEWAY_POLL
        await run.replay.wait(Wait(kind="gateway", text="Waiting for the gateway", until=until))
