"""Keeps each task's proof in its spec, and gets proofs for the tasks that are older than proofs."""

from contextlib import suppress

from msgspec.structs import replace

from moot.mesh.proofs import BATCH, Proofs, Wanted
from moot.protocol.codec import dumps
from moot.protocol.errors import A2AError
from moot.runtime.state import read_spec
from moot.store.database import Database
from moot.store.documents import Documents
from moot.store.tasks import Tasks
from moot.trust.callers import ANONYMOUS
from moot.trust.guard import Guard


class TaskProofs:
    """Implements `ProofStore` for one agent."""

    def __init__(self, database: Database, guard: Guard) -> None:
        self._database, self._guard, self._name = database, guard, guard.audience
        self._tasks = Tasks(database, self._name)
        self._declared = Documents(database, "proofs-declared", float)
        self._since = 0.0

    async def get(self, task_id: str) -> str:
        row = await self._tasks.get(task_id)
        return read_spec(row.origin).proof if row else ""

    async def put(self, task_id: str, proof: str) -> None:
        if row := await self._tasks.get(task_id):
            origin = dumps(replace(read_spec(row.origin), proof=proof))
            await self._database.write(Tasks.set_origin(task_id, origin))

    async def declare(self, proofs: Proofs) -> None:
        """Tell the gateway, once, which tasks were unfinished when it began to require proofs."""
        since = self._guard.keyring.proofs_since
        if since in (0, self._since):
            return
        with suppress(A2AError):  # It is tried again.
            done = await self._declared.get(self._name)
            if done is None or done.value != since:
                await self._declare_all(proofs)
                await self._declared.put(self._name, since)
            self._since = since

    async def _declare_all(self, proofs: Proofs) -> None:
        after = ""
        while True:
            rows = await self._database.read(
                "list_tasks_with_work", agent=self._name, after=after, limit=BATCH
            )
            specs = [(task, read_spec(origin)) for task, origin in rows]
            await proofs.obtain(
                [
                    Wanted(task, spec.caller.user)
                    for task, spec in specs
                    if not spec.proof and spec.caller.user != ANONYMOUS.subject
                ]
            )
            if len(rows) < BATCH:
                return
            after = rows[-1][0]
