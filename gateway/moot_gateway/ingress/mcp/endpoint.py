"""Serves the mesh as an MCP server, at /mcp.

The MCP library takes a second to import, so that waits for the first request.
"""

import asyncio
from importlib import import_module

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from moot.server.bindings.http import error_response, http_call
from moot.server.errors import presentable
from moot.server.pipeline import RequestPipeline
from moot_gateway.issuers import Issuers
from moot_gateway.registry.search import Search

_BINDING = "MCP"


class McpEndpoint:
    """The ASGI application at /mcp. It answers only while `run` is running."""

    def __init__(self, pipeline: RequestPipeline, search: Search, issuers: Issuers) -> None:
        self._pipeline, self._search, self._issuers = pipeline, search, issuers
        self._wanted = asyncio.Event()
        self._app: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """The library's task group must be entered and left by one task."""
        await self._wanted.wait()
        try:
            calls = await asyncio.to_thread(import_module, "moot_gateway.ingress.mcp.calls")
            manager = calls.manager(self._pipeline, self._search)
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
            refusal = error_response(presentable(error))
            if refusal.status_code == 401:
                refusal.headers["www-authenticate"] = self._issuers.challenge(Request(scope))
            await refusal(scope, receive, send)
            return
        # MCP has a Last-Event-ID of its own, which is no position in a task.
        call.headers = {k: v for k, v in call.headers.items() if k != "last-event-id"}
        await app({**scope, "moot.call": call}, receive, send)
