"""Which process runs which task. A process holds one lease, timed by the database's clock."""

from moot.protocol.types import new_id
from moot.store.database import Database
from moot.store.tasks import TaskRow


class Leases:
    def __init__(self, database: Database, agent: str) -> None:
        self.worker = new_id()
        self._database = database
        self._names = {"agent": agent, "worker": self.worker}

    async def renew(self, seconds: float) -> None:
        await self._database.write(("renew_lease", {**self._names, "lease": int(seconds * 1000)}))

    async def end(self) -> None:
        await self._database.write(("end_lease", self._names), ("forget_workers", {}))

    async def owned(self) -> dict[str, int]:
        """The tasks that the store has down to this worker, and their fences."""
        rows = await self._database.read("get_owned", **self._names)
        return {row[0]: row[1] for row in rows}

    async def queued(self) -> int:
        ((count,),) = await self._database.read("count_queued", **self._names)
        return int(count)

    async def claim(self, limit: int) -> list[TaskRow]:
        """Take queued tasks, oldest first."""
        rows = await self._database.write(("claim_queued", {**self._names, "limit": limit}))
        return sorted(TaskRow.read(row) for row in rows)

    async def requeue_orphans(self) -> int:
        return len(await self._database.write(("requeue_orphans", self._names)))

    async def hand_over(self, task_id: str, fence: int) -> None:
        await self._database.write(("hand_over", {**self._names, "id": task_id, "fence": fence}))
