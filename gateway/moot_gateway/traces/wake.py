"""Wakes a suspended task, for its child or for its user's consent.

A child's word goes through the gateway because the policy may not let its agent call the parent's.
"""

from contextlib import suppress

from starlette.requests import Request
from starlette.routing import Route

from moot.protocol.errors import TaskNotFound, Unavailable
from moot.protocol.types import GetTaskRequest
from moot.server.endpoints import agent_of, endpoint
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.service import CallContext
from moot.server.tasks.models import task_path
from moot.trust.callers import owner_as_caller
from moot_gateway.grants.models import Waiter
from moot_gateway.proxy.factory import ForwarderFactory
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import AgentStores


async def wake_waiter(
    registry: Registry, agents: AgentStores, forwarders: ForwarderFactory, waiter: Waiter
) -> None:
    """Wake a task whose user has consented or refused. Raises A2AError if it cannot be reached."""
    agent = registry.live(waiter.agent)
    if agent is None:
        raise Unavailable(f"{waiter.agent} is not running")
    if agent.is_external:  # A look at a deferred task moves it on.
        call = CallContext("", {}, caller=owner_as_caller(waiter.owner))
        await forwarders.for_agent(agent).get_task(call, GetTaskRequest(waiter.task, 0))
    else:
        await agents.ask_at_once(agent, None, task_path(waiter.task, "wake"), object, method="POST")


def wake_route(pipeline: RequestPipeline, registry: Registry, agents: AgentStores) -> Route:
    @endpoint
    async def wake(request: Request) -> None:
        await agent_of(pipeline, request)
        path = task_path(task_id_of(request, pipeline.settings.max_id_length), "wake")
        if agent := registry.live(request.path_params["agent"]):
            with suppress(TaskNotFound):  # The instance with its store may be down.
                await agents.ask_at_once(agent, None, path, object, method="POST")
                return
        raise Unavailable("No running agent has that task")

    return Route("/registry/wake/{agent}/{task}", wake, methods=["POST"])
