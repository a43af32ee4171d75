"""The statement that stores one of a task's records."""

from typing import Any, NamedTuple

from moot.store.database import Statement


class PutRecord(NamedTuple):
    """It has a type of its own, so that a commit can tell its records from its other work."""

    name: str
    values: dict[str, Any]

    @classmethod
    def of(cls, task_id: str, key: str, body: bytes) -> "PutRecord":
        return cls("put_record", {"id": task_id, "key": key, "body": body})

    def with_body(self, body: bytes) -> "PutRecord":
        return self._replace(values={**self.values, "body": body})

    def fenced(self, fence: int) -> Statement:
        """Return a form that checks the task's fence itself, and so can be a commit alone."""
        return "put_own_record", {**self.values, "fence": fence}
