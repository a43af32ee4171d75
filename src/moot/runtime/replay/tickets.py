"""What a branch of a handler waits for, while the scheduler holds it back."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from moot.protocol.types import Part
from moot.runtime.replay.records import Record
from moot.runtime.replay.scopes import Scope, Task
from moot.runtime.replay.signatures import Signature


@dataclass(frozen=True, kw_only=True)
class Question:
    """What the task's caller is asked."""

    parts: list[Part]
    auth: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # of the question extension
    may_lapse: bool = False  # It can end with no answer, so a wake has it look again.


@dataclass(frozen=True, kw_only=True)
class Wait:
    """What an operation waits for."""

    kind: str  # It is shown in `metadata.waiting`.
    text: str  # It is the task's status message while it is suspended.
    until: int | None = None  # in microseconds
    question: Question | None = None
    details: dict[str, Any] = field(default_factory=dict)  # They are added to `metadata.waiting`.


@dataclass(eq=False)
class Ticket:
    """A branch that waits for the scheduler."""

    scope: Scope
    task: Task | None
    future: asyncio.Future[Any]
    key: str = ""
    record: Record | None = None
    is_replayed: bool = False  # An earlier run made its record.
    signature: Signature | None = None  # It is unset once the operation has its key.
    wait: Wait | None = None
    is_overdue: bool = False
    since: float = field(default_factory=time.monotonic)

    @property
    def is_wait(self) -> bool:
        return self.record.waited if self.record else self.wait is not None

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    def release(self, result: Any = None) -> float:
        self.future.set_result(result)
        return 0
