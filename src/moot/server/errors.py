"""Turns any exception into an error that a caller may see."""

from moot.protocol.errors import A2AError
from moot.telemetry import log_failure


def presentable(error: Exception) -> A2AError:
    """Return the error as a caller may see it.

    An unexpected error is logged, and the caller is told only the id of that log entry.
    """
    if isinstance(error, A2AError):
        return error
    return A2AError(f"Internal error (log id {log_failure('a request failed', error)})")
