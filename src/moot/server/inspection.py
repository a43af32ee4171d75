"""The routes that show what a service is doing: /metrics, and an agent's records of a task."""

from contextlib import AsyncExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from moot.protocol.codec import invalid
from moot.protocol.errors import Forbidden, TaskNotFound
from moot.runtime.inspection.call_tree import result, task_tree
from moot.runtime.inspection.models import Events, Node, Positioned, Result, TaskTree, for_caller
from moot.runtime.state import Runtime
from moot.runtime.worker import Worker
from moot.server.endpoints import caller_of, endpoint, operator_of
from moot.server.pipeline import RequestPipeline
from moot.store.listing import Listing
from moot.store.tasks import TaskRow
from moot.telemetry.metrics import Reading
from moot.trust.callers import Caller
from moot.trust.tokens import METRICS

TRACE = "/traces/{task}"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


async def observe(name: str, pipeline: RequestPipeline, stack: AsyncExitStack) -> BaseRoute:
    """Export a service's spans until the stack closes, and give its route for /metrics."""
    await stack.enter_async_context(pipeline.telemetry.exporting(name))
    metrics = pipeline.telemetry.metrics
    metrics.gauge("moot_open_streams", "Streams that are open.", lambda: pipeline.streams)

    @endpoint
    async def scrape(request: Request) -> Response:
        caller, guard = await caller_of(pipeline, request), pipeline.guard
        if guard.closed and not (guard.is_operator(caller) or METRICS in caller.scopes):
            raise Forbidden(
                "This token may not read metrics; `moot token NAME --metrics` makes one"
            )
        return Response(await metrics.scrape(), media_type=_PROMETHEUS)

    return Route("/metrics", scrape)


async def install(
    worker: Worker, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    """An agent's routes."""
    runtime, records = worker.runtime, _Records(worker, pipeline)
    gauge = runtime.telemetry.metrics.gauge
    gauge("moot_running_tasks", "Tasks that this process runs.", lambda: len(worker.runs))
    gauge("moot_queued_tasks", "Tasks in the store that wait for a place.", worker.queue.__len__)
    gauge("moot_outbox_backlog", "Deliveries under way or to be retried.", runtime.outbox.backlog)
    _add_task_gauges(runtime)
    return [
        await observe(runtime.name, pipeline, stack),
        Route(TRACE, endpoint(records.tree)),
        Route(f"{TRACE}/records", endpoint(records.records)),
        Route(f"{TRACE}/events", endpoint(records.events)),
        Route(f"{TRACE}/results/{{key}}", endpoint(records.result)),
    ]


def _add_task_gauges(runtime: Runtime) -> None:
    """These are read from the store, as the list of tasks is, so every replica gives the same."""
    listing, gauge = Listing(runtime.database, runtime.name), runtime.telemetry.metrics.gauge

    async def by_state() -> Reading:
        return {(state.label,): count for state, count in (await listing.count_states()).items()}

    async def by_version() -> Reading:
        return {(each.version, each.phase): each.tasks for each in await runtime.parking.counts()}

    async def held() -> Reading:
        return sum(each.tasks for each in await runtime.parking.counts() if each.phase == "held")

    gauge("moot_stored_tasks", "Tasks in the store.", by_state, "state")
    gauge("moot_unfinished_tasks", "Tasks that have work left.", by_version, "version", "phase")
    gauge("moot_held_tasks", "Tasks that need a deploy or an operator to go on.", held)
    undelivered = runtime.outbox.count_undelivered
    gauge("moot_undelivered_messages", "Messages to other agents that were given up.", undelivered)


def task_id_of(request: Request, longest: int) -> str:
    task_id: str = request.path_params["task"]
    if len(task_id) > longest or not task_id.isprintable():
        raise TaskNotFound
    return task_id


def position_of(request: Request) -> int:
    after = request.query_params.get("after", "0")
    if not (after.isascii() and after.isdigit() and len(after) < 19):
        raise invalid("after", "it must be an event's position")
    return int(after)


class _Records:
    """It takes an operator's token even on an open service, where callers still stay apart."""

    def __init__(self, worker: Worker, pipeline: RequestPipeline) -> None:
        self._worker, self._pipeline = worker, pipeline
        self._tasks = worker.runtime.tasks

    async def tree(self, request: Request) -> Node:
        caller, row = await self._find(request)
        node = (await task_tree(self._worker, row)).node
        if self._pipeline.guard.is_named_operator(caller):
            return node
        return for_caller(node, partial(self._pipeline.guard.allows, caller))

    async def records(self, request: Request) -> TaskTree:
        _, row = await self._find(request, inside=True)
        return await task_tree(self._worker, row)

    async def events(self, request: Request) -> Events:
        _, row = await self._find(request)
        after = position_of(request)
        events = await self._tasks.events(row.id, after)
        page = [Positioned(*each) for each in enumerate(events, after + 1)]
        return Events(page, after + len(events) < row.seq)

    async def result(self, request: Request) -> Result:
        _, row = await self._find(request, inside=True)
        return await result(self._worker, row.id, request.path_params["key"])

    async def _find(self, request: Request, *, inside: bool = False) -> tuple[Caller, TaskRow]:
        pipeline = self._pipeline
        caller = await (
            operator_of(pipeline, request, named=True) if inside else caller_of(pipeline, request)
        )
        row = await self._tasks.get(task_id_of(request, pipeline.settings.max_id_length))
        if row is None:
            raise TaskNotFound
        is_own = row.owner == caller.owner and pipeline.guard.allows(caller, self._tasks.agent)
        if not (is_own or pipeline.guard.is_named_operator(caller)):
            raise TaskNotFound
        return caller, row
