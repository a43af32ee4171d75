"""The exceptions that end a task with a reason."""


class Failed(Exception):
    """Raise this in a handler to fail its task.

    Args:
        reason: Why the task failed. The caller reads this text.
    """

    outcome_unknown = False  # The work may have been done, so nobody should simply do it again.

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Rejected(Exception):
    """Raise this in a handler to decline its task.

    Args:
        reason: Why the agent will not do the task. The caller reads this text.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class CallFailed(Failed):
    """Another agent could not be found or reached, or its task did not complete.

    Args:
        reason: What went wrong. If the handler does not catch this, its caller reads the text.
        agent: The name of the agent that was called, if one was chosen.
        task_id: The id of that agent's task, if it opened one.
        rejected: Whether the agent declined the task, as opposed to failing at it.
        exhausted: Whether it, or an agent that it called, reached a limit.
        outcome_unknown: Whether it, or a tool or an agent below it, may have acted unseen.
        timed_out: Whether this call outlasted its `timeout`.
    """

    def __init__(
        self,
        reason: str,
        agent: str = "",
        task_id: str = "",
        *,
        rejected: bool = False,
        exhausted: bool = False,
        outcome_unknown: bool = False,
        timed_out: bool = False,
    ) -> None:
        super().__init__(reason)
        self.agent = agent
        self.task_id = task_id
        self.rejected = rejected
        self.exhausted = exhausted
        self.outcome_unknown = outcome_unknown
        self.timed_out = timed_out


class Exhausted(Failed):
    """A limit was reached. A handler may catch this to wrap up, but its task still fails."""

    @classmethod
    def of(cls, limit: str, size: float) -> "Exhausted":
        """Return the error for the limit with this name and size."""
        return cls(f"The {limit} limit ({size:.10g}) was reached")


def is_outcome_unknown(error: BaseException | None) -> bool:
    """Return whether an error, or any in a group of them, leaves some work in doubt."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_outcome_unknown, error.exceptions))
    return isinstance(error, Failed) and error.outcome_unknown
