"""Tasks that wait their turn, because their skill has a key, a concurrency or a rate.

Each such skill has one document. A replica reads its version, chooses tasks, and claims them only
if the version is unchanged, so replicas never start tasks on the same count.
"""

from typing import NamedTuple

from moot.protocol.codec import dumps, loads
from moot.store.database import Database, Statement
from moot.store.documents import Document, Documents
from moot.store.tasks import TaskRow


class Candidate(NamedTuple):
    """A task that is next in its order."""

    id: str
    owner: str


class Turns:
    def __init__(self, database: Database, agent: str, worker: str) -> None:
        self._database = database
        self._names = {"agent": agent, "worker": worker, "space": f"turns/{agent}"}
        self._starts = Documents(database, self._names["space"], int)

    def wait(self, task_id: str, skill: str, key: str, now: int) -> Statement:
        """Park a new task behind those that wait for the same key."""
        values = {**self._names, "id": task_id, "skill": skill, "key": key, "now": now}
        return "wait_for_turn", values

    async def waiting(self) -> list[tuple[str, str, int]]:
        """Return how many tasks wait, by skill and owner."""
        rows = await self._database.read("count_awaiting_turn", **self._names)
        return [(skill, owner, tasks) for skill, owner, tasks in rows]

    async def last_start(self, skill: str) -> Document[int]:
        """Return a skill's document, which is written with each start.

        Its value is the time that a test had skipped by then, or -1 if nothing has started.
        """
        while (found := await self._starts.get(skill)) is None:
            await self._starts.put(skill, -1, version=0)
        return found

    async def next_of_skill(self, skill: str, concurrency: int | None) -> list[Candidate]:
        """Return the task that has waited longest, if the skill has room for it."""
        rows = await self._database.read("get_next_of_skill", **self._names, skill=skill)
        if rows and concurrency is not None:
            ((begun,),) = await self._database.read(
                "count_begun_of_skill", **self._names, skill=skill
            )
            rows = rows if begun < concurrency else []
        return [Candidate(*row) for row in rows]

    async def next_of_keys(self, skill: str, concurrency: int) -> list[Candidate]:
        """Return the first task of each key that has room for it, oldest first."""
        values = {**self._names, "skill": skill, "concurrency": concurrency}
        return [Candidate(*row) for row in await self._database.read("list_next_of_keys", **values)]

    async def unfinished(self, skill: str, key: str) -> int:
        values = {**self._names, "skill": skill, "key": key}
        ((count,),) = await self._database.read("count_unfinished_of_key", **values)
        return int(count)

    async def holder(self, task_id: str) -> str:
        """Return the id of a task that is under way with this one's key, if there is one."""
        rows = await self._database.read("get_key_holder", **self._names, id=task_id)
        return str(rows[0][0]) if rows else ""

    async def claim(self, last: Document[int], task_ids: list[str], skipped: int) -> list[TaskRow]:
        """Take these tasks, unless any task of the skill has started since `last` was read."""
        values = {
            **self._names,
            "ids": dumps(task_ids).decode(),
            "key": last.key,
            "version": last.version,
            "body": dumps(skipped),
            "ttl": None,
        }
        rows = await self._database.write(("claim_turns", values), ("swap_document", values))
        return sorted(map(TaskRow.read, rows), key=lambda row: task_ids.index(row.id))

    async def declare(self, skills: dict[str, bool]) -> None:
        """Tell other replicas which skills this worker has, and whether each takes turns."""
        values = {**self._names, "skills": dumps(skills).decode()}
        await self._database.write(("declare_turn_skills", values))

    async def declared(self) -> list[dict[str, bool]]:
        """Return what each live worker has declared."""
        rows = await self._database.read("list_turn_skills", **self._names)
        return [loads(skills.encode()) for (skills,) in rows]

    async def end(self, skill: str) -> None:
        """Move a skill's waiting tasks to the ordinary queue."""
        await self._database.write(("end_turns", {**self._names, "skill": skill}))
