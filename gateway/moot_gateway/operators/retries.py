"""Passes `moot task retry` on to the store that has the task."""

from starlette.requests import Request
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot.protocol.errors import Unavailable, UnsupportedOperation
from moot.runtime.retries.opening import Retried, RetryRequest
from moot.server.endpoints import read_query
from moot.server.pipeline import RequestPipeline
from moot.server.tasks import retries
from moot.server.tasks.api import select
from moot.server.tasks.models import task_path
from moot.store.forwarded import ForwardedTasks
from moot.store.listing import TaskQuery
from moot_gateway.operators.mesh_tasks import MeshTasks
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.registry import Registry


def retry_route(
    pipeline: RequestPipeline,
    registry: Registry,
    forwarded: ForwardedTasks,
    forwarders: ForwarderFactory,
) -> Route:
    tasks, stores = MeshTasks(registry, forwarders), forwarders.directory.stores

    async def retry(request: Request, task_id: str, asked: RetryRequest) -> Retried:
        query = TaskQuery(id=task_id, agent=read_query(request, TaskQuery).agent)
        (old,) = (await select(tasks, query)).tasks
        if (agent := registry.agents.get(old.agent)) is None:
            raise Unavailable(f"{old.agent} is not in the mesh")
        if agent.is_external:
            raise UnsupportedOperation("Another vendor's task has no records to retry it from")
        retried = await stores.act(agent, old.store, task_path(task_id, "retry"), asked, Retried)
        if (task := retried.task) is not None:
            task.metadata["agent"] = agent.name
            # Its owner reaches it through the gateway, as they did the old one.
            if known := await forwarded.owned(old.owner, agent.name, task_id):
                state, now = task.status.state, micros_now()
                await forwarded.put(known._replace(id=task.id, state=state, updated_at=now))
        return retried

    return retries.route(pipeline, retry)
