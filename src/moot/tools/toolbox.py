"""Gathers the tools of an agent's MCP servers, and calls them by name."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx

from moot.client.credentials import Credentials
from moot.client.reply import Reply
from moot.client.transports.pool import open_http
from moot.client.user_oauth import filled_oauth
from moot.protocol.errors import UsageError
from moot.protocol.types import Part, TaskState
from moot.settings import Settings, unknown_name
from moot.tools.config import OptionalServer, Server, expand, leave_out, read_server
from moot.tools.types import CutOff, Resume, Tool, ToolError
from moot.tools.variables import Variables

if TYPE_CHECKING:
    from moot.tools.connection import Connection
    from moot.tools.user_servers import UserServer

_MAX_UNREPORTED = 100


class Toolbox:
    """A mistake in an entry raises UsageError; anything wrong with a call raises ToolError.

    Its methods leave out the `user_servers`, which are reached through `only`.
    """

    def __init__(self, servers: Mapping[str, Mapping[str, Any]], settings: Settings) -> None:
        self._settings = settings
        self._optional = {name for name in servers if isinstance(servers[name], OptionalServer)}
        self._servers: dict[str, tuple[Server, set[str]]] = {}
        self._headers: dict[str, dict[str, str]] = {}  # as written, with their variables
        problems: list[UsageError] = []
        for name, entry in servers.items():
            where = f"MCP server {name!r}"
            with self._doing_without(name, problems):
                server = read_server(entry, where)
                self._servers[name] = expand(server, where)
                self._headers[name] = server.headers
        leave_out(problems, bool(self._servers))
        self._connections: dict[str, Connection] = {}
        self.user_servers: dict[str, UserServer] = {}  # those with `oauth`
        self._http: httpx.AsyncClient | None = None  # for fetching tokens

    async def start(self) -> None:
        """Connect to every server. One at a URL that does not answer is left to be retried."""
        if not self._servers:
            return
        # Importing mcp takes about a second.
        from moot.tools.auth import RenewingAuth
        from moot.tools.connection import Connection
        from moot.tools.user_servers import UserServer

        try:
            for name, (server, secrets) in self._servers.items():
                credentials = partial(self._credentials, name, server)
                if server.oauth:
                    oauth = filled_oauth(server.oauth, f"MCP server {name!r}")
                    self.user_servers[name] = UserServer(
                        name, server, oauth, secrets, self._settings, credentials
                    )
                else:
                    auth = RenewingAuth(server.url, credentials) if server.url else None
                    self._connections[name] = Connection(
                        name, server, secrets, self._settings, auth
                    )
            problems: list[UsageError] = []
            await asyncio.gather(*(self._started(name, problems) for name in self._connections))
            leave_out(problems, bool(self._connections or self.user_servers))
        except BaseException:
            await self.aclose()
            raise

    async def _started(self, name: str, problems: list[UsageError]) -> None:
        with self._doing_without(name, problems):
            await self._connections[name].started()
            return
        await self._connections[name].aclose()
        del self._connections[name]

    @contextmanager
    def _doing_without(self, name: str, problems: list[UsageError]) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if name not in self._optional:
                raise
            problems.append(error)

    async def aclose(self) -> None:
        await asyncio.gather(*(each.aclose() for each in self._connections.values()))
        await asyncio.gather(*(each.aclose() for each in self.user_servers.values()))
        if self._http:
            await self._http.aclose()

    async def tools(self) -> list[Tool]:
        """Every tool on offer. Raises if a server that is needed has never answered."""
        everyone = list(self._connections.values())
        asked = [c for c in everyone if c.tools is not None or c.name not in self._optional]
        return [tool for each in asked or everyone for tool in await each.current_tools()]

    async def public_tools(self) -> list[Tool]:
        """Return the tools that the `user_servers` list with no token."""
        lists = [await each.public_tools() for each in self.user_servers.values()]
        return [tool for tools in lists for tool in tools or ()]

    def only(self, connection: "Connection") -> "Toolbox":
        """Return a toolbox that has one user's connection and no other. It needs no closing."""
        view = copy.copy(self)
        view._connections, view.user_servers = {connection.name: connection}, {}
        return view

    def is_qualified(self, name: str) -> bool:
        """Return whether a tool's name begins with that of a server which all users share."""
        return any(name.startswith(f"{each}.") for each in self._connections)

    async def find(self, name: str) -> Tool:
        """The tool called `name`, or `server.name` where two servers share a name."""
        known = [each for each in self._connections.values() if each.tools is not None]
        # Only a server that had the tool is asked again, so that a slow one delays no other.
        owners = [each for each in known if named(name, each.tools or [])]
        found = named(name, [tool for each in owners for tool in await each.current_tools()])
        if not found:  # The announcement of a new tool may still be on its way.
            lists = await asyncio.gather(*(each.current_tools(afresh=True) for each in known))
            found = named(name, [tool for tools in lists for tool in tools])
        return one_named(name, found or await self.tools())

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None,
        *,
        progress: Callable[[str], Awaitable[None]] | None = None,
        meta: Mapping[str, Any] | None = None,
        resume: Resume | None = None,
        wanted: Callable[[], Awaitable[bool]] | None = None,
    ) -> Reply:
        """Call a tool. `progress` runs in the caller's task, in order, and before the result.

        A question raises InputNeeded; call again with `resume`, which may raise Expired. If the
        request has to stay open meanwhile, it is cancelled once it is no longer `wanted`.
        """
        tool = await self.find(name)
        updates: asyncio.Queue[str | None] = asyncio.Queue()

        def report(text: str) -> None:
            if updates.qsize() >= _MAX_UNREPORTED:
                updates.get_nowait()
            updates.put_nowait(text)

        request = self._connections[tool.server].call
        call = asyncio.create_task(
            self._in_time(
                tool, lambda: request(tool, arguments or {}, report, meta, resume, wanted)
            )
        )
        call.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            while (text := await updates.get()) is not None:
                if progress:
                    await progress(text)
        finally:
            # Cancelling the request is what tells the server to stop.
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
        return Reply(parts=call.result(), agent=tool.server, state=TaskState.COMPLETED)

    def _credentials(self, name: str, server: Server) -> Credentials:
        """Read the entry's secrets afresh, since a file may hold another token by now."""
        where = f"MCP server {name!r}"
        headers = Variables(where).fill_headers(self._headers[name])
        own = None
        if server.credentials:
            self._http = self._http or open_http(self._settings)
            try:
                own = server.credentials.provider(self._http)
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None

        async def give() -> Mapping[str, str]:
            given = {key.lower(): value for key, value in headers.items()}
            return {**given, **await own()} if own else given

        return give

    async def _in_time(self, tool: Tool, call: Callable[[], Awaitable[list[Part]]]) -> list[Part]:
        limit = self._settings.tool_timeout
        try:
            async with asyncio.timeout(limit):
                return await call()
        except TimeoutError:
            self._connections[tool.server].suspect()
            kind = ToolError if tool.read_only or tool.idempotent else CutOff
            raise kind(f"{tool.name} took longer than tool_timeout ({limit:g} s)") from None


def one_named(name: str, tools: list[Tool]) -> Tool:
    if not (found := named(name, tools)):
        raise ToolError(unknown_name("tool", name, {tool.name for tool in tools}))
    if len(found) > 1:
        choices = " or ".join(f"{tool.server}.{tool.name}" for tool in found)
        raise ToolError(f"several servers have a tool {name!r}; say {choices}")
    return found[0]


def named(name: str, tools: list[Tool]) -> list[Tool]:
    qualified = [tool for tool in tools if f"{tool.server}.{tool.name}" == name]
    return qualified or [tool for tool in tools if tool.name == name]
