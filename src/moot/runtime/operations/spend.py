"""`ctx.spend`: charges the task's budget and its user."""

import asyncio

from moot._utils.money import billionths
from moot.runtime.failures import Exhausted
from moot.runtime.keys import Mark
from moot.runtime.replay.records import Effect
from moot.runtime.state import RunState
from moot.store.database import retry_unavailable
from moot.store.usage import Totals

_MOST_TOKENS, _MOST_COST = 10**12, 10**6  # in one charge, so that totals stay within 64 bits
_LONGEST_MODEL = 200


async def spend(run: RunState, tokens: int, cost: object, model: str) -> None:
    if not 0 <= tokens <= _MOST_TOKENS:
        raise ValueError(f"tokens must be a number from 0 to {_MOST_TOKENS}, not {tokens}")
    amount = Totals(0, int(tokens), billionths(cost, "cost", _MOST_COST))
    model = "".join(c if c.isprintable() else "_" for c in model[:_LONGEST_MODEL])
    effects, meter, operation = run.replay.effects, run.meter, run.replay.tree.current.key
    await meter.load()
    storing = meter.charge(operation, amount, model, await _paid_before(run))
    must_last = effects.spend(amount.tokens)
    if storing:
        run.runtime.metrics.tokens.add((run.spec.skill,), amount.tokens)
    await (run.journal.sync() if must_last or storing else run.journal.keep_pace())
    if storing:
        await asyncio.shield(storing)
    try:
        # A rerun must get as far as its records go, and an undo must run whatever it costs.
        if storing and not run.compensating:
            await meter.check(is_urgent=True)
        run.account.check_tokens()
    except Exhausted as error:
        effects.emit(Effect("exhausted", name=error.reason))
        await run.replay.keep_place(Mark.OVERSPENT)
        raise


async def _paid_before(run: RunState) -> set[str]:
    """Until a retry has done new work, what its handler spends is for the work that it reuses."""
    lineage, replay = run.spec.retry, run.replay
    if (
        lineage
        and not replay.tree.current.key
        and 0 < replay.records.latest <= lineage.copied_until
    ):
        return await retry_unavailable(lambda: run.runtime.tasks.usage.charge_keys(lineage.of))
    return set()
