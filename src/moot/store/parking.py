"""Tasks that have work left but no worker: those that ask, are suspended or are held."""

from typing import Literal, NamedTuple

from moot.store.database import Database, Statement
from moot.store.tasks import TaskRow

Parked = Literal["asking", "suspended", "held"]


class VersionCount(NamedTuple):
    """How many unfinished tasks one version of an agent has in one phase."""

    version: str
    phase: str  # "queued", "running", or why they are parked
    tasks: int


class Parking:
    def __init__(self, database: Database, agent: str) -> None:
        self._database, self._agent = database, agent

    @staticmethod
    def park(task_id: str, reason: Parked, wake_at: int | None) -> Statement:
        return "park_task", {"id": task_id, "parked": reason, "wake_at": wake_at}

    @staticmethod
    def release(task_id: str) -> Statement:
        """Let go of a task that has ended, and whose undos have run."""
        return "release_task", {"id": task_id}

    @staticmethod
    def clear_wake(task_id: str) -> Statement:
        return "clear_wake", {"id": task_id}

    def wake_statement(self, task_id: str) -> Statement:
        return "wake_task", {"id": task_id, "agent": self._agent}

    async def wake(self, task_id: str) -> bool:
        """Have a task look again at what it waits for. Return False if there is no such task."""
        return bool(await self._database.write(self.wake_statement(task_id), task_id=task_id))

    async def next_wake(self) -> int | None:
        ((moment,),) = await self._database.read("get_next_wake", agent=self._agent)
        return None if moment is None else int(moment)

    async def queue_due(self, now: int, limit: int) -> int:
        values = {"agent": self._agent, "now": now, "limit": limit}
        return len(await self._database.write(("queue_due", values)))

    async def held(self, version: str, after: tuple[int, str], limit: int) -> list[tuple[int, str]]:
        """Return the times and ids of a version's held tasks, in the order that they were held."""
        values = {"agent": self._agent, "version": version, "since": after[0], "after": after[1]}
        rows = await self._database.read("list_held", **values, limit=limit)
        return [(updated_at, task_id) for task_id, updated_at in rows]

    async def resume(self, row: TaskRow, version: str, *also: Statement) -> bool:
        """Move a parked task to a version, and wake it if it is held. False if it has moved on."""
        values = {"id": row.id, "agent": self._agent, "fence": row.fence, "version": version}
        return bool(await self._database.write(("resume_task", values), *also))

    async def counts(self) -> list[VersionCount]:
        rows = await self._database.read("count_unfinished", agent=self._agent)
        return sorted(VersionCount(*row) for row in rows)
