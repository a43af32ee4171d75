"""An agent's routes for its tasks, beyond the A2A operations. The gateway calls them."""

from starlette.requests import Request
from starlette.routing import BaseRoute, Route

from moot.protocol.errors import TaskNotFound
from moot.runtime import repair
from moot.runtime.repair import Resumed, ResumeRequest
from moot.runtime.worker import Worker
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.store.parking import VersionCount


class TaskRoutes:
    def __init__(self, worker: Worker, pipeline: RequestPipeline) -> None:
        self._worker, self._pipeline = worker, pipeline

    def routes(self) -> list[BaseRoute]:
        return [
            Route("/admin/tasks/versions", endpoint(self._versions)),
            Route("/admin/tasks/resume", endpoint(self._resume), methods=["POST"]),
            Route("/admin/tasks/{task}/wake", endpoint(self._wake), methods=["POST"]),
        ]

    async def _versions(self, request: Request) -> list[VersionCount]:
        await operator_of(self._pipeline, request)
        return await self._worker.runtime.parking.counts()

    async def _resume(self, request: Request) -> Resumed:
        await operator_of(self._pipeline, request)
        asked = await read_json(request, ResumeRequest, self._pipeline.settings.max_body)
        return await repair.resume(self._worker, asked)

    async def _wake(self, request: Request) -> None:
        await operator_of(self._pipeline, request)
        if not await self._worker.wake(task_id_of(request, self._pipeline.settings.max_id_length)):
            raise TaskNotFound
