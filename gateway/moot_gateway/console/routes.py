"""Lists the console's routes."""

from functools import partial

from starlette.routing import Route

from moot.mesh import traffic
from moot.server.pipeline import RequestPipeline
from moot_gateway.console import files
from moot_gateway.console.agents import AgentsApi
from moot_gateway.console.endpoints import route
from moot_gateway.console.issuer_sign_in import IssuerSignIn
from moot_gateway.console.sign_in import SignIn
from moot_gateway.console.tasks import TasksApi
from moot_gateway.console.traffic_map import TrafficMap


def console_routes(
    pipeline: RequestPipeline,
    sign_in: SignIn,
    issuer: IssuerSignIn,
    agents: AgentsApi,
    tasks: TasksApi,
    calls: TrafficMap,
) -> list[Route]:
    """Return the routes of the console's files and of its JSON API."""
    return [
        Route("/console", partial(files.page, pipeline.guard)),
        Route("/console/static/{path:path}", files.static),
        route(None, "POST /console/api/sign-in", sign_in.redeem),
        route(None, "POST /console/api/issuer/start", issuer.start),
        route(None, "POST /console/api/issuer/tokens", issuer.tokens),
        route(None, "POST /console/api/issuer/revoke", issuer.revoke),
        route(pipeline, "POST /console/api/links", sign_in.make_link),
        route(pipeline, "GET /console/api/me", sign_in.me),
        route(pipeline, "GET /console/api/agents", agents.page),
        route(pipeline, "GET /console/api/agents/{name}", agents.one),
        route(pipeline, "GET /console/api/tasks", tasks.page),
        route(pipeline, "GET /console/api/map", calls.edges),
        route(pipeline, f"POST {traffic.PATH}", calls.report),
    ]
