"""What an agent counts about its tasks."""

from moot.protocol.types import TaskState
from moot.telemetry.metrics import Metrics


class TaskMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._settled = metrics.counter(
            "moot_tasks_total", "Times that a task ended or began to wait.", "skill", "state"
        )
        self._duration = metrics.histogram(
            "moot_task_duration_seconds", "How long a handler ran until then.", "skill"
        )
        self.recoveries = metrics.counter(
            "moot_recoveries_total", "Tasks run again after a crash or a hand-over."
        )
        self.tokens = metrics.counter("moot_tokens_total", "Tokens that handlers spent.", "skill")

    def settled(self, skill: str, state: TaskState, seconds: float | None = None) -> None:
        self._settled.add((skill, state.label))
        if seconds is not None:
            self._duration.observe((skill,), seconds)
