"""What the three bindings have in common."""

import logging

from moot.protocol.errors import A2AError
from moot.server.service import CallContext
from moot.telemetry import log_failure

log = logging.getLogger(__name__)


def presentable(error: Exception) -> A2AError:
    """The error as a caller may see it: a fault of ours shows only the id of its log entry."""
    if isinstance(error, A2AError):
        return error
    return A2AError(f"Internal error (log id {log_failure('a request failed', error)})")


def activated(call: CallContext) -> dict[str, str]:
    """The response headers that say which extensions were used."""
    if not call.activated:
        return {}
    listed = ", ".join(call.activated)
    if call.version == "0.3":
        return {"a2a-extensions": listed, "x-a2a-extensions": listed}
    return {"a2a-extensions": listed}
