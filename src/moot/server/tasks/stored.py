"""Answers an operator's questions about tasks from one agent's own store."""

from moot._utils.clock import moment_of
from moot._utils.periodic import PeriodicTask
from moot.protocol.errors import TaskNotFound
from moot.protocol.lifecycle import ENDED, FAILURES, fold, pause_of
from moot.protocol.types import Task, TaskState
from moot.runtime import repair
from moot.runtime.intake import lookup
from moot.runtime.intake.cancel import cancel_row
from moot.runtime.outbox.message import receiver
from moot.runtime.replay.records import Decision
from moot.runtime.worker import Worker
from moot.server.tasks.models import (
    Outcome,
    Pause,
    SummaryPage,
    TaskSummary,
    VersionRow,
    Versions,
    reason_of,
)
from moot.store.listing import ListedRow, Listing, Position, TaskQuery
from moot.store.paging import page_token
from moot.store.tasks import TaskRow
from moot.trust.callers import Proof, owner_as_caller

_INDEX_PERIOD = 1.0
_PAUSES: dict[str | None, Pause] = {"held": "held", "suspended": "suspended"}


class StoredTasks:
    """Implements `TaskSource` for one agent."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._runtime = worker, worker.runtime
        self.listing = Listing(worker.runtime.database, worker.runtime.name)

    async def keep_indexed(self) -> None:
        """Index the requests of new tasks until cancelled."""
        await PeriodicTask(self._index, _INDEX_PERIOD)()

    async def _index(self) -> None:
        await self.listing.requests.catch_up()

    async def page(self, query: TaskQuery) -> SummaryPage:
        name = self._runtime.name
        if query.agent not in ("", name):
            return SummaryPage(tasks=[])
        is_indexed = await self.listing.requests.catch_up(batches=3)
        found = await self.listing.select(query, query.limit + 1)
        page = found[: query.limit]
        return SummaryPage(
            tasks=await self._summaries(page),
            next=page_token(*page[-1]) if len(found) > len(page) else "",
            total=await self.listing.total(query) if query.count else 0,
            indexing=[name] if query.words and not is_indexed else [],
        )

    async def read(self, task: TaskSummary, reader: Proof | None = None) -> Task:
        user = owner_as_caller(task.owner).user
        snapshot = await lookup.snapshot(self._runtime.tasks, task.id)
        return self._runtime.files.linked(snapshot.task, user)

    async def cancel(self, task: TaskSummary) -> Outcome:
        row = await self._row(task)
        is_done = row.state not in ENDED and await cancel_row(self._worker, row)
        after = await self._again(task)
        return Outcome(after, "" if is_done else f"It has already ended as {after.state.label}")

    async def resume(self, task: TaskSummary, decision: Decision | None) -> Outcome:
        row = await self._row(task)
        if is_revived := await self._runtime.outbox.revive(row.id):
            self._worker.dispatcher.wake()
        if not (await repair.resume(self._worker, row, decision) or is_revived):
            return Outcome(task, "It is not held, and does not wait under another version")
        if row.parked == "held":
            await repair.wait_for_trial(self._runtime, row)
        return Outcome(await self._again(task))

    async def versions(self) -> Versions:
        counts = await self._runtime.parking.counts()
        return Versions([VersionRow(self._runtime.name, *each) for each in counts])

    async def _row(self, task: TaskSummary) -> TaskRow:
        if row := await self._runtime.tasks.get(task.id):
            return row
        raise TaskNotFound

    async def _again(self, task: TaskSummary) -> TaskSummary:
        return next(iter(await self._summaries([task.position])), task)

    async def _summaries(self, positions: list[Position]) -> list[TaskSummary]:
        rows = await self.listing.rows([task_id for _, task_id in positions])
        summaries = {id: self._summary(rows[id], order) for order, id in positions if id in rows}
        explained = [id for id in rows if rows[id].parked or summaries[id].state in FAILURES]
        async for log in self._runtime.tasks.logs(explained, artifacts=False, content=False):
            task = fold(log)
            await self._explain(summaries[task.id], task)
        for task_id, lost in (await self._runtime.outbox.undelivered(list(summaries))).items():
            problem = f"A message to {receiver(lost.body)} was given up: {lost.error}"
            summaries[task_id].problem = summaries[task_id].problem or problem
        return list(summaries.values())

    def _summary(self, row: ListedRow, order: int) -> TaskSummary:
        return TaskSummary(
            id=row.id,
            agent=self._runtime.name,
            context_id=row.context_id,
            owner=row.owner,
            user=row.user,
            title=row.title,
            state=TaskState[row.state],
            updated=moment_of(row.updated_at),
            order=order,
            version=row.version,
            pause=_PAUSES.get(row.parked, ""),
        )

    async def _explain(self, summary: TaskSummary, task: Task) -> None:
        said = reason_of(task.status)
        if summary.state in FAILURES:
            summary.problem = said
        elif summary.state not in ENDED:
            summary.waiting = pause_of(task.metadata).get("waiting", {})
            summary.waits_for = said or summary.waiting.get("kind", "")
        is_waiting_turn = summary.waiting.get("kind") == "turn"
        if is_waiting_turn and (holder := await self._worker.admission.turns.holder(task.id)):
            summary.advice = f"It is behind task {holder}."
        row = await self._runtime.tasks.get(task.id) if summary.pause == "held" else None
        if row and (hold := await repair.hold_of(self._runtime, row)):
            summary.waits_for, summary.advice = hold.text, hold.advice
