"""Serves `moot task retry` at an agent. A gateway passes its operators' requests on to this."""

import time

from starlette.requests import Request
from starlette.routing import Route

from moot.runtime.intake import Intake
from moot.runtime.retries.opening import Retried, RetryRequest, retry
from moot.runtime.worker import Worker
from moot.server.audit import OK, Audit, AuditEntry, clip
from moot.server.endpoints import endpoint, operator_of, read_json
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline

PATH = "/admin/tasks/{task}/retry"
LONGEST_REQUEST = 16_384


def retry_route(worker: Worker, pipeline: RequestPipeline, audit: Audit) -> Route:
    runtime, intake = worker.runtime, Intake(worker)

    @endpoint
    async def serve(request: Request) -> Retried:
        caller = await operator_of(pipeline, request, named=True)
        task_id = task_id_of(request, pipeline.settings.max_id_length)
        asked = await read_json(request, RetryRequest, LONGEST_REQUEST)
        retried = await retry(runtime, intake.open_retry, task_id, asked)
        if retried.task is not None and not retried.existed:
            entry = AuditEntry(time.time(), runtime.name, "retry", OK, clip(caller.name))
            entry.agent, entry.task = runtime.name, retried.retry_of
            point = f" from {asked.step}" if asked.step else ""
            entry.detail = clip(f"as {retried.task.id}{point}")
            audit.add(entry)
            await audit.flush()
        return retried

    return Route(PATH, serve, methods=["POST"])
