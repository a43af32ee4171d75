"""Serves `moot task retry`. The route is the same at an agent and at a gateway."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import Route

from moot.runtime.intake.opening import Opener
from moot.runtime.retries.opening import Retried, RetryRequest, retry
from moot.runtime.worker import Worker
from moot.server.audit import OK, AuditEntry, clip
from moot.server.endpoints import call_of, endpoint, operator_of, read_json
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.tasks.models import PATH

_LONGEST_REQUEST = 16_384


def route(
    pipeline: RequestPipeline, act: Callable[[Request, str, RetryRequest], Awaitable[Retried]]
) -> Route:
    """Return a route that admits an operator, lets `act` retry the task, and audits that."""

    async def audited(request: Request, task_id: str, asked: RetryRequest) -> Retried:
        retried = await act(request, task_id, asked)
        audit, call = pipeline.audit, call_of(request)
        # The gateway records the requests that it forwards.
        if audit and retried.task and not (retried.existed or call.proof.forwarded):
            entry = AuditEntry(time.time(), audit.service, "retry task", OK)
            entry.caller, entry.credential = clip(call.caller.name), clip(call.proof.credential)
            entry.agent, entry.task = retried.agent, retried.retry_of
            point = f" from {asked.step}" if asked.step else ""
            entry.detail = clip(f"as {retried.task.id}{point}")
            audit.add(entry)
            await audit.flush()
        return replace(retried, task=pipeline.shown(call, retried.task))

    @endpoint
    async def serve(request: Request) -> Retried:
        await operator_of(pipeline, request, named=True)
        task_id = task_id_of(request, pipeline.settings.max_id_length)
        asked = await read_json(request, RetryRequest, _LONGEST_REQUEST)
        # An operator who hangs up must not leave a retry opened but out of the trail.
        return await asyncio.shield(audited(request, task_id, asked))

    return Route(f"{PATH}/{{task}}/retry", serve, methods=["POST"])


def agent_retry_route(worker: Worker, pipeline: RequestPipeline) -> Route:
    runtime, open_task = worker.runtime, Opener(worker).open_retry
    return route(pipeline, lambda _, task_id, asked: retry(runtime, open_task, task_id, asked))
