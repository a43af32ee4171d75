"""Records which process runs which task. A process holds one lease, timed by the database."""

from collections import defaultdict
from typing import NamedTuple

from moot.store.database import Database, Statement
from moot.store.tasks import TaskRow

SUSPECT = 2  # A task that has been in this many crashes in a row is run apart from others.


class Owned(NamedTuple):
    fence: int
    is_woken: bool
    has_ended: bool


class Queued(NamedTuple):
    """How many of one caller's tasks this worker could claim."""

    owner: str
    crashes: int
    tasks: int


class Leases:
    def __init__(self, database: Database, agent: str, version: str, worker: str) -> None:
        self.worker = worker
        self._database = database
        self._names = {"agent": agent, "version": version, "worker": worker}

    async def renew(self, seconds: float) -> None:
        await self._database.write(("renew_lease", {**self._names, "lease": int(seconds * 1000)}))

    async def end(self) -> None:
        await self._database.write(("end_lease", self._names), ("forget_workers", {}))

    async def owned(self) -> dict[str, Owned]:
        """Return the tasks that the store has down to this worker."""
        rows = await self._database.read("get_owned", **self._names)
        return {key: Owned(fence, wake == 0, bool(ended)) for key, fence, wake, ended in rows}

    async def queued(self) -> list[Queued]:
        return [Queued(*row) for row in await self._database.read("count_queued", **self._names)]

    async def claim(self, owner: str, limit: int) -> list[TaskRow]:
        """Take one caller's queued tasks, oldest first, but no suspects."""
        values = {**self._names, "owner": owner, "limit": limit, "suspect": SUSPECT}
        return await self._claim(("claim_queued", values))

    async def claim_suspect(self, crashes: int) -> list[TaskRow]:
        """Take one queued task that has been in this many crashes."""
        return await self._claim(("claim_suspect", {**self._names, "crashes": crashes}))

    async def claim_held(self, task_id: str) -> list[TaskRow]:
        return await self._claim(("claim_held", {**self._names, "id": task_id}))

    async def _claim(self, statement: Statement) -> list[TaskRow]:
        rows = [TaskRow.read(row) for row in await self._database.write(statement)]
        return sorted(rows, key=lambda row: row.id)

    async def requeue_orphans(self) -> int:
        """Count a crash for each task of a dead worker, and queue it. Return how many there were.

        A task that had been in more crashes than any beside it is blamed, and gets a strike.
        """
        orphans = defaultdict[str, list[tuple[int, str]]](list)
        for task_id, dead, crashes in await self._database.read("get_orphans", **self._names):
            orphans[dead].append((crashes, task_id))
        count = 0
        for dead, tasks in orphans.items():
            (most, task_id), (second, _), *_ = [*sorted(tasks, reverse=True), (-1, "")]
            values = {**self._names, "dead": dead, "culprit": task_id if most > second else ""}
            count += len(await self._database.write(("requeue_orphans", values)))
        return count

    async def hand_over(self, task_id: str, fence: int) -> None:
        await self._database.write(("hand_over", {**self._names, "id": task_id, "fence": fence}))
