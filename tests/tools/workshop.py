"""An MCP server on the official library: over stdio or, given an argument, over HTTP."""

import asyncio
import os
import socket
import sys
from typing import Literal

import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from starlette.responses import Response

server = MCPServer("workshop", log_level="CRITICAL")
READ_ONLY = types.ToolAnnotations(read_only_hint=True)
naps = {"started": 0, "cancelled": 0}


class Sum(BaseModel):
    total: int


@server.tool(annotations=READ_ONLY)
def shout(text: str) -> str:
    """Repeat a text in capital letters."""
    return text.upper()


@server.tool()
def add(a: int, b: int) -> Sum:
    """Add two whole numbers."""
    return Sum(total=a + b)


@server.tool()
def order(item: str, sizes: list[int], wrap: bool, speed: Literal["slow", "fast"] = "slow") -> str:
    """Order an item in some sizes."""
    return repr((item, sizes, wrap, speed))


@server.tool()
def gallery() -> types.CallToolResult:
    """Show one result of each kind."""
    blob = types.BlobResourceContents(uri="file:///a/b%20c.bin", blob="AAH/")
    content = [
        types.TextContent(text="one"),
        types.TextContent(text="two"),
        types.ImageContent(data="iVBORw==", mime_type="image/png"),
        types.EmbeddedResource(resource=blob),
        types.ResourceLink(uri="https://example.com/r.pdf", name="r.pdf"),
    ]
    return types.CallToolResult(content=content, structured_content={"big": 2**53 + 1})


@server.tool()
async def count(to: int, ctx: Context) -> str:
    """Count, reporting progress."""
    for done in range(1, to + 1):
        await ctx.report_progress(done, to, "nearly there" if done == to else None)
    return "counted"


@server.tool()
def refuse(reason: str) -> str:
    """Fail with a reason."""
    raise ToolError(reason)


@server.tool()
async def nap() -> str:
    """Sleep until cancelled."""
    naps["started"] += 1
    try:
        await asyncio.Event().wait()
    finally:
        naps["cancelled"] += 1
    return ""


@server.tool(annotations=READ_ONLY)
def state(ctx: Context) -> dict[str, object]:
    """Tell what the server has seen."""
    return {**naps, "pid": os.getpid(), "user": (ctx.request_context.meta or {}).get("user")}


def serve_http(listener):
    streamable, sse = server.streamable_http_app(), server.sse_app()

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await streamable(scope, receive, send)
        if dict(scope["headers"]).get(b"authorization") != b"Bearer open-sesame":
            return await Response(status_code=401)(scope, receive, send)
        chosen = sse if scope["path"].startswith(("/sse", "/messages")) else streamable
        return await chosen(scope, receive, send)

    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


def serve_on_request():
    """For each port on stdin, a server process; forked, so that the imports are paid for once."""
    for line in sys.stdin:
        with socket.create_server(("127.0.0.1", int(line))) as listener:
            if not (child := os.fork()):
                serve_http(listener)
                os._exit(0)
            print(child, listener.getsockname()[1], flush=True)
        os.waitpid(child, 0)
        print("ended", flush=True)


if __name__ == "__main__":
    serve_on_request() if sys.argv[1:] else server.run()
