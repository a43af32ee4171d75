"""Says how a task that does not complete is to end."""

import msgspec

from moot.protocol.callbacks import without_callbacks
from moot.protocol.codec import well_formed
from moot.runtime import keys
from moot.runtime.budget import Account, Budget
from moot.runtime.failures import CallFailed, Exhausted, Failed, Rejected
from moot.runtime.keys import Mark
from moot.runtime.skills import Handler
from moot.runtime.state import RunState
from moot.telemetry import log_failure

KEY = keys.mark("", Mark.ENDING)
_LONGEST_REASON = 16_384


class Ending(msgspec.Struct, omit_defaults=True):
    """It is stored if the task must first run its undos."""

    reason: str
    rejected: bool = False
    exhausted: bool = False
    calls: int = 0
    tokens: int = 0
    had_branches: bool = False  # The handler raised it while others ran, whose steps may end.

    @classmethod
    def of(cls, error: BaseException, skill: str, account: Account) -> "Ending":
        """The caller reads the reason, so an unexpected error's text goes only to the log."""
        cause = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, Failed | Rejected):
            reason = well_formed(without_callbacks(str(cause.reason))[:_LONGEST_REASON])
        else:
            log_id = log_failure(f"the skill {skill} raised an error", error)
            reason = f"The agent met an internal error (log id {log_id})"
        ran_out = isinstance(cause, Exhausted) or (
            isinstance(cause, CallFailed) and cause.exhausted
        )
        return cls(reason, isinstance(cause, Rejected), ran_out, account.calls, account.tokens)


def refusal(run: RunState, handler: Handler | None, seconds_used: float | None) -> Ending | None:
    """Return why a run may not call its handler. A task that is already ending has no clock."""
    row, most = run.row, run.runtime.settings.max_attempts
    if handler is None:
        return Ending(f"The agent no longer has the skill {run.spec.skill}")
    if row.crashes >= most and row.strikes >= min(2, most):
        run.journal.also(run.runtime.tasks.clear_suspects())
        return Ending(f"The agent crashed during each of {row.crashes} attempts at this task")
    if seconds_used is None:
        return None
    if run.recovered and not handler.resume:
        return Ending("The agent stopped in mid-task, and this skill is not safe to run again")
    if seconds_used >= run.spec.budget.seconds:
        return Ending(overdue(run.spec.budget).reason, exhausted=True)
    return None


def overdue(budget: Budget) -> Exhausted:
    return Exhausted(f"The deadline ({budget.seconds:.10g} s) was reached")
