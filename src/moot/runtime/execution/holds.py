"""Says why a task is held, to its caller and to the operator."""

from typing import Any, Literal

from msgspec import Struct

from moot.runtime import keys
from moot.runtime.replay.records import Conflict

KEY = keys.mark("", keys.Mark.HELD)


class Hold(Struct, omit_defaults=True):
    """`text` may be shown to the task's caller, so it has none of an operation's values."""

    reason: Literal["records", "version", "undo"]
    text: str
    key: str = ""  # of the record that does not fit
    advice: str = ""  # for the operator

    @property
    def metadata(self) -> dict[str, Any]:
        operation = {"operation": keys.describe(self.key)} if self.key else {}
        return {"held": {"reason": self.reason, **operation, "text": self.text}}

    @classmethod
    def for_conflict(cls, conflict: Conflict, task_id: str) -> "Hold":
        operation = keys.describe(conflict.key)
        advice = (
            f"{conflict.difference[:1].upper()}{conflict.difference[1:]}. If a value varies "
            "between runs, take it from ctx.now(), ctx.uuid() or a step. If a deploy changed it, "
            f"roll back, or run `moot task resume {task_id}` with --use-record or --run-again."
        )
        text = f"The task is held: its {operation} does not match what an earlier run recorded."
        return cls("records", text, conflict.key, advice)

    @classmethod
    def for_version(cls, version: str, task_id: str) -> "Hold":
        text = f"The task is held: it began under version {version}, which is not running."
        advice = f"Start that version, or move the task with `moot task resume {task_id}`."
        return cls("version", text, advice=advice)

    @classmethod
    def for_undo(cls, key: str, problem: str, task_id: str) -> "Hold":
        text = f"The task's {keys.describe(key)} has not succeeded yet."
        return cls("undo", text, key, f"{problem}. `moot task resume {task_id}` tries again now.")
