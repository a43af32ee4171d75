"""`moot mcp` offers the gateway's /mcp to a host that starts its servers as commands."""

import asyncio
from typing import Any, cast

import httpx2
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.context import ServerRequestContext
from mcp.server.stdio import stdio_server

from moot.client.cards import check_url
from moot.client.credentials import bearer
from moot.client.transports.pool import configured_tls, shown
from moot.protocol.errors import MootError
from moot_cli.access import Access
from moot_cli.options import DEFAULT_STATE, Gateway, State, Token
from moot_gateway.ingress.mcp import tools


def mcp(gateway: Gateway = None, token: Token = None, state: State = DEFAULT_STATE) -> None:
    """Offer the mesh to an MCP host over stdio.

    Each call finds the gateway anew, so the host may start first, and the mesh may restart.
    """
    access = Access(state, gateway, token)
    if gateway:
        access.token_for(access.gateway_url())  # A mistake in a flag should show at once.

    async def call_tool(context: ServerRequestContext[Any], params: Any) -> types.CallToolResult:
        try:
            return await _pass_on(access, context, params)
        except MootError as error:
            return tools.refusal(str(error))

    async def serve() -> None:
        server = tools.server(call_tool)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    asyncio.run(serve())


async def _pass_on(
    access: Access, context: ServerRequestContext[Any], params: types.CallToolRequestParams
) -> types.CallToolResult:
    url, refused = access.gateway_url(), list[int]()
    token, limits = access.token_for(url), access.settings(url)

    async def observe(response: httpx2.Response) -> None:
        if response.is_error:
            refused.append(response.status_code)

    http = httpx2.AsyncClient(
        headers=dict(await bearer(token)()) if token else {},
        timeout=httpx2.Timeout(limits.idle_timeout, connect=limits.connect_timeout),
        verify=configured_tls(limits) or True,
        event_hooks={"response": [observe]},
    )
    transport = streamable_http_client(
        f"{url}/mcp", http_client=http, max_sse_event_size=limits.max_task_size
    )
    try:
        async with http, Client(transport) as client:
            progress = context.session.report_progress
            meta = cast(types.RequestParamsMeta, tools.trace_of(params))
            return await client.call_tool(
                params.name, params.arguments, progress_callback=progress, meta=meta
            )
    except Exception:  # The library raises groups of its own errors and its HTTP client's.
        where = f"the gateway at {shown(check_url(url))}"
        if not refused:
            return tools.refusal(f"{where} did not answer")
        advice = (
            "; give `moot mcp` a valid --token, or run `moot login`" if refused[-1] == 401 else ""
        )
        return tools.refusal(f"{where} answered HTTP {refused[-1]}{advice}")
