"""The web console: static pages, and the few routes that they need beyond the API."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from starlette.routing import BaseRoute, Route

from moot.mesh import traffic
from moot.server.pipeline import RequestPipeline
from moot_gateway.console import files
from moot_gateway.console.agents import Agents
from moot_gateway.console.routes import route
from moot_gateway.console.sign_in import SignIn
from moot_gateway.console.tasks import Tasks
from moot_gateway.console.traffic_map import TrafficMap
from moot_gateway.state import Gateway

TABLES: tuple[str, ...] = ()


def check(document: Mapping[str, Any]) -> None:
    """The console has no settings."""


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    sign_in, agents, calls = SignIn(gateway, pipeline), Agents(gateway), TrafficMap(gateway)
    return [
        Route("/console", partial(files.page, pipeline.guard)),
        Route("/console/static/{path:path}", files.static),
        route(None, "POST /console/api/sign-in", sign_in.redeem),
        route(pipeline, "POST /console/api/links", sign_in.make_link),
        route(pipeline, "GET /console/api/me", sign_in.me),
        route(pipeline, "GET /console/api/agents", agents.page),
        route(pipeline, "GET /console/api/agents/{name}", agents.one),
        route(pipeline, "GET /console/api/tasks", Tasks(gateway).page),
        route(pipeline, "GET /console/api/map", calls.edges),
        route(pipeline, f"POST {traffic.PATH}", calls.report),
    ]
