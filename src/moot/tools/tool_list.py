"""Keeps the list of one MCP server's tools up to date."""

import asyncio
import math
import time
from contextlib import suppress

from mcp import Client, MCPError
from mcp import types as mcp
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from moot._utils import backoff
from moot.tools import convert
from moot.tools.config import Server
from moot.tools.types import Tool, ToolError

_MAX_PAGES = 1000
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0


class ToolList:
    """The list holds until the server announces a change or, in MCP 2026, its `ttlMs` passes."""

    def __init__(self, name: str, server: Server) -> None:
        self.offered: list[Tool] | None = None  # None until the server has first answered.
        self.listed: dict[str, mcp.Tool] = {}
        self._name, self._server = name, server
        self._asked = self._changed = self._expires = -math.inf
        self._reading = asyncio.Lock()

    @property
    def is_stale(self) -> bool:
        return self._changed >= self._asked or time.monotonic() >= self._expires

    def invalidate(self) -> None:
        self._changed = time.monotonic()

    async def read(self, client: Client) -> None:
        """Ask the server. Callers that wait together share one request."""
        needed = time.monotonic()
        async with self._reading:
            if self._asked > needed:
                return
            asked = time.monotonic()
            listed, seconds = await _read_pages(client)
            if self.offered is None:
                convert.check_names(self._server, list(listed.values()))
            self.offered = convert.offered(self._name, self._server, list(listed.values()))
            self.listed, self._asked, self._expires = listed, asked, time.monotonic() + seconds

    async def follow(self, client: Client) -> None:
        """Subscribe to changes, which a server of MCP 2026 announces only on request."""
        tools = client.server_capabilities.tools
        if not (tools and tools.list_changed):
            return
        with suppress(ListenNotSupportedError):
            for delay in backoff.delays(_FIRST_DELAY, _LONGEST_DELAY):
                with suppress(MCPError, SubscriptionLost, TimeoutError):
                    async with client.listen(tools_list_changed=True) as changes:
                        if not changes.honored.tools_list_changed:
                            return
                        self.invalidate()  # What changed before this is not announced.
                        async for _ in changes:
                            self.invalidate()
                await asyncio.sleep(delay)


async def _read_pages(client: Client) -> tuple[dict[str, mcp.Tool], float]:
    """Return the tools by name, and for how many seconds the list holds."""
    tools: dict[str, mcp.Tool] = {}
    cursors: set[str] = set()
    cursor, seconds = None, math.inf
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # A server of only prompts or resources.
            if error.code == mcp.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                return {}, seconds
            # An empty cursor is a cursor, but some servers end their list with one.
            if cursor == "" and error.code in (mcp.INVALID_PARAMS, mcp.INTERNAL_ERROR):
                return tools, seconds
            raise
        known = len(tools)
        tools.update((tool.name, tool) for tool in page.tools)
        if client.session.discover_result or "ttl_ms" in page.model_fields_set:
            seconds = min(seconds, page.ttl_ms / 1000)
        cursor = page.next_cursor
        # Others of those servers answer an empty cursor by starting again.
        if cursor is None or (cursor in cursors and len(tools) == known):
            return tools, seconds
        cursors.add(cursor)
    raise ToolError(f"its list of tools has more than {_MAX_PAGES} pages")
