"""An agent served in the test's own event loop, with its worker in reach."""

from contextlib import asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

from moot.runtime import repair
from moot.server.tasks.stored import StoredTasks
from moot.store.listing import TaskQuery
from moot.testing import serve
from tests.support.waiting import eventually


@asynccontextmanager
async def serving(agent, *others, **options):
    """Like `serve`, and also gives the first agent's `worker` and `runtime`, and all `workers`."""
    async with serve(agent, *others, **options) as client:
        workers = client._mesh.workers
        worker = workers[agent.name]
        yield SimpleNamespace(client=client, worker=worker, runtime=worker.runtime, workers=workers)


async def crash(worker, task_id):
    """Cut a run off, as a crash would. The worker soon finds the task, and runs it again."""
    run = await eventually(lambda: worker.runs.get(task_id))
    await run.journal.sync()
    run.journal.abandon()


async def resume(worker, task_id="", decision=None):
    """Resume one task, or all that are stranded. Gives the ids of those that were resumed."""
    query = TaskQuery(id=task_id) if task_id else TaskQuery(status="stranded")
    listed = (await StoredTasks(worker).page(query)).tasks
    rows = [await worker.runtime.tasks.get(each.id) for each in listed]
    return [row.id for row in rows if await repair.resume(worker, row, decision)]


def skip(served, **duration):
    """Move every agent's clock on."""
    for worker in served.workers.values():
        worker.runtime.time_skipped += timedelta(**duration) // timedelta(microseconds=1)
        worker.woken("")
