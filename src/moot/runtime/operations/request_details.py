"""Keeps what a request says beside its message, for agents that ask for it."""

from collections.abc import Sequence
from typing import Any

from moot.protocol.codec import digest, dumps, loads
from moot.protocol.types import SendConfiguration, SendRequest
from moot.runtime import keys
from moot.runtime.state import RunState
from moot.store.database import Statement, retry_unavailable
from moot.store.tasks import Tasks


def keep(task_id: str, request: SendRequest, extensions: Sequence[str]) -> list[Statement]:
    """Moot's own metadata and a webhook's credentials are none of a handler's business."""
    given = request.configuration or SendConfiguration()
    details = {
        "metadata": {k: v for k, v in request.metadata.items() if not k.startswith("urn:moot:")},
        "configuration": SendConfiguration(
            given.accepted_output_modes, None, given.history_length, given.return_immediately
        ),
        "extensions": extensions,
    }
    return [Tasks.record(task_id, _key(request.message.message_id), dumps(details))]


async def read(run: RunState, message_id: str) -> dict[str, Any]:
    tasks = run.runtime.tasks
    body = await retry_unavailable(lambda: tasks.get_record(run.row.id, _key(message_id)))
    return dict(loads(body)) if body else {}


def _key(message_id: str) -> str:
    return keys.mark("", keys.Mark.REQUEST, digest(message_id))
