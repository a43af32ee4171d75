"""An MCP server whose tools ask questions. Run as a program, it serves stdio."""

import asyncio
import socket
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import Literal

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import UrlElicitationRequiredError
from pydantic import BaseModel

# The library sets the root logger's level, which would silence the tests that import this.
server = MCPServer("office", log_level="CRITICAL" if __name__ == "__main__" else "WARNING")
seen = defaultdict(list)  # what has happened, by the label that a test gave its call
meeting = asyncio.Barrier(2)


class Seat(BaseModel):
    side: Literal["aisle", "window"]
    row: int


@server.tool()
def add(a: int, b: int) -> str:
    """Add two whole numbers."""
    return str(a + b)


@server.tool()
def pay(label: str) -> str:
    """Pay a bill."""
    seen[label].append("paid")
    return f"paid {label}"


@server.tool()
def refuse() -> str:
    raise ToolError("out of paper")


@server.tool()
def ramble() -> str:
    return "word " * 20_000


@server.tool()
async def meet(label: str) -> str:
    """Ends only if two calls are under way at once."""
    await meeting.wait()
    return f"met {label}"


@server.tool()
async def nap(label: str) -> str:
    seen[label].append("began")
    try:
        await asyncio.Event().wait()
    finally:
        seen[label].append("ended")


@server.tool()
async def book(label: str, ctx: Context) -> str:
    """Asks in mid-call, as servers did before 2026."""
    seen[label].append("began")
    try:
        answer = await ctx.elicit(f"Which seat for {label}?", Seat)
    finally:
        seen[label].append("ended")
    if answer.action != "accept":
        return answer.action
    return f"{label}: {answer.data.side} {answer.data.row}"


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
async def quote(label: str, ctx: Context) -> str:
    return await book(label, ctx)


@server.tool()
async def reserve(label: str, ctx: Context) -> str | types.InputRequiredResult:
    """Asks by returning, as servers do since 2026."""
    if answer := (ctx.input_responses or {}).get("seat"):
        seen[label].append(ctx.request_state)
        seat = answer.content
        return f"{label}: {seat['side']} {seat['row']}" if seat else answer.action
    seen[label].append("began")
    form = types.ElicitRequestFormParams(
        message=f"Which seat for {label}?", requested_schema=Seat.model_json_schema()
    )
    asked = {"seat": types.ElicitRequest(params=form)}
    return types.InputRequiredResult(input_requests=asked, request_state="resumed")


@server.tool()
def sign(label: str) -> str:
    seen[label].append("began")
    if len(seen[label]) > 1:
        return "signed"
    page = types.ElicitRequestURLParams(
        message="Sign in first.", url="http://127.0.0.1/sign-in", elicitation_id="1"
    )
    raise UrlElicitationRequiredError([page])


@server.tool()
def events(label: str) -> str:
    return " ".join(seen[label])


@asynccontextmanager
async def over_http():
    """Serve in this event loop, and give the URL."""
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        seen["authorization"].append(dict(scope.get("headers", ())).get(b"authorization"))
        await inner(scope, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.1)
        http = uvicorn.Server(config)
        serving = asyncio.create_task(http._serve([listener]))  # without its signal handlers
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            # Or the library spends seconds on writing to the clients that were killed.
            for session in list(server.session_manager._server_instances.values()):
                await session.terminate()
            http.should_exit = True
            await serving


if __name__ == "__main__":
    server.run()
