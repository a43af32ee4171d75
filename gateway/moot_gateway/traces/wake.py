"""Passes a child's word that it has ended on to its suspended parent.

It goes through the gateway because the policy may not let the child's agent call the parent's.
"""

from contextlib import suppress

from starlette.requests import Request
from starlette.routing import Route

from moot.protocol.errors import TaskNotFound, Unavailable
from moot.server.endpoints import agent_of, endpoint
from moot.server.inspection import task_id_of
from moot.server.pipeline import RequestPipeline
from moot.server.tasks.models import task_path
from moot_gateway.registry.registry import Registry
from moot_gateway.tasks.stores import GATEWAY_CALLER
from moot_gateway.traces.walk import RecordsClient


def wake_route(pipeline: RequestPipeline, registry: Registry, agents: RecordsClient) -> Route:
    @endpoint
    async def wake(request: Request) -> None:
        await agent_of(pipeline, request)
        path = task_path(task_id_of(request, pipeline.settings.max_id_length), "wake")
        if agent := registry.live(request.path_params["agent"]):
            with suppress(TaskNotFound):  # The instance with its store may be down.
                await agents.ask(agent, None, path, object, GATEWAY_CALLER, "POST")
                return
        raise Unavailable("No running agent has that task")

    return Route("/registry/wake/{agent}/{task}", wake, methods=["POST"])
