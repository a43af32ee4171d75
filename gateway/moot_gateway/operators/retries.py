"""Passes `moot task retry` on to the store that has the task."""

import time

from msgspec.structs import replace
from starlette.requests import Request
from starlette.routing import Route

from moot._utils.clock import micros_now
from moot.protocol.errors import Unavailable, UnsupportedOperation
from moot.runtime.retries.opening import Retried, RetryRequest
from moot.server.endpoints import call_of, read_query
from moot.server.pipeline import RequestPipeline
from moot.server.tasks import retries
from moot.server.tasks.api import select
from moot.server.tasks.models import task_path
from moot.store.forwarded import Forwarded, ForwardedTasks
from moot.store.listing import TaskQuery
from moot.trust import delegation
from moot.trust.callers import owner_as_caller
from moot.trust.tokens import Signer
from moot_gateway.operators.mesh_tasks import MeshTasks
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.registry import Registry


def retry_route(
    pipeline: RequestPipeline,
    registry: Registry,
    forwarded: ForwardedTasks,
    forwarders: ForwarderFactory,
    signer: Signer,
) -> Route:
    tasks, stores = MeshTasks(registry, forwarders), forwarders.directory.stores

    async def retry(request: Request, task_id: str, asked: RetryRequest) -> Retried:
        query = TaskQuery(id=task_id, agent=read_query(request, TaskQuery).agent)
        (old,) = (await select(tasks, query)).tasks
        if (agent := registry.agents.get(old.agent)) is None:
            raise Unavailable(f"{old.agent} is not in the mesh")
        if agent.is_external:
            raise UnsupportedOperation("Another vendor's task has no records to retry it from")
        known = await forwarded.owned(old.owner, agent.name, task_id)
        asked = replace(asked, proof=_proof(signer, known) if known and not asked.dry_run else "")
        path, operator = task_path(task_id, "retry"), call_of(request).proof
        retried = await stores.act(agent, old.store, path, asked, Retried, operator)
        if (task := retried.task) is not None:
            task.metadata["agent"] = agent.name
            # Its owner reaches it through the gateway, as they did the old one.
            if known:
                state, now = task.status.state, micros_now()
                route = replace(known.route, problem="")
                await forwarded.put(
                    known._replace(id=task.id, state=state, updated_at=now, route=route)
                )
        return retried

    return retries.route(pipeline, retry)


def _proof(signer: Signer, known: Forwarded) -> str:
    """The old task's proof may have expired. Only the gateway's own record says whose it was."""
    owner, seen = owner_as_caller(known.owner), known.updated_at / 1e6
    if owner.on_behalf_of or not owner.issuer:
        return ""
    now = time.time()
    link = delegation.Link(signer.name, known.agent, now, user=owner.name, iat=min(seen, now))
    return delegation.sign(signer.key, link)
