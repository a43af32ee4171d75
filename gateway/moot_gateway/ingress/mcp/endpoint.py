"""/mcp: the mesh as an MCP server. The library takes a second to import, so that waits for use."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from typing import Any

from starlette.requests import Request
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from moot._utils.periodic import background
from moot.server.bindings.http import error_response, http_call
from moot.server.errors import presentable
from moot.server.pipeline import RequestPipeline
from moot_gateway.state import Gateway

TABLES: tuple[str, ...] = ()

_BINDING = "MCP"


def check(document: Mapping[str, Any]) -> None:
    """It has no table."""


async def install(
    gateway: Gateway, pipeline: RequestPipeline, stack: AsyncExitStack
) -> list[BaseRoute]:
    door = _Door(gateway, pipeline)
    await stack.enter_async_context(background(door.run()))
    return [Route("/mcp", door)]


class _Door:
    def __init__(self, gateway: Gateway, pipeline: RequestPipeline) -> None:
        self._gateway, self._pipeline = gateway, pipeline
        self._wanted = asyncio.Event()
        self._app: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """The library's task group must be entered and left by one task."""
        await self._wanted.wait()
        try:
            calls = await asyncio.to_thread(import_module, "moot_gateway.ingress.mcp.calls")
            manager = calls.manager(self._gateway, self._pipeline)
        except Exception as error:
            self._app.set_exception(error)
            return
        async with manager.run():
            self._app.set_result(manager.handle_request)
            await asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = http_call(Request(scope), _BINDING)
        try:
            await self._pipeline.admit(call)
            self._wanted.set()
            app = await asyncio.shield(self._app)
        except Exception as error:
            await error_response(presentable(error))(scope, receive, send)
            return
        # MCP has a Last-Event-ID of its own, which is no position in a task.
        call.headers = {k: v for k, v in call.headers.items() if k != "last-event-id"}
        await app({**scope, "moot.call": call}, receive, send)
