"""An agent's routes for its tasks, beyond the A2A operations. The gateway calls them."""

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot._utils.clock import micros
from moot.protocol.errors import TaskNotFound
from moot.runtime.worker import Worker
from moot.server.endpoints import endpoint, operator_of, read_query
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.tasks.api import OperatorApi
from moot.server.tasks.models import TallyQuery
from moot.server.tasks.stored import StoredTasks
from moot.store.listing import OwnerTally


class TaskRoutes:
    def __init__(self, worker: Worker, tasks: StoredTasks, pipeline: RequestPipeline) -> None:
        self._worker, self._tasks, self._pipeline = worker, tasks, pipeline

    def routes(self) -> list[BaseRoute]:
        return [
            *OperatorApi(self._tasks, self._pipeline).routes(),
            Route("/admin/tasks/tally", endpoint(self._tally)),
            Route("/admin/tasks/{task}/wake", endpoint(self._wake), methods=["POST"]),
        ]

    async def _tally(self, request: Request) -> list[OwnerTally]:
        await operator_of(self._pipeline, request, named=True)
        query = read_query(request, TallyQuery)
        return await self._tasks.listing.tally(query.owner, micros(query.since))

    async def _wake(self, request: Request) -> None:
        await operator_of(self._pipeline, request)
        if not await self._worker.wake(task_id_of(request, self._pipeline.settings.max_id_length)):
            raise TaskNotFound
