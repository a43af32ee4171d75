"""Pages of tasks, newest first, as the agent's and the gateway's ListTasks both give them."""

import base64
from typing import Any

from moot._utils.clock import micros
from moot.protocol.codec import invalid
from moot.protocol.types import ListTasksRequest, TaskState

LATEST = 2**63 - 1


def page_size(request: ListTasksRequest) -> int:
    return request.page_size or 50


def page_token(updated_at: int, task_id: str) -> str:
    return base64.urlsafe_b64encode(f"{updated_at} {task_id}".encode()).decode()


def page_arguments(request: ListTasksRequest) -> dict[str, Any]:
    """The request as arguments of a statement, asking for one row more than a page."""
    token = request.page_token
    before, before_id = read_token(token, "pageToken") if token else (LATEST, "")
    after = request.status_timestamp_after
    return {
        "context_id": request.context_id,
        "state": "" if request.status is TaskState.UNSPECIFIED else request.status.name,
        "since": micros(after) if after else 0,
        "before": before,
        "before_id": before_id,
        "limit": page_size(request) + 1,
    }


def read_token(token: str, field: str) -> tuple[int, str]:
    try:
        stamp, task_id = base64.urlsafe_b64decode(token).decode().split(" ", 1)
        if 0 <= int(stamp) <= LATEST and task_id.isprintable():
            return int(stamp), task_id
    except ValueError:
        pass
    raise invalid(field, "this is not a token that a list of tasks gave")
